"""Chooses the values that are black and white in a dataset's deep images."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from kireji.common.console import log
from kireji.data.folders.pixels.survey import Spread

Window = tuple[float, ...]
"""LOW, HIGH for all bands, or such a pair for each."""
Spreads = Mapping[Path, Sequence[Spread]]
"""For each deep image, the spread of each band that is used."""

_FULL_SCALES = (1, 255, 4095, 65535)
_STRETCHED = 4  # Lone pixels are clipped if they would widen the window this many times.
_FAINT = 16  # Values are too faint if they fill less than one part in this many of their window.


def infer(spreads: Spreads) -> Window:
    """A window that holds all the values. Bands get one each if a shared one would leave some too faint."""
    ranges = [_range(band) for band in zip(*spreads.values(), strict=True)]
    known = [found for found in ranges if found]
    if not known:
        return (0.0, 1.0)
    shared = min(low for low, _ in known), max(high for _, high in known)
    if any(0 < (high - low) * _FAINT < shared[1] - shared[0] for low, high in known):
        return tuple(end for found in ranges for end in _tidy(*(found or shared)))
    return _tidy(*shared)


def has_many_levels(window: Window, fractional: bool) -> bool:
    """Whether 8 bits would merge values that differ."""
    return fractional or any(high - low > 255 for low, high in pairs(window))


def pairs(window: Window) -> list[tuple[float, float]]:
    return list(zip(window[::2], window[1::2], strict=True))


def spelled(window: Window) -> str:
    """As the flag takes it."""
    return ",".join(f"{end:.12g}" for end in window)


def report_fit(window: Window, spreads: Spreads) -> None:
    """Says which images the window clips, and warns if it leaves most of them faint."""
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
        log.warning("Most images lie outside --data.window. --data.window=%s would hold them.", spelled(infer(spreads)))
        return
    usual = np.percentile(usual_low[known], 10), np.percentile(usual_high[known], 90)
    if len(window) == 2 and 0 < (usual[1] - usual[0]) * _FAINT < window[1] - window[0]:
        widest = list(spreads)[np.nanargmax(np.fmax.reduce(np.fmax(high - usual[1], usual[0] - low), axis=1))]
        log.warning(
            "Most values fill only %.2g%% of the window, so the images are faint; the furthest values are in %s. "
            "If those do not matter, --data.window=%s gives more contrast.",
            *(100 * (usual[1] - usual[0]) / (window[1] - window[0]), widest, spelled(_rounded(*usual))),
        )


def _range(band: Sequence[Spread]) -> tuple[float, float] | None:
    """The lowest and highest value of one band in all the images."""
    known = [spread for spread in band if not math.isnan(spread.low)]
    if not known:
        return None
    low, high = min(spread.low for spread in known), max(spread.high for spread in known)
    joined = min(spread.joined_low for spread in known), max(spread.joined_high for spread in known)
    return joined if 0 < (joined[1] - joined[0]) * _STRETCHED < high - low else (low, high)


def _tidy(low: float, high: float) -> tuple[float, float]:
    """A usual full scale if the values fill half of it, or else their own range."""
    for top in _FULL_SCALES:
        if low >= 0 and high <= top and high - low >= top / 2:
            return 0.0, float(top)
    return _rounded(low, high if high > low else low + max(abs(low), 1))


def _rounded(low: float, high: float) -> tuple[float, float]:
    """Widened to the third significant digit of their distance."""
    digits = 2 - math.floor(math.log10(high - low))
    scale = 10.0**digits
    return round(math.floor(low * scale) / scale, digits), round(math.ceil(high * scale) / scale, digits)
