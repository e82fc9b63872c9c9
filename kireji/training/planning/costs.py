"""What a run can spend, and what a network costs. Both are in FLOPs at the rate of a transformer."""

import math
import os
import time
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from kireji.models.layers import kernels
from kireji.models.mode import Mode
from kireji.training.hardware.devices import Devices

_FOR_QUALITY = 2e15
"""The work of a run without a budget, about four hours of two CPU cores."""
_CPU_SHARE, _ACCELERATOR_SHARE = 0.75, 0.25
"""Of a large matmul's rate, what a transformer of this size reaches. The second is an assumption."""
_BLOCK = 15e3
"""One block of a ViT-S, forward, for each pixel of its 16×16 patches."""
_CONVOLUTION_SHARE = 0.4
"""The share of that rate that narrow convolutions with their norms reach."""
_AUGMENTATION_AND_LOSS = 30e3
_BYTES_A_POSITION = 6e3


@dataclass(frozen=True)
class ComputeBudget:
    work: float
    """For the whole run, over all devices."""
    devices: int
    memory: float
    """The bytes of one device."""

    @property
    def positions_that_fit(self) -> int:
        """The pixels or voxels of one device's share of a batch."""
        return int(self.memory / 2 / _BYTES_A_POSITION)


@dataclass(frozen=True)
class CostModel:
    """The settings that decide what a network costs for each pixel or voxel."""

    rank: int
    stride: int
    features: int
    blocks: int = 0
    """Of a pretrained encoder. A small one on the stem costs next to nothing."""
    trained_blocks: int = 0

    @property
    def _convolutions(self) -> float:
        levels = 3.5 if self.rank == 2 else 2  # In 3-D each level costs half of the one before.
        return 4 * 3**self.rank * self.features**2 / self.stride**self.rank * levels / _CONVOLUTION_SHARE

    @property
    def scoring(self) -> float:
        return self._convolutions + _BLOCK * self.blocks

    @property
    def training(self) -> float:
        return self.scoring + 2 * (self._convolutions + _BLOCK * self.trained_blocks) + _AUGMENTATION_AND_LOSS


def measure(minutes: float | None, devices: Devices, bfloat16: bool) -> ComputeBudget:
    """Host 0 measures for all, so that they plan alike."""

    def on_lead() -> tuple[float, float]:
        device = devices.local[0]
        is_cpu = device.platform == "cpu"
        memory = (device.memory_stats() or {}).get("bytes_limit") or _host_memory() / len(devices.local)
        if not minutes:
            return _FOR_QUALITY, memory
        # A CPU's virtual devices share its cores.
        together = devices.host.total * _CPU_SHARE if is_cpu else devices.count * _ACCELERATOR_SHARE
        return 60 * minutes * _rounded(together * _matmul_rate(1024 if is_cpu else 8192, bfloat16)), memory

    work, memory = devices.from_lead(on_lead)
    return ComputeBudget(work, devices.count, memory)


def _host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _matmul_rate(side: int, bfloat16: bool) -> float:
    product = jax.jit(lambda x: kernels.matmul(x, x, Mode(bfloat16=bfloat16)))
    square = jnp.ones((side, side))

    def seconds() -> float:
        began = time.perf_counter()
        product(square).block_until_ready()
        return time.perf_counter() - began

    return 2 * side**3 / min(seconds() for _ in range(8))


def _rounded(rate: float) -> float:
    """To a power of √2, so that the noise of a timing seldom changes a plan."""
    return 2.0 ** (round(2 * math.log2(rate)) / 2)
