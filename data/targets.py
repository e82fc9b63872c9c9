"""What a network can learn to give. A target owns its encoding and how it moves."""

from dataclasses import dataclass
from typing import Any

import jax

from kireji.data.examples import IGNORE


@dataclass(frozen=True)
class Target:
    name: str
    dense: bool
    """Whether it has a value at each position of the image, and so moves with the image."""
    has_classes: bool
    """Whether it holds class indices. Those are moved by nearest neighbour, and reach a loss one-hot."""

    def encode(self, targets: Any, classes: int) -> jax.Array:
        """As a loss gets them. An ignored position has no class, so its row is all zero."""
        return jax.nn.one_hot(targets, classes) if self.has_classes else targets

    @property
    def outside(self) -> int:
        """What a warp fills in where it reaches outside the image."""
        return IGNORE if self.has_classes else 0


TARGETS = {
    target.name: target
    for target in (
        Target("label", dense=False, has_classes=True),
        Target("mask", dense=True, has_classes=True),
        Target("image", dense=True, has_classes=False),
        Target("values", dense=False, has_classes=False),
        Target("none", dense=False, has_classes=False),
    )
}
