"""The Vision Transformer as a classifier, for images and volumes."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

import jax
import jax.numpy as jnp

from kireji.common.config import Rate
from kireji.common.errors import UserError
from kireji.models.base import Model
from kireji.models.encoder import Encoder, Features
from kireji.models.layers import probe
from kireji.models.layers.linear import dense
from kireji.models.mode import Mode


@dataclass(frozen=True)
class ViT(Model, kind="vit"):
    """A Vision Transformer classifier, for images and volumes.

    Example:
        >>> kireji.ViT(pretrained="facebook/dinov2-small", pool="mean")
    """

    encoder: Encoder = Encoder()
    pool: Literal["token", "mean", "blocks"] = "token"
    """Classify from the class token, the patches' mean, or that token with the means and maxima of four blocks."""
    mlp_head: bool = False
    """Put a tanh layer before the logits."""
    patch_dropout: Rate = field(default=0.0, kw_only=True)
    """The share of the patches that a training step leaves out (arXiv 2208.07220)."""
    slice_axis: Literal[0, 1, 2] | None = field(default=None, kw_only=True)
    """Encode a volume's slices along this axis as images, which suits pretrained weights, and pool over them all."""

    def __call__(self, x: jax.Array, outputs: int, mode: Mode) -> jax.Array:
        # In bfloat16, a predicted number would keep only three digits, and close logits would tie.
        return dense(self.probe_inputs(x, mode), outputs, replace(mode, bfloat16=False), "head", std=0.0)

    def probe_inputs(self, x: jax.Array, mode: Mode) -> jax.Array:
        x = self._pooled(x, mode)
        return jnp.tanh(dense(x, x.shape[-1], mode, "pre_head")) if self.mlp_head else x

    def represent(self, x: jax.Array, mode: Mode) -> Features:
        features = self._features(x, mode) if self.slice_axis is None else self._by_slice(x, self.slice_axis, mode)
        if self.pool == "blocks":
            tokens = jax.lax.collapse(probe.tokens(features), 1, features.final.ndim - 1)
            return features._replace(pooled=jnp.concatenate([features.pooled, tokens.mean(1), tokens.max(1)], -1))
        return features if self.pool == "token" else features._replace(pooled=features.mean())

    def _features(self, x: jax.Array, mode: Mode) -> Features:
        return self._pooling_encoder().features(x, mode, *self._visible(x, mode))

    def _by_slice(self, x: jax.Array, axis: int, mode: Mode) -> Features:
        """Returns features whose grids have the slices as their first axis."""
        x = jnp.moveaxis(x, 1 + axis, 1)
        examples, slices = x.shape[:2]
        rows = None if mode.rows is None else (mode.rows[:, None] * slices + jnp.arange(slices)).ravel()
        features = self._features(jax.lax.collapse(x, 0, 2), replace(mode, rows=rows))
        features = jax.tree.map(lambda array: array.reshape(examples, slices, *array.shape[1:]), features)
        return features._replace(pooled=features.pooled.mean(1))

    def _pooled(self, x: jax.Array, mode: Mode) -> jax.Array:
        if self.pool == "token" and self.slice_axis is None and type(self).represent is ViT.represent:
            return self._pooling_encoder().pooled(x, mode, *self._visible(x, mode))
        return self.represent(x, mode).pooled

    def _visible(self, x: jax.Array, mode: Mode) -> list[jax.Array]:
        """Returns the encoder's argument `visible`, or none, so that an encoder without it serves too."""
        if not (mode.train and self.patch_dropout):
            return []
        return [self.encoder.some_patches(x, 1 - self.patch_dropout, mode)]

    def check(self, shape: tuple[int, ...]) -> None:
        if self.slice_axis is not None and len(shape) != 3:
            raise UserError("--model.slice_axis works on volumes only.")
        self.encoder.check(self._encoded(shape))

    def _encoded(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(side for axis, side in enumerate(shape) if axis != self.slice_axis)

    def resolve(self, shape: tuple[int, ...], origin: Encoder | None) -> Self:
        """Fills in the encoder. Pretrained weights without a class token are pooled by their mean."""
        model = replace(self, pool="mean") if origin and not origin.class_token and self.pool == "token" else self
        return replace(model, encoder=model._pooling_encoder().resolve(self._encoded(shape), origin))

    def _pooling_encoder(self) -> Encoder:
        lacks_token = self.pool == "token" and not self.encoder.class_token
        return replace(self.encoder, class_token=True) if lacks_token else self.encoder
