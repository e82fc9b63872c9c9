"""An experiment's model as pure functions of explicit weights."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from common.console import log
from common.errors import UserError
from data.augment.encoding import network_inputs
from models.base import Mode, Tree
from models.layers.initialize import blanks, draw
from models.pretrained.transfer import Pretrained, describe, transfer
from training.experiment import Experiment


class Weights(NamedTuple):
    params: Tree
    state: Tree
    """Haiku's state: the running statistics of batch norm."""

    def flat(self) -> dict[str, Any]:
        """Under the names that checkpoints and exports use, such as `params/head/w`."""
        trees = self._asdict().items()
        return {f"{part}/{m}/{name}": leaf for part, tree in trees for m in tree for name, leaf in tree[m].items()}

    @classmethod
    def from_flat(cls, flat: Mapping[str, Any]) -> "Weights":
        weights = cls({}, {})
        for key, leaf in flat.items():
            part, *module, name = key.split("/")
            getattr(weights, part).setdefault("/".join(module), {})[name] = leaf
        return weights


class Network:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.outputs = experiment.task.outputs(experiment.data)
        self.bfloat16 = experiment.train.precision == "bfloat16"

    def apply(self, weights: Weights, key: jax.Array | None, x: jax.Array, mode: Mode) -> tuple[jax.Array, Tree]:
        """The float32 outputs for normalised inputs, and the new state."""
        forward = hk.transform_with_state(lambda: self.experiment.model(x, self.outputs, mode))
        # Left alone, GPUs and TPUs round the inputs of a float32 matmul.
        exact = not self.bfloat16 and jax.default_backend() != "cpu"
        with jax.default_matmul_precision("highest") if exact else contextlib.nullcontext():
            outputs, state = forward.apply(weights.params, weights.state, key)
        return outputs.astype(jnp.float32), dict(state)

    def predict(self, weights: Weights, inputs: jax.Array) -> jax.Array:
        """The outputs for inputs as the source gives them."""
        return self.apply(weights, None, self.normalized(inputs), Mode(bfloat16=self.bfloat16))[0]

    def normalized(self, inputs: jax.Array) -> jax.Array:
        return network_inputs(inputs, self.experiment.data)

    @functools.cached_property
    def blank(self) -> Weights:
        """The names and shapes of the weights."""
        data, model = self.experiment.data, self.experiment.model
        params, state, shape = blanks(
            lambda x: model(x, self.outputs, Mode(train=True)), (1, *data.size, data.channels)
        )
        wanted = (self.outputs,) if data.target in ("label", "values") else (*data.size, self.outputs)
        if shape[1:] != wanted:
            raise UserError(f"The {model.kind} model gives the shape {shape[1:]}, but the task needs {wanted}.")
        return Weights(params, state)

    def initial(self, pretrained: Pretrained | None) -> Weights:
        params, state = self.blank
        if pretrained:
            theirs, their_state = pretrained.load()
            keep_head = _choose_head(theirs, pretrained.class_names, self.experiment.data.class_names())
            params, report = transfer(theirs, params, keep_head)
            state = transfer(their_state, state, keep_head)[0] if their_state else state
            log.info("Weights:    %s: %s", pretrained.name, describe(report))
        return Weights(draw(params, self.experiment.seed), draw(state, self.experiment.seed))


def _choose_head(params: Tree, theirs: tuple[str, ...], ours: tuple[str, ...]) -> bool:
    """Whether their head knows our classes. For a subset, it is cut down in place."""
    if theirs == ours or len(theirs) == len(ours) == 1000:  # ImageNet's classes go by several names.
        return True
    if "head" not in params or not set(ours) <= set(theirs):
        return False
    params["head"] = {name: leaf[..., [theirs.index(c) for c in ours]] for name, leaf in params["head"].items()}
    return True


def count(params: Tree) -> int:
    return sum(int(np.prod(leaf.shape)) for leaf in jax.tree.leaves(params))
