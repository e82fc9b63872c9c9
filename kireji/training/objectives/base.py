"""The base class of objectives, and the augmented views that one can ask for."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from kireji.common.config import Part
from kireji.common.errors import UserError
from kireji.data.augment import Augment
from kireji.data.examples import Batch
from kireji.data.source import Source
from kireji.training.tasks.base import Task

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
        """Returns an augmented batch. Views of one `draw` share their flips and warps.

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


Terms = dict[str, Any]
"""`loss`, which is minimised, and whatever else is to be logged as `train/<name>`: each one value an example.

`pictures` may hold arrays to draw at each evaluation: an `image`, and classes or maps beside it.
"""


@dataclass(frozen=True)
class Objective(Part):
    """What a training step minimises. A subclass implements `__call__`, and may ask for other `views`.

    Example:
        >>> class Plain(kireji.Objective):
        ...     def __call__(self, batch, keys, networks):
        ...         return networks.task_loss(networks.trained(batch["inputs"]), batch)
    """

    unlabelled_data: ClassVar[Literal["unused", "optional", "needed", "all"]] = "unused"
    """Whether `views` asks for unlabelled examples. With `all`, the training examples are among them."""
    ema_decay: ClassVar[float] = 0.0
    """What `train.ema` becomes if it is 0."""
    cost: ClassVar[float] = 1.0
    """About how many supervised steps one of its own costs, for the plan."""

    def __call__(self, batch: Batch, keys: jax.Array, networks: Any) -> Terms:
        """Returns `loss` and other terms to log, each with one value an example.

        Args:
            batch: What `views` made, with the run's `progress` from 0 to 1.
            keys: A random key for each example.
            networks: A `Networks`, which calls the `trained` network, its `ema` or a `teacher(name)`.
        """
        raise NotImplementedError

    def views(self, view: View, augment: Augment) -> Batch:
        """The batch to learn from. `augment` is the experiment's. Every entry must have a row for each example."""
        return view(augment)

    def teachers(self) -> dict[str, str]:
        """The frozen networks that it calls: for each name a workdir, an export or hub weights."""
        return {}

    def check(self, task: Task) -> None:
        """Raises `UserError` if it cannot work with the task."""

    def check_teacher(self, teacher: Any, data: Source) -> None:
        """Raises `UserError` if one of its `teachers`, just loaded, does not fit the student's `data`."""
