"""What the train step asks of an objective, and what it offers in return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax

from common.config import Part
from data.augment import Augment
from data.examples import Batch
from training.tasks.base import Task

if TYPE_CHECKING:
    from training.objectives.networks import Networks

Terms = dict[str, jax.Array]
"""`loss`, which is minimised, and whatever else is to be logged as `train/<name>`: each one value an example."""
View = Callable[..., Batch]
"""`view(augment, draw=0)` augments the step's batch. Views of one `draw` share their flips and warps."""


@dataclass(frozen=True)
class Objective(Part):
    def __call__(self, batch: Batch, keys: jax.Array, networks: "Networks") -> Terms:
        """`batch` is what `views` made, and `keys` holds a random key for each of its examples."""
        raise NotImplementedError

    def views(self, view: View, augment: Augment) -> Batch:
        """The batch to learn from. `augment` is the experiment's. Every entry must have a row for each example."""
        return view(augment)

    def teachers(self) -> dict[str, str]:
        """The frozen networks that it calls: for each name a workdir, an export or hub weights."""
        return {}

    def check(self, task: Task) -> None:
        """Raises `UserError` if it cannot work with the task."""
