"""Batch, group, instance and layer norm. Statistics are float32 and taken in two passes."""

import math
from dataclasses import dataclass
from typing import Literal

import haiku as hk
import jax
import jax.numpy as jnp

from common.config import Amount, Rate
from models.layers.initialize import ONES, ZEROS, Normal
from models.mode import Mode


def _moments(x: jax.Array, axes: tuple[int, ...], axis_name: str | None = None) -> tuple[jax.Array, jax.Array]:
    """Mean and variance. E[(x − μ)²] survives a large mean, which E[x²] − μ² does not."""

    def mean(values: jax.Array) -> jax.Array:
        local = values.mean(axes, keepdims=True)
        return jax.lax.pmean(local, axis_name) if axis_name else local

    x = x.astype(jnp.float32)
    centre = mean(x)
    # The variance has no slope in the mean, so the backward pass can skip that reduction.
    return centre, mean(jnp.square(x - jax.lax.stop_gradient(centre)))


def _affine(x: jax.Array, scale_init: Normal = ONES) -> jax.Array:
    scale = hk.get_parameter("scale", x.shape[-1:], jnp.float32, scale_init)
    return x * scale + hk.get_parameter("offset", x.shape[-1:], jnp.float32, ZEROS)


def _standardize(x: jax.Array, axes: tuple[int, ...], epsilon: float) -> jax.Array:
    mean, variance = _moments(x, axes)
    return (x - mean) * jax.lax.rsqrt(variance + epsilon)


@dataclass(frozen=True)
class BatchNorm:
    """Batch norm (Ioffe and Szegedy, arXiv 1502.03167), with running statistics as Haiku state."""

    momentum: Rate = 0.9
    """The share of the running statistics that each step keeps."""
    epsilon: Amount = 1e-5
    """Added to the variance. Group and instance norm use it too."""
    sync: bool = True
    """Take statistics over the global batch, not over each device's share."""
    statistics: Literal["update", "batch", "frozen"] = "update"
    """In training: use the batch's and update the running ones; use the batch's only; use the running ones."""

    def __call__(self, x: jax.Array, mode: Mode, scale_init: Normal = ONES) -> jax.Array:
        """Normalises `x`, with parameters and state in the current Haiku scope."""
        mean = hk.get_state("mean", x.shape[-1:], jnp.float32, ZEROS)
        variance = hk.get_state("variance", x.shape[-1:], jnp.float32, ONES)
        if mode.train and self.statistics != "frozen":
            running = {"mean": mean, "variance": variance}
            mean, variance = _moments(x, tuple(range(x.ndim - 1)), mode.axis_name if self.sync else None)
            if self.statistics == "update":
                for (name, old), new in zip(running.items(), (mean, variance), strict=True):
                    hk.set_state(name, self.momentum * old + (1 - self.momentum) * new.ravel())
        return _affine((x - mean) * jax.lax.rsqrt(variance + self.epsilon), scale_init).astype(x.dtype)


def group_norm(x: jax.Array, epsilon: float) -> jax.Array:
    """Group norm (Wu and He, arXiv 1803.08494) with min(32, C) groups, or the most that divide C."""
    groups = max(n for n in range(1, 33) if x.shape[-1] % n == 0)
    grouped = x.reshape(x.shape[0], math.prod(x.shape[1:-1]), groups, x.shape[-1] // groups)
    return _affine(_standardize(grouped, (1, 3), epsilon).reshape(x.shape)).astype(x.dtype)


def instance_norm(x: jax.Array, epsilon: float) -> jax.Array:
    """Instance norm (Ulyanov et al., arXiv 1607.08022). As in UNETR, it has no parameters."""
    return _standardize(x, tuple(range(1, x.ndim - 1)), epsilon).astype(x.dtype)


def layer_norm(x: jax.Array, epsilon: float, name: str) -> jax.Array:
    with hk.name_scope(name):
        return _affine(_standardize(x, (-1,), epsilon)).astype(x.dtype)
