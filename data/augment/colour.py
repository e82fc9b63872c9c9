"""Changes to one float image's values. Colour operations take [0, 1], and are defined as Pillow defines them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

Number = jax.Array | float


def grey(image: jax.Array) -> jax.Array:
    if image.shape[-1] != 3:
        return image
    return (image * jnp.array([0.299, 0.587, 0.114])).sum(-1, keepdims=True)


def _blend(base: Number, image: jax.Array, factor: Number) -> jax.Array:
    return jnp.clip(base + factor * (image - base), 0, 1)


def _levels(image: jax.Array) -> jax.Array:
    return jnp.round(image * 255).astype(jnp.int32)


def brightness(image: jax.Array, factor: Number) -> jax.Array:
    return _blend(0.0, image, factor)


def contrast(image: jax.Array, factor: Number) -> jax.Array:
    return _blend(grey(image).mean(), image, factor)


def gamma(image: jax.Array, power: Number) -> jax.Array:
    """Raises the image to a power within its own range, so it suits standardised values too."""
    low, span = image.min(), jnp.maximum(jnp.ptp(image), 1e-9)
    return low + span * ((image - low) / span) ** power


def saturation(image: jax.Array, factor: Number) -> jax.Array:
    return _blend(grey(image), image, factor)


def hue(image: jax.Array, turn: Number) -> jax.Array:
    """Rotates colours about the grey axis by a share of a full turn."""
    if image.shape[-1] != 3:
        return image
    cos, sin = jnp.cos(2 * jnp.pi * turn), jnp.sin(2 * jnp.pi * turn)
    across = (jnp.roll(image, 1, -1) - jnp.roll(image, -1, -1)) / 3**0.5
    return jnp.clip(cos * image + sin * across + (1 - cos) * image.mean(-1, keepdims=True), 0, 1)


def sharpness(image: jax.Array, factor: Number) -> jax.Array:
    rows = image[:-2] + image[1:-1] + image[2:]
    smooth = (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] + 4 * image[1:-1, 1:-1]) / 13
    margins = [(1, 1), (1, 1), (0, 0)]
    is_inner = jnp.pad(jnp.ones_like(smooth, bool), margins)
    return _blend(jnp.where(is_inner, jnp.pad(smooth, margins), image), image, factor)


def autocontrast(image: jax.Array) -> jax.Array:
    low, high = image.min((0, 1)), image.max((0, 1))
    return jnp.where(high > low, (image - low) / jnp.maximum(high - low, 1e-9), image)


def equalize(image: jax.Array) -> jax.Array:
    """Equalises histograms. A level is two one-hot digits of base 16, which makes scatters into exact matmuls."""
    product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

    def channel(levels: jax.Array) -> jax.Array:
        high, low = (jax.nn.one_hot(digit, 16, dtype=jnp.bfloat16) for digit in divmod(levels.ravel(), 16))
        counts = product("ph,pl->hl", high, low).ravel().astype(jnp.int32)
        step = (counts * (jnp.arange(256) < levels.max())).sum() // 255
        table = ((jnp.cumsum(counts) - counts + step // 2) // jnp.maximum(step, 1)).clip(0, 255)
        looked_up = (product("ph,hl->pl", high, table.reshape(16, 16).astype(jnp.bfloat16)) * low).sum(-1)
        return jnp.where(step > 0, looked_up.reshape(levels.shape), levels)

    return jax.vmap(channel, -1, -1)(_levels(image)) / 255


def invert(image: jax.Array) -> jax.Array:
    return 1 - image


def posterize(image: jax.Array, bits: int) -> jax.Array:
    return (_levels(image) >> (8 - bits) << (8 - bits)) / 255


def solarize(image: jax.Array, threshold: int) -> jax.Array:
    return jnp.where(_levels(image) < threshold, image, 1 - image)


def solarize_add(image: jax.Array, amount: int) -> jax.Array:
    return jnp.where(_levels(image) < 128, jnp.minimum(image + amount / 255, 1), image)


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
