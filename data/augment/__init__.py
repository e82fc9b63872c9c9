"""Random changes to training examples, made on the device."""

from data.augment.encoding import encode
from data.augment.pipeline import Augment

__all__ = ["Augment", "encode"]
