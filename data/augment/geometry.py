"""Affine maps of any rank. They compose, so that an example is resampled only once.

A map is a homogeneous matrix from output to input positions, both measured from the centre.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates


def scaling(factors: jax.Array) -> jax.Array:
    return jnp.diag(jnp.append(factors, 1))


def translation(offsets: jax.Array) -> jax.Array:
    return jnp.eye(len(offsets) + 1).at[:-1, -1].set(offsets)


def rotation(degrees: Any, rank: int = 2, plane: tuple[int, int] = (0, 1)) -> jax.Array:
    (i, j), cos, sin = plane, jnp.cos(jnp.radians(degrees)), jnp.sin(jnp.radians(degrees))
    return jnp.eye(rank + 1).at[(i, i, j, j), (i, j, i, j)].set(jnp.stack([cos, -sin, sin, cos]))


def shear(amount: Any, axis: int) -> jax.Array:
    return jnp.eye(3).at[axis, 1 - axis].set(amount)


def compose(*maps: jax.Array) -> jax.Array:
    """The map that applies `maps` to an image in turn."""
    # An accelerator's default precision would misplace pixels.
    return jnp.linalg.multi_dot(maps, precision="highest") if len(maps) > 1 else maps[0]


def warp(array: jax.Array, matrix: jax.Array, fill: float, *, nearest: bool = False) -> jax.Array:
    """Resamples `[*space, channels]`. Positions that fall outside it get `fill`."""
    shape = array.shape[:-1]
    axes = jnp.meshgrid(*(jnp.arange(n) - (n - 1) / 2 for n in shape), indexing="ij", sparse=True)
    at = [
        sum(matrix[i, j] * axis for j, axis in enumerate(axes)) + matrix[i, -1] + (n - 1) / 2
        for i, n in enumerate(shape)
    ]
    inside = jnp.stack([(x >= -0.5) & (x <= n - 0.5) for x, n in zip(at, shape, strict=True)]).all(0)
    sample = jax.vmap(lambda plane: map_coordinates(plane, at, 0 if nearest else 1, "nearest"), -1, -1)
    return jnp.where(inside[..., None], sample(array), fill)
