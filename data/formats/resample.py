"""Linear resampling of large arrays of any rank, an axis at a time."""

from collections.abc import Iterable

import numpy as np
from scipy import ndimage


def resample(array: np.ndarray, shape: tuple[int, ...], antialias: bool = False) -> np.ndarray:
    """Resizes the leading axes to `shape`, in float32. The outer edges stay where they are.

    With `antialias`, an axis that shrinks is first averaged over about one new step.
    """
    array = np.asarray(array, np.float32)
    for axis in np.argsort(np.divide(shape, array.shape[: len(shape)])):  # Shrinking first keeps the copies small.
        old, new = array.shape[axis], shape[axis]
        if antialias and old >= 2 * new:
            array = ndimage.uniform_filter1d(array, old // new | 1, axis)
        if old != new:
            at = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
            share = (at % 1).astype(np.float32).reshape(-1, *[1] * (array.ndim - axis - 1))
            low, array = array.take(at.astype(int), axis), array.take(np.ceil(at).astype(int), axis)
            array -= low
            array *= share
            array += low
    return array


def best_class(scores: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The class with the highest score after resizing. Only one class is at full size at a time."""
    labels, best = np.zeros(shape, np.uint8), np.full(shape, -np.inf, np.float32)
    for label, score in enumerate(scores):
        score = resample(score, shape)
        labels[score > best] = label
        np.maximum(best, score, out=best)
    return labels
