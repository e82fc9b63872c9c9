"""The settings by which runs are told apart and grouped, for `compare` and for W&B alike."""

import json
from collections.abc import Sequence
from typing import Any

from kireji.common.config import completed, flatten
from kireji.training.experiment import Experiment
from kireji.training.workdir.manifest import Manifest

REPEATS = ("seed", "data.fold")
"""Runs that differ only in these keys are one variant."""
# A limit on evaluation leaves the weights alone, but not the scores.
_COSMETIC_BUT_SHOWN = ("name", "train.eval_batches")
_RESOLVED_BUT_SHOWN = ("data.unlabelled", "train.precision", "train.eval_batches", "train.eval_probe", "code")


def plan_of(manifest: Manifest) -> dict[str, Any]:
    keys = manifest.keys()
    return {key: keys[key] for key in keys["plan.chosen"]}


def resolved(manifest: Manifest) -> dict[str, Any]:
    """Returns the settings that can affect scores, with "auto" for those that a plan chose."""
    keys = manifest.keys()
    settings = {key: keys[key] for key in keys if key in _COSMETIC_BUT_SHOWN or not manifest.is_harmless(key)}
    if own := manifest.code.get("own"):  # An edited experiment file is another experiment, not another seed.
        settings["code"] = own[:7]
    if unlabelled := manifest.unlabelled:
        settings["data.unlabelled"] = f"{unlabelled['examples']} examples {unlabelled['hash'][:7]}".strip()
    if manifest.probed and keys["train.eval_probe"] != "own":
        settings["train.eval_probe"] = f"examples {manifest.probed['hash'][:7]}"
    return settings | {key: "auto" for key in keys["plan.chosen"] if key not in _RESOLVED_BUT_SHOWN}


def asked(manifest: Manifest, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the `resolved` settings as requested, before the data, the weights or the time budget filled any in."""
    requested = flatten(completed(Experiment, manifest.requested))
    kept = {key for key, value in settings.items() if value == "auto" or key in _RESOLVED_BUT_SHOWN}
    return {key: value if key in kept else requested.get(key, value) for key, value in settings.items()}


def identity(manifest: Manifest, as_asked: dict[str, Any], over: Sequence[str]) -> str:
    """Returns a text that is equal for runs that differ only in the keys `over`."""
    data: object = manifest.data.get("hash")
    if varied := {key for key in over if key.startswith("data.")}:  # Folds differ in data by design.
        examples = sum(manifest.data.get(split, 0) for split in ("train", "valid", "test"))
        data = (manifest.experiment["data"].get("classes"), examples) if varied == {"data.fold"} else None
    settings = {key: value for key, value in as_asked.items() if key not in over}
    return json.dumps([settings, data, manifest.teachers, manifest.changes_by_user], sort_keys=True)
