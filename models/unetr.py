"""UNETR (Hatamizadeh et al., arXiv 2103.10504): a ViT encoder, a convolutional decoder, and its blocks."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self

import haiku as hk
import jax
import jax.numpy as jnp

from kireji.common.config import Count, Natural, Part
from kireji.common.errors import UserError
from kireji.models.base import Model
from kireji.models.encoder import Encoder, Features
from kireji.models.layers import probe as probes
from kireji.models.layers.linear import conv, dense, patchify, unpatchify, upsample
from kireji.models.layers.norms import BatchNorm, group_norm, instance_norm
from kireji.models.mode import Mode

Norm = Callable[[jax.Array, str], jax.Array]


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

    def __call__(self, features: Features, image: jax.Array, model: "UNETR", mode: Mode) -> jax.Array:
        """Returns `[batch, *space, channels]` at any resolution. `model.unit` applies the model's block and norm."""
        raise NotImplementedError

    def check(self, model: "UNETR") -> None:
        """Raises `UserError` if it cannot work with the model's settings."""


@dataclass(frozen=True)
class Skips(Decoder, kind="skips"):
    """UNETR's decoder. Each level doubles the resolution, halves the channels and merges a skip connection.

    Example:
        >>> kireji.UNETR(decoder=kireji.Skips())
    """

    def __call__(self, features: Features, image: jax.Array, model: "UNETR", mode: Mode) -> jax.Array:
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

    def check(self, model: "UNETR") -> None:
        ratio, rest = divmod(model.encoder.patch, model.stride)
        if rest or ratio < 2 or ratio.bit_count() != 1:
            raise UserError(
                f"UNETR doubles its resolution at each level, so --model.encoder.patch ({model.encoder.patch}) "
                f"must be --model.stride ({model.stride}) times 2, 4, 8, 16, ..."
            )


def _doublings(grid: jax.Array, side: int) -> int:
    return (side // grid.shape[1]).bit_length() - 1


def _grid_for(features: Features, side: int, level: int, levels: int) -> jax.Array:
    """Returns the last grid of this side, or else evenly spaced ones: of 12 blocks and 4 levels, 9, 6 and 3."""
    usable = [grid for grid in features.hidden if grid.shape[1] <= side] or [features.final]
    fitting = [grid for grid in usable if grid.shape[1] == side]
    return fitting[-1] if fitting else usable[len(usable) * level // levels]


def _raised(grid: jax.Array, side: int, channels: int, model: "UNETR", mode: Mode) -> jax.Array:
    """Applies the projection-upsampling block, which makes a skip connection of a hidden state."""
    doublings = _doublings(grid, side)
    if not doublings:
        return dense(grid, channels, mode, "skip")
    x = upsample(grid, channels, mode, "skip_up_0")
    for i in range(1, doublings):
        x = model.unit(upsample(x, channels, mode, f"skip_up_{i}"), channels, mode, f"skip_block_{i}")
    return x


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
    probe: Natural = field(default=0, kw_only=True)
    """Add a linear layer's outputs to the decoder's. From each token it predicts this many cells along each axis."""

    probe_layer: ClassVar = probes.LAYER

    def __call__(self, image: jax.Array, outputs: int, mode: Mode) -> jax.Array:
        features = self.encoder.features(image, mode)
        with hk.name_scope("decoder"):
            x = self.decoder(features, image, self, mode)
        x = dense(x, outputs, mode, "head", std=0.0 if self.add_input else None).astype(jnp.float32)
        x = probes.added_to(x, features, self.probe, mode)
        if x.shape[1:-1] != image.shape[1:-1]:
            x = jax.image.resize(x, (*image.shape[:-1], outputs), "linear")
        return x + image if self.add_input else x

    def probe_inputs(self, x: jax.Array, mode: Mode) -> jax.Array:
        return probes.tokens(self.represent(x, mode))

    def probe_outputs(self, values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return unpatchify(values, self.probe)

    def unit(self, x: jax.Array, channels: int, mode: Mode, name: str) -> jax.Array:
        """Applies one `block` with this model's norm, in the Haiku scope `name`."""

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
        probes.check(self.probe, self.encoder.patch)
        self.decoder.check(self)
        self.encoder.check(shape)

    def idle_keys(self) -> dict[str, str]:
        keys = () if self.norm == "batch" else ("batch_norm.momentum", "batch_norm.sync", "batch_norm.statistics")
        return super().idle_keys() | dict.fromkeys(keys, f"the decoder has {self.norm} norm")

    def resolve(self, shape: tuple[int, ...], origin: Encoder | None) -> Self:
        return replace(self, encoder=self.encoder.resolve(shape, origin))
