"""Chooses the values that are black and white in a dataset's deep images."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kireji.common.console import log
from kireji.data.folders.readers import usual
from kireji.data.folders.readers.base import FileKeys
from kireji.data.formats.images import Raster

# These mark gaps by custom, with no tag to say so. Where one is a real value, so are its neighbours.
_FILL_VALUES = (-(2**31), -99999, -32768, -32767, -9999, 32767, 65535, 2**31 - 1, 2**32 - 1)
_HUGE = 1e30
_SAMPLED = 65_536


class Spread(NamedTuple):
    """The values of one band of one image, without no-data and fill values. All are NaN if it has no others."""

    low: float
    high: float
    joined_low: float
    joined_high: float
    """The same without lone pixels, which are more extreme than all four of their neighbours."""
    usual_low: float
    usual_high: float
    """The percentiles 1 and 99, without zeros."""


Window = tuple[float, ...]
"""LOW, HIGH for all bands, or such a pair for each."""
Spreads = Mapping[Path, Sequence[Spread]]
"""For each deep image, the spread of each band that is used."""

_FULL_SCALES = (1, 255, 4095, 65535)
_STRETCHED = 4  # Lone pixels are clipped if they would widen the window this many times.
_FAINT = 16  # Values are too faint if they fill less than one part in this many of their window.


def measure(raster: Raster) -> dict[str, Any]:
    """Returns a deep image's type, the `Spread` of each band, and whether it has fractions or gaps."""
    spreads, fractional, gaps = [], False, False
    for plane in _planes(raster):
        spreads.append(_spread(plane))
        fractional |= bool((plane > np.floor(plane)).any())
        gaps |= bool(np.isnan(plane).any())
    return {"dtype": raster.values.dtype.name, "spreads": spreads, "fractional": fractional, "gaps": gaps}


def levels(raster: Raster) -> list[list[float]]:
    return [usual.levels(plane) for plane in _planes(raster, math.ceil(math.sqrt(math.prod(raster.shape) / 2**18)))]


def _planes(raster: Raster, step: int = 1) -> Iterator[np.ndarray]:
    """Yields each band as floats, with NaN for no-data and fill values."""
    raster = replace(raster, values=raster.values[::step, ::step])
    missing = raster.missing
    for band in range(raster.values.shape[-1]):
        plane = raster.values[..., band].astype(np.result_type(raster.values.dtype, np.float32))
        plane[missing[..., band] | np.isin(plane, _FILL_VALUES) | (np.abs(plane) > _HUGE)] = np.nan
        yield plane


def infer(spreads: Spreads) -> Window:
    """Returns a window that holds all the values. Bands get one each if a shared one would leave some too faint."""
    ranges = [_range(band) for band in zip(*spreads.values(), strict=True)]
    known = [found for found in ranges if found]
    if not known:
        return (0.0, 1.0)
    shared = min(low for low, _ in known), max(high for _, high in known)
    if any(0 < (high - low) * _FAINT < shared[1] - shared[0] for low, high in known):
        return tuple(end for found in ranges for end in _tidy(*(found or shared)))
    return _tidy(*shared)


def has_many_levels(window: Window, fractional: bool) -> bool:
    """Tells whether 8 bits would merge values that differ."""
    return fractional or any(high - low > 255 for low, high in pairs(window))


def pairs(window: Window) -> list[tuple[float, float]]:
    return list(zip(window[::2], window[1::2], strict=True))


def spelled(window: Window) -> str:
    """Writes a window as its flag takes it."""
    return ",".join(f"{end:.12g}" for end in window)


def report_fit(window: Window, spreads: Spreads, keys: FileKeys) -> None:
    """Says which images the window clips. Refuses one that misses most of them, and warns if most are faint."""
    table = np.array(list(spreads.values()))  # [images, bands, fields]
    low, high, _, _, usual_low, usual_high = np.moveaxis(table, -1, 0)
    black, white = np.array(pairs(window)).T
    clipped = ((low < black) | (high > white)).any(1)
    if clipped.any():
        example = list(spreads)[clipped.argmax()]
        log.info("            %d images have values beyond it, which are clipped, such as %s", clipped.sum(), example)
    if not (known := ~np.isnan(usual_low)).any():
        return
    if (known & (usual_low < white) & (usual_high > black)).sum() < known.sum() / 2 and clipped.mean() > 0.5:
        advice = f"Most images lie outside --data.window. --data.window={spelled(infer(spreads))} would hold them."
        keys.doubt("window", advice, "If that is meant")
        return
    bulk = np.percentile(usual_low[known], 10), np.percentile(usual_high[known], 90)
    if len(window) == 2 and 0 < (bulk[1] - bulk[0]) * _FAINT < window[1] - window[0]:
        widest = list(spreads)[np.nanargmax(np.fmax.reduce(np.fmax(high - bulk[1], bulk[0] - low), axis=1))]
        log.warning(
            "Most values fill only %.2g%% of the window, so the images are faint; the furthest values are in %s. "
            "If those do not matter, --data.window=%s gives more contrast.",
            *(100 * (bulk[1] - bulk[0]) / (window[1] - window[0]), widest, spelled(_rounded(*bulk))),
        )


def _range(band: Sequence[Spread]) -> tuple[float, float] | None:
    """Returns the lowest and highest value of one band in all the images."""
    known = [spread for spread in band if not math.isnan(spread.low)]
    if not known:
        return None
    low, high = min(spread.low for spread in known), max(spread.high for spread in known)
    joined = min(spread.joined_low for spread in known), max(spread.joined_high for spread in known)
    return joined if 0 < (joined[1] - joined[0]) * _STRETCHED < high - low else (low, high)


def _tidy(low: float, high: float) -> tuple[float, float]:
    """Returns a usual full scale if the values fill half of it, or else their own range."""
    for top in _FULL_SCALES:
        if low >= 0 and high <= top and high - low >= top / 2:
            return 0.0, float(top)
    return _rounded(low, high if high > low else low + max(abs(low), 1))


def _rounded(low: float, high: float) -> tuple[float, float]:
    """Widens a range to the third significant digit of their distance."""
    digits = 2 - math.floor(math.log10(high - low))
    scale = 10.0**digits
    return round(math.floor(low * scale) / scale, digits), round(math.ceil(high * scale) / scale, digits)


def _spread(plane: np.ndarray) -> Spread:
    low, high = _lowest(plane), _highest(plane)
    neighbours = [(plane[1:], plane[:-1]), (plane[:, 1:], plane[:, :-1])]
    joined_low = _lowest([_lowest(np.maximum(*pair)) for pair in neighbours])
    joined_high = _highest([_highest(np.minimum(*pair)) for pair in neighbours])
    if not joined_low <= joined_high:  # Every pixel is lone.
        joined_low, joined_high = low, high

    step = math.ceil(math.sqrt(plane.size / _SAMPLED))
    sample = plane[::step, ::step]
    sample = sample[np.abs(sample) > 0]
    usual_low, usual_high = np.percentile(sample, [1, 99]).tolist() if sample.size else (low, high)
    return Spread(low, high, joined_low, joined_high, usual_low, usual_high)


def _lowest(values: Any) -> float:
    """Returns the minimum, which is NaN only if there is no other value."""
    return float(np.fmin.reduce(values, axis=None, initial=np.nan))


def _highest(values: Any) -> float:
    return float(np.fmax.reduce(values, axis=None, initial=np.nan))
