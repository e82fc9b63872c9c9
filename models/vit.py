"""The Vision Transformer as a classifier, for images and volumes."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import jax
import jax.numpy as jnp

from models.base import Model
from models.encoder import Encoder, Features
from models.layers.linear import dense
from models.mode import Mode


@dataclass(frozen=True)
class ViT(Model, kind="vit"):
    """A ViT classifier."""

    encoder: Encoder = Encoder()
    pool: Literal["token", "mean"] = "token"
    """Classify from the class token, or from the mean of the patches."""
    mlp_head: bool = False
    """Put a tanh layer before the logits."""

    def __call__(self, x: jax.Array, outputs: int, mode: Mode) -> jax.Array:
        x = self.represent(x, mode).pooled
        if self.mlp_head:
            x = jnp.tanh(dense(x, x.shape[-1], mode, "pre_head"))
        return dense(x, outputs, mode, "head", std=0.0)

    def represent(self, x: jax.Array, mode: Mode) -> Features:
        features = self._pooling_encoder().features(x, mode)
        return features if self.pool == "token" else features._replace(pooled=features.mean())

    def check(self, shape: tuple[int, ...]) -> None:
        self.encoder.check(shape)

    def resolve(self, shape: tuple[int, ...], origin: Encoder | None) -> Self:
        """Pretrained weights without a class token are pooled by their mean."""
        model = replace(self, pool="mean") if origin and not origin.class_token else self
        return replace(model, encoder=model._pooling_encoder().resolve(shape, origin))

    def _pooling_encoder(self) -> Encoder:
        lacks_token = self.pool == "token" and not self.encoder.class_token
        return replace(self.encoder, class_token=True) if lacks_token else self.encoder
