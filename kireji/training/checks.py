"""Refuses an experiment that cannot work, without touching its data or a device."""

import dataclasses
import fnmatch
import math
import os
from dataclasses import replace
from typing import Any

import chex
import jax.numpy as jnp

from kireji.common.config import flatten, override, to_dict
from kireji.common.console import log
from kireji.common.errors import UserError, suggest
from kireji.data.examples import Batch
from kireji.data.source import Source
from kireji.training.experiment import Experiment
from kireji.training.hardware.devices import Devices
from kireji.training.objectives.base import Objective
from kireji.training.workdir import artifacts

LIMITS = {
    "data.channels": 4096,
    "data.num_classes": 1_000_000,
    "data.workers": 512,
    "data.folds": 100_000,
    "train.*batch_size": 2**20,
    "train.steps": 2_000_000_000,
    "model.*depth": 1024,
    "model.blocks": 1024,
    "model.encoder.width": 2**16,
    "model.encoder.mlp": 2**18,
    "model.encoder.grid": 2**14,
    "model.features": 2**13,
    "augment.randaugment": 64,
    "augment.mixup_count": 64,
}
"""Each is far above real use. A slip of the finger beyond one would exhaust the machine before any message."""
MOST_INPUT_VALUES = 2**29


def checked(experiment: Experiment) -> Experiment:
    """Checks an experiment, and returns it with its values in one form: a size for each axis, and absolute paths."""
    experiment = override(experiment, {})
    data, model = experiment.data.detected(), experiment.model
    size = data.size * data.rank if len(data.size) == 1 else data.size
    pretrained = "none" if model.pretrained.lower() in ("none", "null", "") else _located(model.pretrained)
    experiment = replace(
        experiment,
        data=replace(data, size=size, dir=_absolute(data.dir), unlabelled=_absolute(data.unlabelled)),
        model=replace(model, pretrained=pretrained),
        objective=_with_located_teachers(experiment.objective),
    )
    if experiment.train.eval_probe not in (None, "own"):
        experiment = replace(
            experiment, train=replace(experiment.train, eval_probe=_absolute(experiment.train.eval_probe))
        )
    _check_limits(experiment)
    _check_parts_fit(experiment)
    return experiment


def _absolute(folder: str | None) -> str | None:
    if not folder or "://" in folder:
        return folder or None
    return os.path.abspath(os.path.expanduser(folder))


def _located(name: str) -> str:
    """Makes a folder's path absolute, so that the run resumes from anywhere, and pins an artifact's version."""
    if artifacts.is_artifact(name):
        return artifacts.pinned(name)
    folder = os.path.expanduser(name)
    return os.path.abspath(folder) if os.path.isdir(folder) else name


def _with_located_teachers(objective: Objective) -> Objective:
    places = list(objective.teachers().values())

    def located(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(located, value))
        return _located(value) if value and value in places else value

    names = [field.name for field in dataclasses.fields(objective)]
    return replace(objective, **{name: located(getattr(objective, name)) for name in names})


def _check_limits(experiment: Experiment) -> None:
    settings = flatten(to_dict(experiment))
    for pattern, limit in LIMITS.items():
        for key in fnmatch.filter(settings, pattern):
            values = settings[key] if isinstance(settings[key], list) else [settings[key]]
            if any(isinstance(value, int) and value > limit for value in values):
                raise UserError(f"--{key}={settings[key]} is over the limit of {limit:,}.")
    data = experiment.data
    if (values_each := math.prod(data.size) * data.channels) > MOST_INPUT_VALUES:
        raise UserError(
            f"--data.size={','.join(map(str, data.size))} makes an input of {values_each:,} values, "
            f"over the limit of {MOST_INPUT_VALUES:,}. Larger images are cut into tiles of that size."
        )


def _check_parts_fit(experiment: Experiment) -> None:
    data, task = experiment.data, experiment.task
    if len(data.size) != data.rank:
        raise UserError(f"--data.size takes one number or {data.rank}, not {len(data.size)}.")
    if task.target != "any" and task.target_type != data.target_type:
        needed, found = task.target_type.name, data.target_type.name
        raise UserError(f"The {task.kind} task needs the target {needed!r}, but {data.kind} data has {found!r}.")
    scores = [score for score in experiment.scores if score != "loss" or not experiment.scored_whole]
    if (metric := experiment.best_metric.removeprefix("valid/")) not in scores:
        raise UserError(f"--train.best_metric: this task has no {metric!r}. {suggest(metric, scores)}")
    train = experiment.train
    if train.steps is None and not (train.minutes or train.epochs):
        raise UserError("--train.epochs must be above 0.")
    if train.steps == 0 and not (train.probe_examples or experiment.is_unplanned):
        raise UserError("--train.steps must be at least 1, unless --train.probe_examples fits a probe.")
    if len(set(data.classes)) < len(data.classes):
        raise UserError("--data.classes names a class twice.")
    experiment.objective.check(task)
    if not experiment.is_unplanned:
        experiment.model.check(data.size)
    experiment.augment.check(data)


def check_batch(batch: Batch, source: Source) -> Batch:
    """Checks the shapes that a source gives. It runs as the step is traced."""
    if missing := {"inputs", "targets"} - batch.keys():
        raise UserError(f"The examples of {source.kind} data need the entry {missing.pop()!r}.")
    inputs, targets = batch["inputs"], batch["targets"]
    try:
        chex.assert_shape(inputs, (None, *[None] * source.rank, source.channels))
        if source.has_classes:
            chex.assert_shape(targets, inputs.shape[:-1] if source.target_type.dense else inputs.shape[:1])
    except AssertionError:
        raise UserError(
            f"An example of {source.kind} data has inputs {inputs.shape[1:]} and targets {targets.shape[1:]}, "
            f"which do not fit inputs of {(*source.size, source.channels)} with the target {source.target_type.name!r}."
        ) from None
    if source.pixels and jnp.issubdtype(inputs.dtype, jnp.floating):
        log.warning(
            "The %s data gives floats, which are not normalised. If that is meant, set pixels = False.", source.kind
        )
    return batch


def check_batches(experiment: Experiment, devices: int) -> None:
    train = experiment.train
    if train.batch_size % (parts := devices * train.accumulate):
        counts = {"devices": devices, "micro-batches": train.accumulate}
        shares = " × ".join(f"{count} {name}" for name, count in counts.items() if count > 1)
        raise UserError(
            f"--train.batch_size={train.batch_size} does not divide over {shares}. "
            f"Try --train.batch_size={math.ceil(train.batch_size / parts) * parts}."
        )


def devices_for(experiment: Experiment, devices: Devices) -> Devices:
    """Picks as many devices as the batch allows, since a larger batch would be another run."""
    train = experiment.train
    micro_batch, rest = divmod(train.batch_size, train.accumulate)
    fitting = devices.dividing(1 if rest else micro_batch)
    can_share = fitting.limit or micro_batch % fitting.count == 0
    check_batches(experiment, fitting.count if can_share else devices.host.total)  # Else it advises the least batch.
    return fitting
