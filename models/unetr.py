"""UNETR (Hatamizadeh et al., arXiv 2103.10504): a ViT encoder with a convolutional decoder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

import haiku as hk
import jax
import jax.numpy as jnp

from common.config import Count, Part
from common.errors import UserError
from models.base import Mode, Model
from models.layers.linear import conv, dense, patchify, upsample
from models.layers.norms import BatchNorm, group_norm, instance_norm
from models.vit import Encoder

Norm = Callable[[jax.Array, str], jax.Array]


@dataclass(frozen=True)
class Block(Part):
    """The decoder's unit. It runs in a Haiku scope of its own and keeps the spatial shape."""

    def __call__(self, x: jax.Array, channels: int, norm: Norm, mode: Mode) -> jax.Array:
        """`norm(x, name)` applies the decoder's norm."""
        raise NotImplementedError


@dataclass(frozen=True)
class Residual(Block, kind="residual"):
    """Two convolutions, each with a norm, added to the input."""

    def __call__(self, x: jax.Array, channels: int, norm: Norm, mode: Mode) -> jax.Array:
        y = jax.nn.leaky_relu(norm(conv(x, channels, mode, "conv_1"), "norm_1"))
        y = norm(conv(y, channels, mode, "conv_2"), "norm_2")
        if x.shape[-1] != channels:
            x = norm(dense(x, channels, mode, "shortcut", bias=False), "shortcut_norm")
        return jax.nn.leaky_relu(x + y)


@dataclass(frozen=True)
class UNETR(Model, kind="unetr"):
    """The decoder doubles the resolution and halves the channels at each level, down to `features`."""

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

    def __call__(self, image: jax.Array, outputs: int, mode: Mode) -> jax.Array:
        final, hidden = self.encoder(image, mode)
        grid = tuple(size // self.encoder.patch for size in image.shape[1:-1])
        levels = (self.encoder.patch // self.stride).bit_length() - 1

        def on_grid(tokens: jax.Array) -> jax.Array:
            return tokens[:, self.encoder.class_token :].reshape(tokens.shape[0], *grid, tokens.shape[-1])

        with hk.name_scope("decoder"):
            x = on_grid(final)
            for level in reversed(range(levels)):
                channels = self.features * 2**level
                with hk.name_scope(f"level_{level}"):
                    if level:  # With 12 blocks and 4 levels these are blocks 9, 6 and 3.
                        state = on_grid(hidden[len(hidden) * level // levels])
                        skip = self._project_up(state, channels, levels - level, mode)
                    else:
                        skip = self._block(patchify(image, self.stride), channels, mode, "image_block")
                    x = self._up(x, skip, mode)
        x = dense(x, outputs, mode, "head", std=0.0 if self.add_input else None).astype(jnp.float32)
        if self.stride > 1:
            x = jax.image.resize(x, (*image.shape[:-1], outputs), "linear")
        return x + image if self.add_input else x

    def _project_up(self, x: jax.Array, channels: int, doublings: int, mode: Mode) -> jax.Array:
        """The projection-upsampling block: raises a hidden state to a skip connection."""
        x = upsample(x, channels, mode, "skip_up_0")
        for i in range(1, doublings):
            x = self._block(upsample(x, channels, mode, f"skip_up_{i}"), channels, mode, f"skip_block_{i}")
        return x

    def _up(self, x: jax.Array, skip: jax.Array, mode: Mode) -> jax.Array:
        """The up block: doubles the resolution and merges the skip connection."""
        x = upsample(x, skip.shape[-1], mode, "up")
        return self._block(jnp.concatenate([x, skip], axis=-1), skip.shape[-1], mode, "block")

    def _block(self, x: jax.Array, channels: int, mode: Mode, name: str) -> jax.Array:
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
        ratio, rest = divmod(self.encoder.patch, self.stride)
        if rest or ratio < 2 or ratio.bit_count() != 1:
            raise UserError(
                f"UNETR doubles its resolution at each level, so --model.encoder.patch ({self.encoder.patch}) "
                f"must be --model.stride ({self.stride}) times 2, 4, 8, 16, ..."
            )
        self.encoder.check(shape)

    def resolve(self, shape: tuple[int, ...], origin: Encoder | None) -> Self:
        return replace(self, encoder=self.encoder.resolve(shape, origin))
