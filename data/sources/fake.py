"""Sources of generated shapes, which need no files."""

from dataclasses import dataclass
from typing import ClassVar

from kireji.common.config import Count
from kireji.data.shapes import TRIMAP
from kireji.data.source import Source, Splits


@dataclass(frozen=True)
class FakeLabels(Source, kind="fake_labels"):
    """Generates shapes, with a class for each colour.

    Example:
        >>> kireji.FakeLabels(size=(64, 64))
    """

    size: tuple[Count, ...] = (32, 32)
    classes: tuple[str, ...] = ("red", "blue", "lime", "magenta")
    published: ClassVar = True

    def load(self) -> Splits:
        return self.generate()


@dataclass(frozen=True)
class FakeMasks(FakeLabels, kind="fake_masks"):
    """Generates shapes with masks, by default trimaps like Pets'.

    Example:
        >>> kireji.FakeMasks(classes=("background", "cell"))
    """

    classes: tuple[str, ...] = TRIMAP
    target: ClassVar = "mask"
