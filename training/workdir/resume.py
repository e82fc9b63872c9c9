"""Decides whether a command continues the run in its workdir, or asks for a different one."""

from typing import Any

from common.config import completed, flatten, from_dict, override, to_dict
from common.console import log
from common.errors import UserError, bullets
from training.experiment import Experiment
from training.workdir.manifest import Manifest

# Keys, or their beginnings, that leave the weights as they would have been.
_HARMLESS = (
    "name", "code", "wandb.", "data.dir", "data.manual_dir", "data.workers", "model.encoder.remat", "train.log_every",
    "train.eval_", "train.checkpoint_", "train.keep_", "train.profile",
)  # fmt: skip
# What was derived from a key has to be derived again when that key changes.
_DECIDES = {"task.balance_classes": "task.class_weights", "data.num_classes": "data.classes"}
_ACCEPT = "Add --accept_changes to go on with them, or use a new --workdir."


def is_harmless(key: str) -> bool:
    return any(key.startswith(entry) if entry[-1] in "._" else key == entry for entry in _HARMLESS)


def reconcile(stored: Manifest, requested: Experiment, accept: bool) -> tuple[Experiment, bool]:
    """The stored experiment with the request's changes, and whether any of them matters."""
    resolved = from_dict(Experiment, completed(Experiment, stored.experiment))
    # Passing through the types gives keys from later releases their defaults.
    asked, ran = flatten(to_dict(from_dict(Experiment, stored.requested))), flatten(to_dict(resolved))
    now = flatten(to_dict(requested))
    changes = {key: value for key, value in now.items() if value not in (asked.get(key, ...), ran.get(key, ...))}
    dropped = {key: None for key in asked.keys() - now.keys()}
    lines = [
        f"{key}: {_short(ran.get(key))} → {_short(value)}"
        for key, value in (changes | dropped).items()
        if not is_harmless(key)
    ]
    if "model.encoder.size" in changes:
        raise UserError(f"This run's weights are of another size:{bullets(lines)}\nUse a new --workdir.")
    if lines and not accept:
        raise UserError(f"These settings differ from the run in this workdir:{bullets(lines)}\n{_ACCEPT}")
    if lines:
        log.warning("Going on with changed settings:%s", bullets(lines))
    kept = {key: value for key, value in ran.items() if key in now and key not in changes and key != "code"}
    for key in changes.keys() & _DECIDES.keys():
        kept.pop(_DECIDES[key], None)
    return override(requested, kept), bool(lines)


def compare_origins(stored: Manifest, now: Manifest, accept: bool) -> bool:
    """Refuses changed data, and warns of changed code and packages. Returns whether the data changed."""
    # A later release's fingerprint may cover more.
    if lines := _differences(
        stored.data, {key: value for key, value in now.data.items() if key != "targets" or key in stored.data}
    ):
        if not accept:
            raise UserError(f"The examples differ from those this run has seen:{bullets(lines)}\n{_ACCEPT}")
        log.warning("Going on with changed data:%s", bullets(lines))
    if lines := _differences(stored.versions, now.versions):
        log.warning("Packages have changed since this run last trained:%s", bullets(lines))
    if any(stored.code.get(part) != now.code[part] for part in ("hash", "own")):
        log.warning("The code has changed since this run last trained.")
    return stored.data != now.data


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [f"{key}: {old.get(key)} → {new.get(key)}" for key in old | new if old.get(key) != new.get(key)]


def _short(value: object) -> str:
    return text if len(text := str(value)) <= 80 else text[:77] + "..."
