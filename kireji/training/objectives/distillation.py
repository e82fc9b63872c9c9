"""Distillation (Hinton et al., arXiv 1503.02531). Teacher and student see one augmented view (arXiv 2106.05237)."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
import optax

from kireji.common.config import Amount, Range
from kireji.common.errors import UserError
from kireji.data.augment import Augment
from kireji.data.examples import Batch
from kireji.data.source import Source
from kireji.training.inference.trained import Trained
from kireji.training.objectives.base import Objective, Terms, View
from kireji.training.objectives.networks import Frozen, Networks
from kireji.training.tasks.base import Task

_OF_PIXELS = ("spacing", "modalities", "window", "white", "bands", "bits")


@dataclass(frozen=True)
class Distillation(Objective, kind="distillation"):
    """Learns the targets, and a frozen teacher's class probabilities on labelled and unlabelled examples.

    Example:
        >>> kireji.Distillation(teacher=("runs/large",), temperature=4.0)
    """

    teacher: tuple[str, ...] = ()
    """A workdir, an export or hub weights. Several, with commas between, are an ensemble."""
    temperature: Annotated[float, Range(0.01)] = 2.0
    label_weight: Amount = 1.0
    """The weight of the task's own loss. With 0 the student learns from the teacher alone."""

    unlabelled_data: ClassVar = "optional"
    cost: ClassVar = 2.0

    def teachers(self) -> dict[str, str]:
        places = self.teacher or ("",)
        return {f"teacher_{number}" if number > 1 else "teacher": place for number, place in enumerate(places, 1)}

    def views(self, view: View, augment: Augment) -> Batch:
        return view(augment) | ({"unlabelled": view(augment, unlabelled=True)} if view.has_unlabelled else {})

    def __call__(self, batch: Batch, keys: jax.Array, networks: Networks) -> Terms:
        views = [batch, batch["unlabelled"]] if "unlabelled" in batch else [batch]
        outputs = networks.trained.each(*(view["inputs"] for view in views))
        terms = networks.task_loss(outputs[0], batch)

        inputs = jnp.concatenate([view["inputs"] for view in views])
        source = networks.experiment.data
        each_teacher = [_logits(networks.teacher(name), inputs, source) for name in self.teachers()]
        wanted = jnp.split(jnp.stack(each_teacher).mean(0), len(views))
        gaps = [
            self._gap(ours["main"], theirs, view) for ours, theirs, view in zip(outputs, wanted, views, strict=True)
        ]
        gap = jnp.stack(gaps).mean(0)

        answers = {"teacher": wanted[-1].argmax(-1), "student": outputs[-1]["main"].argmax(-1)}
        return terms | {
            "loss": self.label_weight * terms["loss"] + gap,
            "distillation": gap,
            "pictures": {"image": views[-1]["inputs"], **answers},
        }

    def _gap(self, student: jax.Array, teacher: jax.Array, view: Batch) -> jax.Array:
        """T² KL(softmax(teacher / T) ‖ softmax(student / T)), averaged over the positions that count."""
        log_student, log_teacher = (jax.nn.log_softmax(logits / self.temperature) for logits in (student, teacher))
        divergence = optax.losses.kl_divergence_with_log_targets(log_student, log_teacher)
        counts, positions = view["targets"].sum(-1), tuple(range(1, student.ndim - 1))
        return self.temperature**2 * (divergence * counts).sum(positions) / jnp.maximum(counts.sum(positions), 1e-6)

    def check(self, task: Task) -> None:
        if task.target not in ("label", "mask"):
            raise UserError(f"Distillation needs one class an example or a position, which {task.kind} does not give.")

    def check_teacher(self, teacher: Trained, data: Source) -> None:
        teacher.require_head()
        who, theirs = f"The teacher, the {teacher.origin},", teacher.experiment.data
        _check_targets(who, theirs, data)
        _check_reading(who, theirs, data)


def _logits(teacher: Frozen, inputs: jax.Array, ours: Source) -> jax.Array:
    """Calls a teacher. One that was trained on whole images of another size gets them at that size."""
    theirs = teacher.model.experiment.data
    if theirs.windowed or ours.windowed or theirs.size == ours.size:
        return teacher(inputs)["main"]
    logits = teacher(_resized(inputs, theirs.size))["main"]
    return _resized(logits, ours.size) if ours.target_type.dense else logits


def _resized(grids: jax.Array, size: tuple[int, ...]) -> jax.Array:
    return jax.image.resize(grids, (len(grids), *size, grids.shape[-1]), "linear")


def _check_targets(who: str, theirs: Source, ours: Source) -> None:
    if theirs.target == "none":
        raise UserError(f"{who} was only pretrained, and knows no classes. Give it as --model.pretrained.")
    if theirs.target != ours.target:
        raise UserError(f"{who} gives a {theirs.target}, and this data has a {ours.target}.")
    if theirs.classes != ours.classes and theirs.class_names() != ours.class_names():
        raise UserError(
            f"{who} has the classes {_some(theirs.class_names())}, and this data has {_some(ours.class_names())}. "
            "Train a teacher on these classes, in this order."
        )


def _check_reading(who: str, theirs: Source, ours: Source) -> None:
    keys = _differing(theirs, ours, (*_OF_PIXELS, "scale") if theirs.windowed else _OF_PIXELS)
    flags = [f"--data.{key}={_as_typed(getattr(theirs, key))}" for key in keys]
    if theirs.windowed != ours.windowed:
        flags.append(f"--data.tiles={_as_typed(theirs.windowed)}")
    if flags:
        raise UserError(f"{who} reads files in another way. So that both see alike, add {' '.join(flags)}")


def _differing(theirs: Source, ours: Source, keys: tuple[str, ...]) -> list[str]:
    shared = (key for key in keys if hasattr(theirs, key) and hasattr(ours, key))
    return [key for key in shared if getattr(theirs, key) != getattr(ours, key)]


def _as_typed(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _some(names: tuple[str, ...]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
