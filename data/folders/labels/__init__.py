"""Your own images, labelled by their folders or by a table: with one class, with several, or with numbers."""

from kireji.data.folders.labels.multiple import MultiLabelFolder
from kireji.data.folders.labels.single import LabelFolder
from kireji.data.folders.labels.values import ValueFolder

__all__ = ["LabelFolder", "MultiLabelFolder", "ValueFolder"]
