"""The seam for planners: from a dataset's fingerprint and a compute budget to an experiment's keys."""

import math
import os
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from kireji.common.config import Part, flatten, override, to_dict
from kireji.common.console import log
from kireji.common.errors import UserError, suggest
from kireji.common.parts import keys_set
from kireji.models.base import Model
from kireji.models.encoder import Encoder
from kireji.models.layers import kernels
from kireji.models.mode import Mode
from kireji.training.hardware.accelerators import ACCELERATORS
from kireji.training.hardware.devices import Devices
from kireji.training.planning.fingerprint import Fingerprint

_MOST_CPU_WORK, _DAY = 2e15, 86_400
"""The most that a run without a budget takes: about four hours of two CPU cores, or a day of its accelerators."""
_CPU_SHARE, _ACCELERATOR_SHARE = 0.75, 0.25
"""Of a large matmul's rate, what a transformer of this size reaches. The second is an assumption."""
_BYTES_A_POSITION = 6e3
_STARTING = 8
"""The seconds that pass before a plan. They are not timed, so that a plan does not depend on what is cached."""


@dataclass(frozen=True)
class ComputeBudget:
    """Says what a run can spend. A planner gets one.

    Example:
        >>> steps = budget.work / flops_a_step
    """

    work: float
    """The FLOPs of the whole run over all devices, at the rate that a transformer reaches."""
    devices: int
    memory: float
    """The bytes of one device."""
    seconds: float = math.inf
    """Those of `train.minutes`, less the few that starting takes."""
    rate: float = math.inf
    """The FLOPs of a second."""

    @property
    def positions_that_fit(self) -> int:
        """The pixels or voxels of one device's share of a batch."""
        return int(self.memory / 2 / _BYTES_A_POSITION)


class Draft:
    """Holds the `experiment` while it is planned. `draft[key]` reads a key as it stands.

    Example:
        >>> draft.choose({"train.steps": 10 * data.train // draft["train.batch_size"]}, "ten epochs")
    """

    def __init__(self, requested: Any, pretrained: Encoder | None = None, origin: Model | None = None) -> None:
        """`pretrained` is the encoder of the weights that the user named, and `origin` their model, if a run's."""
        self.experiment, self.pretrained, self.origin = requested, pretrained, origin
        self.lines = ["Plan:       each choice with its reason; a flag wins over it"]
        self.chosen: list[str] = []
        reader = getattr(requested.data, "file_reader", None)  # A folder of volumes has taken its reader's size.
        defaults = {"data.size"} if reader and requested.data.size == reader.size else set()
        self._given = {*requested.plan.fixed, *(set(keys_set(requested)) - defaults)}
        self._source_keys = flatten(to_dict(requested.data), "data.")

    def __getitem__(self, key: str) -> Any:
        return flatten(to_dict(self.experiment))[key]

    def is_given(self, key: str) -> bool:
        """Tells whether the user set the key, by a flag or by a value that is not its default."""
        return key in self._given

    def can_set(self, key: str) -> bool:
        """Tells whether a choice can take effect: parts differ in their keys, and generated data takes none."""
        if key.startswith("task."):
            return hasattr(self.experiment.task, key.split(".")[1])
        return not key.startswith("data.") or (key in self._source_keys and not self.experiment.data.fake)

    def choose(self, keys: Mapping[str, Any], reason: str) -> None:
        """Sets those of the dotted `keys` that the user has not given. They are printed with the `reason`."""
        keys = {key: value for key, value in keys.items() if self.can_set(key) and not self.is_given(key)}
        self.experiment = override(self.experiment, keys)
        self.chosen += keys
        if keys:
            flags = " ".join(shlex.quote(f"--{key}={spelled(value)}") for key, value in keys.items())
            self.lines += [f"  {flags}", f"      {reason}"]

    def settle(self, keys: Mapping[str, Any], reason: str) -> None:
        """Does `choose`, and keeps later choices from changing these keys."""
        self.choose(keys, reason)
        self._given |= keys.keys()


@dataclass(frozen=True)
class Planner(Part):
    """Chooses an experiment's keys from its data and its budget, once, as a run begins.

    Example:
        >>> class ByCount(kireji.Planner):
        ...     def __call__(self, draft, data, budget):
        ...         draft.choose({"train.batch_size": 8 if data.train < 1000 else 64}, "by the examples' number")
    """

    def check(self, draft: Draft) -> None:
        """Raises `UserError` for an experiment that it cannot plan, before any data is read."""

    def __call__(self, draft: Draft, data: Fingerprint, budget: ComputeBudget) -> None:
        """Makes its choices, by `draft.choose`."""
        raise NotImplementedError


def spelled(value: Any) -> str:
    """Writes a value as its flag takes it."""
    if isinstance(value, tuple | list):
        return ",".join(map(spelled, value))
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")


def measure_budget(minutes: float | None, devices: Devices, precision: str) -> ComputeBudget:
    """Times a matmul to turn minutes into work. Host 0 measures for all, so that they plan alike."""

    def on_lead() -> dict[str, Any]:
        if devices.local[0].platform != "cpu":
            rate = devices.count * _ACCELERATOR_SHARE * _matmul_rate(8192, precision)
        elif minutes:  # A CPU's virtual devices share its cores.
            rate = devices.host.total * _CPU_SHARE * _matmul_rate(1024, precision)
        else:
            return vars(ComputeBudget(_MOST_CPU_WORK, devices.count, memory_of(devices)))
        return vars(_budget(minutes, _rounded(rate), devices.count, memory_of(devices)))

    return ComputeBudget(**devices.from_lead(on_lead))


def named_budget(minutes: float | None, name: str, count: int = 1) -> ComputeBudget:
    """Returns the budget of accelerators that need not be there, from their published figures."""
    found = next((device for known, device in ACCELERATORS.items() if known.casefold() == name.casefold()), None)
    if not found:
        raise UserError(f"--device: {name!r} is not known. {suggest(name, ACCELERATORS)}")
    log.info("Device:     %d × %s, with %g GB each", count, name, found.gigabytes)
    return _budget(minutes, count * _ACCELERATOR_SHARE * found.teraflops * 1e12, count, found.gigabytes * 1e9)


def _budget(minutes: float | None, rate: float, devices: int, memory: float) -> ComputeBudget:
    if not minutes:
        return ComputeBudget(_DAY * rate, devices, memory, rate=rate)
    return ComputeBudget(60 * minutes * rate, devices, memory, 60 * minutes - _STARTING, rate)


def memory_of(devices: Devices) -> float:
    """Returns the bytes of one device. A CPU's devices share the host's."""
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return (devices.local[0].memory_stats() or {}).get("bytes_limit") or host / len(devices.local)


def _matmul_rate(side: int, precision: str) -> float:
    """Times a matmul at the precision that the step will use."""
    mode = Mode(bfloat16=precision == "bfloat16")
    product = jax.jit(kernels.at_precision(precision, mode)(lambda x: kernels.matmul(x, x, mode)))
    square = jnp.ones((side, side))

    def seconds() -> float:
        began = time.perf_counter()
        product(square).block_until_ready()
        return time.perf_counter() - began

    return 2 * side**3 / min(seconds() for _ in range(8))


def _rounded(rate: float) -> float:
    """Rounds to a power of √2, so that the noise of a timing seldom changes a plan."""
    return 2.0 ** (round(2 * math.log2(rate)) / 2)
