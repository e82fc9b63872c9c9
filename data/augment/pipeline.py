"""Turns a host's compact batch into what the network trains on. It runs inside the train step."""

import itertools
from dataclasses import dataclass
from typing import Annotated

import jax
import jax.numpy as jnp

from common.config import Amount, Fraction, Natural, Range
from common.errors import UserError
from data.augment import colour, geometry, mixing
from data.augment.randaugment import FILL, randaugment
from data.examples import IGNORE, Batch
from data.source import Source


def to_unit(inputs: jax.Array) -> jax.Array:
    """Pixels go to [0, 1]. Floats are taken as already standardised by their source."""
    return inputs.astype(jnp.float32) / 255 if inputs.dtype == jnp.uint8 else inputs.astype(jnp.float32)


def normalize(inputs: jax.Array, source: Source, pixels: bool) -> jax.Array:
    return (inputs - jnp.array(source.mean or 0.5)) / jnp.array(source.std or 0.5) if pixels else inputs


def encode(targets: jax.Array, source: Source) -> jax.Array:
    """Classes become one-hot. An ignored position has no class, so its row is all zero."""
    return jax.nn.one_hot(targets, len(source.classes)) if source.has_classes else targets


@dataclass(frozen=True)
class Augment:
    """Random changes to training examples. Zero switches one off. A mask moves with its image."""

    flip: tuple[Natural, ...] = ()
    """The axes to mirror, each half of the time. In an image, 1 is left to right."""
    rotate: Amount = 0.0
    """The largest rotation, in degrees."""
    crop_area: Annotated[float, Range(0.01, 1)] = 1.0
    """Below 1: a random resized crop of at least this share of the area, with aspect 3/4 to 4/3."""
    zoom: Annotated[float, Range(0, 0.9)] = 0.0
    """The largest change of scale, in or out."""
    shift: Fraction = 0.0
    """The largest translation, as a share of the size."""
    brightness: Fraction = 0.0
    """A factor within 1 ± this. On standardised inputs, such as MRI, an offset."""
    contrast: Fraction = 0.0
    saturation: Fraction = 0.0
    hue: Annotated[float, Range(0, 0.5)] = 0.0
    noise: Amount = 0.0
    """The largest standard deviation of Gaussian noise."""
    randaugment: Natural = 0
    """The number of RandAugment operations."""
    randaugment_magnitude: Annotated[float, Range(0, 30)] = 10.0
    mixup: Amount = 0.0
    """Mixup's α."""
    mixup_count: Annotated[int, Range(2)] = 2
    """The number of examples that mixup blends."""
    cutmix: Amount = 0.0
    """CutMix's α. With mixup on too, each step takes one of the two."""
    label_smoothing: Fraction = 0.0

    def check(self, source: Source) -> None:
        if any(axis >= source.rank for axis in self.flip):
            raise UserError(f"--augment.flip takes axes from 0 to {source.rank - 1}.")
        if self.randaugment and source.rank != 2:
            raise UserError("--augment.randaugment works on photographs only.")
        if source.target == "image" and self != Augment():
            raise UserError("Reconstruction takes no --augment keys: its masks are its augmentation.")
        if self.label_smoothing and not source.has_classes:
            raise UserError("--augment.label_smoothing needs classes.")

    def __call__(self, key: jax.Array, batch: Batch, rows: jax.Array, source: Source, axis_name: str | None) -> Batch:
        """`key` is the step's and `rows` are global, so the result ignores how the batch is sharded."""
        example_key, mix_key = jax.random.split(key)

        def one(row: jax.Array, image: jax.Array, target: jax.Array) -> mixing.Pair:
            return self._example(jax.random.fold_in(example_key, row), image, target, source)

        inputs, targets = jax.vmap(one)(rows, batch["inputs"], batch["targets"])
        inputs, targets = self._mix(mix_key, inputs, encode(targets, source), axis_name)
        if self.label_smoothing:
            targets += self.label_smoothing * (targets.mean(-1, keepdims=True) - targets)
        return batch | {"inputs": normalize(inputs, source, batch["inputs"].dtype == jnp.uint8), "targets": targets}

    def _example(self, key: jax.Array, image: jax.Array, target: jax.Array, source: Source) -> mixing.Pair:
        pixels, image, dense = image.dtype == jnp.uint8, to_unit(image), source.target == "mask"
        draw_key, noise_key, policy_key = jax.random.split(key, 3)
        flips, jitter, moves = jnp.split(jax.random.uniform(draw_key, (24,), minval=-1), [4, 10])
        for axis in self.flip:
            image = jnp.where(flips[axis] > 0, jnp.flip(image, axis), image)
            target = jnp.where(flips[axis] > 0, jnp.flip(target, axis), target) if dense else target
        image = self._recolour(jitter, image, pixels)
        maps = self._maps(moves, image.shape[:-1])
        if self.randaugment:
            image, matrix = randaugment(policy_key, image, self.randaugment, self.randaugment_magnitude)
            maps.append(matrix)
        if maps:
            matrix = geometry.compose(*maps)
            image = geometry.warp(image, matrix, FILL if self.randaugment else 0.0)
            if dense:
                target = geometry.warp(target[..., None], matrix, IGNORE, nearest=True)[..., 0]
        if self.noise:
            image += self.noise * jnp.abs(jitter[-1]) * jax.random.normal(noise_key, image.shape)
        return image, target

    def _recolour(self, draws: jax.Array, image: jax.Array, pixels: bool) -> jax.Array:
        if not pixels:
            return image * (1 + self.contrast * draws[1]) + self.brightness * draws[0]
        changes = {
            colour.brightness: self.brightness,
            colour.contrast: self.contrast,
            colour.saturation: self.saturation,
        }
        for i, (change, amount) in enumerate(changes.items()):
            image = change(image, 1 + amount * draws[i]) if amount else image
        return colour.hue(image, self.hue * draws[3]) if self.hue else image

    def _maps(self, draws: jax.Array, shape: tuple[int, ...]) -> list[jax.Array]:
        """`draws` are uniform in [−1, 1]."""
        rank, size, maps = len(shape), jnp.array(shape), []
        area, aspect, place, angles, zoom, shift = jnp.split(draws, [1, 2, 5, 8, 9])
        if self.crop_area < 1:
            side = (1 - (1 - self.crop_area) * jnp.abs(area)) ** (1 / rank)
            sides = jnp.minimum(side * (4 / 3) ** (aspect * jnp.array([0.5, -0.5, 0])[:rank]), 1)
            maps += [geometry.translation(place[:rank] * size * (1 - sides) / 2), geometry.scaling(sides)]
        if self.rotate:
            planes = itertools.combinations(range(rank), 2)
            maps += [geometry.rotation(self.rotate * angles[i], rank, plane) for i, plane in enumerate(planes)]
        if self.zoom:
            maps.append(geometry.scaling(jnp.repeat(1 + self.zoom * zoom, rank)))
        if self.shift:
            maps.append(geometry.translation(self.shift * size * shift[:rank]))
        return maps

    def _mix(self, key: jax.Array, inputs: jax.Array, targets: jax.Array, axis_name: str | None) -> mixing.Pair:
        mixup_key, cutmix_key, choice_key = jax.random.split(key, 3)
        results = []
        if self.mixup:
            results.append(mixing.mixup(mixup_key, inputs, targets, self.mixup, self.mixup_count, axis_name))
        if self.cutmix:
            results.append(mixing.cutmix(cutmix_key, inputs, targets, self.cutmix, axis_name))
        if len(results) == 2:
            first = jax.random.bernoulli(choice_key)
            return jax.tree.map(lambda a, b: jnp.where(first, a, b), *results)
        return results[0] if results else (inputs, targets)
