"""The state of a run, and the step that advances it. The step is written for one device of many."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from data.examples import Batch
from models.base import Mode, Tree
from training.experiment import Experiment
from training.network import Network, Weights
from training.optimizer import in_encoder

Metrics = dict[str, jax.Array]


class State(NamedTuple):
    step: Any
    weights: Weights
    optimizer: optax.OptState
    ema: Weights | None

    @property
    def scored(self) -> Weights:
        """The weights that selection, `evaluate`, `predict` and `export` use."""
        return self.ema or self.weights


class Controls(NamedTuple):
    """What the host tells a step. None of it is compiled in."""

    seed: Any
    rates: Any
    """The learning rate, and the encoder's."""
    flags: Any
    """This host's requests. Their sum over hosts comes back, so all hosts act on them at one step."""


def initial_state(experiment: Experiment, weights: Weights) -> State:
    """The state before the first step, on the host. Blank weights give its names and shapes."""
    trained, _ = experiment.optimizer.partition(weights.params)
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), trained)
    # Every optimizer here starts from zeros, so nothing needs compiling.
    optimizer = jax.eval_shape(experiment.optimizer.direction().init, shapes)
    optimizer = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), optimizer)
    return State(np.int32(0), weights, optimizer, weights if experiment.train.ema else None)


def train_step(
    network: Network, state: State, batch: Batch, controls: Controls, axis_name: str
) -> tuple[State, Metrics]:
    experiment = network.experiment
    augment_key, model_key = jax.random.split(jax.random.fold_in(jax.random.key(controls.seed), state.step))
    rows = jax.lax.axis_index(axis_name) * len(batch["weights"]) + jnp.arange(len(batch["weights"]))
    batch = experiment.augment(augment_key, batch, rows, experiment.data, axis_name) | {"rows": rows}
    total_weight = jax.lax.psum(batch["weights"].sum(), axis_name)
    trained, frozen = experiment.optimizer.partition(state.weights.params)

    def loss(trained: Tree, model_state: Tree, batch: Batch) -> tuple[jax.Array, tuple[Metrics, Tree]]:
        mode = Mode(train=True, bfloat16=network.bfloat16, axis_name=axis_name, rows=batch["rows"])
        outputs, model_state = network.apply(Weights(trained | frozen, model_state), model_key, batch["inputs"], mode)
        terms = experiment.task.loss(outputs, batch)
        shares = {name: (batch["weights"] * values).sum() / total_weight for name, values in terms.items()}
        return shares["loss"], (shares, model_state)

    gradient = jax.grad(loss, has_aux=True)
    grads, (metrics, model_state) = _accumulated(
        gradient, trained, state.weights.state, batch, experiment.train.accumulate
    )
    grads, metrics = jax.lax.psum((grads, metrics), axis_name)
    if not getattr(getattr(experiment.model, "batch_norm", None), "sync", False):
        # Replicas must stay equal, since a checkpoint holds only one.
        model_state = jax.tree.map(lambda x: jax.lax.pmean(x, axis_name).astype(x.dtype), model_state)

    updates, optimizer = experiment.optimizer.direction().update(grads, state.optimizer, trained)
    for module, update in updates.items():
        rate = controls.rates[int(in_encoder(module))]
        trained[module] = {name: leaf - rate * update[name] for name, leaf in trained[module].items()}
    weights, ema = Weights(trained | frozen, model_state), state.ema
    if ema:
        # The decay rises to its set value, so that a short run forgets its first weights.
        decay = jnp.minimum(experiment.train.ema, (1 + state.step) / (10 + state.step))
        ema = jax.tree.map(lambda old, new: (new + decay * (old - new)).astype(new.dtype), ema, weights)
    metrics |= {"gradient_norm": optax.tree.norm(grads), "flags": jax.lax.psum(controls.flags, axis_name)}
    return State(state.step + 1, weights, optimizer, ema), metrics


def _accumulated(gradient: Any, params: Tree, model_state: Tree, batch: Batch, parts: int) -> Any:
    """`gradient` summed over `parts` micro-batches."""
    if parts == 1:
        return gradient(params, model_state, batch)

    def add(carry: tuple[Tree, Tree], micro_batch: Batch) -> tuple[tuple[Tree, Tree], Metrics]:
        grads, (metrics, model_state) = gradient(params, carry[1], micro_batch)
        return (optax.tree.add(carry[0], grads), model_state), metrics

    # Micro-batch k takes the global rows k, k + parts, ..., whatever the number of devices.
    micro_batches = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), batch)
    (grads, model_state), metrics = jax.lax.scan(add, (optax.tree.zeros_like(params), model_state), micro_batches)
    return grads, (jax.tree.map(jnp.sum, metrics), model_state)
