"""Decides whether a command continues the run in its workdir, or asks for a different one."""

from typing import Any

from kireji.common.config import flatten, from_dict, override, to_dict
from kireji.common.console import log
from kireji.common.errors import UserError, bullets
from kireji.common.parts import additions, configs_in
from kireji.training.experiment import Experiment
from kireji.training.workdir.history import Row
from kireji.training.workdir.manifest import Manifest, is_harmless

# What was derived from a key has to be derived again when that key changes.
_DECIDES = {
    "task.balance_classes": "task.class_weights",
    "data.num_classes": "data.classes",
    "train.minutes": "train.steps",
}
_ACCEPT = "Add --accept_changes to go on with them, or use a new --workdir."


class OtherSettings(UserError):
    """The request differs from the stored run in ways that matter."""

    def __init__(self, lines: list[str], remedy: str = _ACCEPT) -> None:
        super().__init__(f"These settings differ from the run in this workdir:{bullets(lines)}\n{remedy}")
        self.lines = lines


def reconcile(stored: Manifest, requested: Experiment, accept: bool) -> tuple[Experiment, set[str]]:
    """The stored experiment with the request's changes, and the keys of those that matter."""
    # Passing through the types gives keys from later releases their defaults.
    earlier = from_dict(Experiment, stored.requested)
    asked, ran, now = (flatten(to_dict(experiment)) for experiment in (earlier, stored.resolved(), requested))
    changes = {key: value for key, value in now.items() if value not in (asked.get(key, ...), ran.get(key, ...))}
    # A flag that spells out a default asks for something new if the plan had chosen otherwise.
    newly_fixed = (set(requested.plan.fixed) - set(earlier.plan.fixed)) & set(ran["plan.chosen"])
    changes |= {key: now[key] for key in newly_fixed if now[key] != ran[key]}
    dropped = dict.fromkeys(asked.keys() - now.keys())
    mere_names = _kinds_that_change_only_defaults(earlier, requested)
    mattering = {
        key: value for key, value in (changes | dropped).items() if not (is_harmless(key) or key in mere_names)
    }
    lines = [_change(key, ran.get(key), value) for key, value in mattering.items()]
    if "model.encoder.size" in changes:
        raise OtherSettings(lines, "Its weights are of another size. Use a new --workdir.")
    if lines and not accept:
        raise OtherSettings(lines)
    if lines:
        log.warning("Going on with changed settings:%s", bullets(lines))
    if stored.was_edited:
        log.warning("This run's config.json was edited by hand. Only edits below `experiment` take effect.")
    derived_again = {_DECIDES[key] for key in changes.keys() & _DECIDES.keys()}
    settled = [*now, *ran["plan.chosen"]]  # A plan may add keys, as those of a loss.
    kept = {key: ran[key] for key in settled if key in ran and key not in (*changes, *derived_again, "code")}
    return override(requested, kept), set(mattering)


def _kinds_that_change_only_defaults(earlier: Experiment, requested: Experiment) -> set[str]:
    before = dict(configs_in(earlier))
    return {
        f"{key}.kind"
        for key, part in configs_in(requested)
        if key in before and isinstance(part, type(before[key])) and not additions(type(part), type(before[key]))
    }


def compare_origins(stored: Manifest, now: Manifest, accept: bool) -> bool:
    """Refuses changed data or teachers, and warns of changed code and packages. Returns whether the former changed."""
    refusable = {
        "examples": _differences(stored.data, comparable(now.data, stored.data)),
        "unlabelled examples": _differences(stored.unlabelled, now.unlabelled),
        "frozen networks": _differences(stored.teachers, now.teachers),
    }
    for what, lines in refusable.items():
        if lines and not accept:
            raise UserError(f"The {what} differ from those this run has seen:{bullets(lines)}\n{_ACCEPT}")
        if lines:
            log.warning("Going on with changed %s:%s", "data" if what == "examples" else what, bullets(lines))
    if lines := _differences(stored.versions, now.versions):
        log.warning("Packages have changed since this run last trained:%s", bullets(lines))
    if any(stored.code.get(part) != now.code[part] for part in ("hash", "own")):
        log.warning("The code has changed since this run last trained.")
    return any(refusable.values())


def comparable(fingerprint: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """The first release did not hash targets, so a fingerprint is compared with one of its own without them."""
    return {key: value for key, value in fingerprint.items() if key != "targets" or key in stored}


def changes_up_to(step: int, stored: Manifest, then: Row, now: Row, asked: set[str]) -> list[Row]:
    """The changes that shaped the checkpoint at `step`, and those from its settings, `then`, to the present ones."""
    earlier = [change for change in stored.changes if change["step"] < step]
    # A key that a later release added is only being filled in, unless the user has `asked` for it.
    filled_in = stored.keys().keys() - flatten(stored.experiment).keys() - asked
    keys = [key for key in then if key in now and then[key] != now[key] and key not in filled_in]
    return earlier + [{"step": step, "key": key, "before": then[key], "after": now[key]} for key in keys]


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [_change(key, old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)]


def _change(key: str, before: object, after: object) -> str:
    return f"{key}: {_short(before)} → {_short(after)}"


def _short(value: object) -> str:
    text = str(value)
    return text if len(text) <= 80 else text[:77] + "..."
