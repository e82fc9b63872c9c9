"""Sliding-window inference with Gaussian blending, for any rank."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np


def _starts(size: int, window: int, overlap: float) -> list[int]:
    count = math.ceil((size - window) / max(window * (1 - overlap), 1)) + 1
    return np.linspace(0, size - window, count).round().astype(int).tolist()


def window_weight(window: tuple[int, ...]) -> np.ndarray:
    """A window knows least about its edges, so they count least: σ is an eighth of its side."""
    bells = [np.exp(-0.5 * ((np.arange(w) - (w - 1) / 2) / (w / 8)) ** 2).astype(np.float32) for w in window]
    return functools.reduce(np.multiply.outer, bells)[..., None]


def sliding_window(
    forward: Callable[[np.ndarray], np.ndarray], x: np.ndarray, window: tuple[int, ...], overlap: float = 0.5
) -> Iterator[np.ndarray]:
    """The blended outputs for `[*space, channels]`, as successive slabs along the first axis.

    The device holds one window at a time, and the host one window's thickness of outputs.
    An input smaller than the window is centred in zeros, as training patches are.
    """
    shape = x.shape[:-1]
    margins = [(max(w - n, 0) // 2, (max(w - n, 0) + 1) // 2) for n, w in zip(shape, window, strict=True)]
    x = np.pad(x, [*margins, (0, 0)]) if np.any(margins) else x
    inside = tuple(slice(before, before + n) for (before, _), n in zip(margins, shape, strict=True))
    weight = window_weight(window)
    tops, *others = (_starts(n, w, overlap) for n, w in zip(x.shape, window, strict=False))
    total, weights = None, np.zeros((window[0], *x.shape[1:-1], 1), np.float32)
    for top, next_top in zip(tops, [*tops[1:], len(x)], strict=True):
        for corner in itertools.product(*others):
            box = (slice(None), *(slice(at, at + w) for at, w in zip(corner, window[1:], strict=True)))
            outputs = forward(x[top : top + window[0]][box][None])[0]
            if total is None:
                total = np.zeros((*weights.shape[:-1], outputs.shape[-1]), np.float32)
            total[box] += weight * outputs
            weights[box] += weight
        assert total is not None
        done = next_top - top  # No later window reaches these rows.
        yield (total[:done] / weights[:done])[inside]
        for sums in (total, weights):
            sums[:-done] = sums[done:]
            sums[-done:] = 0
