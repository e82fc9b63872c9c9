"""RandAugment (Cubuk et al., arXiv 1909.13719) with the 16 operations that big_vision uses."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from kireji.data.augment import colour, geometry

FILL = 128 / 255
_COLOUR_OPERATIONS, _OPERATIONS = 11, 16


def randaugment(key: jax.Array, image: jax.Array, count: int, magnitude: float) -> tuple[jax.Array, jax.Array]:
    """Draws `count` operations. Returns the recoloured image, and one map for the geometric ones.

    Under vmap every branch of a switch is computed, so a warp for each would cost five warps a draw.
    """
    level, (height, width) = magnitude / 10, image.shape[:2]

    def apply(carry: tuple[jax.Array, jax.Array], draw: jax.Array) -> tuple[tuple[jax.Array, jax.Array], None]:
        (image, matrix), choice = carry, (draw[0] * _OPERATIONS).astype(int)
        amount = jnp.where(draw[1] < 0.5, level, -level)
        moves = [
            geometry.rotation(30 * amount),
            geometry.shear(0.3 * amount, 0),
            geometry.shear(0.3 * amount, 1),
            # 100 pixels at 224, as in the original, and in proportion at other sizes.
            geometry.translation(jnp.array([100 / 224 * height * amount, 0])),
            geometry.translation(jnp.array([0, 100 / 224 * width * amount])),
        ]
        move = jnp.stack([jnp.eye(3)] * _COLOUR_OPERATIONS + moves)[choice]
        image = _recoloured(choice.clip(max=_COLOUR_OPERATIONS), image, draw[2:], level)
        return (image, geometry.compose(matrix, move)), None

    return jax.lax.scan(apply, (image, jnp.eye(3)), jax.random.uniform(key, (count, 4)))[0]


def _recoloured(choice: jax.Array, image: jax.Array, centre: jax.Array, level: float) -> jax.Array:
    """Applies one colour operation. An accelerator computes all for the whole batch, and a CPU only the chosen."""

    def chosen(choice: jax.Array, image: jax.Array, centre: jax.Array) -> jax.Array:
        return jax.lax.switch(choice, [*_colour_operations(level, centre), jnp.asarray], image)

    return jax.lax.platform_dependent(choice, image, centre, cpu=sequential_vmap(chosen), default=chosen)


def _colour_operations(level: float, centre: jax.Array) -> list[Callable[[jax.Array], jax.Array]]:
    factor = 0.1 + 1.8 * level
    return [
        colour.autocontrast,
        colour.equalize,
        colour.invert,
        partial(colour.posterize, bits=min(int(4 * level), 8)),
        partial(colour.solarize, threshold=int(256 * level)),
        partial(colour.solarize_add, amount=int(110 * level)),
        partial(colour.saturation, factor=factor),
        partial(colour.contrast, factor=factor),
        partial(colour.brightness, factor=factor),
        partial(colour.sharpness, factor=factor),
        partial(_cut_out, centre=centre, reach=40 / 224 * level),
    ]


def _cut_out(image: jax.Array, centre: jax.Array, reach: float) -> jax.Array:
    rows, columns = (jnp.abs(jnp.arange(n) / n - c) < reach for n, c in zip(image.shape, centre, strict=False))
    return jnp.where((rows[:, None] & columns)[..., None], FILL, image)
