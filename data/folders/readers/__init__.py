"""Readers turn a folder's files into the network's inputs. Images and volumes differ in nothing else."""

from kireji.data.folders.readers.base import FileKeys, Reader, Survey
from kireji.data.folders.readers.images import ImageReader
from kireji.data.folders.readers.volumes import VolumeReader

__all__ = ["FileKeys", "ImageReader", "Reader", "Survey", "VolumeReader"]
