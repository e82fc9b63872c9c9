"""Masked pretraining: the model hides patches of its input, and learns to predict them."""

from dataclasses import dataclass
from typing import ClassVar

import jax

from kireji.common.errors import UserError
from kireji.data.augment import Augment
from kireji.data.examples import Batch
from kireji.training.objectives.base import Objective, Terms, View
from kireji.training.objectives.networks import Networks
from kireji.training.tasks.autoencoding import Autoencoding
from kireji.training.tasks.base import Task

_HOW = "Use --experiment=vit_mae, and then give its workdir as --model.pretrained."


@dataclass(frozen=True)
class Masked(Objective, kind="masked"):
    """Minimises the model's `patch_error` on training and unlabelled examples alike. It reads no target.

    Example:
        >>> dataclasses.replace(kireji.get("vit_mae"), objective=kireji.Masked())
    """

    unlabelled_data: ClassVar = "all"

    def views(self, view: View, augment: Augment) -> Batch:
        return {"inputs": view(augment, unlabelled=view.has_unlabelled)["inputs"]}

    def __call__(self, batch: Batch, keys: jax.Array, networks: Networks) -> Terms:
        outputs = networks.trained(batch["inputs"])
        if "patch_error" not in outputs:
            raise UserError(f"The masked objective needs a model with the output 'patch_error'. {_HOW}")
        return {"loss": outputs["patch_error"]}

    def check(self, task: Task) -> None:
        if not isinstance(task, Autoencoding):
            raise UserError(f"The masked objective pretrains an encoder, and cannot learn {task.kind}. {_HOW}")
