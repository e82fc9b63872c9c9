"""An experiment's model as pure functions of explicit weights."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import chex
import haiku as hk
import jax
import jax.numpy as jnp

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.models.base import Outputs
from kireji.models.encoder import Features
from kireji.models.layers.initialize import Tree, blanks, draw
from kireji.models.layers.kernels import at_precision
from kireji.models.mode import Mode
from kireji.models.pretrained.transfer import Pretrained, transfer
from kireji.training.experiment import Experiment

T = TypeVar("T")


class Weights(NamedTuple):
    params: Tree
    state: Tree
    """Haiku's state: the running statistics of batch norm."""

    def flat(self) -> dict[str, Any]:
        """The arrays by the names that checkpoints and exports use, such as `params/head/w`."""
        return {
            f"{part}/{module}/{name}": leaf
            for part, tree in self._asdict().items()
            for module, leaves in tree.items()
            for name, leaf in leaves.items()
        }

    @classmethod
    def from_flat(cls, flat: Mapping[str, Any]) -> "Weights":
        weights = cls({}, {})
        for key, leaf in flat.items():
            part, *module, name = key.split("/")
            getattr(weights, part).setdefault("/".join(module), {})[name] = leaf
        return weights

    def shapes(self) -> "Weights":
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), self)


class Network:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.outputs = experiment.task.outputs(experiment.data)
        self.bfloat16 = experiment.train.precision == "bfloat16"

    def apply(self, weights: Weights, key: jax.Array, x: jax.Array, mode: Mode) -> tuple[Outputs, Tree]:
        """The outputs for normalised inputs, and the new state."""
        return self._run(lambda: self._forward(x, mode), weights, key, mode)

    def features(self, weights: Weights, key: jax.Array, x: jax.Array, mode: Mode) -> tuple[Features, Tree]:
        return self._run(lambda: self.experiment.model.represent(x, mode), weights, key, mode)

    def probe_inputs(self, weights: Weights, x: jax.Array, mode: Mode) -> jax.Array:
        return self._run(lambda: self.experiment.model.probe_inputs(x, mode), weights, jax.random.key(0), mode)[0]

    def _run(self, function: Callable[[], T], weights: Weights, key: jax.Array, mode: Mode) -> tuple[T, Tree]:
        with at_precision(self.experiment.train.precision, mode):
            result, state = hk.transform_with_state(function).apply(weights.params, weights.state, key)
        return jax.tree.map(_widened, result), dict(state)

    def _forward(self, x: jax.Array, mode: Mode) -> Outputs:
        model, task, data = self.experiment.model, self.experiment.task, self.experiment.data
        result = model(x, self.outputs, mode)
        outputs = dict(result) if isinstance(result, Mapping) else {"main": result}
        if not hasattr(outputs.get("main"), "shape"):
            raise UserError(f"The {model.kind} model must return an array, or a dict with that array under 'main'.")
        if missing := [name for name in model.pictured if name not in outputs and not mode.train]:
            raise UserError(f"The {model.kind} model pictures {missing[0]!r}, but gives only {', '.join(outputs)}.")
        wanted = (*(x.shape[:-1] if task.is_dense(data) else x.shape[:1]), self.outputs)
        try:
            chex.assert_shape(outputs["main"], wanted)
        except AssertionError:
            found = outputs["main"].shape
            raise UserError(f"The {model.kind} model gives the shape {found}, but the task needs {wanted}.") from None
        return task.completed(outputs, data)

    @functools.cached_property
    def spec(self) -> Weights:
        """The names and shapes of the weights."""
        data = self.experiment.data
        mode = Mode(train=True, platform="plain")  # Special kernels take longer to trace.
        params, state, _ = blanks(lambda x: self._forward(x, mode), (1, *data.size, data.channels))
        return Weights(params, state)

    def initial(self, pretrained: Pretrained | None) -> Weights:
        params, state = self.spec
        if len(self.experiment.model.encoders()) == 1 and any(module.startswith("encoder_1/") for module in params):
            twice = "The model calls its encoder twice, and Haiku gives the second call other, random weights."
            remedy = "To share them, concatenate the inputs and call it once."
            if pretrained:
                raise UserError(f"{twice} {remedy}")
            log.warning("%s %s", twice, remedy)
        if pretrained:
            their_params, their_state = pretrained.load()
            antialias = bool(pretrained.encoder and pretrained.encoder.antialias)
            params, report = transfer(their_params, params, self._head_rows(pretrained), antialias)
            state = transfer(their_state, state, None)[0] if their_state else state
            log.info("Weights:    %s: %s", pretrained.name, report)
        return Weights(draw(params, self.experiment.seed), draw(state, self.experiment.seed))

    def _head_rows(self, pretrained: Pretrained) -> list[int] | None:
        """Finds our classes in a pretrained head, by code if possible, since names such as ImageNet's repeat."""
        ours, theirs = self.experiment.data.classes, pretrained.classes
        if ours and set(ours) <= set(theirs):
            return [theirs.index(code) for code in ours] if self.outputs == len(ours) else []
        return self.experiment.data.head_rows(pretrained.class_names)


def _widened(array: Any) -> jax.Array:
    array = jnp.asarray(array)
    return array.astype(jnp.float32) if jnp.issubdtype(array.dtype, jnp.floating) else array


def logged(outputs: Outputs) -> dict[str, jax.Array]:
    """The outputs that are one number, or one an example, each as one an example."""
    examples = len(outputs["main"])
    numbers = {name: value for name, value in outputs.items() if getattr(value, "shape", None) in ((), (examples,))}
    return {name: jnp.broadcast_to(value, (examples,)).astype(jnp.float32) for name, value in numbers.items()}


def by_example(outputs: Outputs) -> Outputs:
    """The outputs with each single number repeated for every example, as a loss must give it."""
    return outputs | {name: value for name, value in logged(outputs).items() if not outputs[name].shape}


def merged(trained: Tree, frozen: Tree) -> Tree:
    """Undoes `Optimizer.partition`."""
    return {module: trained.get(module, {}) | frozen.get(module, {}) for module in trained | frozen}


def count(params: Tree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))
