"""Decides whether a command continues the run in its workdir, or asks for a different one."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from kireji.common.config import flatten, from_dict, override, to_dict
from kireji.common.console import log
from kireji.common.errors import UserError, bullets
from kireji.common.parts import additions, configs_in
from kireji.training.experiment import Experiment
from kireji.training.workdir.history import Row
from kireji.training.workdir.layout import Workdir
from kireji.training.workdir.manifest import Manifest, is_harmless, keys_asked

# What was derived from a key has to be derived again when that key changes.
_DECIDES = {
    "task.balance_classes": "task.class_weights",
    "data.num_classes": "data.classes",
    "train.minutes": "train.steps",
}
_LENGTHS = {"train.minutes", "train.steps", "train.epochs"}
_ACCEPT = "Add --accept_changes to go on with them, or use a new --workdir."


class OtherSettings(UserError):
    """The request differs from the stored run in ways that matter."""

    def __init__(self, lines: list[str], remedy: str = _ACCEPT) -> None:
        super().__init__(f"These settings differ from the run in this workdir:{bullets(lines)}\n{remedy}")
        self.lines = lines


def with_stored_defaults(stored: Manifest, requested: Experiment, flags: Collection[str] = ()) -> Experiment:
    """The request, with the stored value of each key that the user has set neither then nor now.

    So a run keeps its settings when a recipe or a default changes. `flags` count as set, whatever their value.
    """
    if (stored.requested.get("recipe") or stored.requested.get("name")) not in (requested.recipe, requested.name):
        return requested
    asked = {*keys_asked(requested), *stored.asked, *flags, "name", "code", "recipe"}

    def merged(old: Any, new: Any, key: str) -> Any:
        if not any(f"{each}.".startswith(f"{key}.") or key.startswith(f"{each}.") for each in asked):
            return old
        if not (isinstance(old, dict) and isinstance(new, dict)):
            return new
        if old.get("kind") != new.get("kind") and f"{key}.kind" in asked:
            return new
        tree = {name: merged(old.get(name, ...), new.get(name, ...), f"{key}.{name}") for name in old | new}
        return {name: value for name, value in tree.items() if value is not ...}

    before, now = to_dict(from_dict(Experiment, stored.requested)), to_dict(requested)
    return override(requested, {key: merged(before[key], now[key], key) for key in now})


def is_run_of(requested: Experiment, flags: Collection[str], folder: Path) -> bool:
    """Whether `folder` holds the run that is asked for. A requeued Slurm job finds each of its runs by this."""
    stored = Manifest.read(Workdir(folder))
    try:
        reconcile(stored, with_stored_defaults(stored, requested, flags), accept=False)
    except UserError:
        return False
    before = stored.requested["data"]
    return all(_may_be_the_same(before.get(key), getattr(requested.data, key)) for key in ("dir", "unlabelled"))


def _may_be_the_same(before: str | None, folder: str | None) -> bool:
    """Allows for a job that copies its data to a new scratch folder at each start. The fingerprint then confirms it."""
    return before == folder or bool(before and "://" not in before and not Path(before).expanduser().exists())


def say_what_is_kept(requested: Experiment, kept: Experiment) -> None:
    today, ours = flatten(to_dict(requested)), flatten(to_dict(kept))
    keys = [key for key in today | ours if today.get(key) != ours.get(key) and not is_harmless(key, ours)]
    if lines := [f"{key}: {_short(ours.get(key))}, not {_short(today.get(key))}" for key in keys]:
        log.info("This run keeps its stored settings where today's defaults differ:%s", bullets(lines))


def reconcile(stored: Manifest, requested: Experiment, accept: bool) -> tuple[Experiment, set[str]]:
    """Applies the request's changes to the stored experiment. Also returns the changed keys that affect training."""
    earlier = from_dict(Experiment, stored.requested)
    asked, ran, now = (flatten(to_dict(experiment)) for experiment in (earlier, stored.resolved(), requested))
    changes = {key: value for key, value in now.items() if value not in (asked.get(key, ...), ran.get(key, ...))}
    # A flag that spells out a default asks for something new if the plan had chosen otherwise.
    newly_fixed = (set(requested.plan.fixed) - set(earlier.plan.fixed)) & set(ran["plan.chosen"])
    changes |= {key: now[key] for key in newly_fixed if now[key] != ran[key]}
    dropped = dict.fromkeys(asked.keys() - now.keys())
    mere_names = _kinds_that_change_only_defaults(earlier, requested)
    mattering = {
        key: value
        for key, value in (changes | dropped).items()
        if not (is_harmless(key, asked | now) or key in mere_names)
    }
    lines = [_change(key, ran.get(key), value) for key, value in mattering.items()]
    if "model.encoder.size" in changes:
        raise OtherSettings(lines, "Its weights are of another size. Use a new --workdir.")
    if "train.steps" in ran["plan.chosen"] and ran["train.steps"] == 0 and mattering.keys() & _LENGTHS:
        raise OtherSettings(
            lines, "Its plan is only a probe, with a frozen encoder. Use a new --workdir to plan again."
        )
    if lines and not accept:
        advice = f"{_ACCEPT} Only a new run is planned again." if ran["plan.chosen"] else _ACCEPT
        raise OtherSettings(lines, advice)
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
        "probe's examples": _differences(stored.probed, now.probed),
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
    """Leaves the hash of the targets out of `fingerprint` if `stored` has none to compare it with."""
    return {key: value for key, value in fingerprint.items() if key != "targets" or key in stored}


def changes_up_to(step: int, stored: Manifest, then: Row, now: Row, asked: set[str]) -> list[Row]:
    """The changes that shaped the checkpoint at `step`, and those from its settings, `then`, to the present ones."""
    earlier = [change for change in stored.changes if change["step"] < step]
    # A key that the stored run lacks is only being filled in, unless the user has `asked` for it.
    filled_in = stored.unstored_keys() - asked
    keys = [key for key in then if key in now and then[key] != now[key] and key not in filled_in]
    if "train.steps" in keys and now["train.minutes"] and not asked & {"train.steps", "train.minutes"}:
        keys.remove("train.steps")
        earlier += budget_change(step, then["train.steps"], now["train.steps"])
    return earlier + [{"step": step, "key": key, "before": then[key], "after": now[key]} for key in keys]


def budget_change(step: int, before: int | None, after: int) -> list[Row]:
    """Describes a change of the steps that kept the time budget. Their first number is no change."""
    change = {"step": step, "key": "train.steps", "before": before, "after": after, "by": "train.minutes"}
    return [] if before is None else [change]


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [_change(key, old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)]


def _change(key: str, before: object, after: object) -> str:
    return f"{key}: {_short(before)} → {_short(after)}"


def _short(value: object) -> str:
    text = str(value)
    return text if len(text) <= 80 else text[:77] + "..."
