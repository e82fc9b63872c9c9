"""From k-space to what the network sees, as fastMRI defines it (Zbontar et al., arXiv 1811.08839)."""

import itertools
import math
from typing import Literal

import numpy as np

from kireji.data.examples import Batch

CLIP = 6.0


def column_mask(
    rng: np.random.Generator,
    width: int,
    acceleration: float,
    centre_fraction: float,
    pattern: Literal["random", "equispaced"],
) -> np.ndarray:
    """Keeps the centre columns, and enough of the others to keep 1 / `acceleration` in all."""
    centre = round(width * centre_fraction)
    density = (width / acceleration - centre) / max(width - centre, 1)
    mask = np.zeros(width, bool)
    if pattern == "random":
        mask = rng.random(width) < density
    elif density > 0:
        mask[np.arange(rng.integers(round(1 / density)), width - 0.5, 1 / density).round().astype(int)] = True
    start = (width - centre + 1) // 2
    mask[start : start + centre] = True
    return mask


def magnitude(kspace: np.ndarray) -> np.ndarray:
    """Takes the centred, orthonormal inverse FFT of the last two axes, and the root sum of squares over coils."""
    from scipy import fft

    coils = np.abs(fft.ifft2(fft.ifftshift(kspace.reshape(-1, *kspace.shape[-2:]), (1, 2)), norm="ortho"))
    return fft.fftshift(np.sqrt(np.square(coils, dtype=np.float64).sum(0))).astype(np.float32)


def centre_crop(image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Crops the last two axes to at most `shape`."""
    (top, height), (left, width) = ((max(n - s, 0) // 2, s) for n, s in zip(image.shape[-2:], shape, strict=True))
    return image[..., top : top + height, left : left + width]


def pad(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Centres a narrow scan in zeros, and adds the channel axis. `centre_crop` undoes it."""
    return np.pad(image, [((s - n) // 2, (s - n + 1) // 2) for n, s in zip(image.shape, size, strict=True)])[..., None]


def standardize(image: np.ndarray, size: tuple[int, ...]) -> tuple[np.ndarray, float, float]:
    """Returns the network's input, and the mean and std that undo it. An empty slice has a std of 0."""
    mean, std = float(image.mean(dtype=np.float64)), float(image.std(dtype=np.float64, ddof=1))
    return pad(np.clip((image - mean) / (std or 1), -CLIP, CLIP), size), mean, std


class Tiles:
    """Slices as the network's inputs. One that is larger than `size` becomes overlapping tiles."""

    def __init__(self, slices: np.ndarray, size: tuple[int, ...]) -> None:
        self._shape = slices.shape
        self._boxes = list(itertools.product(*map(_spans, slices.shape[1:], size)))
        tiles = [standardize(image[box], size) for image in slices for box in self._boxes]
        self.inputs, self._means, self._stds = map(np.array, zip(*tiles, strict=True))

    def joined(self, outputs: np.ndarray) -> np.ndarray:
        """Joins the outputs for `inputs` into slices in their own units. A tile counts least at its edges."""
        total, weights = np.zeros(self._shape), np.zeros(self._shape)
        places = itertools.product(range(len(total)), self._boxes)
        for (number, box), output, mean, std in zip(places, outputs, self._means, self._stds, strict=True):
            shape = total[number][box].shape
            weight = np.outer(*(np.bartlett(side + 2)[1:-1] for side in shape))
            total[number][box] += weight * (centre_crop(output[..., 0], shape) * std + mean)
            weights[number][box] += weight
        return (total / weights).astype(np.float32)


def _spans(length: int, side: int) -> list[slice]:
    """Covers `length` with spans of `side` that overlap by at least a quarter."""
    room = max(length - side, 0)
    starts = np.linspace(0, room, math.ceil(room / (0.75 * side)) + 1).round().astype(int)
    return [slice(start, start + side) for start in starts.tolist()]


def example(zero_filled: np.ndarray, target: np.ndarray, peak: float, size: tuple[int, ...]) -> Batch:
    """Makes a slice for training or scoring. Images are in units of `peak`, the volume's maximum.

    `outputs * std + mean` is in those units too, so that float32 never squares k-space's tiny values.
    """
    zero_filled, target = zero_filled / (peak or 1), target.astype(np.float32) / (peak or 1)
    inputs, mean, std = standardize(zero_filled, size)
    return {
        "inputs": inputs,
        "targets": pad(target, size),
        "zero_filled": pad(zero_filled, size),
        "inside": pad(np.ones(target.shape, bool), size),
        "mean": np.full((1, 1, 1), mean, np.float32),
        "std": np.full((1, 1, 1), std, np.float32),
    }
