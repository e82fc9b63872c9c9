"""Warns of settings that can have no effect on the chosen parts."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from kireji.common.console import log
from kireji.common.parts import configs_in, keys_set, unannotated, watching
from kireji.models.base import Model
from kireji.models.mae import MaskedAutoencoder
from kireji.models.mode import Mode
from kireji.models.stem_unetr import StemUNETR
from kireji.models.unetr import UNETR
from kireji.models.vit import ViT
from kireji.training.experiment import Experiment
from kireji.training.network import Network
from kireji.training.updates import Updater, rates_by_step

_OUR_MODELS = (Model, ViT, UNETR, StemUNETR, MaskedAutoencoder)
_USED_ELSEWHERE = {"model.pretrained", "model.encoder.size", "model.encoder.patch", "optimizer.learning_rate"}


def warn_of_idle_keys(requested: Experiment, network: Network) -> None:
    """Call it before anything else asks `network` for its shapes, since it watches that trace."""
    asked = [key for key in keys_set(requested) if key not in _USED_ELSEWHERE]
    # A `resolve` of the user's own may turn one key into another, before any trace.
    has_own_resolve = type(requested.model).resolve not in [ours.resolve for ours in _OUR_MODELS]
    watched = ("optimizer.",) if has_own_resolve else ("model.", "optimizer.")
    reasons = _never_read(network, [key for key in asked if key.startswith(watched)])
    reasons |= _named_by_the_parts(network)
    if requested.train.steps:
        reasons["train.minutes"] = "--train.steps wins over it"
    for key in asked:
        if key in reasons:
            log.warning("--%s has no effect: %s.", key, reasons[key])
    for _, config in configs_in(requested):
        for name in unannotated(config):
            log.warning("%s.%s has no effect without a type annotation.", type(config).__name__, name)


@contextlib.contextmanager
def watching_the_step(requested: Experiment, network: Network) -> Iterator[None]:
    """Around the step's first trace, for the keys that only it can read."""
    already_named = _named_by_the_parts(network)
    with watching(network.experiment) as read:
        network.experiment.objective.teachers()
        yield
    for key in keys_set(requested):
        if key.startswith(("augment.", "objective.", "task.losses.")) and key not in (*read, *already_named):
            log.warning("--%s has no effect on training: the step never reads it.", key)


def _named_by_the_parts(network: Network) -> dict[str, str]:
    experiment, data = network.experiment, network.experiment.data
    by_part = {
        "data": data.idle_keys(),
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


def _never_read(network: Network, keys: list[str]) -> dict[str, str]:
    """A model or an optimizer, ours or the user's, that never reads a key cannot depend on it."""
    optimizer = network.experiment.optimizer
    with watching(network.experiment) as read:
        optimizer.partition(network.spec.params)
        optimizer.curve(2)
        if not optimizer.transformation(1.0):
            optimizer.direction()
        read.add("optimizer.encoder_learning_rate")
        if not read.issuperset(keys):
            _use_everything(network)
    return {key: f"the {key.partition('.')[0]} never reads it with these settings" for key in keys if key not in read}


def _use_everything(network: Network) -> None:
    """The slower look, for keys that are read only in evaluation or inside an update."""
    experiment, weights = network.experiment, network.spec.shapes()
    inputs = jax.ShapeDtypeStruct((1, *experiment.data.size, experiment.data.channels), np.float32)
    jax.eval_shape(lambda weights, x: network.apply(weights, jax.random.key(0), x, Mode()), weights, inputs)
    updater, (trained, _) = (
        Updater(experiment.optimizer, weights.params),
        experiment.optimizer.partition(weights.params),
    )
    rates = rates_by_step(experiment.optimizer, 2)(0)
    jax.eval_shape(updater.update, trained, updater.spec(), trained, rates, np.float32(0))
