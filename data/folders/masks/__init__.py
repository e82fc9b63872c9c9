"""Folders of images or volumes with masks."""

from kireji.data.folders.masks.objects import ObjectFolder
from kireji.data.folders.masks.source import Decathlon, MaskFolder

__all__ = ["Decathlon", "MaskFolder", "ObjectFolder"]
