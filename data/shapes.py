"""Generated examples that can be learned: textured shapes on a smooth background."""

import colorsys
from collections.abc import Callable, Sequence

import numpy as np

from kireji.data.examples import Batch, Computed, Generated

SIZES = {"train": 2048, "valid": 64, "test": 64}
TRIMAP = ("pet", "background", "border")


def _blob(rng: np.random.Generator, grid: Sequence[np.ndarray], radius: tuple[float, float]) -> np.ndarray:
    """Returns the distance from a random centre, scaled so that 1 is the outline of a lobed ellipse."""
    offsets = [(axis - rng.uniform(0.3, 0.7)) / rng.uniform(*radius) for axis in grid]
    lobes = np.sin(int(rng.integers(2, 5)) * np.arctan2(offsets[0], offsets[1]) + rng.uniform(0, 7))
    return np.sqrt(sum(offset**2 for offset in offsets)) * (1 + 0.12 * lobes)


def _stripes(rng: np.random.Generator, grid: Sequence[np.ndarray], label: int, channels: int) -> np.ndarray:
    """Returns a texture whose colour gives away `label`."""
    colour = colorsys.hsv_to_rgb((label * 0.618034 + rng.uniform(-0.04, 0.04)) % 1, 0.85, 1)
    tint = np.resize(colour if channels >= 3 else 0.6 + 0.4 * (label * 0.618034 % 1), channels).astype(np.float32)
    waves = np.sin(sum(rng.uniform(20, 40) * axis for axis in grid))
    return (0.85 + 0.15 * waves)[..., None] * tint


def draw(
    rng: np.random.Generator, shape: tuple[int, ...], channels: int, classes: tuple[str, ...], label: int | None = None
) -> Batch:
    """Draws one example of the class `label`, or without one, an example with a mask."""
    masks = label is None
    grid = np.meshgrid(*(np.linspace(0, 1, n, dtype=np.float32) for n in shape), indexing="ij", sparse=True)
    shade = np.sin(sum(rng.uniform(-6, 6) * axis for axis in grid) + rng.uniform(0, 7))
    image = rng.uniform(0.2, 0.4, channels).astype(np.float32) + 0.1 * shade[..., None]
    if classes == TRIMAP or not masks:
        label = int(rng.integers(3)) if label is None else label
        distance = _blob(rng, grid, (0.22, 0.36))
        image = np.where(distance[..., None] < 1, _stripes(rng, grid, label, channels), image)
        targets = np.array([0, 2, 1], np.uint8)[np.digitize(distance, [0.85, 1.15])] if masks else np.int32(label)
    else:
        targets = np.zeros(shape, np.uint8)
        for label in map(int, rng.permutation(np.arange(1, len(classes)))[:3]):
            inside = _blob(rng, grid, (0.12, 0.25)) < 1
            image = np.where(inside[..., None], _stripes(rng, grid, label, channels), image)
            targets[inside] = label
    image += 0.06 * rng.random(image.shape, np.float32) - 0.03
    return {"inputs": (255 * image.clip(0, 1)).astype(np.uint8), "targets": targets}


def balls(
    rng: np.random.Generator, shape: tuple[int, ...], channels: int, classes: int, spacing: Sequence[float] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Draws discs or spheres that press against each other, darker at their rims, and their mask of objects."""
    steps = np.array(spacing or [1] * len(shape), float)
    grid = np.meshgrid(*(np.arange(n) * step for n, step in zip(shape, steps, strict=True)), indexing="ij", sparse=True)
    mask, nearest = np.zeros(shape, np.int32), np.ones(shape)
    centres: list[np.ndarray] = []
    extent = steps * shape
    for centre in rng.uniform(0, extent, (2 + int(np.prod(extent / 14)), len(shape))):
        if all(np.linalg.norm(centre - other) > 9 for other in centres):
            centres.append(centre)
            reach = np.sqrt(sum((axis - at) ** 2 for axis, at in zip(grid, centre, strict=True))) / rng.uniform(5, 7)
            mask[reach < nearest] = len(centres) << 8 | rng.integers(1, classes)
            nearest = np.minimum(nearest, reach)
    tint = 1 - 0.6 * (np.arange(channels) == (mask[..., None] & 255) - 2)
    image = np.where(mask > 0, 0.9 - 0.45 * nearest**2, 0.1)[..., None] * tint + rng.normal(0, 0.04, (*shape, channels))
    return (255 * image.clip(0, 1)).astype(np.uint8), mask


def in_splits(
    make: Callable[[np.random.Generator, int, np.random.Generator | None], Batch],
    sizes: dict[str, int] = SIZES,
    classes: int = 0,
    kind: type[Computed] = Generated,
) -> tuple[Computed, Computed, Computed]:
    """Makes train, valid and test examples, which take the `classes` in turn if there are any.

    `make` gets a generator that is the same in every run, the example's index, and the generator of a training step.
    """

    def split(number: int, name: str) -> Computed:
        names = [f"fake/{name}/{index}" for index in range(sizes[name])]
        labels = np.arange(len(names), dtype=np.int32) % classes if classes else None
        return kind(lambda index, rng: make(np.random.default_rng([number, index]), index, rng), names, labels)

    return split(0, "train"), split(1, "valid"), split(2, "test")
