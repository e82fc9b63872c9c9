"""Fits a model's linear layer to frozen features, so that training starts from a good score (arXiv 2202.10054)."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg

from kireji.common import stopwatch
from kireji.common.console import log, progress
from kireji.data.augment.encoding import encode, network_inputs
from kireji.data.examples import Batch, Examples
from kireji.data.sampler import Host
from kireji.models.mode import Mode
from kireji.training.checks import check_batch
from kireji.training.hardware.devices import AXIS
from kireji.training.hardware.prefetch import prefetch
from kireji.training.network import Network, Weights
from kireji.training.resolve import Setup

_MOST_VALUES = 2**27
"""Of all the features together, which are held in memory."""
_FEWEST_EXAMPLES = 16
_STEPS, _ROWS_A_STEP, _LEARNING_RATE = 200, 768, 0.03
_RIDGES = np.logspace(-1, 2, 7, dtype=np.float32)
_CLASS_CURVATURE = 0.01
"""A cross-entropy near its minimum is about this much flatter than a squared error, so its penalty is smaller too."""


class Sample(NamedTuple):
    features: np.ndarray
    """`[examples, *grid, width]`, where a classifier has no grid."""
    targets: np.ndarray
    """As a loss takes them, averaged over the cells that the layer predicts."""
    weights: np.ndarray


def fitted(setup: Setup, weights: Weights, deadline: float = math.inf) -> tuple[Weights, int]:
    """Returns the weights with the fitted layer, and the number of examples that it learned from.

    It stops reading examples when the stopwatch passes `deadline`.
    """
    began, name = stopwatch.seconds(), setup.experiment.model.probe_layer
    layer, sample = weights.params[name], collect(setup, weights, deadline)
    w, b = solve(sample, _loss_of(setup.network), layer["b"].size, *_penalty(setup, layer["b"].size))
    # A decoder's outputs are added to the probe's, so its last layer starts at zero.
    silent = {"head": jax.tree.map(np.zeros_like, weights.params["head"])} if "head" in weights.params else {}
    params = weights.params | silent | {name: {"w": w.reshape(layer["w"].shape), "b": b.reshape(layer["b"].shape)}}
    count, seconds = len(sample.features), stopwatch.seconds() - began
    log.info(f"Probe:      fitted {name} to the frozen features of {count:,} examples, in {seconds:.0f} s")
    return weights._replace(params=params), count


def collect(setup: Setup, weights: Weights, deadline: float) -> Sample:
    """Runs the encoder on unaugmented training examples. One device of one host does, so all runs get the same."""
    experiment, network, examples = setup.experiment, setup.network, setup.dataset.examples("train")
    wanted, data = experiment.train.probe_examples, experiment.data
    order = np.resize(in_turns(examples, experiment.seed), wanted if data.windowed else min(wanted, len(examples)))
    outputs = weights.params[experiment.model.probe_layer]["b"].size
    mode = Mode(bfloat16=network.bfloat16, platform=setup.devices and setup.devices.platform)

    @jax.jit
    def encoded(weights: Weights, batch: Batch) -> tuple[jax.Array, jax.Array]:
        x, targets = network_inputs(check_batch(batch, data)["inputs"], data), encode(batch["targets"], data)
        features = network.probe_inputs(weights, x, mode)
        if data.target_type.dense:
            grid = experiment.model.probe_outputs(jnp.zeros((*features.shape[:-1], outputs)), data.size).shape[1:-1]
            targets = _averaged(targets, grid)
        return features, targets

    batch_size = max(experiment.train.batch_size // (setup.devices.count if setup.devices else 1), 1)
    batches = replace(setup.dataset, host=Host()).in_order(order, batch_size)
    placed, parts, count = jax.device_put(weights), [], 0
    with contextlib.closing(prefetch(batches)) as ahead:
        for batch in progress(ahead, "Computing features", math.ceil(len(order) / batch_size)):
            real = batch["weights"] > 0
            parts.append([np.asarray(array)[real] for array in encoded(placed, batch)])
            count += real.sum()
            is_late = count >= _FEWEST_EXAMPLES and stopwatch.seconds() > deadline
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


def _penalty(setup: Setup, outputs: int) -> tuple[float, bool]:
    """Returns the factor from a ridge regression's penalty to the task's, and whether the outputs are a softmax's."""
    data, examples = setup.experiment.data, setup.dataset.examples("train")
    if data.has_classes:
        return _CLASS_CURVATURE, True
    are_numbers = any(targets.dtype.kind == "f" for targets in examples.some_targets())
    return (1 if are_numbers else _CLASS_CURVATURE) / outputs, False


def _loss_of(network: Network) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Returns the task's own loss for each example, as a function of the layer's values and the targets."""
    model, task, data = network.experiment.model, network.experiment.task, network.experiment.data

    def loss(values: jax.Array, targets: jax.Array) -> jax.Array:
        outputs = task.completed({"main": model.probe_outputs(values, data.size)}, data)
        batch = {"targets": targets, "outputs": outputs, "weights": jnp.ones(len(values))}
        return task.loss(outputs["main"], batch | {"rows": jnp.arange(len(values))})["loss"]

    # A loss may sum over the devices of a step. Here there is one.
    return lambda values, targets: jax.vmap(loss, axis_name=AXIS)(values[None], targets[None])[0]


def solve(
    sample: Sample, loss: Callable[[jax.Array, jax.Array], jax.Array], outputs: int, penalty: float, softmax: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Minimises the loss plus an L2 penalty, and returns the kernel and the bias.

    A ridge regression's leave-one-out error sets the penalty. Whitened features let few steps of Adam converge.
    """
    *leading, width = sample.features.shape
    rows = sample.features.reshape(-1, width)
    mean = rows.mean(0)
    rows = rows - mean
    rows /= (spread := np.sqrt(np.square(rows).mean()) or 1)
    variances, axes = _principal_axes(rows)
    rows = rows @ axes
    ridge = _best_ridge(rows, variances, sample.targets) if len(leading) == 1 else _RIDGES[2]
    scales = (variances + ridge) ** -0.5
    rows *= scales

    examples = min(max(_ROWS_A_STEP // math.prod(leading[1:]), 4), leading[0])
    rng = np.random.default_rng(0)
    batches = np.array([rng.choice(leading[0], examples, replace=False) for _ in range(_STEPS)])
    # With many positions an example, the few steps keep it from overfitting.
    decay = penalty * ridge * scales[:, None] ** 2 * (len(leading) == 1)
    shares = (
        np.average(sample.targets, 0, sample.weights).reshape(-1, sample.targets.shape[-1]).mean(0) if softmax else ()
    )
    bias = np.resize(np.log(np.add(shares, 1e-4)), outputs) if len(shares) and not outputs % len(shares) else 0
    start = np.zeros((len(scales), outputs), np.float32), np.zeros(outputs, np.float32) + np.float32(bias)
    whitened = sample._replace(features=rows.reshape(*leading, -1))
    w, b = map(np.asarray, jax.jit(_descend, static_argnums=0)(loss, start, decay, whitened, batches))
    w = axes @ (scales[:, None] * w) / spread
    return w.astype(np.float32), (b - mean @ w).astype(np.float32)


def _descend(loss: Callable, start: Any, decay: jax.Array, sample: Sample, batches: jax.Array) -> Any:
    adam = optax.adam(optax.linear_schedule(_LEARNING_RATE, 0, _STEPS))

    def total(layer: Any, batch: Sample) -> jax.Array:
        w, b = layer
        return (batch.weights * loss(batch.features @ w + b, batch.targets)).mean() + (decay * w**2).sum()

    def step(carry: Any, chosen: jax.Array) -> tuple[Any, None]:
        layer, state = carry
        updates, state = adam.update(jax.grad(total)(layer, jax.tree.map(lambda x: x[chosen], sample)), state)
        return (optax.apply_updates(layer, updates), state), None

    return jax.lax.scan(step, (start, adam.init(start)), batches)[0][0]


def _principal_axes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the variances of centred `rows` along their principal axes, and those as columns."""
    is_wide = len(rows) < rows.shape[1]
    variances, vectors = scipy.linalg.eigh((rows @ rows.T if is_wide else rows.T @ rows) / len(rows), driver="evd")
    kept = variances > 1e-4
    variances, vectors = variances[kept], vectors[:, kept]
    return variances, rows.T @ vectors / np.sqrt(variances * len(rows)) if is_wide else vectors


def _best_ridge(rows: np.ndarray, variances: np.ndarray, targets: np.ndarray) -> np.float32:
    """Finds the ridge penalty with the least leave-one-out error, for `rows` on their principal axes."""
    y = targets.reshape(len(rows), -1).astype(np.float32)
    y = (y - y.mean(0)) / (y.std(0) + 1e-12)
    moments, squares = rows.T @ y / len(rows), np.square(rows)

    def error(ridge: np.float32) -> float:
        leverage = (1 + squares @ (1 / (variances + ridge))) / len(rows)
        residuals = y - rows @ (moments / (variances + ridge)[:, None])
        return float(np.square(residuals / np.maximum(1 - leverage, 1e-6)[:, None]).mean())

    return min(_RIDGES, key=error)
