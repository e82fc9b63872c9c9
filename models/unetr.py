"""UNETR (Hatamizadeh et al., arXiv 2103.10504): a ViT encoder with a convolutional decoder."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import haiku as hk
import jax
import jax.numpy as jnp

from kireji.common.config import Count
from kireji.models.base import Model
from kireji.models.decoder import Block, Decoder, Residual, Skips
from kireji.models.encoder import Encoder
from kireji.models.layers.linear import dense
from kireji.models.layers.norms import BatchNorm, group_norm, instance_norm
from kireji.models.mode import Mode


@dataclass(frozen=True)
class UNETR(Model, kind="unetr"):
    """A ViT encoder with a convolutional decoder, which predicts at every position of an image or a volume.

    Example:
        >>> kireji.UNETR(encoder=kireji.Encoder(size="S"), features=16, norm="instance")
    """

    encoder: Encoder = Encoder()
    features: Count = 16
    """The channels of the decoder's finest level."""
    stride: Count = 1
    """The finest level's pixel size. Above 1 the decoder has fewer levels, and its output is interpolated."""
    block: Block = Residual()
    norm: Literal["batch", "group", "instance"] = "batch"
    batch_norm: BatchNorm = BatchNorm()
    add_input: bool = False
    """Predict a correction to the input, for reconstruction."""
    decoder: Decoder = Skips()

    def __call__(self, image: jax.Array, outputs: int, mode: Mode) -> jax.Array:
        features = self.encoder.features(image, mode)
        with hk.name_scope("decoder"):
            x = self.decoder(features, image, self, mode)
        x = dense(x, outputs, mode, "head", std=0.0 if self.add_input else None).astype(jnp.float32)
        if x.shape[1:-1] != image.shape[1:-1]:
            x = jax.image.resize(x, (*image.shape[:-1], outputs), "linear")
        return x + image if self.add_input else x

    def unit(self, x: jax.Array, channels: int, mode: Mode, name: str) -> jax.Array:
        """One `block` with this model's norm, in the Haiku scope `name`."""

        def norm(x: jax.Array, name: str) -> jax.Array:
            with hk.name_scope(name):
                if self.norm == "batch":
                    return self.batch_norm(x, mode)
                return (group_norm if self.norm == "group" else instance_norm)(x, self.batch_norm.epsilon)

        def block(x: jax.Array) -> jax.Array:
            with hk.name_scope(name):
                return self.block(x.astype(mode.dtype), channels, norm, mode)

        return (hk.remat(block) if self.encoder.remat and mode.train else block)(x)

    def check(self, shape: tuple[int, ...]) -> None:
        self.decoder.check(self)
        self.encoder.check(shape)

    def idle_keys(self) -> dict[str, str]:
        keys = () if self.norm == "batch" else ("batch_norm.momentum", "batch_norm.sync", "batch_norm.statistics")
        return super().idle_keys() | dict.fromkeys(keys, f"the decoder has {self.norm} norm")

    def resolve(self, shape: tuple[int, ...], origin: Encoder | None) -> Self:
        return replace(self, encoder=self.encoder.resolve(shape, origin))
