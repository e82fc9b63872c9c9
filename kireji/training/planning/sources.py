"""Picks the source that fits the folder, and its task, for the experiments that take any folder."""

import dataclasses
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kireji.common.config import override
from kireji.common.parsing import member
from kireji.common.parts import keys_set
from kireji.data.folders.labels import LabelFolder, MultiLabelFolder, ValueFolder
from kireji.data.folders.masks import Decathlon, MaskFolder
from kireji.data.source import Source
from kireji.data.sources.pets import Pets
from kireji.data.unlabelled.folder import UnlabelledImages, UnlabelledVolumes
from kireji.training.experiment import Experiment
from kireji.training.planning.classifier import ClassifierPlanner
from kireji.training.tasks.base import Task
from kireji.training.tasks.classification import Classification
from kireji.training.tasks.multi_label import MultiLabelClassification
from kireji.training.tasks.regression import ValueRegression

_FOR_VOLUMES: dict[type, type[Source]] = {MaskFolder: Decathlon, UnlabelledImages: UnlabelledVolumes}
_TASKS: dict[type[Source], type[Task]] = {
    LabelFolder: Classification,
    MultiLabelFolder: MultiLabelClassification,
    ValueFolder: ValueRegression,
}


def with_fitting_source(experiment: Experiment, flags: Mapping[str, Any]) -> Experiment:
    """Swaps the source. It comes before the flags are applied, since each source has defaults of its own."""
    data = experiment.data
    if not (experiment.is_unplanned or type(data) is UnlabelledImages):
        return experiment
    finds_target = isinstance(experiment.plan.planner, ClassifierPlanner) and type(experiment.task) in _TASKS.values()
    if "data.kind" in flags:
        fitting = member(Source, flags["data.kind"], "data.kind")
    elif type(data) in _FOR_VOLUMES and flags.get("data.dir"):
        fitting = _preset_for(data, flags)
    elif finds_target and type(data) is LabelFolder and flags.keys() & {"data.dir", "task.kind"}:
        fitting = _by_target(data, flags)
    else:
        return experiment
    if finds_target and _TASKS.get(fitting, type(experiment.task)) is not type(experiment.task):
        experiment = replace(experiment, task=_TASKS[fitting]())
    shared = {field.name for field in dataclasses.fields(fitting)} & set(keys_set(data))
    return replace(experiment, data=fitting(**{name: getattr(data, name) for name in shared}))


def _by_target(data: LabelFolder, flags: Mapping[str, Any]) -> type[Source]:
    """Picks the source by the task that a flag names, by keys that only it has, or else by what the table holds."""
    if "task.kind" in flags:
        task = member(Task, flags["task.kind"], "task.kind")
        return next((source for source, known in _TASKS.items() if issubclass(task, known)), LabelFolder)
    given = {key.removeprefix("data."): value for key, value in flags.items() if key.startswith("data.")}
    having_all = [source for source in _TASKS if given.keys() <= source.__dataclass_fields__.keys()]
    if len(having_all) < len(_TASKS) or given.get("missing_labels") == "absent":
        return MultiLabelFolder if given.get("missing_labels") == "absent" else [*having_all, LabelFolder][0]
    other = override(data, given).detected().other_target()
    return {"numbers": ValueFolder, "labels": MultiLabelFolder, None: LabelFolder}[other]


def _preset_for(data: Source, flags: Mapping[str, Any]) -> type[Source]:
    given = {key: flags[f"data.{key}"] for key in ("dir", "masks", "reader") if f"data.{key}" in flags}
    found = override(data, {key: value for key, value in given.items() if hasattr(data, key)}).detected()
    if getattr(found, "reader", None) == "volumes":
        return _FOR_VOLUMES[type(data)]
    is_pets = type(data) is MaskFolder and (Path(given["dir"]).expanduser() / "annotations/trimaps").is_dir()
    return Pets if is_pets and not given.get("masks") else type(data)
