"""What classification and segmentation share: loss terms on soft targets, and per-class scores."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from common.config import Amount
from common.errors import UserError
from data.examples import Batch
from data.source import Splits
from training.tasks.base import Loss, Task


def _mean_over_positions(by_class: jax.Array, batch: Batch) -> jax.Array:
    """Weights `by_class` with the targets. Ignored positions have none, and so do not count."""
    targets, axes = batch["targets"], tuple(range(1, by_class.ndim))
    return (by_class * targets * batch["class_weights"]).sum(axes) / jnp.maximum(targets.sum(axes), 1e-6)


def _overlap(outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Soft |P ∩ T| and |P| + |T|, as `[batch, classes]`."""
    predicted, axes = jax.nn.softmax(outputs) * targets.sum(-1, keepdims=True), tuple(range(1, outputs.ndim - 1))
    return (predicted * targets).sum(axes), (predicted + targets).sum(axes)


@dataclass(frozen=True)
class CrossEntropy(Loss, kind="cross_entropy"):
    """−Σ t log p."""

    def __call__(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        return _mean_over_positions(-jax.nn.log_softmax(outputs), batch)


@dataclass(frozen=True)
class Focal(Loss, kind="focal"):
    """−Σ t (1 − p)^γ log p (Lin et al., arXiv 1708.02002)."""

    gamma: Amount = 2.0

    def __call__(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        log_p = jax.nn.log_softmax(outputs)
        # For γ < 1 the slope at p = 1 is infinite.
        return _mean_over_positions(-(jnp.maximum(-jnp.expm1(log_p), 1e-12) ** self.gamma) * log_p, batch)


@dataclass(frozen=True)
class Jaccard(Loss, kind="jaccard"):
    """1 − (|P ∩ T| + 1) / (|P ∪ T| + 1), averaged over classes."""

    def __call__(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        both, total = _overlap(outputs, batch["targets"])
        return 1 - ((both + 1) / (total - both + 1)).mean(-1)


@dataclass(frozen=True)
class Dice(Loss, kind="dice"):
    """1 − (2 |P ∩ T| + 1) / (|P| + |T| + 1), averaged over classes."""

    def __call__(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        both, total = _overlap(outputs, batch["targets"])
        return 1 - ((2 * both + 1) / (total + 1)).mean(-1)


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

    def loss(self, outputs: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        return super().loss(outputs, batch | {"class_weights": jnp.array(self.class_weights or 1.0)})


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """`top / bottom`, and NaN where there is nothing to score."""
    return np.divide(top, bottom, out=np.full(np.shape(top), np.nan), where=bottom > 0)


def mean_of_present(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return ratio(np.nansum(values, axis), np.sum(~np.isnan(values), axis))


def class_scores(confusion: np.ndarray) -> dict[str, np.ndarray]:
    """Scores by class, from one or a stack of confusion matrices.

    A class in neither truth nor prediction has no IoU or Dice; predicting an absent class scores 0.
    """
    right, true, predicted = np.diagonal(confusion, 0, -2, -1), confusion.sum(-1), confusion.sum(-2)
    return {
        "count": true,
        "precision": ratio(right, predicted),
        "recall": ratio(right, true),
        "iou": ratio(right, true + predicted - right),
        "dice": ratio(2 * right, true + predicted),
    }
