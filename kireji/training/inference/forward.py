"""A network with its weights, as `Task.infer` gets it. It runs windows in batches, over this host's devices."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kireji.training.hardware.devices import Devices

_CPU_POSITIONS, _ACCELERATOR_POSITIONS = 2**16, 2**21
"""The pixels or voxels in one device's batch. A CPU gains nothing from more than its caches hold."""
_MOST_PADDING = 1 / 8

Row = tuple[jax.Array, int]
"""One window's outputs: a batch on the device, and the row in it."""


@dataclass(frozen=True)
class Forward:
    run: Callable[[Any], jax.Array]
    devices: Devices

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """From a batch of inputs as the source gives them to its outputs."""
        return np.asarray(self.run(inputs))

    def rows(self, windows: Sequence[np.ndarray]) -> Iterator[Row]:
        """Each window's outputs, in order, on the first device."""
        first = self.devices.local[0]
        most = _CPU_POSITIONS if first.platform == "cpu" else _ACCELERATOR_POSITIONS
        size = batch_size(len(windows), most // math.prod(windows[0].shape[:-1]), len(self.devices.local))
        under_way = []
        for start in range(0, len(windows), size):
            real = windows[start : start + size]
            batch = np.stack([*real, *[real[-1]] * (size - len(real))])
            outputs = jax.device_put(self.run(self.devices.spread(batch)), first)
            under_way.append(outputs)
            if len(under_way) > self.devices.lag:
                under_way.pop(0).block_until_ready()
            yield from zip(itertools.repeat(outputs), range(len(real)))


def batch_size(windows: int, fitting: int, devices: int) -> int:
    """The largest batch that fits and wastes little on padding. The sizes lie far apart, since each is compiled."""
    each_device = math.ceil(windows / devices)
    size = 1 << (max(fitting, 1).bit_length() - 1)
    while -each_device % size > _MOST_PADDING * each_device:
        size = max(size // 4, 1)
    return size * devices


def outputs_of(forward: Callable[[np.ndarray], Any], windows: Sequence[np.ndarray]) -> Iterator[Row]:
    """Any other function, such as a task's own wrapper around a `Forward`, gets one window at a time."""
    if isinstance(forward, Forward):
        return forward.rows(windows)
    return ((jnp.asarray(forward(window[None])), 0) for window in windows)
