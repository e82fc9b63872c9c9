"""Generated examples with several labels or with numbers, for `--data.fake`."""

from collections.abc import Callable

import numpy as np

from kireji.data.examples import Batch, Computed
from kireji.data.shapes import SIZES, draw
from kireji.data.source import Splits


def labelled_shapes(size: tuple[int, ...], channels: int, classes: tuple[str, ...]) -> Splits:
    """Each class is a colour, and an image has up to three."""

    def example(rng: np.random.Generator) -> Batch:
        present = rng.random(len(classes)) < 0.5
        inputs, areas = _shapes(rng, size, channels, present)
        return {"inputs": inputs, "targets": (areas > 0).astype(np.uint8)}

    return _splits(example, classes)


def measured_shapes(size: tuple[int, ...], channels: int, names: tuple[str, ...]) -> Splits:
    """Each value is the percentage of the image that has one colour."""

    def example(rng: np.random.Generator) -> Batch:
        inputs, areas = _shapes(rng, size, channels, np.ones(len(names), bool))
        return {"inputs": inputs, "targets": (100 * areas).astype(np.float32)}

    return _splits(example, names)


def _shapes(
    rng: np.random.Generator, size: tuple[int, ...], channels: int, allowed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """An image with shapes of some of the `allowed` colours, and the share of it that each colour covers."""
    drawn = draw(rng, size, channels, ("background", *map(str, range(len(allowed)))))
    inputs, mask = drawn["inputs"], drawn["targets"]
    erased = np.append(False, ~allowed)[mask]
    inputs[erased] = inputs[mask == 0].mean(0)
    return inputs, np.bincount(mask[~erased], minlength=len(allowed) + 1)[1:] / mask.size


def _splits(example: Callable[[np.random.Generator], Batch], classes: tuple[str, ...]) -> Splits:
    def split(number: int, name: str) -> Computed:
        names = [f"fake/{name}/{index}" for index in range(SIZES[name])]
        return Computed(lambda index, _: example(np.random.default_rng([number, index])), names)

    train, valid, test = (split(number, name) for number, name in enumerate(SIZES))
    return Splits(train, valid, test, classes)
