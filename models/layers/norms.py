"""Batch, group, instance and layer norm. Statistics are float32 and taken in two passes."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import haiku as hk
import jax
import jax.numpy as jnp

from kireji.common.config import Amount, Rate
from kireji.models.layers.initialize import ONES, ZEROS, Normal
from kireji.models.mode import Mode

Average = Callable[[jax.Array], jax.Array]


def _standardize(
    x: jax.Array, axes: tuple[int, ...], epsilon: float, axis_name: str | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns `x` standardised, its mean and its variance. E[(x − μ)²] survives a large mean; E[x²] − μ² does not."""

    def average(values: jax.Array) -> jax.Array:
        local = values.mean(axes, keepdims=True)
        return jax.lax.pmean(local, axis_name) if axis_name else local

    x = x.astype(jnp.float32)
    mean = average(x)
    variance = average(jnp.square(x - mean))
    return _by_own_moments(average, x, mean, jax.lax.rsqrt(variance + epsilon)), mean, variance


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _by_own_moments(average: Average, x: jax.Array, mean: jax.Array, factor: jax.Array) -> jax.Array:
    return (x - mean) * factor


@_by_own_moments.defjvp
def _standardize_jvp(average: Average, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Differentiates through the moments too. It keeps one array of the input's size, where autodiff keeps two."""
    (x, mean, factor), change = primals, tangents[0]
    centred = x - mean
    along = centred * (factor * factor * average(change * centred))
    return _by_own_moments(average, *primals), factor * (change - average(change) - along)


def _affine(x: jax.Array, scale_init: Normal = ONES) -> jax.Array:
    scale = hk.get_parameter("scale", x.shape[-1:], jnp.float32, scale_init)
    return x * scale + hk.get_parameter("offset", x.shape[-1:], jnp.float32, ZEROS)


@dataclass(frozen=True)
class BatchNorm:
    """Batch norm (Ioffe and Szegedy, arXiv 1502.03167), with running statistics as Haiku state.

    Example:
        >>> kireji.UNETR(batch_norm=kireji.BatchNorm(momentum=0.99, sync=False))
    """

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
        running = {
            "mean": hk.get_state("mean", x.shape[-1:], jnp.float32, ZEROS),
            "variance": hk.get_state("variance", x.shape[-1:], jnp.float32, ONES),
        }
        if not mode.train or self.statistics == "frozen":
            y = (x - running["mean"]) * jax.lax.rsqrt(running["variance"] + self.epsilon)
        else:
            axis_name = mode.axis_name if self.sync else None
            y, *moments = _standardize(x, tuple(range(x.ndim - 1)), self.epsilon, axis_name)
            if self.statistics == "update":
                for (name, old), new in zip(running.items(), moments, strict=True):
                    hk.set_state(name, self.momentum * old + (1 - self.momentum) * new.ravel())
        return _affine(y, scale_init).astype(x.dtype)

    def idle_keys(self) -> dict[str, str]:
        keys = {"update": (), "batch": ("momentum",), "frozen": ("momentum", "sync")}[self.statistics]
        return dict.fromkeys(keys, f"the statistics are {self.statistics!r}")


def group_norm(x: jax.Array, epsilon: float) -> jax.Array:
    """Applies group norm (Wu and He, arXiv 1803.08494) with min(32, C) groups, or the most that divide C."""
    groups = max(n for n in range(1, 33) if x.shape[-1] % n == 0)
    grouped = x.reshape(x.shape[0], math.prod(x.shape[1:-1]), groups, x.shape[-1] // groups)
    return _affine(_standardize(grouped, (1, 3), epsilon)[0].reshape(x.shape)).astype(x.dtype)


def instance_norm(x: jax.Array, epsilon: float) -> jax.Array:
    """Applies instance norm (Ulyanov et al., arXiv 1607.08022). As in UNETR, it has no parameters."""
    return _standardize(x, tuple(range(1, x.ndim - 1)), epsilon)[0].astype(x.dtype)


def layer_norm(x: jax.Array, epsilon: float, name: str) -> jax.Array:
    """Normalises the last axis, with a learned scale and offset.

    Args:
        x: `[..., channels]`.
        epsilon: Added to the variance.
        name: The Haiku scope of the parameters.

    Example:
        >>> y = kireji.layer_norm(x, 1e-6, "norm")
    """
    with hk.name_scope(name):
        return _affine(_standardize(x, (-1,), epsilon)[0]).astype(x.dtype)
