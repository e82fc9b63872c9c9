"""RandAugment (Cubuk et al., arXiv 1909.13719) with the 16 operations that big_vision uses."""

import jax
import jax.numpy as jnp

from data.augment import colour, geometry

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
        image = jax.lax.select_n(choice.clip(max=_COLOUR_OPERATIONS), *_recolourings(image, level, draw[2:]), image)
        return (image, geometry.compose(matrix, move)), None

    return jax.lax.scan(apply, (image, jnp.eye(3)), jax.random.uniform(key, (count, 4)))[0]


def _recolourings(image: jax.Array, level: float, centre: jax.Array) -> list[jax.Array]:
    factor = 0.1 + 1.8 * level
    rows, columns = (
        jnp.abs(jnp.arange(n) / n - c) < 40 / 224 * level for n, c in zip(image.shape, centre, strict=False)
    )
    return [
        colour.autocontrast(image),
        colour.equalize(image),
        colour.invert(image),
        colour.posterize(image, min(int(4 * level), 8)),
        colour.solarize(image, int(256 * level)),
        colour.solarize_add(image, int(110 * level)),
        colour.saturation(image, factor),
        colour.contrast(image, factor),
        colour.brightness(image, factor),
        colour.sharpness(image, factor),
        jnp.where((rows[:, None] & columns)[..., None], FILL, image),
    ]
