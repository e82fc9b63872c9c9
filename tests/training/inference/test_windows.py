import itertools
import math

import jax
import numpy as np
import pytest

from kireji.training.hardware.devices import Devices
from kireji.training.inference import windows
from kireji.training.inference.windows import BatchedForward


def by_its_window(batch):
    """Depends on where the window lies, so that blending matters."""
    return batch * batch.mean(tuple(range(1, batch.ndim)), keepdims=True)


def plainly_blended(x, window):
    total, weights = np.zeros(x.shape), np.zeros(x.shape)
    grid = np.indices(window)
    weight = np.exp(-0.5 * sum(((at - (n - 1) / 2) / (n / 8)) ** 2 for at, n in zip(grid, window, strict=True)))
    starts = [
        np.linspace(0, size - n, math.ceil((size - n) / max(n / 2, 1)) + 1).round().astype(int)
        for size, n in zip(x.shape[:-1], window, strict=True)
    ]
    for corner in itertools.product(*starts):
        box = tuple(slice(at, at + n) for at, n in zip(corner, window, strict=True))
        total[box] += weight[..., None] * by_its_window(x[box][None])[0]
        weights[box] += weight[..., None]
    return total / weights


@pytest.mark.parametrize(
    ("shape", "window", "devices", "small_slab"),
    [((37, 50), (16, 8), 1, 2**24), ((20, 25, 5), (8, 8, 1), None, 2**24), ((5, 19, 9), (1, 8, 8), None, 0)],
)
def test_batches_of_windows_blend_as_a_plain_loop_does(shape, window, devices, small_slab, monkeypatch):
    monkeypatch.setattr(windows, "_SMALL_SLAB", small_slab)
    x = np.random.default_rng(0).normal(size=(*shape, 3)).astype(np.float32)
    seen, compiled = set(), jax.jit(by_its_window)

    def run(batch):
        seen.add((len(batch), len(batch.devices())))
        return compiled(batch)

    blended = np.concatenate(list(windows.sliding_window(BatchedForward(run, Devices(devices)), x, window)))
    np.testing.assert_allclose(blended, plainly_blended(x, window), atol=1e-6)
    ((rows, used),) = seen
    assert rows > 1
    assert used == (devices or jax.local_device_count())


def test_inputs_of_any_size_share_one_compiled_network():
    shapes = set()

    def run(batch):
        shapes.add(batch.shape)
        return batch

    for side in (5, 8, 13, 60):
        list(windows.sliding_window(BatchedForward(run, Devices(1)), np.ones((side, 9, 1), np.float32), (8, 8)))
    assert len(shapes) == 1
