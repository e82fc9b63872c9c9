"""Decides what W&B learns of a run on the user's own data: no paths, no file names and no free text."""

import functools
import os
import re
from dataclasses import fields, replace
from typing import Any, Literal, get_origin, get_type_hints

from kireji.common.config import flatten, role_of, to_dict
from kireji.common.parts import is_own
from kireji.data.source import Source
from kireji.training.experiment import Experiment
from kireji.training.workdir.artifacts import is_artifact
from kireji.training.workdir.layout import Workdir
from kireji.training.workdir.manifest import Manifest

WITHHELD, _IS_PATH = "(withheld)", re.compile(r"^[/~.]|/.*/")
_FOR_PREDICTING = ("reader", "layout", "modalities", "channel_patterns", "mask_values", "ignore_values", "words")


def is_private(experiment: Experiment) -> bool:
    has_own_probe = experiment.train.eval_probe not in (None, "own")
    return not (experiment.wandb.pictures or (experiment.data.public and not has_own_probe))


def config(experiment: Experiment, private: bool) -> dict[str, Any]:
    """Returns the flat config as W&B gets it."""
    keys = {key: value for key, value in flatten(to_dict(experiment)).items() if not key.startswith("wandb.")}
    choices = _choices(experiment.data)

    def shown(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [shown(key, item) for item in value]
        if not (isinstance(value, str) and value) or key == "name" or key.endswith(".kind") or is_artifact(value):
            return value
        if key.startswith("data."):
            return value if key.removeprefix("data.") in choices else WITHHELD
        is_path = role_of(Experiment, key, keys) == "path" or _IS_PATH.search(value) or os.path.exists(value)
        return WITHHELD if is_path else value

    if not private:
        return keys
    return {key: shown(key, value) for key, value in keys.items()} | {"data.classes": class_names(experiment, True)}


def _choices(source: Source) -> set[str]:
    return {"kind", *(name for name, hint in get_type_hints(type(source)).items() if get_origin(hint) is Literal)}


def class_names(experiment: Experiment, private: bool) -> list[str]:
    """Returns the classes as W&B shows them. In a private run, one that is named after a file goes by its number."""
    source = experiment.data
    return [
        f"class_{number}" if private and name.lower().endswith(source.suffixes) else name
        for number, name in enumerate(source.class_names())
    ]


def anonymize(export: Workdir, experiment: Experiment) -> None:
    """Takes the text that predicting does not need out of an export's config. The keys of a user's own class stay."""
    manifest, source = Manifest.read(export), experiment.data
    built_in = next(base for base in type(source).__mro__ if not is_own(base))
    data = to_dict(source)
    texts = {field.name for field in fields(built_in) if _has_text(data[field.name])}
    dropped = texts - {*_FOR_PREDICTING, *_choices(source)}
    kept = {key: value for key, value in manifest.experiment["data"].items() if key not in dropped}
    names = class_names(experiment, True)
    classes = list(source.classes) if names == list(source.class_names()) else names
    stored = manifest.experiment | {"data": kept | {"classes": classes}}
    for key, shown in config(experiment, True).items():  # An export keeps the last name of each path.
        *parts, name = key.split(".")
        node = functools.reduce(lambda tree, part: tree.get(part, {}), parts, stored)
        if parts[:1] != ["data"] and node.get(name) and WITHHELD in str(shown):
            node[name] = shown
    replace(manifest, experiment=stored, requested=stored, changes=[]).write(export)


def _has_text(value: Any) -> bool:
    return any(map(_has_text, value)) if isinstance(value, list) else isinstance(value, str)
