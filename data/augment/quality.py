"""Losses of sharpness on one image of any rank. Each is a matrix along every axis."""

from collections.abc import Callable

import jax
import jax.numpy as jnp


def blurred(image: jax.Array, sigma: jax.Array) -> jax.Array:
    """Blurs with a Gaussian that is renormalised at the edges. A σ of 0 changes nothing."""

    def matrix(side: int) -> jax.Array:
        distances = jnp.arange(side)[:, None] - jnp.arange(side)
        return jax.nn.softmax(-0.5 * (distances / jnp.maximum(sigma, 1e-3)) ** 2)

    return _along_each_axis(image, matrix)


def coarsened(image: jax.Array, kept: jax.Array) -> jax.Array:
    """Keeps the pixels of a grid that is `kept` times as fine, and interpolates linearly between them."""

    def matrix(side: int) -> jax.Array:
        on_grid = jnp.arange(side) * kept
        before, share = jnp.floor(on_grid), (on_grid % 1)[:, None]

        def pixel(cell: jax.Array) -> jax.Array:
            return jax.nn.one_hot(jnp.minimum(jnp.round(cell / kept), side - 1).astype(int), side)

        return (1 - share) * pixel(before) + share * pixel(before + 1)

    return _along_each_axis(image, matrix)


def _along_each_axis(image: jax.Array, matrix: Callable[[int], jax.Array]) -> jax.Array:
    for axis, side in enumerate(image.shape[:-1]):
        image = jnp.moveaxis(jnp.tensordot(matrix(side), image, (1, axis), precision="highest"), 0, axis)
    return image
