"""What classification and segmentation share: a weight for each class."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from kireji.common.config import Amount
from kireji.common.errors import UserError
from kireji.data.examples import Batch
from kireji.data.source import Source, Splits
from kireji.training.tasks.base import Loss, Task
from kireji.training.tasks.losses import CrossEntropy, Dice, Jaccard


@dataclass(frozen=True)
class ClassTask(Task, abstract=True):
    losses: tuple[Loss, ...] = (CrossEntropy(),)
    class_weights: tuple[Amount, ...] = ()
    """One weight a class, for cross-entropy and focal loss."""
    balance_classes: bool = False
    """Without class weights, take them as the inverse of each class's frequency in training."""

    def resolve(self, splits: Splits) -> Self:
        classes, counts = len(splits.classes), splits.counts
        if self.class_weights and len(self.class_weights) != classes:
            raise UserError(f"--task.class_weights needs {classes} values, for {', '.join(splits.classes[:20])}.")
        if self.class_weights or not self.balance_classes or not splits.train:
            return self
        if counts is None and splits.train.labels is not None:
            counts = np.bincount(splits.train.labels, minlength=classes)
        if counts is None:
            raise UserError("This data does not count its classes. Give --task.class_weights instead.")
        weights = counts.sum() / (np.count_nonzero(counts) * np.where(counts, counts, np.inf))
        return replace(self, class_weights=tuple(weights.round(6).tolist()))

    def idle_keys(self, source: Source) -> dict[str, str]:
        if all(isinstance(term, Dice | Jaccard) for term in self.losses if term.weight):
            return dict.fromkeys(("class_weights", "balance_classes"), "Dice and Jaccard losses take no class weights")
        return {}

    def loss(self, outputs: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        return super().loss(outputs, batch | {"class_weights": jnp.array(self.class_weights or 1.0)})
