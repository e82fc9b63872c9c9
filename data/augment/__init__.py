"""Random changes to training examples, made on the device."""

from kireji.data.augment.encoding import encode
from kireji.data.augment.pipeline import Augment

__all__ = ["Augment", "encode"]
