"""Runs an optimizer on the weights, and keeps its state in the form that a checkpoint holds."""

from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.interpreters.partial_eval import dce_jaxpr

from kireji.common.errors import UserError
from kireji.models.layers.initialize import Tree
from kireji.training.optimizer import Optimizer, encoder_depth, in_encoder

Arrays = dict[str, Any]


class Updater:
    """Runs an optimizer. It keeps the state as plain arrays by name, so that a checkpoint can hold any."""

    def __init__(self, optimizer: Optimizer, params: Tree) -> None:
        """`params` need only shapes and types."""
        self.optimizer, self._depth = optimizer, encoder_depth(params)
        self._is_whole = optimizer.transformation(1.0) is not None
        if self._is_whole and optimizer.encoder_learning_rate and not optimizer.learning_rate:
            raise UserError(
                "This optimizer scales the encoder's steps from --optimizer.learning_rate, so it cannot be 0."
            )
        trained, _ = optimizer.partition(params)
        self._shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), trained)
        self._init = jax.jit(lambda params: self._rule(jnp.float32(optimizer.learning_rate)).init(params))
        self._template = self._init.eval_shape(self._shapes)
        self._names = _names(self._template)

    def spec(self) -> Arrays:
        """The names and shapes of the state."""
        return jax.eval_shape(self._packed, self._template)

    def initial(self, params: Tree) -> Arrays:
        """The state before the first step, on the host."""
        trained, _ = self.optimizer.partition(params)
        return jax.device_get(self._packed(self._init(trained)))

    def update(
        self, grads: Tree, arrays: Arrays, trained: Tree, rates: jax.Array, loss: jax.Array
    ) -> tuple[Tree, Arrays]:
        """The new parameters and state. `rates` are this step's learning rate and the encoder's."""
        rule = optax.with_extra_args_support(self._rule(rates[0]))
        updates, state = rule.update(grads, self._unpacked(arrays), trained, value=loss)
        if self._is_whole:  # Its updates already hold the learning rate and the minus sign.
            rates = -jnp.where(rates[0] > 0, rates / rates[0], 0)

        def moved(module: str, name: str) -> jax.Array:
            # What trains inside a frozen encoder, such as an adapter, takes the plain rate.
            rate = rates[1] if in_encoder(module) and self.optimizer.encoder_learning_rate != 0 else rates[0]
            factor = self.optimizer.multiplier(f"{module}/{name}", self._depth)
            return trained[module][name] - (rate if factor == 1 else rate * factor) * updates[module][name]

        new = {module: {name: moved(module, name) for name in leaves} for module, leaves in trained.items()}
        return new, self._packed(state)

    def follows_the_rate(self) -> bool:
        """Whether the updates depend on the step's rate. A whole optimizer may have taken another."""
        if not self._is_whole:
            return True

        def updates(rate: jax.Array, state: optax.OptState, params: Tree) -> Any:
            return optax.with_extra_args_support(self._rule(rate)).update(params, state, params, value=1.0)

        traced = jax.make_jaxpr(updates)(np.float32(1), self._template, self._shapes).jaxpr
        _, inputs_used = dce_jaxpr(traced, True)
        return inputs_used[0]

    def _rule(self, learning_rate: Any) -> Any:
        if whole := self.optimizer.transformation(learning_rate):
            return optax.chain(self.optimizer.clipping(), whole)
        return self.optimizer.direction()

    def _packed(self, state: optax.OptState) -> Arrays:
        leaves = zip(self._names, jax.tree.leaves(state), jax.tree.leaves(self._template), strict=True)
        return {
            name: jax.random.key_data(leaf) if _is_key(first) else jnp.asarray(leaf, first.dtype)
            for name, leaf, first in leaves
            if first.size  # Orbax cannot save an empty array.
        }

    def _unpacked(self, arrays: Arrays) -> optax.OptState:
        def leaf(name: str, first: Any) -> jax.Array:
            if not first.size:
                return jnp.zeros(first.shape, first.dtype)
            return jax.random.wrap_key_data(arrays[name]) if _is_key(first) else arrays[name]

        firsts, structure = jax.tree.flatten(self._template)
        return jax.tree.unflatten(structure, map(leaf, self._names, firsts))


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _names(state: optax.OptState) -> list[str]:
    """Names the leaves of a state. Optax's tuples are left out, so that names survive its releases."""
    uses = Counter(["step"])  # A checkpoint keeps the run's own step beside these.
    names = []
    for path, _ in jax.tree.leaves_with_path(state):
        named = tuple(key for key in path if not isinstance(key, jax.tree_util.SequenceKey))
        name = jax.tree_util.keystr(named, simple=True, separator="/") or "state"
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name}~{uses[name]}")
    return names
