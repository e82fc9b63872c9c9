"""Self-training: the weights' average labels a weak view of unlabelled examples, and the student learns a strong one.

It follows FixMatch (arXiv 2001.07685) and UniMatch V2 (arXiv 2410.10777). With masks, a box is swapped between each
labelled and unlabelled example, as in bidirectional copy-paste (arXiv 2305.00673).
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from kireji.common.config import Fraction
from kireji.common.errors import UserError
from kireji.data.augment import Augment
from kireji.data.examples import Batch
from kireji.training.objectives.base import Objective, Terms, View
from kireji.training.objectives.networks import Networks
from kireji.training.tasks.base import Task

_JITTERS = ("brightness", "contrast", "saturation")
_OF_COLOUR = (*_JITTERS, "hue", "gamma", "noise", "blur", "low_resolution")
_ACROSS_EXAMPLES = ("mixup", "cutmix", "label_smoothing")


@dataclass(frozen=True)
class SelfTraining(Objective, kind="self_training"):
    """Learns the targets, and the EMA's confident pseudo-labels on unlabelled examples.

    Example:
        >>> kireji.SelfTraining(threshold=0.95, warmup=0.1)
    """

    threshold: Fraction = 0.9
    """The least confidence of a pseudo-label that is learned."""
    warmup: Fraction = 0.2
    """The share of the run before pseudo-labels count."""
    strength: Fraction = 0.4
    """The least brightness, contrast and saturation jitter of the strong view."""
    paste: Fraction = 0.67
    """The side of the box that is swapped, as a share of the input's. Masks only."""

    unlabelled_data: ClassVar = "needed"
    ema_decay: ClassVar = 0.99
    cost: ClassVar = 2.3

    def views(self, view: View, augment: Augment) -> Batch:
        weak = _without(augment, *_OF_COLOUR, *_ACROSS_EXAMPLES, "randaugment")
        jitter: dict[str, Any] = {name: max(getattr(augment, name), self.strength) for name in _JITTERS}
        strong = replace(_without(augment, *_ACROSS_EXAMPLES), **jitter)
        if view.source.target_type.dense:  # The two views must line up, and RandAugment moves the image.
            strong = replace(strong, randaugment=0)
        elif view.source.pixels and view.source.rank == 2:
            strong = replace(strong, randaugment=augment.randaugment or 2)
        unlabelled = view(weak, unlabelled=True)
        return view(augment) | {
            "weak": unlabelled["inputs"],
            "strong": view(strong, unlabelled=True)["inputs"],
            "inside": unlabelled["targets"].sum(-1) > 0,
        }

    def __call__(self, batch: Batch, keys: jax.Array, networks: Networks) -> Terms:
        chances = jax.nn.softmax(networks.ema(batch["weak"])["main"])
        is_confident = (chances.max(-1) >= self.threshold) & batch["inside"]
        counts = is_confident & (batch["progress"] >= self.warmup).reshape(-1, *[1] * (is_confident.ndim - 1))
        pseudo_labels = jax.nn.one_hot(chances.argmax(-1), chances.shape[-1]) * counts[..., None]

        labelled, unlabelled = batch, batch | {"inputs": batch["strong"], "targets": pseudo_labels}
        if pseudo_labels.ndim > 2 and self.paste:
            box = jax.vmap(self._box, (0, None))(keys, pseudo_labels.shape[1:-1])
            labelled, unlabelled = _pasted(box, labelled, unlabelled), _pasted(box, unlabelled, labelled)
        on_labelled, on_unlabelled = networks.trained.each(labelled["inputs"], unlabelled["inputs"])
        terms, unlabelled_loss = (
            networks.task_loss(on_labelled, labelled),
            networks.task_loss(on_unlabelled, unlabelled),
        )

        return terms | {
            "loss": terms["loss"] + unlabelled_loss["loss"],
            "unlabelled_loss": unlabelled_loss["loss"],
            "confident": _count(is_confident) / jnp.maximum(_count(batch["inside"]), 1),
            "pictures": {"image": batch["weak"], "pseudo-label": jnp.where(is_confident, chances.argmax(-1), -1)},
        }

    def _box(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """`[*shape, 1]`: true inside a box at a random place."""
        sides = [max(round(self.paste * side), 1) for side in shape]
        corner = jax.random.randint(key, (len(shape),), 0, jnp.array(shape) - jnp.array(sides) + 1)
        offsets = jnp.moveaxis(jnp.indices(shape), 0, -1) - corner
        return ((offsets >= 0) & (offsets < jnp.array(sides))).all(-1, keepdims=True)

    def check(self, task: Task) -> None:
        if task.target not in ("label", "mask"):
            raise UserError(f"Self-training needs one class an example or a position, which {task.kind} does not give.")


def _without(augment: Augment, *names: str) -> Augment:
    zeros: dict[str, Any] = dict.fromkeys(names, 0)
    return replace(augment, **zeros)


def _pasted(box: jax.Array, inner: Batch, outer: Batch) -> Batch:
    return inner | {key: jnp.where(box, inner[key], outer[key]) for key in ("inputs", "targets")}


def _count(flags: jax.Array) -> jax.Array:
    return flags.reshape(len(flags), -1).sum(1)
