"""The augmented views that an objective can ask for."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from kireji.common.errors import UserError
from kireji.data.augment import Augment
from kireji.data.examples import Batch
from kireji.data.source import Source

_UNLABELLED_STREAM = 2**30


@dataclass(frozen=True)
class View:
    """Augments one step's examples."""

    key: jax.Array
    rows: jax.Array
    source: Source
    axis_name: str
    labelled: Batch
    unlabelled: Batch | None

    @property
    def has_unlabelled(self) -> bool:
        return self.unlabelled is not None

    def __call__(self, augment: Augment, draw: int = 0, *, unlabelled: bool = False) -> Batch:
        """Views of one `draw` share their flips and warps.

        An `unlabelled` view has other examples, as many. Its targets are the first class, and none outside the image.
        """
        stream = draw + _UNLABELLED_STREAM * unlabelled
        key = jax.random.fold_in(self.key, stream) if stream else self.key
        return augment(key, self._blank() if unlabelled else self.labelled, self.rows, self.source, self.axis_name)

    def _blank(self) -> Batch:
        if self.unlabelled is None:
            raise UserError("This objective has no unlabelled examples. Set its `unlabelled_data` to 'needed'.")
        targets = self.labelled["targets"]
        outside = self.unlabelled.get("outside", jnp.zeros(targets.shape, bool))
        ignored = jnp.where(outside, self.source.target_type.outside, 0).astype(targets.dtype)
        return self.labelled | {"inputs": self.unlabelled["inputs"], "targets": ignored}
