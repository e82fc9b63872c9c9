"""One example on its way through augmentation. Whatever moves its image moves a dense target too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from kireji.data.augment import geometry
from kireji.data.targets import Target


@dataclass(frozen=True)
class Sample:
    image: jax.Array
    """`[*space, channels]` in float32."""
    target: jax.Array
    """As the source gave it: classes are still indices."""
    target_type: Target
    pixels: bool
    """Whether the image lies in [0, 1]. If not, the source has standardised it."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.image.shape[:-1]

    def recoloured(self, image: jax.Array) -> Self:
        """With other values in the same places."""
        return replace(self, image=image)

    def rearranged(self, move: Callable[[jax.Array], jax.Array]) -> Self:
        """Applies a flip, a roll or any other reordering of the leading, spatial axes."""
        return replace(
            self, image=move(self.image), target=move(self.target) if self.target_type.dense else self.target
        )

    def by_slice(self, axis: int, change: Callable[[Self], Self]) -> Self:
        """Applies a change of 2-D samples to a volume, whose slices along `axis` it sees as channels."""
        volume = self.rearranged(lambda array: jnp.moveaxis(array, axis, 2))
        changed = change(replace(volume, image=jax.lax.collapse(volume.image, 2, 4)))
        volume = replace(changed, image=changed.image.reshape(volume.image.shape))
        return volume.rearranged(lambda array: jnp.moveaxis(array, 2, axis))

    def resampled(self, positions: Sequence[jax.Array] | jax.Array, fill: float = 0.0) -> Self:
        """Reads each place from `positions`, `[rank, *space]` in pixels. Outside, a mask is ignored."""
        if not self.target_type.dense:
            return replace(self, image=geometry.sample_at(self.image, positions, fill))
        channels, classes = self.image.shape[-1], self.target_type.has_classes
        both = jnp.concatenate([self.image, self.target.reshape(*self.shape, -1).astype(jnp.float32)], -1)
        is_target = np.arange(both.shape[-1]) >= channels
        fills = jnp.where(is_target, self.target_type.outside, fill)
        both = geometry.sample_at(both, positions, fills, nearest=is_target & classes)
        target = both[..., channels:].reshape(self.target.shape)
        return replace(self, image=both[..., :channels], target=target.astype(self.target.dtype) if classes else target)
