"""A linear layer from an encoder's tokens to the outputs, which `train.probe_examples` fits before training."""

import math

import haiku as hk
import jax
import jax.numpy as jnp

from kireji.common.errors import UserError
from kireji.models.encoder import Features
from kireji.models.layers import kernels
from kireji.models.layers.initialize import ZEROS
from kireji.models.layers.linear import unpatchify
from kireji.models.mode import Mode

LAYER = "probe/head"
_BLOCKS_READ = 4


def earlier_blocks(features: Features) -> tuple[jax.Array, ...]:
    """Picks evenly spaced hidden grids, which keep the textures that the last one has lost. Of 12: 9, 6 and 3."""
    return features.hidden[:: -max(len(features.hidden) // _BLOCKS_READ, 1)][1:_BLOCKS_READ]


def tokens(features: Features) -> jax.Array:
    """Joins the final grid and some earlier ones along the channels, with each token standardised."""
    grids = [grid for grid in (features.final, *earlier_blocks(features)) if grid.shape == features.final.shape]
    centred = (grid - grid.mean(-1, keepdims=True) for grid in grids)
    return jnp.concatenate([x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) for x in centred], -1)


def check(cells: int, patch: int) -> None:
    if cells and patch % cells:
        raise UserError(f"--model.probe={cells} must divide the side of a token, which is {patch}.")


def added_to(logits: jax.Array, features: Features, cells: int, mode: Mode) -> jax.Array:
    """Adds the probe's outputs to dense `logits`. Each token predicts `cells` cells along each axis; 0 adds nothing."""
    if not cells:
        return logits
    x = tokens(features)
    shape = (cells ** (x.ndim - 2), logits.shape[-1])
    with hk.name_scope("probe"), hk.name_scope("head"):
        w = hk.get_parameter("w", (x.shape[-1], *shape), jnp.float32, ZEROS)
        b = hk.get_parameter("b", shape, jnp.float32, ZEROS)
    values = kernels.matmul(x, w.reshape(-1, math.prod(shape)), mode).astype(jnp.float32) + b.ravel()
    return logits + jax.image.resize(unpatchify(values, cells), logits.shape, "linear", antialias=False)
