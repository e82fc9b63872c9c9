"""The labelled shapes of one image, whichever format they came in, and how they become a mask."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from kireji.common.errors import brief
from kireji.data.examples import IGNORE
from kireji.data.formats.images import BadFile

UNKNOWN = "__ignore__"
"""The label of a region that counts for neither loss nor score. LabelMe spells it so."""
_FARTHEST = 100_000


class Region(Protocol):
    def pixels(self, height: int, width: int) -> np.ndarray:
        """Returns a boolean for each pixel. Raises ValueError if the region does not fit an image of this size."""


@dataclass(frozen=True)
class Polygons:
    """The union of outlines, each `[points, 2]` as x and y, filled by COCO's rule."""

    outlines: Sequence[np.ndarray]

    def pixels(self, height: int, width: int) -> np.ndarray:
        from pycocotools import mask as coco

        # pycocotools allocates memory in proportion to an outline's length.
        if not all((np.abs(outline) < _FARTHEST + max(height, width)).all() for outline in self.outlines):
            raise ValueError("a polygon has a point far outside the image")
        filled = [outline.ravel().tolist() for outline in self.outlines if len(outline) >= 3]
        if not filled:
            return np.zeros((height, width), bool)
        return coco.decode(coco.merge(coco.frPyObjects(filled, height, width))).astype(bool)


@dataclass(frozen=True)
class Relative:
    """An outline whose x and y are shares of the image's width and height."""

    outline: np.ndarray

    def pixels(self, height: int, width: int) -> np.ndarray:
        return Polygons([self.outline * (width, height)]).pixels(height, width)


@dataclass(frozen=True)
class Runs:
    """Stretches of pixels, which are numbered from 0 down each column, or else along each row."""

    starts: np.ndarray
    lengths: np.ndarray
    by_rows: bool = False

    def pixels(self, height: int, width: int) -> np.ndarray:
        ends = self.starts + self.lengths
        if (self.starts < 0).any() or (self.lengths < 0).any() or (ends > height * width).any():
            raise ValueError(f"its runs do not fit an image of {width}×{height}")
        flat = np.zeros(height * width, bool)
        for start, end in zip(self.starts.tolist(), ends.tolist(), strict=True):
            flat[start:end] = True
        return flat.reshape((height, width), order="C" if self.by_rows else "F")


@dataclass(frozen=True)
class CompressedRuns:
    """COCO's run lengths, packed into text."""

    text: str

    def pixels(self, height: int, width: int) -> np.ndarray:
        from pycocotools import mask as coco

        # pycocotools trusts the text: it reads past a cut number, and leaves unset what the runs do not reach.
        if re.fullmatch(r"[0-o]*[0-O]", self.text):
            decoded = coco.decode({"size": [height, width], "counts": self.text})
            if coco.encode(decoded)["counts"].decode() == self.text:
                return decoded.astype(bool)
        raise ValueError(f"its run lengths do not add up to an image of {width}×{height}")


@dataclass(frozen=True)
class Shape:
    label: str
    region: Region
    group: object = None
    """Shapes of one label and group are one object."""
    is_crowd: bool = False
    """Whether it covers several objects, which are not told apart."""


@dataclass(frozen=True)
class Drawing:
    file: Path
    """The annotation file that holds it."""
    image: str
    """The image, as that file names it."""
    shapes: list[Shape]
    size: tuple[int, int] | None = None
    """The height and width that the shapes were drawn on, where the file says."""

    def paint(self, size: tuple[int, ...], classes: Mapping[str, int], background: int) -> np.ndarray:
        """Draws the mask, in which later shapes cover earlier ones. A label that `classes` lacks is not drawn."""
        classes = {**classes, UNKNOWN: IGNORE}
        mask = np.full(size, background, np.uint8)
        with blamed_on(self.file, f"the shapes of {self.image} cannot be drawn"):
            for shape in self.shapes:
                if shape.label in classes:
                    mask[shape.region.pixels(*size)] = classes[shape.label]
        return mask


def box(left: float, top: float, right: float, bottom: float) -> Polygons:
    return Polygons([np.array([[left, top], [right, top], [right, bottom], [left, bottom]], float)])


@contextlib.contextmanager
def blamed_on(file: Path, what: str) -> Iterator[None]:
    """Turns what a damaged file can cause into one message that names it."""
    try:
        yield
    except KeyError as error:
        raise BadFile(f"{file}: {what} (it lacks {error})") from error
    except (OSError, ValueError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise BadFile(f"{file}: {what} ({brief(error)})") from error


def read_json(file: Path) -> Any:
    with blamed_on(file, "it cannot be read as JSON"):
        return json.loads(file.read_bytes())
