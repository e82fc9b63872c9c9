"""The masked autoencoder (He et al., arXiv 2111.06377), for images and volumes."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Self

import haiku as hk
import jax
import jax.numpy as jnp

from kireji.common.config import Count, Range
from kireji.common.errors import UserError
from kireji.models.base import Model, Outputs
from kireji.models.encoder import Encoder
from kireji.models.layers.initialize import Normal
from kireji.models.layers.linear import dense, parameter, patchify, unpatchify
from kireji.models.layers.positions import sincos
from kireji.models.mode import Mode

_HEAD_WIDTH = 32


@dataclass(frozen=True)
class MaskedAutoencoder(Model, kind="mae"):
    """A masked autoencoder: the encoder sees a few patches, and a small transformer predicts the others.

    Example:
        >>> kireji.MaskedAutoencoder(hidden_share=0.75, decoder_depth=4)
    """

    encoder: Encoder = Encoder(positions="sincos")
    hidden_share: Annotated[float, Range(0.01, 0.99)] = 0.75
    """The share of the patches that the encoder does not see."""
    decoder_width: Count = 192
    decoder_depth: Count = 2
    standardize: bool = True
    """Predict each patch less its mean and over its standard deviation. Pictures get those two back from the input."""

    def __call__(self, x: jax.Array, outputs: int, mode: Mode) -> Outputs:
        """Returns `x` with the `hidden` patches rebuilt as `main`, and their mean squared error as `patch_error`."""
        on_grid = patchify(x, self.encoder.patch)
        grid, patches = on_grid.shape[1:-1], jax.lax.collapse(on_grid, 1, x.ndim - 1)
        visible = self.encoder.some_patches(x, 1 - self.hidden_share, mode)
        places = jax.nn.one_hot(visible, math.prod(grid))
        is_hidden = places.sum(1)[..., None] == 0

        tokens = self.encoder.features(x, mode, visible).final
        with hk.name_scope("reconstruction"):
            predicted = self._predicted(tokens, places, is_hidden, grid, patches.shape[-1], mode)

        mean, std = self._statistics(patches)
        error = jnp.square(predicted - (patches - mean) / std).mean((1, 2), where=is_hidden)
        rebuilt = jnp.where(is_hidden, mean + std * predicted, patches).reshape(on_grid.shape)
        hidden = jnp.broadcast_to(is_hidden, patches.shape).reshape(on_grid.shape)
        return {
            "main": unpatchify(rebuilt, self.encoder.patch),
            "hidden": unpatchify(hidden, self.encoder.patch),
            "patch_error": error,
        }

    def _predicted(
        self, tokens: jax.Array, places: jax.Array, is_hidden: jax.Array, grid: tuple[int, ...], values: int, mode: Mode
    ) -> jax.Array:
        """Predicts every patch. `places` is `[batch, visible, patches]`, one-hot; the rest get the mask token."""
        width = self.decoder_width
        x = jnp.einsum("bvp,bvw->bpw", places.astype(mode.dtype), dense(tokens, width, mode, "embed"))
        x = jnp.where(is_hidden, parameter("mask_token", "embedding", (width,), Normal(0.02)), x)
        x += sincos(grid, width).reshape(-1, width)
        heads = 1 if width % _HEAD_WIDTH else width // _HEAD_WIDTH
        blocks = Encoder(width=width, depth=self.decoder_depth, heads=heads, remat=self.encoder.remat)
        return dense(blocks.through_blocks(x, mode)[0], values, mode, "pixels", std=0.02).astype(jnp.float32)

    def _statistics(self, patches: jax.Array) -> tuple[jax.Array | float, jax.Array | float]:
        if not self.standardize:
            return 0.0, 1.0
        return patches.mean(-1, keepdims=True), jnp.sqrt(patches.var(-1, keepdims=True) + 1e-6)

    def check(self, shape: tuple[int, ...]) -> None:
        self.encoder.check(shape)
        if max(shape) == self.encoder.patch:
            raise UserError("The input is a single patch, so none can be hidden. Lower --model.encoder.patch.")

    def resolve(self, shape: tuple[int, ...], origin: Encoder | None) -> Self:
        encoder = replace(self.encoder, positions=origin.positions) if origin else self.encoder
        return replace(self, encoder=encoder.resolve(shape, origin))
