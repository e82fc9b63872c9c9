"""From the compact arrays that a source gives to the floats that a network and a loss take."""

import jax
import jax.numpy as jnp

from kireji.common.errors import UserError
from kireji.data.source import Source


def are_pixels(inputs: jax.Array, source: Source) -> bool:
    """Tells whether to normalise the inputs. Floats are taken as standardised already."""
    if source.normalize_by_dtype:
        return inputs.dtype == jnp.uint8
    return source.pixels and jnp.issubdtype(inputs.dtype, jnp.integer)


def to_unit(inputs: jax.Array, source: Source) -> jax.Array:
    """Scales pixels to [0, 1]. Other inputs keep their values."""
    values = inputs.astype(jnp.float32)
    return values / _white(inputs, source) if are_pixels(inputs, source) else values


def _white(pixels: jax.Array, source: Source) -> int:
    """Returns 255, or 65535 for the uint16 pixels of a source that gives 16 bits."""
    if source.pixel_type != jnp.uint16 or pixels.dtype == jnp.uint8:
        return 255
    if pixels.dtype != jnp.uint16:
        raise UserError(
            f"This model takes uint16 pixels, not {pixels.dtype}. "
            "`experiment.data.to_pixels(values)` makes them from an image's own values."
        )
    return 65535


def normalize(unit: jax.Array, source: Source) -> jax.Array:
    """Maps pixels in [0, 1] to the network's range."""
    return (unit - jnp.array(source.mean or 0.5)) / jnp.array(source.std or 0.5)


def denormalize(inputs: jax.Array, source: Source) -> jax.Array:
    return inputs * jnp.array(source.std or 0.5) + jnp.array(source.mean or 0.5)


def network_inputs(inputs: jax.Array, source: Source) -> jax.Array:
    unit = to_unit(inputs, source)
    return normalize(unit, source) if are_pixels(inputs, source) else unit


def encode(targets: jax.Array, source: Source) -> jax.Array:
    return source.target_type.encode(targets, len(source.classes))
