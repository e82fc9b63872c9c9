"""A UNETR whose skip connections come from a convolutional stem, so that fine detail never passes through a token."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self

import haiku as hk
import jax
import jax.numpy as jnp

from kireji.common.config import Count, Natural
from kireji.common.errors import UserError
from kireji.models.base import Model, Outputs
from kireji.models.encoder import Encoder, Features
from kireji.models.layers import probe as probes
from kireji.models.layers.linear import conv, dense, interpolate, patchify, unpatchify
from kireji.models.layers.norms import BatchNorm, layer_norm
from kireji.models.mode import Mode

_WIDEST = 256


@dataclass(frozen=True)
class StemUNETR(Model, kind="stem_unetr"):
    """A UNETR whose skip connections come from a convolutional stem.

    Level n has cells of 2ⁿ pixels. The stem goes down the levels, the transformer works on the last, and the decoder
    comes back up. An input axis of length 1 is left out, so slices of a volume meet a 2-D network.

    Example:
        >>> kireji.StemUNETR(encoder_input="stem", levels=4, features=32)
    """

    encoder: Encoder = Encoder()
    encoder_input: Literal["image", "stem"] = "image"
    """What the transformer reads: patches of the image, as pretrained ones do, or the stem's last level."""
    levels: Count = 4
    """The last level, whose cells are the transformer's tokens."""
    stride: Literal[1, 2, 4] = 1
    """The cell of the finest level that is computed. Its outputs are interpolated to the pixels."""
    features: Count = 16
    """The channels of that level. Each further one has twice as many, up to 256."""
    delays: tuple[Natural, ...] = ()
    """For each axis, the number of levels that leave it alone, neither convolved nor halved. For thick slices."""
    deep_supervision: bool = False
    """Also predict from the decoder's coarser levels, for the loss term of that name."""
    batch_norm: BatchNorm = BatchNorm()
    probe: Natural = field(default=0, kw_only=True)
    """Add a linear layer's outputs to the decoder's. From each token it predicts this many cells along each axis."""

    probe_layer: ClassVar = probes.LAYER

    def __call__(self, image: jax.Array, outputs: int, mode: Mode) -> Outputs:
        axes = _Axes(image.shape[1:-1], self.delays)
        image = axes.arranged(image)
        *skips, x = self._stem(image, axes, mode)
        tokens = self.encoder.features(image if self.encoder_input == "image" else x, mode)
        coarse = []
        with hk.name_scope("decoder"):
            x += self._projected(tokens, x.shape[-1], mode)
            x = self._convolved(x, self.levels, axes, mode, "bottom")
            for level in reversed(range(self._finest, self.levels)):
                with hk.name_scope(f"level_{level}"):
                    if self.deep_supervision and mode.train and level < self._finest + 2:
                        coarse.append(axes.restored(dense(x, outputs, mode, "head")))
                    x = self._raised(x, skips.pop(), level, axes, mode)
        logits = probes.added_to(dense(x, outputs, mode, "head"), tokens, self.probe, mode)
        logits = interpolate(logits, axes.cell(0, self._finest))
        return {"main": axes.restored(logits)} | ({"coarse": coarse[::-1]} if coarse else {})

    def represent(self, x: jax.Array, mode: Mode) -> Features:
        axes = _Axes(x.shape[1:-1], self.delays)
        x = axes.arranged(x)
        return self.encoder.features(x if self.encoder_input == "image" else self._stem(x, axes, mode)[-1], mode)

    def probe_inputs(self, x: jax.Array, mode: Mode) -> jax.Array:
        return probes.tokens(self.represent(x, mode))

    def probe_outputs(self, values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return _Axes(shape, self.delays).restored(unpatchify(values, self.probe))

    def _stem(self, image: jax.Array, axes: "_Axes", mode: Mode) -> list[jax.Array]:
        """Returns a grid for each level, finest first."""
        grids: list[jax.Array] = []
        with hk.name_scope("stem"):
            for level in range(self._finest, self.levels + 1):
                with hk.name_scope(f"level_{level}"):
                    grids.append(self._lowered(grids[-1] if grids else image, level, axes, mode))
        return grids

    def _lowered(self, x: jax.Array, level: int, axes: "_Axes", mode: Mode) -> jax.Array:
        channels = min(self.features * 2 ** (level - self._finest), max(_WIDEST, self.features))
        if level == self._finest:
            x = axes.conv(patchify(x, axes.cell(0, level)), channels, level, mode)
        else:
            x = dense(patchify(x, axes.cell(level - 1, level)), channels, mode, "down", bias=False)
        x = self._activated(x, mode)
        return x if level == self.levels else self._convolved(x, level, axes, mode, "block")

    def _projected(self, tokens: Features, channels: int, mode: Mode) -> jax.Array:
        """Projects the tokens to `channels`. Of a pretrained encoder it reads several blocks, for their textures."""
        grids = [tokens.final]
        if self.encoder_input == "image":
            spaced = probes.earlier_blocks(tokens)
            grids += [layer_norm(grid, self.encoder.epsilon, f"norm_{n}") for n, grid in enumerate(spaced)]
        with hk.name_scope("tokens"):
            return self.batch_norm(dense(jnp.concatenate(grids, -1), channels, mode, "linear", bias=False), mode)

    def _raised(self, x: jax.Array, skip: jax.Array, level: int, axes: "_Axes", mode: Mode) -> jax.Array:
        """Upsamples one level and adds the skip, which costs half of what concatenating it would."""
        x = interpolate(dense(x, skip.shape[-1], mode, "up", bias=False), axes.cell(level, level + 1))
        return self._convolved(self._activated(x, mode) + skip, level, axes, mode, "block")

    def _convolved(self, x: jax.Array, level: int, axes: "_Axes", mode: Mode, name: str) -> jax.Array:
        def block(x: jax.Array) -> jax.Array:
            with hk.name_scope(name):
                return x + self._activated(axes.conv(x, x.shape[-1], level, mode), mode)

        return (hk.remat(block) if self.encoder.remat and mode.train else block)(x)

    def _activated(self, x: jax.Array, mode: Mode) -> jax.Array:
        with hk.name_scope("norm"):
            return jax.nn.relu(self.batch_norm(x, mode))

    @property
    def _finest(self) -> int:
        return self.stride.bit_length() - 1

    def check(self, shape: tuple[int, ...]) -> None:
        probes.check(self.probe, 2**self.levels)
        if len(self.delays) not in (0, len(shape)):
            raise UserError(f"--model.delays takes a number for each of the {len(shape)} axes.")
        if self._finest >= self.levels:
            raise UserError(f"--model.stride={self.stride} needs --model.levels above {self._finest}.")
        axes = _Axes(shape, self.delays)
        multiples = axes.multiples(self.levels)
        if any(side % multiple for side, multiple in zip(shape, multiples, strict=True)):
            fits = (max(round(side / n), 1) * n for side, n in zip(shape, multiples, strict=True))
            raise UserError(
                f"With {self.levels} levels, the input's sides must be multiples of {','.join(map(str, multiples))}. "
                f"Try --data.size={','.join(map(str, fits))}, or lower --model.levels."
            )
        if self.encoder_input == "image" and any(axes.delays):
            raise UserError("With --model.delays the transformer must read the stem: --model.encoder_input=stem.")

    def resolve(self, shape: tuple[int, ...], origin: Encoder | None) -> Self:
        """Fills in the encoder, whose patch follows from the levels."""
        axes = _Axes(shape, self.delays)
        if self.encoder_input == "image":
            patch, sides = 2**self.levels, axes.sides
        else:
            patch, sides = 1, tuple(side // n for side, n in zip(axes.sides, axes.cell(0, self.levels), strict=True))
        if self.encoder.patch not in (Encoder.patch, patch):
            raise UserError(f"The patch of {self.kind} follows from --model.levels, and here it is {patch}.")
        return replace(self, encoder=replace(self.encoder, patch=patch).resolve(sides, origin))


class _Axes:
    """The input's axes as the network has them: without those of length 1, and the most delayed first."""

    def __init__(self, shape: tuple[int, ...], delays: tuple[int, ...]) -> None:
        self._shape, self._given = shape, delays or (0,) * len(shape)
        self._flat = [axis for axis, side in enumerate(shape) if side == 1]
        self._order = sorted(set(range(len(shape))) - set(self._flat), key=lambda axis: (-self._given[axis], axis))
        self.delays = tuple(self._given[axis] for axis in self._order)
        self.sides = tuple(shape[axis] for axis in self._order)

    def arranged(self, x: jax.Array) -> jax.Array:
        x = x.transpose(0, *(1 + axis for axis in self._flat + self._order), x.ndim - 1)
        return x.reshape(x.shape[0], *self.sides, x.shape[-1])

    def restored(self, x: jax.Array) -> jax.Array:
        """Undoes `arranged`, on a grid of any resolution."""
        x = jnp.expand_dims(x, range(1, 1 + len(self._flat)))
        return jnp.moveaxis(x, range(1, x.ndim - 1), [1 + axis for axis in self._flat + self._order])

    def cell(self, fine: int, coarse: int) -> tuple[int, ...]:
        """Returns a cell of the level `coarse`, in cells of the level `fine`."""
        return tuple(2 ** max(coarse - max(fine, delay), 0) for delay in self.delays)

    def multiples(self, levels: int) -> list[int]:
        """Returns what each side of the input must be a multiple of."""
        cells = dict(zip(self._order, self.cell(0, levels), strict=True))
        return [cells.get(axis, 1) for axis in range(len(self._shape))]

    def conv(self, x: jax.Array, channels: int, level: int, mode: Mode) -> jax.Array:
        """Convolves at `level`. The axes that this level leaves alone join the batch."""
        waiting = sum(delay > level for delay in self.delays)
        y = conv(jax.lax.collapse(x, 0, 1 + waiting), channels, mode, "conv")
        return y.reshape(*x.shape[:-1], channels)
