"""The train step: augment, take the gradient, update. It is written for one device of many."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data.examples import Batch
from kireji.models.layers.initialize import Tree
from kireji.models.mode import Mode
from kireji.training import watch
from kireji.training.checks import check_batch
from kireji.training.hardware.devices import AXIS, Devices
from kireji.training.inference.trained import Trained
from kireji.training.network import Network, Weights, merged
from kireji.training.objectives.base import Terms, View
from kireji.training.objectives.networks import InTraining, Networks
from kireji.training.state import State
from kireji.training.tasks.base import assert_one_each, assert_row_each
from kireji.training.updater import Updater

Metrics = dict[str, jax.Array]
_OBJECTIVE_STREAM = 2**31 - 1
_MOST_PICTURES = 8
_LOGGED_BY_THE_LOOP = {"gradient_norm", "learning_rate", "encoder_learning_rate", "examples_per_second", "input_wait"}


class Requests(NamedTuple):
    """What a host asks for. The sums over hosts come back, so all hosts act on them at one step."""

    stop: Any = False
    save: Any = False


class Controls(NamedTuple):
    """What the host tells a step. None of it is compiled in."""

    rates: Any
    """The learning rate, and the encoder's."""
    progress: Any = 0.0
    """The share of the run that is done."""
    requests: Requests = Requests()


class Results(NamedTuple):
    """What a step tells the host."""

    metrics: Metrics
    requests: Requests
    pictures: dict[str, jax.Array]
    """What the objective wants drawn, for the first few examples."""


class StepInputs(NamedTuple):
    """All that a step takes besides the state."""

    batch: Batch
    seed: Any
    controls: Controls
    teachers: dict[str, Weights]


class StepAux(NamedTuple):
    """What a loss gives besides its value."""

    metrics: Metrics
    model_state: Tree
    pictures: dict[str, jax.Array]


class Step:
    """Builds, compiles and runs the train step under `pmap`."""

    def __init__(self, network: Network, devices: Devices, teachers: dict[str, Trained]) -> None:
        self.network, self.experiment, self.devices = network, network.experiment, devices
        self.updater = Updater(self.experiment.optimizer, network.spec.params)
        if not self.updater.follows_the_rate():
            log.warning(
                "`transformation` does not use the rate that it is given, so the logged schedule has no effect."
            )
        self._teachers = teachers
        self._teacher_weights = devices.replicate({name: teacher.weights for name, teacher in teachers.items()})

    @property
    def saves_alone(self) -> bool:
        """Whether one host can take a checkpoint without the others."""
        return True

    def initial_state(self, weights: Weights) -> State:
        """The state before the first step, on the host."""
        ema = weights if self.experiment.train.ema else None
        return State(np.int32(0), weights, self.updater.initial(weights.params), ema)

    def state_spec(self) -> State:
        """The state's names and shapes."""
        weights = self.network.spec
        return State(np.int32(0), weights, self.updater.spec(), weights if self.experiment.train.ema else None)

    def place(self, state: State) -> State:
        """Copies the state from the host to the devices."""
        return self.devices.replicate(state)

    def fetch(self, state: State) -> State:
        """Copies the state from the devices to the host."""
        return self.devices.first(state)

    def scored(self, state: State) -> Weights:
        """The weights to evaluate, replicated."""
        return state.scored

    def is_finite(self, state: State) -> bool:
        """Checks one replica for NaN and infinity, on its device."""
        replica = self.devices.one_replica(state)
        if self.devices.local[0].platform == "cpu":  # NumPy reads the same memory, and needs no compiling.
            return bool(jax.tree.map(lambda x: np.asarray(x)[0], replica).is_finite(np))
        return bool(_is_finite(replica))

    def __call__(self, state: State, batch: Batch, controls: Controls) -> tuple[State, Results]:
        """Takes one step. `state` is placed and is donated, and `batch` is sharded."""
        return self.program(*self.arguments(state, batch, controls))

    def lower(self, state: State, batch: Batch) -> Any:
        """Traces the step without running it."""
        return self.program.lower(*self.arguments(state, batch, Controls(np.ones(2))))

    @functools.cached_property
    def program(self) -> Any:
        return self.devices.pmap(self._advance, donate=0)

    def arguments(self, state: State, batch: Batch, controls: Controls) -> tuple[State, StepInputs]:
        """Builds the arguments of `program`."""
        requests = Requests(*map(np.int32, controls.requests))
        rates, progress = np.float32(controls.rates), np.float32(controls.progress)
        typed = np.uint32(self.experiment.seed), Controls(rates, progress, requests)
        seeds, controls = jax.tree.map(lambda x: np.broadcast_to(x, (len(self.devices.local), *x.shape)), typed)
        return state, StepInputs(batch, seeds, controls, self._teacher_weights)

    def _advance(self, state: State, inputs: StepInputs) -> tuple[State, Results]:
        grads, aux = self.gradients(state, inputs)
        grads = jax.lax.psum(grads, AXIS) if self.devices.count > 1 else grads  # On one CPU it would be a copy.
        state, metrics = self.updated(state, grads, aux, inputs.controls.rates)
        return state, Results(metrics, jax.lax.psum(inputs.controls.requests, AXIS), aux.pictures)

    def gradients(self, state: State, inputs: StepInputs) -> tuple[Tree, StepAux]:
        """This device's share of the gradient. The metrics and the model's state are those of all devices."""
        experiment = self.experiment
        augment_key, model_key = jax.random.split(jax.random.fold_in(jax.random.key(inputs.seed), state.step))
        batch = self._views(augment_key, check_batch(inputs.batch, experiment.data), inputs.controls.progress)
        total_weight = jax.lax.psum(batch["weights"].sum(), AXIS)
        trained, frozen = experiment.optimizer.partition(state.weights.params)
        teachers = {name: replace(self._teachers[name], weights=weights) for name, weights in inputs.teachers.items()}
        training = Mode(train=True, bfloat16=self.network.bfloat16, axis_name=AXIS, platform=self.devices.platform)

        def loss(trained: Tree, model_state: Tree, batch: Batch) -> tuple[jax.Array, StepAux]:
            weights = Weights(merged(trained, frozen), model_state)
            mode = replace(training, rows=batch["rows"])
            networks = Networks(InTraining(self.network, weights, model_key, mode), state.ema, teachers, self.devices)
            terms, pictures = self._terms(batch, model_key, networks)
            shares = {name: (batch["weights"] * values).sum() / total_weight for name, values in terms.items()}
            return shares["loss"], StepAux(shares, networks.trained.weights.state, pictures)

        gradient = _accumulated(jax.grad(loss, has_aux=True), experiment.train.accumulate)
        grads, aux = gradient(trained, state.weights.state, batch)
        return grads, StepAux(jax.lax.psum(aux.metrics, AXIS), _agreed(aux.model_state), aux.pictures)

    def updated(self, state: State, grads: Tree, aux: StepAux, rates: jax.Array) -> tuple[State, Metrics]:
        """The next state, from the whole batch's gradient."""
        grads = jax.lax.optimization_barrier(grads)  # Their rounding must not depend on what else reads them.
        trained, frozen = self.experiment.optimizer.partition(state.weights.params)
        trained, optimizer = self.updater.update(grads, state.optimizer, trained, rates, aux.metrics["loss"])
        weights = Weights(merged(trained, frozen), aux.model_state)
        ema = _averaged(state.ema, weights, self.experiment.train.ema, state.step) if state.ema else None
        metrics = aux.metrics | {"gradient_norm": optax.tree.norm(grads)}
        if self.experiment.train.watch:
            metrics |= watch.statistics(state.weights, weights, grads)
            weights = watch.last_finite(state.weights, weights, metrics)
        return State(state.step + 1, weights, optimizer, ema), metrics

    def _views(self, key: jax.Array, batch: Batch, progress: jax.Array) -> Batch:
        experiment, examples = self.experiment, len(batch["weights"])
        rows = jax.lax.axis_index(AXIS) * examples + jnp.arange(examples)
        labelled = {name: column for name, column in batch.items() if name != "unlabelled"}
        view = View(key, rows, experiment.data, AXIS, labelled, batch.get("unlabelled"))
        views = {"weights": batch["weights"], "rows": rows, "progress": jnp.full(examples, progress)}
        views |= experiment.objective.views(view, experiment.augment)
        chex.assert_tree_shape_prefix(views, (examples,), custom_message="A view needs a row for each example.")
        return views

    def _terms(self, batch: Batch, model_key: jax.Array, networks: Networks) -> tuple[Terms, dict[str, jax.Array]]:
        """Calls the objective, and returns what it logs and what it pictures."""
        objective = self.experiment.objective
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(model_key, _OBJECTIVE_STREAM), batch["rows"])
        terms = objective(batch, keys, networks)
        if not isinstance(terms, dict) or "loss" not in terms:
            raise UserError(f"The {objective.kind} objective must return a dict with the entry 'loss'.")
        pictures = terms.pop("pictures") if isinstance(terms.get("pictures"), dict) else {}
        if pictures and "image" not in pictures:
            raise UserError(f"The {objective.kind} objective's pictures need the entry 'image'.")
        assert_row_each(pictures, len(keys), f"The {objective.kind} objective's pictures")
        for name, values in terms.items():
            if name in _LOGGED_BY_THE_LOOP:
                raise UserError(f"The run logs train/{name} itself. Give your term or output another name.")
            if name == "loss" or jnp.ndim(values):
                assert_one_each(values, len(keys), f"The {objective.kind} objective's {name}")
        return terms, {name: rows[:_MOST_PICTURES] for name, rows in pictures.items()}


@jax.jit
def _is_finite(replica: State) -> jax.Array:
    return jax.tree.map(lambda x: x[0], replica).is_finite()


def _agreed(model_state: Tree) -> Tree:
    """Averages the model's state over the replicas, which must stay equal since a checkpoint holds only one."""
    if jax.lax.axis_size(AXIS) == 1:
        return model_state

    def agreed(own: jax.Array, mean: jax.Array) -> jax.Array:
        is_float = jnp.issubdtype(own.dtype, jnp.floating)
        return mean.astype(own.dtype) if is_float else jax.lax.all_gather(own, AXIS)[0]

    return jax.tree.map(agreed, model_state, jax.lax.pmean(model_state, AXIS))


def _averaged(ema: Weights, weights: Weights, decay: float, step: jax.Array) -> Weights:
    # The decay rises to its set value, so that a short run forgets its first weights.
    kept = jnp.minimum(decay, (1 + step) / (10 + step))
    return jax.tree.map(lambda old, new: (new + kept * (old - new)).astype(new.dtype), ema, weights)


def _accumulated(gradient: Callable[..., Any], parts: int) -> Callable[..., Any]:
    """`gradient` summed over `parts` micro-batches."""

    def summed(params: Tree, model_state: Tree, batch: Batch) -> Any:
        def add(carry: tuple[Tree, Tree], micro_batch: Batch) -> tuple[tuple[Tree, Tree], Any]:
            total, model_state = carry
            grads, aux = gradient(params, model_state, micro_batch)
            return (optax.tree.add(total, grads), aux.model_state), (aux.metrics, aux.pictures)

        # Micro-batch k takes the global rows k, k + parts, ..., whatever the number of devices.
        micro_batches = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), batch)
        start = optax.tree.zeros_like(params), model_state
        (grads, model_state), (metrics, pictures) = jax.lax.scan(add, start, micro_batches)
        return grads, StepAux(jax.tree.map(jnp.sum, metrics), model_state, jax.tree.map(lambda x: x[0], pictures))

    return gradient if parts == 1 else summed
