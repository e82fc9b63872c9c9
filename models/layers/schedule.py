"""Steers when XLA computes a value on a CPU, and so how long it is kept. Nothing here changes a result."""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from kireji.models.mode import Mode

Parameters = dict[str, jax.Array]


def stored(x: jax.Array, mode: Mode) -> jax.Array:
    """`x`, computed once. XLA would add up all earlier branches again wherever a residual stream is read."""
    return _stored(x) if mode.is_on("cpu") else x


def _unfusable(x: jax.Array) -> jax.Array:
    # XLA fuses through its own barrier, but not through a scatter, which works in place.
    return x.at[(np.zeros(2, int),) * x.ndim].add(0) if x.size else x


_stored = jax.custom_vjp(_unfusable)
_stored.defvjp(lambda x: (_unfusable(x), None), lambda _, g: (_unfusable(g),))


def lean(layer: Callable[[jax.Array], jax.Array], x: jax.Array, mode: Mode) -> jax.Array:
    """`layer(x)`, for cheap work that ends in a matmul. To save memory, the backward pass repeats that work."""
    return (hk.remat(layer) if mode.train and mode.is_on("cpu") else layer)(x)


def in_turn(x: jax.Array, parameters: Parameters, mode: Mode) -> tuple[jax.Array, Parameters]:
    """A layer's input and parameters, such that the backward pass takes the parameters' gradients before it goes on.

    XLA would take them all at the end, and keep every layer's input and cotangent until then.
    """
    return _in_turn(x, parameters) if mode.train and mode.is_on("cpu") else (x, parameters)


def _note_the_trained(x: Any, parameters: dict[str, Any]) -> tuple[tuple[jax.Array, Parameters], dict[str, None]]:
    values = {name: parameter.value for name, parameter in parameters.items()}
    trained = dict.fromkeys(name for name, parameter in parameters.items() if parameter.perturbed)
    return (x.value, values), trained


def _wait_for_the_trained(trained: dict[str, None], cotangents: tuple[Any, dict[str, Any]]) -> tuple[Any, Any]:
    """To wait for a frozen parameter's gradient would be to compute it."""
    dx, gradients = cotangents
    for name in trained:
        dx = _after(gradients[name], dx)
    return dx, gradients


def _after(first: Any, x: Any) -> Any:
    """`x`, which now depends on `first`: by a write beyond its end, which is dropped."""
    if any(isinstance(array, SymbolicZero) or not array.size for array in (first, x)):
        return x
    nowhere = tuple(np.full(2, side) for side in x.shape)
    return x.at[nowhere].add(first.ravel()[0].astype(x.dtype), mode="drop")


_in_turn = jax.custom_vjp(lambda x, parameters: (x, parameters))
_in_turn.defvjp(_note_the_trained, _wait_for_the_trained, symbolic_zeros=True)
