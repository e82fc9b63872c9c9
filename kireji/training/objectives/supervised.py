"""The task's own loss on one augmented view."""

from dataclasses import dataclass
from typing import Any

import jax

from kireji.common.errors import UserError
from kireji.data.examples import Batch
from kireji.training.objectives.base import Objective, Terms
from kireji.training.tasks.base import Task


@dataclass(frozen=True)
class Supervised(Objective, kind="supervised"):
    """Minimises the task's own loss on one augmented view.

    Example:
        >>> dataclasses.replace(kireji.get("vit_fake"), objective=kireji.Supervised())
    """

    def __call__(self, batch: Batch, keys: jax.Array, networks: Any) -> Terms:
        return networks.task_loss(networks.trained(batch["inputs"]), batch)

    def check(self, task: Task) -> None:
        if not any(term.weight for term in task.losses):
            raise UserError("Every loss term has the weight 0. Raise one, with --task.losses.KIND.weight.")
