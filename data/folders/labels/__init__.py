"""Your own images, labelled by their folders or by a table."""

from data.folders.labels.single import LabelFolder

__all__ = ["LabelFolder"]
