"""Loss terms on class probabilities."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from kireji.common.config import Amount
from kireji.data.examples import Batch
from kireji.training.hardware.devices import AXIS
from kireji.training.tasks.base import Loss


def _mean_over_positions(by_class: jax.Array, batch: Batch) -> jax.Array:
    """Weights `by_class` with the targets. Ignored positions have none, and so do not count."""
    targets, axes = batch["targets"], tuple(range(1, by_class.ndim))
    return (by_class * targets * batch["class_weights"]).sum(axes) / jnp.maximum(targets.sum(axes), 1e-6)


def _overlap(outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Computes soft |P ∩ T| and |P| + |T|, as `[batch, classes]`."""
    predicted, axes = jax.nn.softmax(outputs) * targets.sum(-1, keepdims=True), tuple(range(1, outputs.ndim - 1))
    return (predicted * targets).sum(axes), (predicted + targets).sum(axes)


@dataclass(frozen=True)
class CrossEntropy(Loss, kind="cross_entropy"):
    """Computes the cross-entropy, −Σ t log p.

    Example:
        >>> kireji.Classification(losses=(kireji.CrossEntropy(),))
    """

    def __call__(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        return _mean_over_positions(-jax.nn.log_softmax(outputs), batch)


@dataclass(frozen=True)
class Focal(Loss, kind="focal"):
    """Computes the focal loss, −Σ t (1 − p)^γ log p (Lin et al., arXiv 1708.02002).

    Example:
        >>> kireji.Segmentation(losses=(kireji.Focal(gamma=1.5),))
    """

    gamma: Amount = 2.0
    """γ. The higher it is, the less easy examples count."""

    def __call__(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        log_p = jax.nn.log_softmax(outputs)
        # For γ < 1 the gradient at p = 1 is infinite.
        return _mean_over_positions(-(jnp.maximum(-jnp.expm1(log_p), 1e-12) ** self.gamma) * log_p, batch)


@dataclass(frozen=True)
class Jaccard(Loss, kind="jaccard"):
    """Computes the soft IoU loss, 1 − (|P ∩ T| + 1) / (|P ∪ T| + 1), averaged over classes.

    Example:
        >>> kireji.Segmentation(losses=(kireji.Jaccard(weight=0.5),))
    """

    def __call__(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        both, total = _overlap(outputs, batch["targets"])
        return 1 - ((both + 1) / (total - both + 1)).mean(-1)


@dataclass(frozen=True)
class Dice(Loss, kind="dice"):
    """Computes the soft Dice loss, 1 − (2 |P ∩ T| + 1) / (|P| + |T| + 1), averaged over classes.

    Example:
        >>> kireji.Segmentation(losses=(kireji.CrossEntropy(), kireji.Dice()))
    """

    def __call__(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        both, total = _overlap(outputs, batch["targets"])
        return 1 - ((2 * both + 1) / (total + 1)).mean(-1)


@dataclass(frozen=True)
class BatchDice(Loss, kind="batch_dice"):
    """Computes the Dice loss with sums over the whole batch, for patches that may lack a class.

    Example:
        >>> kireji.Segmentation(losses=(kireji.CrossEntropy(), kireji.BatchDice()))
    """

    def __call__(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        both, total = _overlap(outputs, batch["targets"])
        if "rows" in batch:  # Only in training: a score must not depend on its batch.
            both, total = jax.lax.psum((both.sum(0), total.sum(0)), AXIS)
        return jnp.broadcast_to(1 - ((2 * both + 1) / (total + 1)).mean(-1), len(outputs))


@dataclass(frozen=True)
class DeepSupervision(Loss, kind="deep_supervision"):
    """Computes the cross-entropy of the model's `coarse` outputs on pooled targets, with weights ½, ¼, ...

    Example:
        >>> kireji.Segmentation(losses=(kireji.CrossEntropy(), kireji.DeepSupervision()))
    """

    def __call__(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        total, targets = jnp.zeros(len(outputs)), batch["targets"]
        for number, logits in enumerate(batch["outputs"].get("coarse", ()), 1):
            cell = tuple(fine // coarse for fine, coarse in zip(targets.shape, logits.shape, strict=True))
            shares = jax.lax.reduce_window(targets, 0.0, jax.lax.add, cell, cell, "VALID")
            total += _mean_over_positions(-jax.nn.log_softmax(logits), batch | {"targets": shares}) / 2**number
        return total
