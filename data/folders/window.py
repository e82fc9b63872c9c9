"""Chooses the values that are black and white in a dataset's deep images."""

import math
from collections.abc import Sequence

import numpy as np

from data.folders.survey import Look

_FULL_SCALES = (1, 255, 4095, 65535)
_STRETCHED = 4  # Lone pixels are clipped if they would widen the window this many times.
_FAINT = 16  # Bands get a window each if one of them would fill less than one part in this many of a shared one.


def infer(looks: Sequence[Look], bands: Sequence[int]) -> tuple[float, ...]:
    """LOW, HIGH for all of `bands`, which count from 1, or a pair for each where their scales are far apart."""
    ranges = [_band_range(looks, band) for band in bands]
    known = [found for found in ranges if found]
    if not known:
        return (0.0, 1.0)
    low, high = min(low for low, _ in known), max(high for _, high in known)
    if any(0 < (top - bottom) * _FAINT < high - low for bottom, top in known):
        return tuple(value for found in ranges for value in _tidy(*(found or (low, high))))
    return _tidy(low, high)


def ranges_of(looks: Sequence[Look], band: int) -> np.ndarray:
    """`[images, 4]`: `Look.ranges` of one band, NaN where it holds no data. A grey image serves for every colour."""
    rows = [look.ranges[0 if look.bands == 1 and band > len(look.ranges) - look.alpha else band - 1] for look in looks]
    return np.array([row or [np.nan] * 4 for row in rows], np.float64).reshape(-1, 4)


def _band_range(looks: Sequence[Look], band: int) -> tuple[float, float] | None:
    rows = ranges_of(looks, band)
    if np.isnan(rows).all():
        return None
    low, _, shared_low, _ = np.nanmin(rows, axis=0).tolist()
    _, high, _, shared_high = np.nanmax(rows, axis=0).tolist()
    if 0 < (shared_high - shared_low) * _STRETCHED < high - low:
        return shared_low, shared_high
    return low, high


def _tidy(low: float, high: float) -> tuple[float, float]:
    """A usual full scale if the values fill half of it, or else their own range, widened to round numbers."""
    for top in _FULL_SCALES:
        if low >= 0 and high <= top and high - low >= top / 2:
            return 0.0, float(top)
    if low == high:
        return low, low + max(abs(low), 1.0)
    digits = 2 - math.floor(math.log10(high - low))
    step = 10.0**-digits
    return round(math.floor(low / step) * step, digits), round(math.ceil(high / step) * step, digits)
