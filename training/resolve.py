"""From a request to a complete experiment: cheap checks first, then what weights and data decide."""

import os
from dataclasses import replace

from common.config import override
from common.errors import UserError, suggest
from data.dataset import Dataset
from data.source import Splits
from models.layers.kernels import bfloat16_is_faster
from models.pretrained.transfer import Pretrained
from training.experiment import Experiment
from training.hardware.devices import Devices


def checked(experiment: Experiment) -> Experiment:
    """Refuses what cannot work, without touching a file or a device, and writes values in one form."""
    experiment = override(experiment, {})
    data, task = experiment.data, experiment.task
    size = data.size * data.rank if len(data.size) == 1 else data.size
    if len(size) != data.rank:
        raise UserError(f"--data.size takes one number or {data.rank}, not {len(size)}.")
    if task.target != data.target:
        raise UserError(f"The {task.kind} task needs {task.target} targets, but {data.kind} data has {data.target}s.")
    if not any(term.weight for term in task.losses):
        raise UserError("Every loss term has the weight 0. Raise one, with --task.losses.KIND.weight.")
    scores = [score for score in task.scores if score != "loss" or not data.windowed]
    if (metric := experiment.best_metric.removeprefix("valid/")) not in scores:
        raise UserError(f"--train.best_metric: this task has no {metric!r}. {suggest(metric, scores)}")
    if not (experiment.train.steps or experiment.train.epochs):
        raise UserError("--train.epochs must be above 0.")
    if len(set(data.classes)) < len(data.classes):
        raise UserError("--data.classes names a class twice.")
    for name, values in {"mean": data.mean, "std": data.std}.items():
        if len(values) not in (0, 1, data.channels):
            raise UserError(f"--data.{name} takes one value, or one for each of the {data.channels} channels.")
    experiment.model.check(size)
    experiment.augment.check(data)
    folder = data.dir if not data.dir or "://" in data.dir else os.path.abspath(os.path.expanduser(data.dir))
    model = experiment.model
    if model.pretrained.lower() in ("none", "null", ""):
        model = replace(model, pretrained="none")
    elif os.path.isdir(local := os.path.expanduser(model.pretrained)):
        model = replace(model, pretrained=os.path.abspath(local))
    return replace(experiment, data=replace(data, size=size, dir=folder or None), model=model)


def check_batches(experiment: Experiment, devices: Devices, training: bool = True) -> None:
    train = experiment.train
    sizes = {"batch_size": (train.batch_size, devices.count * train.accumulate)} if training else {}
    if train.eval_batch_size and not experiment.data.windowed:
        sizes["eval_batch_size"] = (train.eval_batch_size, devices.count)
    for key, (size, parts) in sizes.items():
        if size % parts:
            micro = f" × {train.accumulate} micro-batches" if parts != devices.count else ""
            raise UserError(
                f"--train.{key}={size} does not divide over {devices.count} devices{micro}. "
                f"Try --train.{key}={-(-size // parts) * parts}."
            )


def with_weights(experiment: Experiment, pretrained: Pretrained | None) -> Experiment:
    """Writes out the architecture, and the input range that the pretrained weights expect."""
    data = experiment.data
    if pretrained:
        mean, std = (
            v if len(v) in (0, data.channels) else (sum(v) / len(v),) for v in (pretrained.mean, pretrained.std)
        )
        data = replace(data, mean=data.mean or mean, std=data.std or std)
    data = replace(data, mean=data.mean or (0.5,), std=data.std or (0.5,))
    return replace(experiment, data=data, model=experiment.model.resolve(data.size, pretrained and pretrained.encoder))


def with_data(experiment: Experiment, pretrained: Pretrained | None = None) -> tuple[Experiment, Splits]:
    """Loads the data, and writes out what its files decide, such as the classes."""
    splits = experiment.data.generate() if experiment.data.fake else experiment.data.load()
    data = replace(experiment.data, classes=splits.classes or experiment.data.classes, **(splits.inferred or {}))  # type: ignore[arg-type]
    if data.has_classes and len(data.classes) < 2:
        raise UserError(f"Training needs at least two classes, but this data has {list(data.classes)}.")
    data = data.named_by(pretrained.class_names) if pretrained else data
    return replace(experiment, data=data, task=experiment.task.resolve(replace(splits, classes=data.classes))), splits


def with_precision(experiment: Experiment) -> Experiment:
    if experiment.train.precision != "auto":
        return experiment
    return override(experiment, {"train.precision": "bfloat16" if bfloat16_is_faster() else "float32"})


def make_dataset(experiment: Experiment, splits: Splits, devices: Devices) -> Dataset:
    train = experiment.train
    eval_batch_size = train.eval_batch_size or -(-train.batch_size // train.accumulate // devices.count) * devices.count
    return Dataset(splits, train.batch_size, eval_batch_size, experiment.seed, devices.host, train.balanced)
