"""Decoders, which raise an encoder's features towards the image's resolution, and the blocks they are made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import haiku as hk
import jax
import jax.numpy as jnp

from kireji.common.config import Part
from kireji.common.errors import UserError
from kireji.models.encoder import Encoder, Features
from kireji.models.layers.linear import conv, dense, patchify, upsample
from kireji.models.mode import Mode

Norm = Callable[[jax.Array, str], jax.Array]


class Owner(Protocol):
    """What a decoder reads of the `UNETR` that holds it."""

    @property
    def encoder(self) -> Encoder: ...
    @property
    def features(self) -> int: ...
    @property
    def stride(self) -> int: ...
    def unit(self, x: jax.Array, channels: int, mode: Mode, name: str) -> jax.Array: ...


@dataclass(frozen=True)
class Block(Part):
    """The unit that a decoder repeats. It runs in a Haiku scope of its own and keeps the spatial shape.

    Example:
        >>> class Plain(kireji.Block):
        ...     def __call__(self, x, channels, norm, mode):
        ...         return jax.nn.relu(norm(kireji.conv(x, channels, mode, "conv"), "norm"))
    """

    def __call__(self, x: jax.Array, channels: int, norm: Norm, mode: Mode) -> jax.Array:
        """Maps `x` to `channels` channels. `norm(x, name)` applies the decoder's norm."""
        raise NotImplementedError


@dataclass(frozen=True)
class Residual(Block, kind="residual"):
    """Two convolutions, each with a norm, added to the input.

    Example:
        >>> kireji.UNETR(block=kireji.Residual())
    """

    def __call__(self, x: jax.Array, channels: int, norm: Norm, mode: Mode) -> jax.Array:
        y = jax.nn.leaky_relu(norm(conv(x, channels, mode, "conv_1"), "norm_1"))
        y = norm(conv(y, channels, mode, "conv_2"), "norm_2")
        if x.shape[-1] != channels:
            x = norm(dense(x, channels, mode, "shortcut", bias=False), "shortcut_norm")
        return jax.nn.leaky_relu(x + y)


@dataclass(frozen=True)
class Decoder(Part):
    """Raises an encoder's features to a finer grid, in the scope `decoder`. The model adds the head and resizes.

    Example:
        >>> class OneBlock(kireji.Decoder):
        ...     def __call__(self, features, image, model, mode):
        ...         return model.unit(features.final, model.features, mode, "block")
    """

    def __call__(self, features: Features, image: jax.Array, model: Owner, mode: Mode) -> jax.Array:
        """A grid `[batch, *space, channels]` of any resolution. `model.unit` applies the model's block and norm."""
        raise NotImplementedError

    def check(self, model: Owner) -> None:
        """Raises `UserError` if it cannot work with the model's settings."""


@dataclass(frozen=True)
class Skips(Decoder, kind="skips"):
    """UNETR's decoder. Each level doubles the resolution, halves the channels and merges a skip connection.

    Example:
        >>> kireji.UNETR(decoder=kireji.Skips())
    """

    def __call__(self, features: Features, image: jax.Array, model: Owner, mode: Mode) -> jax.Array:
        x = features.final
        levels = _doublings(x, image.shape[1] // model.stride)
        for level in reversed(range(levels)):
            channels = model.features * 2**level
            with hk.name_scope(f"level_{level}"):
                if level == 0:
                    skip = model.unit(patchify(image, model.stride), channels, mode, "image_block")
                else:
                    grid = _grid_for(features, 2 * x.shape[1], level, levels)
                    skip = _raised(grid, 2 * x.shape[1], channels, model, mode)
                x = upsample(x, channels, mode, "up")
                x = model.unit(jnp.concatenate([x, skip], axis=-1), channels, mode, "block")
        return x

    def check(self, model: Owner) -> None:
        ratio, rest = divmod(model.encoder.patch, model.stride)
        if rest or ratio < 2 or ratio.bit_count() != 1:
            raise UserError(
                f"UNETR doubles its resolution at each level, so --model.encoder.patch ({model.encoder.patch}) "
                f"must be --model.stride ({model.stride}) times 2, 4, 8, 16, ..."
            )


def _doublings(grid: jax.Array, side: int) -> int:
    return (side // grid.shape[1]).bit_length() - 1


def _grid_for(features: Features, side: int, level: int, levels: int) -> jax.Array:
    """The last grid of this side, or else one from an even spacing: of 12 blocks and 4 levels, blocks 9, 6 and 3."""
    usable = [grid for grid in features.hidden if grid.shape[1] <= side] or [features.final]
    fitting = [grid for grid in usable if grid.shape[1] == side]
    return fitting[-1] if fitting else usable[len(usable) * level // levels]


def _raised(grid: jax.Array, side: int, channels: int, model: Owner, mode: Mode) -> jax.Array:
    """The projection-upsampling block, which makes a skip connection of a hidden state."""
    doublings = _doublings(grid, side)
    if not doublings:
        return dense(grid, channels, mode, "skip")
    x = upsample(grid, channels, mode, "skip_up_0")
    for i in range(1, doublings):
        x = model.unit(upsample(x, channels, mode, f"skip_up_{i}"), channels, mode, f"skip_block_{i}")
    return x
