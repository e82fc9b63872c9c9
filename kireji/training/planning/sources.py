"""Which source reads the folder that an experiment for any folder is given."""

import dataclasses
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kireji.common.parsing import member
from kireji.common.parts import keys_set
from kireji.data import files
from kireji.data.folders.masks import MaskFolder
from kireji.data.formats import images, volumes
from kireji.data.source import Source
from kireji.data.sources.decathlon import Decathlon
from kireji.data.sources.pets import Pets
from kireji.data.unlabelled.sources import UnlabelledImages, UnlabelledVolumes
from kireji.training.experiment import Experiment


def with_fitting_source(experiment: Experiment, flags: Mapping[str, Any]) -> Experiment:
    """It comes before the flags are applied, since each source has keys and defaults of its own."""
    data, folder = experiment.data, Path(str(flags.get("data.dir"))).expanduser()
    if not (experiment.is_unplanned or type(data) is UnlabelledImages):
        return experiment
    if "data.kind" in flags:
        fitting = member(Source, flags["data.kind"], "data.kind")
    elif type(data) is MaskFolder and flags.get("data.dir"):
        fitting = _reader_of(folder, str(flags.get("data.masks", "")))
    elif type(data) is UnlabelledImages and flags.get("data.dir") and folder.is_dir() and _holds_volumes(folder):
        fitting = UnlabelledVolumes
    else:
        return experiment
    shared = {field.name for field in dataclasses.fields(fitting)} & set(keys_set(data))
    return replace(experiment, data=fitting(**{name: getattr(data, name) for name in shared}))


def _reader_of(folder: Path, masks_pattern: str) -> type[Source]:
    if not folder.is_dir() or masks_pattern.lower().endswith(images.SUFFIXES):
        return MaskFolder
    if masks_pattern.lower().endswith(volumes.SUFFIXES):
        return Decathlon
    if not masks_pattern and (folder / "annotations/trimaps").is_dir():
        return Pets
    return Decathlon if _holds_volumes(folder) else MaskFolder


def _holds_volumes(folder: Path) -> bool:
    names = [path.name.lower() for path in files.walk(folder, images.SUFFIXES + volumes.SUFFIXES)]
    volume_files = sum(name.endswith(volumes.SUFFIXES) for name in names)
    return 2 * volume_files > len(names)
