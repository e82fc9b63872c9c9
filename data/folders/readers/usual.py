"""Records what the training inputs were like, and tells when a new file's values or size are far from that."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

_PERCENTILES = (0.1, 1, 50, 75, 99.9)
_SAMPLED = 2**18
_SHIFT, _SHRUNK = 0.3, 8
"""Values are unlike the run's if they are higher by this share of the window, or this many times lower."""

Levels = Sequence[Sequence[float]]
"""For each band, the `_PERCENTILES` of its values."""


def levels(values: np.ndarray) -> list[float]:
    """Measures one band, in which NaN is no data."""
    step = math.ceil((values.size / _SAMPLED) ** (1 / values.ndim))
    sample = values[(slice(None, None, step),) * values.ndim].astype(np.float32)
    sample = sample[~np.isnan(sample)]
    return np.percentile(sample, _PERCENTILES).tolist() if sample.size else [math.nan] * len(_PERCENTILES)


def coloured_share(values: np.ndarray) -> float:
    """Returns the share of an RGB image's pixels that are clearly not grey."""
    step = math.ceil(math.sqrt(math.prod(values.shape[:2]) / 2**14))
    sample = np.nan_to_num(np.moveaxis(values[::step, ::step, :3], -1, 0).astype(np.float32, order="C"))
    return float(np.mean(np.ptp(sample, axis=0) > 0.1 * np.abs(sample).max()))


def _features(found: np.ndarray, window: Sequence[float]) -> np.ndarray:
    """Returns the floor, median, upper quartile and contrast on a last axis, as shares of each band's window."""
    low, high = np.reshape(window, (-1, 2, 1)).swapaxes(0, 1)
    darkest, floor, median, upper, brightest = np.moveaxis(((found - low) / (high - low)).clip(0, 1), -1, 0)
    return np.stack([floor, median, upper, brightest - darkest], -1)


def values_of(files: Sequence[Levels], window: Sequence[float]) -> tuple[float, ...]:
    """Returns `data.usual_values`: for each band, the limit of each feature that the files stay within."""
    found = np.array(files, float)
    features = _features(found, window)
    features[..., 3] = np.where(found[..., 0] < found[..., -1], features[..., 3], np.nan)  # A blank has no contrast.
    signs = np.array([1, -1, 1, -1])
    highest = np.fmax.reduce(features * signs, axis=0, initial=-1)
    return tuple((signs * np.ceil(highest * 1e6) / 1e6 + 0).ravel().tolist())


def unlike_values(found: Levels, window: Sequence[float], usual: Sequence[float]) -> str | None:
    """Says how a file's values differ from the run's, if they do in half of its bands. A blank band never does."""
    raw = np.array(found, float)
    if 4 * len(raw) != len(usual):
        return None
    floor, _, upper, contrast = _features(raw, window).T
    most_floor, least_median, most_upper, least_contrast = np.reshape(usual, (-1, 4)).T
    low, high = np.reshape(window, (-1, 2)).T
    is_small = (np.abs(raw).max(1) <= 1.5) & (high - low > 16)
    causes = {
        "seem scaled to 1": is_small & (contrast < least_contrast / _SHRUNK),
        "lie outside its window": (contrast == 0) & (least_contrast > 0),
        "are far higher": (floor > most_floor + _SHIFT) | (upper == 1) & (most_upper < 1 - _SHIFT),
        "are far lower": ((raw[:, -1] - low) / (high - low)).clip(0) < least_median / _SHRUNK,
    }
    differing = np.array(list(causes.values())) & (raw[:, 0] < raw[:, -1])
    if 2 * differing.any(0).sum() < len(raw):
        return None
    cause = list(causes)[differing.any(1).argmax()]
    return f"its values, {np.nanmin(raw):.4g} to {np.nanmax(raw):.4g}, are unlike the run's: they {cause}"


def side(lengths: Sequence[float]) -> float:
    """Returns the side of a square or a cube of the same size."""
    return math.prod(lengths) ** (1 / len(lengths))


def span(all_lengths: Iterable[Sequence[float]]) -> tuple[float, ...]:
    """Returns the least and the greatest `side`, or nothing unless every file gives one."""
    sides = [side(lengths) if lengths else math.nan for lengths in all_lengths]
    return () if np.isnan(sides).any() else (float(f"{min(sides):.6g}"), float(f"{max(sides):.6g}"))


def is_within(value: float, ends: Sequence[float], factor: float) -> bool:
    return ends[0] / factor <= value <= ends[1] * factor
