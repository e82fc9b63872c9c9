"""Your own images, labelled by their folders or by a table: with one class, with several, or with numbers."""

from data.folders.labels.multiple import MultiLabelFolder
from data.folders.labels.single import LabelFolder
from data.folders.labels.values import ValueFolder

__all__ = ["LabelFolder", "MultiLabelFolder", "ValueFolder"]
