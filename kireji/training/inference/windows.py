"""Sliding-window inference with Gaussian blending, for any rank.

The host cuts windows, and the device blends their outputs into a slab that is one window thick.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kireji.training.hardware.devices import Devices

_SMALL_SLAB = 2**24
"""Values. Up to this size, a slab's sides are rounded up, so that cases of many sizes share compiled programs."""


_CPU_BATCH, _ACCELERATOR_BATCH = (2**16, 4), (2**21, 32)
"""The most pixels or voxels, and the most windows, in one device's batch. A CPU gains nothing beyond its caches."""

Observer = Callable[[np.ndarray], None]
"""Takes `[*space, classes]` on the network's grid, as successive slabs along the first axis."""
WindowOutputs = tuple[jax.Array, int]
"""One window's outputs: a batch on the device, and the row in it."""


@dataclass(frozen=True)
class BatchedForward:
    """Runs a network with its weights, as `Task.infer` gets it. Windows go in batches over this host's devices."""

    run: Callable[[Any], jax.Array]
    devices: Devices
    observe: Observer | None = None
    """It is to be given a dense prediction's logits."""

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Computes the outputs for a batch of inputs as the source gives them."""
        return np.asarray(self.run(inputs))

    def rows(self, windows: Sequence[np.ndarray]) -> Iterator[WindowOutputs]:
        """Yields each window's outputs, in order, on the first device."""
        first = self.devices.local[0]
        positions, most = _CPU_BATCH if first.platform == "cpu" else _ACCELERATOR_BATCH
        # The size ignores the number of windows, so that one compiled network serves inputs of every size.
        size = min(max(positions // math.prod(windows[0].shape[:-1]), 1), most) * len(self.devices.local)
        under_way = []
        for start in range(0, len(windows), size):
            real = windows[start : start + size]
            batch = np.stack([*real, *[real[-1]] * (size - len(real))])
            outputs = jax.device_put(self.run(self.devices.spread(batch)), first)
            under_way.append(outputs)
            if len(under_way) > self.devices.lag:
                under_way.pop(0).block_until_ready()
            yield from zip(itertools.repeat(outputs), range(len(real)))


def outputs_of(forward: Callable[[np.ndarray], Any], windows: Sequence[np.ndarray]) -> Iterator[WindowOutputs]:
    """Yields each window's outputs. A plain function, such as a task's own wrapper, gets one window at a time."""
    if isinstance(forward, BatchedForward):
        return forward.rows(windows)
    return ((jnp.asarray(forward(window[None])), 0) for window in windows)


class _Span(NamedTuple):
    """A window's place along one axis."""

    start: int
    shares: np.ndarray
    """Its share of each position. Over the windows that cover a position, these sum to 1."""


def _starts(size: int, window: int, overlap: float) -> list[int]:
    count = math.ceil((size - window) / max(window * (1 - overlap), 1)) + 1
    return np.linspace(0, size - window, count).round().astype(int).tolist()


def _gaussian(side: int) -> np.ndarray:
    """Returns Gaussian weights along a window's side, with σ an eighth of it, since edges have the least context."""
    return np.exp(-0.5 * ((np.arange(side) - (side - 1) / 2) / (side / 8)) ** 2).astype(np.float32)


def window_weight(window: tuple[int, ...]) -> np.ndarray:
    return functools.reduce(np.multiply.outer, map(_gaussian, window))[..., None]


def _spans(size: int, side: int, overlap: float) -> list[_Span]:
    """Places the windows along one axis. Their weight is a product over axes, so each is normalised by itself."""
    starts, weights = _starts(size, side, overlap), _gaussian(side)
    total = np.zeros(size, np.float32)
    for start in starts:
        total[start : start + side] += weights
    return [_Span(start, weights / total[start : start + side]) for start in starts]


def sliding_window(
    forward: Callable[[np.ndarray], Any],
    x: np.ndarray,
    window: tuple[int, ...],
    overlap: float = 0.5,
    decide: Callable[[jax.Array], jax.Array] | None = None,
) -> Iterator[np.ndarray]:
    """Yields the blended outputs for `[*space, channels]`, as successive slabs along the first axis.

    `decide` runs on the device and may only change the last axis, as an argmax does. Less then travels to the host.
    An input smaller than the window is centred in zeros, as training patches are.
    """
    x, inside = _centred(x, window)
    axes = [_spans(size, side, overlap) for size, side in zip(x.shape[:-1], window, strict=True)]
    windows = [x[_box(place)] for place in itertools.product(*axes)]
    outputs = outputs_of(forward, windows)

    tops, *others = axes
    ends = [span.start for span in tops[1:]] + [len(x)]
    slab = None
    for top, end in zip(tops, ends, strict=True):
        for rest in itertools.product(*others):
            batch, row = next(outputs)
            if slab is None:
                slab = _empty_slab((window[0], *x.shape[1:-1]), batch)
            corner = np.array([span.start for span in (top, *rest)], np.int32)
            slab = _add(slab, batch, row, corner, [span.shares for span in (top, *rest)])
        finished = np.arange(top.start, end) % window[0]  # No later window reaches these rows.
        slab, values = _take(slab, np.isin(np.arange(window[0]), finished), decide)
        yield np.asarray(values)[finished][inside]


def _centred(x: np.ndarray, window: tuple[int, ...]) -> tuple[np.ndarray, tuple[slice, ...]]:
    """Pads `x` to the window's size, and says where it lies in the result."""
    shape = x.shape[:-1]
    missing = [max(side - size, 0) for size, side in zip(shape, window, strict=True)]
    if any(missing):
        x = np.pad(x, [*((n // 2, n - n // 2) for n in missing), (0, 0)])
    return x, tuple(slice(n // 2, n // 2 + size) for n, size in zip(missing, shape, strict=True))


def _box(place: tuple[_Span, ...]) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.start + len(span.shares)) for span in place)


def _empty_slab(shape: tuple[int, ...], outputs: jax.Array) -> jax.Array:
    """Makes the ring buffer for the rows that windows can still reach: row `i` lies at `i % len(slab)`."""
    thickness, *sides = shape
    channels = outputs.shape[-1]
    rounded = [1 << (side - 1).bit_length() for side in sides]
    if thickness * math.prod(rounded) * channels <= _SMALL_SLAB:
        return jax.device_put(np.zeros((thickness, *rounded, channels), np.float32), outputs.sharding)
    return jnp.zeros((*shape, channels), jnp.float32, device=outputs.sharding)


@functools.partial(jax.jit, donate_argnums=0)
def _add(slab: jax.Array, batch: jax.Array, row: int, corner: jax.Array, shares: list[jax.Array]) -> jax.Array:
    weight = functools.reduce(jnp.multiply, jnp.meshgrid(*shares, indexing="ij", sparse=True))[..., None]
    weighted = jnp.roll(weight * batch[row], corner[0], axis=0)
    at = (0, *corner[1:], 0)
    return jax.lax.dynamic_update_slice(slab, jax.lax.dynamic_slice(slab, at, weighted.shape) + weighted, at)


@functools.partial(jax.jit, donate_argnums=0, static_argnums=2)
def _take(slab: jax.Array, finished: jax.Array, decide: Callable | None) -> tuple[jax.Array, jax.Array]:
    """Returns the slab with its finished rows cleared, and what it held."""
    cleared = jnp.where(finished.reshape(-1, *[1] * (slab.ndim - 1)), 0, slab)
    return cleared, decide(slab) if decide else slab
