"""The Vision Transformer as a classifier, for images and volumes."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

import jax
import jax.numpy as jnp

from kireji.common.config import Rate
from kireji.models.base import Model
from kireji.models.encoder import Encoder, Features
from kireji.models.layers.linear import dense
from kireji.models.mode import Mode


@dataclass(frozen=True)
class ViT(Model, kind="vit"):
    """A Vision Transformer classifier, for images and volumes.

    Example:
        >>> kireji.ViT(pretrained="facebook/dinov2-small", pool="mean")
    """

    encoder: Encoder = Encoder()
    pool: Literal["token", "mean"] = "token"
    """Classify from the class token, or from the mean of the patches."""
    mlp_head: bool = False
    """Put a tanh layer before the logits."""
    patch_dropout: Rate = field(default=0.0, kw_only=True)
    """The share of the patches that a training step leaves out (arXiv 2208.07220)."""

    def __call__(self, x: jax.Array, outputs: int, mode: Mode) -> jax.Array:
        x = self._pooled(x, mode)
        if self.mlp_head:
            x = jnp.tanh(dense(x, x.shape[-1], mode, "pre_head"))
        return dense(x, outputs, mode, "head", std=0.0)

    def represent(self, x: jax.Array, mode: Mode) -> Features:
        features = self._pooling_encoder().features(x, mode, *self._visible(x, mode))
        return features if self.pool == "token" else features._replace(pooled=features.mean())

    def _pooled(self, x: jax.Array, mode: Mode) -> jax.Array:
        if self.pool == "token" and type(self).represent is ViT.represent:
            return self._pooling_encoder().pooled(x, mode, *self._visible(x, mode))
        return self.represent(x, mode).pooled

    def _visible(self, x: jax.Array, mode: Mode) -> list[jax.Array]:
        """Returns the encoder's argument `visible`, or none, so that an encoder without it serves too."""
        if not (mode.train and self.patch_dropout):
            return []
        return [self.encoder.some_patches(x, 1 - self.patch_dropout, mode)]

    def check(self, shape: tuple[int, ...]) -> None:
        self.encoder.check(shape)

    def resolve(self, shape: tuple[int, ...], origin: Encoder | None) -> Self:
        """Fills in the encoder. Pretrained weights without a class token are pooled by their mean."""
        model = replace(self, pool="mean") if origin and not origin.class_token else self
        return replace(model, encoder=model._pooling_encoder().resolve(shape, origin))

    def _pooling_encoder(self) -> Encoder:
        lacks_token = self.pool == "token" and not self.encoder.class_token
        return replace(self.encoder, class_token=True) if lacks_token else self.encoder
