"""Warns of keys that can have no effect on the chosen parts.

A built-in part names them in `idle_keys`. A user's subclass may ignore a key that it inherits, which shows when its
trace stays the same with that key at its default.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import haiku as hk
import jax
import numpy as np

from kireji.common.config import override
from kireji.common.console import log
from kireji.common.parts import configs_in, is_own, keys_set, unannotated
from kireji.data.dataset import Dataset
from kireji.models.mode import Mode
from kireji.training.checks import check_batch
from kireji.training.experiment import Experiment
from kireji.training.network import Network
from kireji.training.optimizer import rates_by_step
from kireji.training.updater import Updater

_USED_ELSEWHERE = {"model.pretrained", "model.encoder.size", "model.encoder.patch", "model.encoder.remat"}


def warn_of_idle_keys(requested: Experiment, network: Network) -> None:
    """Warns of each key that the request sets to no effect, and of each field that a subclass sets without a type."""
    experiment = network.experiment
    reasons = _declared(network)
    if requested.train.steps is not None:
        reasons["train.minutes"] = "--train.steps wins over it"
    # A user's `resolve` may turn one key into another, before any trace.
    if not any(is_own(cls) and "resolve" in vars(cls) for cls in type(requested.model).__mro__):
        reasons = _ignored(requested, experiment, "model", _model_traces) | reasons
    reasons = _ignored(requested, experiment, "optimizer", functools.partial(_optimizer_traces, network)) | reasons
    for key in keys_set(requested):
        if key in reasons:
            log.warning("--%s has no effect: %s.", key, reasons[key])
    for _, config in configs_in(requested):
        for name in unannotated(config):
            log.warning("%s.%s has no effect without a type annotation.", type(config).__name__, name)


def warn_of_idle_augmentation(requested: Experiment, network: Network, dataset: Dataset) -> None:
    """Warns of the keys that a user's own augmentation ignores. It may read a batch."""
    first = functools.cache(lambda: next(dataset.train()))

    def traces(experiment: Experiment) -> Iterator[object]:
        def augmented(key: jax.Array, batch: Any) -> Any:
            rows = jax.numpy.arange(len(batch["weights"]))
            return experiment.augment(key, check_batch(batch, experiment.data), rows, experiment.data, None)

        yield _trace(augmented, jax.random.key(0), first())

    for key, reason in _ignored(requested, network.experiment, "augment", traces).items():
        if key not in _declared(network):
            log.warning("--%s has no effect on training: %s.", key, reason)


def _declared(network: Network) -> dict[str, str]:
    experiment, data = network.experiment, network.experiment.data
    by_part = {
        "data": data.idle_keys(),
        "model": experiment.model.idle_keys(),
        "task": experiment.task.idle_keys(data),
        "augment": experiment.augment.idle_keys(data),
        "optimizer": experiment.optimizer.idle_keys(network.spec.params),
    }
    reasons = {f"{part}.{key}": reason for part, keys in by_part.items() for key, reason in keys.items()}
    if not experiment.augment.flip:
        reasons["train.mirror"] = "--augment.flip names no axis"
    if experiment.train.precision == "tf32" and jax.default_backend() == "cpu":
        reasons["train.precision"] = "a CPU has no TF32, and computes in float32"
    if experiment.scored_whole:
        reasons["train.eval_batch_size"] = "whole examples are scored one at a time"
    return reasons


def _ignored(
    requested: Experiment, experiment: Experiment, part: str, traces: Callable[[Experiment], Iterator[object]]
) -> dict[str, str]:
    """The keys that a user's class inherits, and whose default would leave all `traces` as they are."""
    ours = functools.cache(lambda: list(traces(experiment)))
    asked, reasons = set(keys_set(requested)) - _USED_ELSEWHERE, {}
    for prefix, config in configs_in(getattr(requested, part), part):
        built_in = next(cls for cls in type(config).__mro__ if not is_own(cls) or cls is object)
        if not (is_own(type(config)) and dataclasses.is_dataclass(built_in)):
            continue
        for field in dataclasses.fields(built_in):
            key, default = f"{prefix}.{field.name}", getattr(type(config), field.name, None)
            if key in asked:
                with contextlib.suppress(Exception):  # If the default does not even trace, the key matters.
                    if all(a == b for a, b in zip(ours(), traces(override(experiment, {key: default})), strict=True)):
                        reasons[key] = f"{type(config).__name__} computes the same without it"
    return reasons


def _trace(function: Callable[..., Any], *arguments: Any) -> object:
    traced = jax.make_jaxpr(function, axis_env=[("devices", 2)])(*arguments)
    return re.sub(r"0x[0-9a-f]+", "", str(traced)), [np.asarray(constant).tobytes() for constant in traced.consts]


def _model_traces(experiment: Experiment) -> Iterator[object]:
    data, outputs = experiment.data, experiment.task.outputs(experiment.data)
    for mode in (Mode(train=True, axis_name="devices"), Mode()):
        model = hk.transform_with_state(lambda x, mode=mode: experiment.model(x, outputs, mode))
        inputs = jax.ShapeDtypeStruct((2, *data.size, data.channels), np.float32)
        yield _trace(model.init, jax.random.key(0), inputs)


def _optimizer_traces(network: Network, experiment: Experiment) -> Iterator[object]:
    params, optimizer = network.spec.shapes().params, experiment.optimizer
    updater, (trained, _), rates = (
        Updater(optimizer, params),
        optimizer.partition(params),
        rates_by_step(optimizer, 1000),
    )
    yield np.array([rates(step) for step in range(1000)]).tobytes()
    yield _trace(updater.update, trained, updater.spec(), trained, rates(0), np.float32(0))
