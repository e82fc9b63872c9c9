"""First weights without compiling the network: trace it for shapes, then draw on the host."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

Tree = dict[str, dict[str, Any]]
"""Haiku's layout for parameters and state: module name, then leaf name."""


@dataclass(frozen=True)
class Normal:
    """A Haiku initializer that NumPy can draw from too."""

    std: float
    mean: float = 0.0

    def __call__(self, shape: Sequence[int], dtype: Any) -> jax.Array:
        if not self.std:
            return jnp.full(shape, self.mean, dtype)
        return self.mean + self.std * jax.random.normal(hk.next_rng_key(), shape, dtype)


ZEROS, ONES = Normal(0.0), Normal(0.0, 1.0)


@dataclass(frozen=True)
class ParamSpec:
    """A parameter or state that has a shape but no value yet."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    init: Any

    def draw(self, seed: int) -> np.ndarray:
        """Its first value, which depends on nothing but the seed and its name."""
        tag, init = zlib.crc32(self.name.encode()), self.init
        if not isinstance(init, Normal):
            key = jax.random.fold_in(jax.random.key(seed), tag)
            return np.array(hk.transform(lambda: init(self.shape, self.dtype)).apply({}, key))
        if not init.std:
            return np.full(self.shape, init.mean, self.dtype)
        noise = np.random.default_rng([seed, tag]).standard_normal(self.shape, np.float32)
        return np.asarray(init.mean + init.std * noise, self.dtype)


def blanks(forward: Callable[[jax.Array], Any], shape: tuple[int, ...]) -> tuple[Tree, Tree, Any]:
    """Returns the parameters and state of `forward` as `ParamSpec`s, and the shapes of its outputs."""
    inits: dict[str, Any] = {}

    def note(create: Any, shape: Any, dtype: Any, init: Any, context: Any) -> Any:
        inits[context.full_name] = init
        return create(shape, dtype, ZEROS)

    outputs = []

    def traced(x: jax.Array) -> None:
        with hk.custom_creator(note, params=True, state=True):
            outputs.append(jax.tree.map(jnp.shape, forward(x)))

    def spec(module: str, name: str, leaf: Any) -> ParamSpec:
        return ParamSpec(f"{module}/{name}", leaf.shape, leaf.dtype, inits.get(f"{module}/{name}", ZEROS))

    init = hk.transform_with_state(traced).init
    trees = jax.eval_shape(lambda: init(jax.random.key(0), jnp.zeros(shape)))
    params, state = ({m: {name: spec(m, name, leaf) for name, leaf in tree[m].items()} for m in tree} for tree in trees)
    return params, state, outputs[0]


def draw(tree: Tree, seed: int) -> Tree:
    """Gives every `ParamSpec` in `tree` its first value."""
    return jax.tree.map(lambda leaf: leaf.draw(seed) if isinstance(leaf, ParamSpec) else leaf, tree)
