"""Fits a model's linear layer to frozen features, so that training starts from a good score (arXiv 2202.10054)."""

import contextlib
import functools
import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.flatten_util import ravel_pytree

from kireji.common import stopwatch
from kireji.common.console import log, progress
from kireji.common.errors import UserError
from kireji.data.augment.encoding import encode, network_inputs
from kireji.data.examples import Batch, Examples
from kireji.data.sampler import Host
from kireji.models.mode import Mode
from kireji.training.checks import check_batch
from kireji.training.hardware.devices import AXIS, Devices
from kireji.training.hardware.prefetch import prefetch
from kireji.training.network import Network, Weights
from kireji.training.probes.ridge import ridge
from kireji.training.resolve import Setup

_MOST_VALUES = 2**27
"""Of all the features together, which are held in memory."""
_FEWEST_EXAMPLES = 16
_DENSE_PENALTY = 0.1
"""Leaving out one token could not choose it, since its neighbours stay."""
_MOST_CALIBRATED = 2**19
"""Values of the targets."""


class Sample(NamedTuple):
    features: np.ndarray
    """`[examples, *grid, width]`, where a classifier has no grid."""
    targets: np.ndarray
    """`[examples, *grid, cells, columns]`: as a loss takes them, averaged over each cell that the layer predicts."""
    weights: np.ndarray


def fit(setup: Setup, weights: Weights, deadline: float = math.inf) -> tuple[Weights, int]:
    """Returns the weights with the fitted layer, and the number of examples that it learned from.

    It stops reading examples when the stopwatch passes `deadline`.
    """
    began, name = stopwatch.seconds(), setup.experiment.model.probe_layer
    layer, sample = weights.params[name], collect(setup, weights, deadline)
    solved = dict(zip("wb", solve(sample, setup.network), strict=True))
    layer = {key: array.reshape(layer[key].shape).astype(np.float32) for key, array in solved.items()}
    # A decoder's outputs are added to the probe's, so its last layer starts at zero.
    silent = {"head": jax.tree.map(np.zeros_like, weights.params["head"])} if "head" in weights.params else {}
    params = weights.params | silent | {name: layer}
    count, seconds = len(sample.features), stopwatch.seconds() - began
    log.info(f"Probe:      fitted {name} to the frozen features of {count:,} examples, in {seconds:.0f} s")
    return weights._replace(params=params), count


def collect(setup: Setup, weights: Weights, deadline: float) -> Sample:
    """Runs the encoder on unaugmented training examples. One device of one host does, so all runs get the same."""
    experiment, network, examples = setup.experiment, setup.network, setup.dataset.examples("train")
    wanted, data = experiment.train.probe_examples, experiment.data
    order = np.resize(in_turns(examples, experiment.seed), wanted if data.windowed else min(wanted, len(examples)))
    cells = weights.params[experiment.model.probe_layer]["b"].size // network.outputs
    devices = setup.devices or Devices()
    mode = Mode(bfloat16=network.bfloat16, platform=devices.platform)

    @jax.jit
    def encoded(weights: Weights, batch: Batch) -> tuple[jax.Array, jax.Array]:
        x, targets = network_inputs(check_batch(batch, data)["inputs"], data), encode(batch["targets"], data)
        features = network.probe_inputs(weights, x, mode)
        if not data.target_type.dense:
            return features, targets.reshape(len(x), 1, -1).astype(float)
        # The model arranges the numbers of its cells as it would their outputs, which tells where each one lies.
        numbers = jnp.arange(math.prod(features.shape[1:-1]) * cells).reshape(1, *features.shape[1:-1], cells)
        places = experiment.model.probe_outputs(numbers, data.size)[0, ..., 0]
        targets = _averaged(targets, places.shape).reshape(len(x), places.size, -1)[:, jnp.argsort(places.ravel())]
        return features, targets.reshape(*features.shape[:-1], cells, -1)

    batch_size = max(experiment.train.batch_size // devices.count, 1)
    batches = replace(setup.dataset, host=Host()).in_order(order, batch_size)
    fewest = _FEWEST_EXAMPLES if examples.labels is None else max(_FEWEST_EXAMPLES, 2 * network.outputs)
    placed, parts, count = jax.device_put(weights), [], 0
    with contextlib.closing(prefetch(batches)) as ahead:
        for batch in progress(ahead, "Computing features", math.ceil(len(order) / batch_size)):
            real = batch["weights"] > 0
            parts.append([np.asarray(array)[real] for array in encoded(placed, batch)])
            count += real.sum()
            is_late = count >= fewest and stopwatch.seconds() > deadline
            if is_late or count * parts[0][0][0].size > _MOST_VALUES:
                break
    features, targets = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return Sample(features, targets, _weights(examples, order[:count], experiment.train.balanced))


def in_turns(examples: Examples, seed: int) -> np.ndarray:
    """Shuffles the examples such that the classes take turns, so that a short sample holds all of a rare class."""
    order = np.random.default_rng([seed, 2]).permutation(len(examples))
    if examples.labels is None:
        return order
    labels = examples.labels[order]
    by_class = np.argsort(labels, kind="stable")
    turns = np.empty(len(order), int)
    turns[by_class] = np.arange(len(order)) - np.searchsorted(labels[by_class], labels[by_class])
    return order[np.argsort(turns, kind="stable")]


def _weights(examples: Examples, chosen: np.ndarray, balanced: bool) -> np.ndarray:
    """Gives each class of the sample the share that it has in training batches."""
    if examples.labels is None:
        return np.ones(len(chosen), np.float32)
    labels = examples.labels[chosen]
    weights = (1 if balanced else np.bincount(examples.labels)[labels]) / np.bincount(labels)[labels]
    return (weights / weights.mean()).astype(np.float32)


def _averaged(targets: jax.Array, grid: tuple[int, ...]) -> jax.Array:
    cell = (1, *(side // cells for side, cells in zip(targets.shape[1:-1], grid, strict=True)), 1)
    return jax.lax.reduce_window(targets.astype(float), 0.0, jax.lax.add, cell, cell, "VALID") / math.prod(cell)


def solve(sample: Sample, network: Network) -> tuple[np.ndarray, np.ndarray]:
    """Returns the layer's kernel and bias: a ridge regression on the targets, mapped to the task's outputs."""
    data, targets = network.experiment.data, sample.targets
    if not data.target_type.dense and targets.shape[-1] != network.outputs:
        raise UserError("--train.probe_examples needs a task with one output for each class or value.")
    x = sample.features.reshape(-1, sample.features.shape[-1])
    y = (targets if data.has_classes else targets / (targets.std(0) + 1e-12)).reshape(len(x), -1)
    found = ridge(x, y, _DENSE_PENALTY if data.target_type.dense else None)
    gain, offset = _calibration(found.predictions.reshape(targets.shape), sample, network)
    kernel, bias = (array.reshape(*array.shape[:-1], *targets.shape[-2:]) for array in (found.kernel, found.bias))
    return np.dot(kernel, gain), np.dot(bias, gain) + offset


def _calibration(predictions: np.ndarray, sample: Sample, network: Network) -> tuple[np.ndarray, np.ndarray]:
    """Finds the gain and offset that minimise the task's own loss. The gain is a matrix for masks, else one number."""
    model, task, data = network.experiment.model, network.experiment.task, network.experiment.data
    columns, outputs = predictions.shape[-1], network.outputs
    if data.target_type.dense:
        units, first = predictions.reshape(-1, columns).std(0)[:, None] + 1e-3, np.eye(columns, outputs)
        every = math.ceil(predictions.size / _MOST_CALIBRATED)
    else:
        units, first, every = np.ones((), np.float32), np.ones(()), 1

    def arranged(values: jax.Array) -> jax.Array:
        return model.probe_outputs(jax.lax.collapse(values, values.ndim - 2), data.size)

    def loss(flat: jax.Array, predictions: jax.Array, targets: jax.Array) -> jax.Array:
        gain, offset = unflatten(flat)
        results = task.completed({"main": arranged(jnp.dot(predictions, gain / units) + offset)}, data)
        batch = {"targets": arranged(targets), "outputs": results, "weights": jnp.ones(len(targets))}
        return task.loss(results["main"], batch | {"rows": jnp.arange(len(targets))})["loss"]

    flat, unflatten = ravel_pytree((jnp.asarray(first, float), jnp.zeros(outputs)))

    @jax.jit
    @jax.value_and_grad
    def total(flat: jax.Array, predictions: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        # A loss may sum over the devices of a step. Here there is one.
        each = jax.vmap(functools.partial(loss, flat), axis_name=AXIS)(predictions[None], targets[None])
        # Without a penalty, classes that the ridge separates would get an infinite gain.
        return (weights * each).mean() + jnp.square(flat / 10).sum() * columns / predictions.size

    arrays = jax.device_put([array[::every] for array in (predictions, sample.targets, sample.weights)])

    def on_host(flat: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(np.asarray(result, float) for result in total(flat.astype(np.float32), *arrays))

    # A class's only example is never predicted once it is left out, which would make a single gain negative.
    least = None if data.target_type.dense else 1 if data.has_classes else 0.1
    bounds = [(least, None), *[(None, None)] * (flat.size - 1)]
    best = scipy.optimize.minimize(on_host, np.asarray(flat), jac=True, bounds=bounds, options={"maxiter": 50}).x
    gain, offset = map(np.asarray, unflatten(best.astype(np.float32)))
    return gain / units, offset
