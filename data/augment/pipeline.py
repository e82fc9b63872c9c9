"""Turns a host's compact batch into what the network trains on. It runs inside the train step."""

import itertools
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import chex
import jax
import jax.numpy as jnp

from kireji.common.config import Amount, Fraction, Natural, Part, Range
from kireji.common.errors import UserError
from kireji.data.augment import colour, geometry, mixing
from kireji.data.augment.encoding import are_pixels, encode, normalize, to_unit
from kireji.data.augment.randaugment import FILL, randaugment
from kireji.data.augment.sample import Sample
from kireji.data.examples import Batch
from kireji.data.source import Source


class Draws(NamedTuple):
    """One example's random numbers, each uniform in [−1, 1]."""

    flips: jax.Array
    brightness: jax.Array
    contrast: jax.Array
    saturation: jax.Array
    hue: jax.Array
    noise: jax.Array
    area: jax.Array
    aspect: jax.Array
    place: jax.Array
    angles: jax.Array
    zoom: jax.Array
    shift: jax.Array
    gamma: jax.Array
    blur: jax.Array
    resolution: jax.Array

    @classmethod
    def of(cls, key: jax.Array) -> "Draws":
        """Draws them all. Do not reorder these indices: that changes seeded runs. Use a new key for a new draw."""
        drawn = jax.random.uniform(key, (24,), minval=-1)
        return cls(
            flips=drawn[0:4],
            brightness=drawn[4],
            contrast=drawn[5],
            saturation=drawn[6],
            hue=drawn[7],
            noise=drawn[9],
            area=drawn[10],
            aspect=drawn[11],
            place=drawn[12:15],
            angles=drawn[15:18],
            zoom=drawn[18],
            shift=drawn[19:22],
            gamma=drawn[8],
            blur=drawn[22],
            resolution=drawn[23],
        )


@dataclass(frozen=True)
class Augment(Part, kind="standard"):
    """Changes training examples at random. Zero switches a change off. A target moves with its image.

    Example:
        >>> kireji.Augment(flip=(1,), rotate=20, brightness=0.2)
    """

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
    gamma: Annotated[float, Range(0, 0.9)] = 0.0
    """Raises the image, scaled to its own range, to a power within 1 ± this."""
    blur: Amount = 0.0
    """The largest σ of a Gaussian blur, in pixels. A quarter of the examples get one."""
    low_resolution: Annotated[float, Range(0, 0.9)] = 0.0
    """The largest share of the resolution that is lost. A quarter of the examples lose some."""
    thick_axis: Natural | None = None
    """The axis across a volume's thick slices. Warps and blurs then stay within the slices."""
    rescale: Annotated[float, Range(1, 8)] = field(default=1.0, kw_only=True)
    """The largest factor by which a quarter of the examples are enlarged or shrunk, for files at another scale."""

    def __call__(self, key: jax.Array, batch: Batch, rows: jax.Array, source: Source, axis_name: str | None) -> Batch:
        """Augments a batch. `key` is the step's and `rows` are global, so the result ignores the sharding."""
        example_key, mix_key = jax.random.split(key)
        pixels = are_pixels(batch["inputs"], source)

        def one(row: jax.Array, image: jax.Array, target: jax.Array) -> mixing.Pair:
            sample = Sample(to_unit(image, source), target, source.target_type, pixels)
            sample = self.example(jax.random.fold_in(example_key, row), sample)
            return sample.image, sample.target

        inputs, targets = jax.vmap(one)(rows, batch["inputs"], batch["targets"])
        if source.has_classes and source.target_type.dense:
            chex.assert_equal_shape_prefix([inputs, targets], 1 + source.rank)
        inputs, targets = self._mix(mix_key, inputs, encode(targets, source), source, axis_name)
        if self.label_smoothing:
            targets += self.label_smoothing * (targets.mean(-1, keepdims=True) - targets)
        return batch | {"inputs": normalize(inputs, source) if pixels else inputs, "targets": targets}

    def example(self, key: jax.Array, sample: Sample) -> Sample:
        """Changes one example: flips, colour, one warp, noise. A subclass adds its own changes here."""
        draw_key, noise_key, policy_key = jax.random.split(key, 3)
        draws = Draws.of(draw_key)
        for axis in self.flip:
            sample = sample.flipped(axis, draws.flips[axis] > 0)
        sample = sample.recoloured(self._jitter(sample, draws))
        if self.thick_axis is None:
            sample = self._blurred_and_warped(policy_key, sample, draws)
        else:
            sample = sample.by_slice(
                self.thick_axis, lambda slices: self._blurred_and_warped(policy_key, slices, draws)
            )
        if self.noise:
            noise = self.noise * jnp.abs(draws.noise) * jax.random.normal(noise_key, sample.image.shape)
            sample = sample.recoloured(sample.image + noise)
        return sample

    def _blurred_and_warped(self, policy_key: jax.Array, sample: Sample, draws: Draws) -> Sample:
        if self.blur:
            sample = sample.recoloured(colour.blurred(sample.image, self.blur * _now_and_then(draws.blur)))
        if self.low_resolution:
            kept = 1 - self.low_resolution * _now_and_then(draws.resolution)
            sample = sample.recoloured(colour.coarsened(sample.image, kept))
        maps = self._maps(sample.shape, draws)
        if self.rescale > 1:
            maps.append(self._rescaling(jax.random.fold_in(policy_key, 1), sample.shape))
        if self.randaugment:
            image, matrix = randaugment(policy_key, sample.image, self.randaugment, self.randaugment_magnitude)
            sample = sample.recoloured(image)
            maps.append(matrix)
        if maps:
            positions = geometry.positions(geometry.compose(*maps), sample.shape)
            sample = sample.resampled(positions, FILL if self.randaugment else 0.0)
        return sample

    def _jitter(self, sample: Sample, draws: Draws) -> jax.Array:
        image = colour.gamma(sample.image, 1 + self.gamma * draws.gamma) if self.gamma else sample.image
        if not sample.pixels:
            return image * (1 + self.contrast * draws.contrast) + self.brightness * draws.brightness
        if self.brightness:
            image = colour.brightness(image, 1 + self.brightness * draws.brightness)
        if self.contrast:
            image = colour.contrast(image, 1 + self.contrast * draws.contrast)
        if self.saturation:
            image = colour.saturation(image, 1 + self.saturation * draws.saturation)
        if self.hue:
            image = colour.hue(image, self.hue * draws.hue)
        return image

    def _maps(self, shape: tuple[int, ...], draws: Draws) -> list[jax.Array]:
        rank, size = len(shape), jnp.array(shape)
        maps = []
        if self.crop_area < 1:
            area = 1 - (1 - self.crop_area) * jnp.abs(draws.area)
            stretch = (4 / 3) ** (draws.aspect * jnp.array([0.5, -0.5, 0])[:rank])
            sides = jnp.minimum(area ** (1 / rank) * stretch, 1)
            maps.append(geometry.translation(draws.place[:rank] * size * (1 - sides) / 2))
            maps.append(geometry.scaling(sides))
        if self.rotate:
            for number, plane in enumerate(itertools.combinations(range(rank), 2)):
                maps.append(geometry.rotation(self.rotate * draws.angles[number], rank, plane))
        if self.zoom:
            maps.append(geometry.scaling(jnp.repeat(1 + self.zoom * draws.zoom, rank)))
        if self.shift:
            maps.append(geometry.translation(self.shift * size * draws.shift[:rank]))
        return maps

    def _rescaling(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Draws a factor that is uniform in its logarithm. An enlarged view may lie anywhere in the example."""
        drawn = jax.random.uniform(key, (2 + len(shape),), minval=-1)
        sides = jnp.repeat(jnp.where(drawn[0] > 0.5, self.rescale ** drawn[1], 1), len(shape))
        place = drawn[2:] * jnp.array(shape) * jnp.maximum(1 - sides, 0) / 2
        return geometry.compose(geometry.translation(place), geometry.scaling(sides))

    def _mix(
        self, key: jax.Array, inputs: jax.Array, targets: jax.Array, source: Source, axis_name: str | None
    ) -> mixing.Pair:
        mixup_key, cutmix_key, choice_key = jax.random.split(key, 3)
        results = []
        if self.mixup:
            results.append(mixing.mixup(mixup_key, inputs, targets, self.mixup, self.mixup_count, axis_name))
        if self.cutmix:
            results.append(mixing.cutmix(cutmix_key, inputs, targets, self.cutmix, axis_name, source.target_type.dense))
        if len(results) == 2:
            take_mixup = jax.random.bernoulli(choice_key)
            return jax.tree.map(lambda blended, pasted: jnp.where(take_mixup, blended, pasted), *results)
        return results[0] if results else (inputs, targets)

    def check(self, source: Source) -> None:
        if any(axis >= source.rank for axis in self.flip):
            raise UserError(f"--augment.flip takes axes from 0 to {source.rank - 1}.")
        if self.thick_axis is not None and (source.rank != 3 or self.thick_axis > 2):
            raise UserError("--augment.thick_axis takes 0, 1 or 2, and works on volumes only.")
        if self.randaugment and source.rank != 2:
            raise UserError("--augment.randaugment works on photographs only.")
        if source.not_augmentable and self != Augment():
            raise UserError(f"{source.kind} data takes no --augment keys: {source.not_augmentable}.")
        if self.label_smoothing and not source.has_classes:
            raise UserError("--augment.label_smoothing needs classes.")

    def idle_keys(self, source: Source) -> dict[str, str]:
        """Lists the keys that can have no effect, each with the reason."""
        idle: dict[str, str] = {}
        if not (source.pixels and source.channels == 3):
            idle |= dict.fromkeys(("saturation", "hue"), "the inputs are not RGB pixels")
        if not self.randaugment:
            idle["randaugment_magnitude"] = "--augment.randaugment is 0"
        if not self.mixup:
            idle["mixup_count"] = "--augment.mixup is 0"
        return idle


def _now_and_then(draw: jax.Array) -> jax.Array:
    """Gives 0 three times in four, and else uniform up to 1."""
    return jnp.maximum(2 * draw - 1, 0)
