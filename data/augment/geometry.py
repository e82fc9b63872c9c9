"""Affine maps of any rank. They compose, so that an example is resampled only once.

A map is a homogeneous matrix from output to input positions, both measured from the centre.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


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
    """Returns the map that applies `maps` to an image in turn."""
    # An accelerator's default precision would misplace pixels.
    return jnp.linalg.multi_dot(maps, precision="highest") if len(maps) > 1 else maps[0]


def positions(matrix: jax.Array, shape: tuple[int, ...]) -> list[jax.Array]:
    """Finds where each output pixel reads from: one array of pixel coordinates for each axis."""
    centre = [(n - 1) / 2 for n in shape]
    axes = jnp.meshgrid(*(jnp.arange(n) - (n - 1) / 2 for n in shape), indexing="ij", sparse=True)
    return [
        sum(matrix[i, j] * axis for j, axis in enumerate(axes)) + matrix[i, -1] + centre[i] for i in range(len(shape))
    ]


def jacobian(origins: jax.Array) -> jax.Array:
    """Differentiates `[*space, rank]` input positions by the output's, giving `[*space, rank, rank]`."""
    columns = [
        jnp.asarray(jnp.gradient(origins, axis=axis)) if side > 1 else jnp.zeros_like(origins).at[..., axis].set(1)
        for axis, side in enumerate(origins.shape[:-1])
    ]
    return jnp.stack(columns, -1)


def sample_at(
    array: jax.Array, at: Sequence[jax.Array] | jax.Array, fill: ArrayLike, *, nearest: ArrayLike = False
) -> jax.Array:
    """Reads `[*space, channels]` at pixel coordinates, and gives `fill` outside. Both options may vary by channel.

    A TPU pays for each index, not for each value. So one index fetches all the neighbours of a place.
    """
    space, channels = array.shape[:-1], array.shape[-1]
    inside = jnp.stack([(x >= -0.5) & (x <= n - 0.5) for x, n in zip(at, space, strict=True)]).all(0)
    within = [jnp.clip(x, 0, n - 1) for x, n in zip(at, space, strict=True)]
    corner = jnp.ravel_multi_index([jnp.floor(x).astype(int) for x in within], space, mode="clip")
    cells = jnp.take(_with_neighbours(array).reshape(math.prod(space), -1), corner, axis=0, mode="clip")
    values = jnp.split(cells, cells.shape[-1] // channels, -1)
    for x in within:
        share = (x - jnp.floor(x))[..., None]
        share = jnp.where(nearest, share >= 0.5, share)
        values = [(1 - share) * here + share * next_ for here, next_ in zip(values[::2], values[1::2], strict=True)]
    return jnp.where(inside[..., None], values[0], fill)


def _with_neighbours(array: jax.Array) -> jax.Array:
    """Gives each position the channels of the next one, along each axis in turn."""
    for axis in range(array.ndim - 1):
        array = jnp.concatenate([array, jnp.roll(array, -1, axis)], -1)  # What wraps around gets the share 0.
    return array
