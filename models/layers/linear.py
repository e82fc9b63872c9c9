"""Linear layers and dropout. Parameters are float32; the arithmetic follows `Mode`."""

import math
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from kireji.models.layers import kernels
from kireji.models.layers.initialize import ZEROS, Normal
from kireji.models.mode import Mode


def parameter(scope: str, name: str, shape: tuple[int, ...], init: Any) -> jax.Array:
    with hk.name_scope(scope):
        return hk.get_parameter(name, shape, jnp.float32, init)


def _kernel(name: str, shape: tuple[int, ...], fan_in: int, std: float | None) -> jax.Array:
    # The default has PyTorch's variance. Before a norm, small weights let Adam turn them quickly.
    return hk.get_parameter(name, shape, jnp.float32, Normal((3 * fan_in) ** -0.5 if std is None else std))


def _mapped(x: jax.Array, w: jax.Array, mode: Mode, bias: bool) -> jax.Array:
    """Computes `x @ w`, plus the current scope's bias."""
    parameters = {"w": w}
    if bias:
        parameters["b"] = hk.get_parameter("b", w.shape[1:], jnp.float32, ZEROS)
    x, parameters = kernels.in_turn(x, parameters, mode)
    y = kernels.matmul(x, parameters["w"], mode)
    return y + parameters["b"].astype(y.dtype) if bias else y


def dense(x: jax.Array, width: int, mode: Mode, name: str, *, bias: bool = True, std: float | None = None) -> jax.Array:
    """Applies a linear map to the last axis, which is also a 1×1 convolution.

    Args:
        x: `[..., channels]`.
        width: The output's channels.
        mode: The forward pass's `Mode`.
        name: The Haiku scope of the parameters.
        bias: Whether to add one.
        std: Of the first weights. By default PyTorch's.

    Example:
        >>> logits = kireji.dense(x, 10, mode, "head", std=0.0)
    """
    with hk.name_scope(name):
        return _mapped(x, _kernel("w", (x.shape[-1], width), x.shape[-1], std), mode, bias)


def conv(x: jax.Array, channels: int, mode: Mode, name: str, *, size: int = 3) -> jax.Array:
    """Applies a convolution that keeps the spatial shape. It has no bias, since a norm follows.

    Args:
        x: `[batch, *space, channels]`.
        channels: The output's channels.
        mode: The forward pass's `Mode`.
        name: The Haiku scope of the parameters.
        size: The kernel's side.

    Example:
        >>> y = kireji.conv(x, 32, mode, "conv", size=5)
    """
    shape = (size,) * (x.ndim - 2) + (x.shape[-1], channels)
    with hk.name_scope(name):
        w = _kernel("w", shape, math.prod(shape[:-1]), None)
    x, parameters = kernels.in_turn(x, {"w": w}, mode)
    return kernels.conv(x.astype(mode.dtype), parameters["w"].astype(mode.dtype), mode)


def upsample(x: jax.Array, channels: int, mode: Mode, name: str) -> jax.Array:
    """Doubles each spatial axis by a transposed convolution of size and stride 2, computed as a matmul.

    Args:
        x: `[batch, *space, channels]`.
        channels: The output's channels.
        mode: The forward pass's `Mode`.
        name: The Haiku scope of the parameters.

    Example:
        >>> y = kireji.upsample(x, 16, mode, "up")
    """
    rank = x.ndim - 2
    with hk.name_scope(name):
        w = _kernel("w", (x.shape[-1], *(2,) * rank, channels), x.shape[-1], None)
    return unpatchify(_mapped(x, w.reshape(len(w), -1), mode, bias=False), 2)


def embed_patches(x: jax.Array, patch: int, width: int, mode: Mode, name: str) -> jax.Array:
    """Applies a convolution of size and stride `patch`, as one matmul."""
    shape = (patch,) * (x.ndim - 2) + (x.shape[-1], width)
    with hk.name_scope(name):
        w = _kernel("w", shape, math.prod(shape[:-1]), None)
        return _mapped(patchify(x, patch), w.reshape(-1, width), mode, bias=True)


def patchify(x: jax.Array, patch: int | tuple[int, ...]) -> jax.Array:
    """Moves each block of `patch` positions an axis into the channels."""
    sides = _each_axis(patch, x)
    grid = [size // side for size, side in zip(x.shape[1:-1], sides, strict=True)]
    x = x.reshape(x.shape[0], *(n for pair in zip(grid, sides, strict=True) for n in pair), x.shape[-1])
    x = x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), x.ndim - 1)
    return x.reshape(x.shape[0], *grid, math.prod(x.shape[1 + len(grid) :]))


def unpatchify(x: jax.Array, patch: int | tuple[int, ...]) -> jax.Array:
    """Undoes `patchify`."""
    grid, rank, sides = x.shape[1:-1], x.ndim - 2, _each_axis(patch, x)
    x = x.reshape(*x.shape[:-1], *sides, x.shape[-1] // math.prod(sides))
    x = x.transpose(0, *(n for i in range(1, rank + 1) for n in (i, i + rank)), x.ndim - 1)
    return x.reshape(x.shape[0], *(cells * side for cells, side in zip(grid, sides, strict=True)), x.shape[-1])


def interpolate(x: jax.Array, factors: tuple[int, ...]) -> jax.Array:
    """Enlarges each spatial axis linearly by a whole factor. It equals `jax.image.resize`, without its matmuls."""
    for axis, factor in enumerate(factors, 1):
        if factor > 1:
            x = _enlarged(x, axis, factor)
    return x


def _enlarged(x: jax.Array, axis: int, factor: int) -> jax.Array:
    side = x.shape[axis]
    first, last = (jax.lax.index_in_dim(x, index, axis) for index in (0, side - 1))
    padded = jnp.concatenate([first, x, last], axis)
    before, after = (jax.lax.slice_in_dim(padded, start, start + side, axis=axis) for start in (0, 2))
    offsets = ((phase + 0.5) / factor - 0.5 for phase in range(factor))
    phases = [x + abs(offset) * ((after if offset > 0 else before) - x) for offset in offsets]
    stacked = jnp.concatenate([jnp.expand_dims(phase, axis + 1) for phase in phases], axis + 1)
    return jax.lax.collapse(stacked, axis, axis + 2)


def _each_axis(patch: int | tuple[int, ...], x: jax.Array) -> tuple[int, ...]:
    return patch if isinstance(patch, tuple) else (patch,) * (x.ndim - 2)


def dropout(x: jax.Array, rate: float, mode: Mode, *, whole_example: bool = False) -> jax.Array:
    """Applies dropout in training, with one key for each example, so that any number of devices draws alike.

    Args:
        x: `[batch, ...]`.
        rate: The chance of dropping a value.
        mode: The forward pass's `Mode`.
        whole_example: Drop examples whole, as stochastic depth does.

    Example:
        >>> y = kireji.dropout(x, 0.1, mode)
    """
    if not (mode.train and rate):
        return x
    shape = (1,) * (x.ndim - 1) if whole_example else x.shape[1:]
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, shape))(mode.keys(x))
    return jnp.where(keep, x / (1 - rate), 0)
