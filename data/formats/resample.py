"""Resizes and crops arrays of any rank, pixels and masks, on the host."""

from collections.abc import Iterable

import numpy as np
import scipy
from PIL import Image


def resample(array: np.ndarray, shape: tuple[int, ...], antialias: bool = False) -> np.ndarray:
    """Resizes the leading axes to `shape`, in float32. The outer edges stay where they are.

    With `antialias`, an axis that shrinks is first averaged over about one new step.
    """
    array = np.asarray(array, np.float32)
    for axis in np.argsort(np.divide(shape, array.shape[: len(shape)])):  # Shrinking first keeps the copies small.
        old, new = array.shape[axis], shape[axis]
        if antialias and old >= 2 * new:
            array = scipy.ndimage.uniform_filter1d(array, old // new | 1, axis)
        if old != new:
            array = interpolate(array, positions(old, new), axis)
    return array


def positions(old: int, new: int) -> np.ndarray:
    """Returns where the centres of `new` cells lie among `old` ones that span the same length."""
    return ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)


def interpolate(array: np.ndarray, at: np.ndarray, axis: int) -> np.ndarray:
    low, array = array.take(at.astype(int), axis), array.take(np.ceil(at).astype(int), axis)
    array -= low
    array *= (at % 1).astype(np.float32).reshape(-1, *[1] * (array.ndim - axis - 1))
    array += low
    return array


def best_class(scores: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Returns the class with the highest score after resizing. Only one class is at full size at a time."""
    labels, best = np.zeros(shape, np.uint8), np.full(shape, -np.inf, np.float32)
    for label, score in enumerate(scores):
        score = resample(score, shape)
        labels[score > best] = label
        np.maximum(best, score, out=best)
    return labels


def resize(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Resizes bilinearly with antialiasing. It rounds once, at the end, so it equals TensorFlow's resize."""
    if image.shape[:2] == tuple(size):
        return image
    planes = (Image.fromarray(image[..., c].astype(np.float32)) for c in range(image.shape[-1]))
    resized = [np.asarray(plane.resize((size[1], size[0]), Image.Resampling.BILINEAR)) for plane in planes]
    return np.rint(np.stack(resized, axis=-1)).astype(np.uint16 if image.dtype == np.uint16 else np.uint8)


def resize_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resizes by nearest neighbour in any rank, since interpolating would invent classes."""
    for axis, (old, new) in enumerate(zip(mask.shape, shape, strict=True)):
        if old != new:
            mask = mask.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
    return mask


def centre_box(height: int, width: int, fraction: float | None) -> tuple[int, int, int, int]:
    """Returns the top, left, height and width of the central square with `fraction` of the short side."""
    if fraction is None:
        return 0, 0, height, width
    side = max(min(height, width) * round(fraction * 1000) // 1000, 1)
    return (height - side) // 2, (width - side) // 2, side, side
