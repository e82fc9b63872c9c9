"""Tables of run lengths, as Kaggle has them: a row for each object, with `start length start length ...` from 1."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from kireji.data.folders.annotations.drawing import Drawing, Runs, Shape, blamed_on
from kireji.data.folders.table import read_table

_IMAGE = ("ImageId", "image", "img", "file", "filename", "image_name", "path", "id", "name")
_IMAGE_AND_CLASS = ("ImageId_ClassId", "Image_Label")
_CLASS = ("ClassId", "class", "label", "category", "category_id", "class_name")
_RUNS = ("EncodedPixels", "rle", "rle_mask", "mask_rle", "encoding", "segmentation", "annotation")
_NOTHING = ("", "-1", "nan", "na", "none", "null")


def read(file: Path, encoding: str) -> list[Drawing]:
    """Reads a drawing for each image that has a row. Raises `NoHeader` for a table of something else."""
    table = read_table(file, encoding, [(*_IMAGE, *_IMAGE_AND_CLASS), _RUNS])
    image_column, class_column = table.column(*_IMAGE_AND_CLASS, *_IMAGE), table.column(*_CLASS)
    runs_column, joined = table.column(*_RUNS), table.column(*_IMAGE_AND_CLASS) is not None
    assert image_column is not None and runs_column is not None

    drawings: dict[str, Drawing] = {}
    for line, cells in table.rows:
        with blamed_on(file, f"line {line} cannot be read"):
            image = cells[image_column]
            label = "foreground" if class_column is None else cells[class_column]
            if joined:
                image, label = _divided(image)
            drawing = drawings.setdefault(image, Drawing(file, image, []))
            if cells[runs_column].lower() in _NOTHING:
                continue
            if not label:
                raise ValueError("it has no class")
            # A column of whole numbers with gaps comes out of pandas as 1.0, 2.0.
            drawing.shapes.append(Shape(re.sub(r"^(\d+)\.0$", r"\1", label), _runs(cells[runs_column])))
    return list(drawings.values())


def along_rows(drawing: Drawing) -> Drawing:
    """Returns the drawing, with its pixels numbered along each row."""
    shapes = [
        replace(shape, region=replace(shape.region, by_rows=True)) if isinstance(shape.region, Runs) else shape
        for shape in drawing.shapes
    ]
    return replace(drawing, shapes=shapes)


def go_along_rows(sized: Iterable[tuple[Drawing, tuple[int, int]]]) -> bool:
    """Tells whether the runs make far smoother shapes along rows than down columns. Square images cannot tell."""
    by_columns = by_rows = 0
    for drawing, (height, width) in sized:
        for shape in drawing.shapes:
            with blamed_on(drawing.file, f"the shapes of {drawing.image} cannot be drawn"):
                flat = shape.region.pixels(height, width).ravel("F")
            by_columns += _roughness(flat.reshape(width, height))
            by_rows += _roughness(flat.reshape(height, width))
    return 2 * by_rows < by_columns


def _roughness(lines: np.ndarray) -> int:
    """Counts the pixels that differ from the line before. A run over a line's end counts as a whole line."""
    wrapped = np.count_nonzero(lines[:-1, -1] & lines[1:, 0])
    return int(np.count_nonzero(lines[1:] != lines[:-1]) + wrapped * lines.shape[1])


def _divided(cell: str) -> tuple[str, str]:
    """Splits `0a1.jpg_Fish` into the image and the class."""
    if not (found := re.fullmatch(r"(.+\.[A-Za-z]{3,4})_(.+)", cell) or re.fullmatch(r"(.+)_(.+)", cell)):
        raise ValueError(f"{cell!r} is not of the form IMAGE_CLASS")
    return found[1], found[2]


def _runs(cell: str) -> Runs:
    numbers = np.array(cell.strip("[]").replace(",", " ").split(), np.int64)
    if len(numbers) % 2:
        raise ValueError("its last run has a start but no length")
    if (numbers[::2] < 1).any():
        raise ValueError("a run starts before pixel 1, which is the first")
    return Runs(numbers[::2] - 1, numbers[1::2])
