"""Turns the `pictures` that an objective returns into what people see."""

import numpy as np

from kireji.data.augment.encoding import denormalize
from kireji.data.examples import IGNORE
from kireji.data.source import Source
from kireji.training.tasks.base import Picture, displayed
from kireji.training.tasks.slices import fullest_slice


def as_pictures(arrays: dict[str, np.ndarray], source: Source) -> list[Picture]:
    """Each array has a row an example. `image` is a network's input, and whole numbers are classes, −1 for none."""
    examples = [{name: rows[row] for name, rows in arrays.items()} for row in range(len(arrays["image"]))]
    return [_picture(example.pop("image"), example, source) for example in examples]


def _picture(image: np.ndarray, others: dict[str, np.ndarray], source: Source) -> Picture:
    if source.pixels:
        image = np.rint(255 * np.clip(denormalize(image, source), 0, 1)).astype(np.uint8)  # type: ignore[arg-type]
    caption = "\n".join(f"{name}: {_spelled(value, source)}" for name, value in others.items() if not value.ndim)
    grids = {name: value for name, value in others.items() if value.ndim}
    masks = {name: np.where(grid < 0, IGNORE, grid) for name, grid in grids.items() if grid.dtype.kind in "iub"}
    maps = {name: grid for name, grid in grids.items() if name not in masks}
    if source.rank == 3:
        first = next(iter(masks.values()), np.zeros(image.shape[:-1]))
        cut = fullest_slice((first != 0) & (first != IGNORE))
        image = np.rot90(image[cut])
        masks, maps = ({name: np.rot90(grid[cut]) for name, grid in each.items()} for each in (masks, maps))
    return Picture(displayed(image), caption, masks, maps)


def _spelled(value: np.ndarray, source: Source) -> str:
    if value.dtype.kind == "f":
        return f"{value:.3g}"
    return source.class_names()[value] if value >= 0 else "none"
