"""Picks the preset of a source that fits the folder, for the experiments that take any folder."""

import dataclasses
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kireji.common.config import override
from kireji.common.parsing import member
from kireji.common.parts import keys_set
from kireji.data.folders.masks import Decathlon, MaskFolder
from kireji.data.source import Source
from kireji.data.sources.pets import Pets
from kireji.data.unlabelled.folder import UnlabelledImages, UnlabelledVolumes
from kireji.training.experiment import Experiment

_FOR_VOLUMES: dict[type, type[Source]] = {MaskFolder: Decathlon, UnlabelledImages: UnlabelledVolumes}


def with_fitting_source(experiment: Experiment, flags: Mapping[str, Any]) -> Experiment:
    """Swaps the source. It comes before the flags are applied, since each source has defaults of its own."""
    data = experiment.data
    if not (experiment.is_unplanned or type(data) is UnlabelledImages):
        return experiment
    if "data.kind" in flags:
        fitting = member(Source, flags["data.kind"], "data.kind")
    elif type(data) in _FOR_VOLUMES and flags.get("data.dir"):
        fitting = _preset_for(data, flags)
    else:
        return experiment
    shared = {field.name for field in dataclasses.fields(fitting)} & set(keys_set(data))
    return replace(experiment, data=fitting(**{name: getattr(data, name) for name in shared}))


def _preset_for(data: Source, flags: Mapping[str, Any]) -> type[Source]:
    given = {key: flags[f"data.{key}"] for key in ("dir", "masks", "reader") if f"data.{key}" in flags}
    found = override(data, {key: value for key, value in given.items() if hasattr(data, key)}).detected()
    if getattr(found, "reader", None) == "volumes":
        return _FOR_VOLUMES[type(data)]
    is_pets = type(data) is MaskFolder and (Path(given["dir"]).expanduser() / "annotations/trimaps").is_dir()
    return Pets if is_pets and not given.get("masks") else type(data)
