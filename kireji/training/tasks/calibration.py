"""Fits the temperature that divides the logits, from a sample of validation outputs (Guo et al., arXiv 1706.04599)."""

from typing import Any

import numpy as np
import scipy

from kireji.common.console import log

_TEMPERATURES = 2 ** (np.arange(-12, 13) / 6)
_BINS, _SAMPLED = 15, 2048
_FEWEST, _LEAST_GAIN = 100, 0.1
"""Fewer labels than this show only noise. The calibration error must fall by this share."""


def sampled(count: int) -> np.ndarray:
    """Returns the same random few of an example's positions at every call, in order."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, _SAMPLED), replace=False))


def sample_of(logits: Any, targets: Any) -> tuple[Any, Any]:
    """Returns `[examples, positions, classes]` and their labels, from a batch of logits on the targets' grid."""
    targets = targets.reshape(len(targets), -1)
    at = sampled(targets.shape[1])
    return logits.reshape(*targets.shape, -1)[:, at], targets[:, at]


class Sampler:
    """Observes a whole example's logits, slab by slab, and keeps those at a few positions."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._at, self._seen = shape, sampled(int(np.prod(shape))), 0
        self._logits: list[np.ndarray] = []

    def __call__(self, logits: np.ndarray) -> None:
        flat = logits.reshape(-1, logits.shape[-1])
        self._logits.append(flat[self._at[(self._at >= self._seen) & (self._at < self._seen + len(flat))] - self._seen])
        self._seen += len(flat)

    def sample(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Does `sample_of`, for targets of any size. Returns None if it did not see the logits once."""
        if self._seen != np.prod(self._shape):
            return None
        places = zip(np.unravel_index(self._at, self._shape), self._shape, targets.shape, strict=True)
        labels = targets[tuple((2 * at + 1) * new // (2 * old) for at, old, new in places)]
        return np.concatenate(self._logits)[None], labels[None]


def tally(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Sums for each temperature: the labels, their loss, the loss of all classes, and each bin's overconfidence."""
    counted = labels < logits.shape[-1]
    logits, labels = logits[counted].T.astype(np.float32, order="C"), labels[counted].astype(int)
    is_right, rows = logits.argmax(0) == labels, []
    for temperature in _TEMPERATURES.astype(np.float32):
        logs = scipy.special.log_softmax(logits / temperature, axis=0)
        confidence = np.nan_to_num(np.exp(logs.max(0)))
        gaps = np.bincount(np.ceil(confidence * _BINS).clip(1, _BINS).astype(int) - 1, confidence - is_right, _BINS)
        rows.append([len(labels), -logs[labels, np.arange(len(labels))].sum(), -logs.mean(0).sum(), *gaps])
    return np.array(rows, float)


def fitted(sums: np.ndarray) -> float | None:
    """Returns the temperature with the least loss, if it lowers the calibration error."""
    count, plain = sums[0, 0], len(_TEMPERATURES) // 2
    if count < _FEWEST or not np.isfinite(sums).all():
        return None
    smoothing = 1 / (count + 2)  # As in Platt scaling: a split with no mistake must not give certainty.
    best = int(((1 - smoothing) * sums[:, 1] + smoothing * sums[:, 2]).argmin())
    before, after = np.abs(sums[[plain, best], 3:]).sum(1) / count
    if after >= (1 - _LEAST_GAIN) * before:
        return None
    temperature = round(float(_TEMPERATURES[best]), 3)
    log.info(
        "A temperature of %g takes the validation calibration error from %.4f to %.4f.", temperature, before, after
    )
    return temperature
