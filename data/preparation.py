"""How a source turns a decoded file into the network's input, as plain values that an export can repeat."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AsGiven:
    """Nothing is done: the inputs go to the network as they are."""

    in_python: bool = False
    """Whether the source does prepare them, but in code that an export cannot hold."""
    scale: float = 1.0
    """The one exception: an image is resized by this factor before windows are cut from it."""


@dataclass(frozen=True)
class Resized:
    """A central crop of pixels, resized to the network's size."""

    centre_crop: float | None = None
    antialias: bool = True


@dataclass(frozen=True)
class Standardized:
    """Each channel of a volume is windowed to [−1, 1], or with no window, z-scored over its non-zero voxels."""

    windows: tuple[tuple[float, float] | None, ...]


@dataclass(frozen=True)
class Slices:
    """Magnitude slices are cropped, standardised and clipped, and the outputs are brought back to their units."""

    clip: float


@dataclass(frozen=True)
class FromValues:
    """An image file's own values become pixels: bands are chosen, and deep values are windowed."""

    bands: tuple[int, ...]
    """Counted from 1. With none, the values are grey or colour."""
    file_bands: int | None
    """How many bands the values have, where that is fixed."""
    window: tuple[float, ...]
    """LOW, HIGH for all bands or for each. With none, the values are bytes."""
    bits: int
    then: "Preparation"
    """What is done to the pixels."""


Preparation = AsGiven | Resized | Standardized | Slices | FromValues
