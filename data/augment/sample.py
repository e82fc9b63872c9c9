"""One example during augmentation. Every method that moves its image moves its target too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from kireji.data.augment import geometry
from kireji.data.targets import Target

Move = Callable[[jax.Array], jax.Array]


@dataclass(frozen=True)
class Sample:
    """Holds one image with its target, for `Augment.example` to change.

    Example:
        >>> sample.recoloured(1 - sample.image).rearranged(jnp.rot90)
    """

    image: jax.Array
    """`[*space, channels]` in float32."""
    target: jax.Array
    """As the source gave it: classes are still indices."""
    target_type: Target
    pixels: bool
    """Whether the image lies in [0, 1]. If not, the source has standardised it."""
    slice_axis: int | None = None
    """Inside `by_slice`, the axis of the volume that the image no longer has."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.image.shape[:-1]

    def recoloured(self, image: jax.Array) -> Self:
        """Replaces the image's values, and moves nothing."""
        return replace(self, image=image)

    def flipped(self, axis: int, chosen: jax.Array | bool = True) -> Self:
        """Mirrors a spatial axis, if `chosen`."""
        moved = self._reordered(lambda array: jnp.where(chosen, jnp.flip(array, axis), array))
        corrected = self.target_type.flipped(moved.target, self._components[axis])
        return replace(moved, target=jnp.where(chosen, corrected, moved.target))

    def rearranged(self, move: Move) -> Self:
        """Applies a quarter turn, a roll or any other reordering of the leading, spatial axes."""

        def jacobian() -> jax.Array:
            origins = move(jnp.moveaxis(jnp.indices(self.shape, float), 0, -1))
            each = geometry.jacobian(origins).reshape(-1, len(self.shape), len(self.shape))
            return jnp.median(each, 0)  # The median ignores the seam of a roll.

        return self._reordered(move)._corrected(jacobian)

    def by_slice(self, axis: int, change: Callable[[Self], Self]) -> Self:
        """Applies a change of 2-D samples to a volume, whose slices along `axis` it sees as channels."""
        volume = self._reordered(lambda array: jnp.moveaxis(array, axis, 2))
        changed = change(replace(volume, image=jax.lax.collapse(volume.image, 2, 4), slice_axis=axis))
        volume = replace(changed, image=changed.image.reshape(volume.image.shape), slice_axis=None)
        return volume._reordered(lambda array: jnp.moveaxis(array, 2, axis))

    def resampled(self, positions: Sequence[jax.Array] | jax.Array, fill: float = 0.0) -> Self:
        """Reads each place from `positions`, `[rank, *space]` in pixels. Outside the image, a mask is ignored."""

        def jacobian() -> jax.Array:
            each = geometry.jacobian(jnp.stack(jnp.broadcast_arrays(*positions), -1))
            return each if self.target_type.dense else each.mean(tuple(range(len(self.shape))))

        if not self.target_type.dense:
            return replace(self, image=geometry.sample_at(self.image, positions, fill))._corrected(jacobian)
        channels, nearest = self.image.shape[-1], not self.target_type.interpolated
        both = jnp.concatenate([self.image, self.target.reshape(*self.shape, -1).astype(jnp.float32)], -1)
        is_target = np.arange(both.shape[-1]) >= channels
        fills = jnp.where(is_target, self.target_type.outside, fill)
        both = geometry.sample_at(both, positions, fills, nearest=is_target & nearest)
        target = both[..., channels:].reshape(self.target.shape).astype(self.target.dtype if nearest else both.dtype)
        return replace(self, image=both[..., :channels], target=target)._corrected(jacobian)

    @property
    def _components(self) -> list[int]:
        """For each spatial axis of the image, its component in the target's vectors."""
        return [axis for axis in range(len(self.shape) + 1) if axis != self.slice_axis][: len(self.shape)]

    def _reordered(self, move: Move) -> Self:
        target = move(self.target) if self.target_type.dense else self.target
        return replace(self, image=move(self.image), target=target)

    def _corrected(self, jacobian: Callable[[], jax.Array]) -> Self:
        """Lets the target turn its vectors. The Jacobian is computed only for a target that has some."""

        def turn(vectors: jax.Array) -> jax.Array:
            vectors, forward = jnp.asarray(vectors, float), jnp.linalg.inv(jacobian())
            forward = jnp.expand_dims(forward, tuple(range(forward.ndim - 2, vectors.ndim - 1)))
            return vectors.at[..., self._components].set((forward * vectors[..., None, self._components]).sum(-1))

        return replace(self, target=self.target_type.warped(self.target, turn))
