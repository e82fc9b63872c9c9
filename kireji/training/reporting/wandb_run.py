"""Opens a W&B run. The client's own settings come first: its variables, its settings files and its logins."""

import os
import re
from pathlib import Path
from typing import Any, Literal, get_origin

from kireji.common.config import flatten, to_dict
from kireji.common.console import log
from kireji.common.errors import brief
from kireji.common.parsing import hints_of
from kireji.training.experiment import Experiment, Wandb

Mode = Literal["online", "offline", "disabled"]
_LONGEST = {"tag": 64, "job type": 64, "group": 128, "project": 128}
_WITHHELD, _IS_PATH = "(withheld)", re.compile(r"^[/~.]|/.*/")


def is_off(asked: Wandb) -> bool:
    """What can be told without importing the client, which takes a second."""
    return asked.mode == "disabled" or (asked.mode == "auto" and os.environ.get("WANDB_MODE") == "disabled")


def open_run(experiment: Experiment, workdir: Path, run_id: str, private: bool) -> Any | None:
    """Opens the run, or returns None if W&B is disabled. A `private` one names no local file, offline either."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    _mend_variables()
    import wandb

    client = wandb.setup().settings
    mode = _choose_mode(experiment.wandb.mode, client)
    if mode == "disabled":
        return None
    # The client's metadata holds the command line and the working folder. Only this `x_` setting leaves it out.
    withheld = {"x_disable_meta": True, "save_code": False, "program": "kireji"} if private else {}
    options: dict[str, Any] = {
        **_labels(experiment, workdir, client, private),
        "id": run_id,
        "resume": "allow",  # Offline too, or each synced folder of a resumed run would replace the one before.
        "reinit": "create_new",
        "dir": workdir,
        "config": _config(experiment, private),
        "settings": wandb.Settings(silent=True, console="off", init_timeout=30, disable_git=True, **withheld),
    }
    try:
        run = wandb.init(mode=mode, **options)
    except wandb.Error as error:
        if mode != "online":
            raise
        log.warning("W&B cannot be reached (%s), so this run is logged offline.", brief(error))
        wandb.teardown()  # Until then the failed attempt holds the run's id.
        run = wandb.init(mode="offline", **options)
    if not run.offline:
        log.info("W&B:        %s", run.url)
        if private:
            log.info("            Pictures and file names stay here; --wandb.pictures=true uploads them.")
    run.define_metric("*", step_metric="step")
    return run


def _config(experiment: Experiment, private: bool) -> dict[str, Any]:
    """Returns the flat config. A private one lacks paths, and the data's free text, which may name files or people."""
    config = {key: value for key, value in flatten(to_dict(experiment)).items() if not key.startswith("wandb.")}
    choices = {"kind", *(name for name, hint in hints_of(type(experiment.data)).items() if get_origin(hint) is Literal)}

    def shown(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [shown(key, item) for item in value]
        if not (isinstance(value, str) and value) or key == "name" or key.endswith(".kind"):
            return value
        if key.startswith("data."):
            return value if key.removeprefix("data.") in choices else _WITHHELD
        return _WITHHELD if _IS_PATH.search(value) or os.path.exists(value) else value

    if not private:
        return config
    return {key: shown(key, value) for key, value in config.items()} | {"data.classes": class_names(experiment, True)}


def class_names(experiment: Experiment, private: bool) -> list[str]:
    """Returns the classes as W&B shows them. In a private run, one that is named after a file goes by its number."""
    source = experiment.data
    return [
        f"class_{number}" if private and name.lower().endswith(source.suffixes) else name
        for number, name in enumerate(source.class_names())
    ]


def _choose_mode(asked: Mode | Literal["auto"], client: Any) -> Mode:
    # The client reads its files once, and before it learns of WANDB_DIR, where `wandb offline` then writes.
    theirs: Any = os.environ.get("WANDB_MODE") or client.read_system_settings().all().get("mode") or client.mode
    theirs = "offline" if theirs == "dryrun" else theirs  # Its older name.
    held_back = theirs in ("offline", "disabled")
    if asked == "offline" or asked == "disabled":
        return asked
    if asked == "auto" and held_back:
        return theirs
    if not _is_logged_in(client):
        if "online" in (asked, os.environ.get("WANDB_MODE")):
            log.warning("W&B has no login for %s, so this run is logged offline. Run `wandb login`.", client.base_url)
        return "offline"
    if held_back:
        log.warning("W&B is set to %s here, but --wandb.mode=online uploads this run.", theirs)
    return "online"


def _is_logged_in(client: Any) -> bool:
    """`wandb.login` would rewrite the settings files, and refuses to answer while the client is offline."""
    import wandb
    from wandb.sdk.lib import wbauth

    try:
        login = wbauth.authenticate_session(host=client.base_url, source="kireji", prompt=False, update_session=False)
    except wandb.Error as error:
        log.warning("W&B's login cannot be used (%s), so this run is logged offline.", brief(error))
        return False
    return login is not None and login.host.is_same_url(client.base_url)


def _labels(experiment: Experiment, workdir: Path, client: Any, private: bool) -> dict[str, Any]:
    """A `wandb.` key that was changed wins over the client's setting, and that over our default. Tags add up."""
    ours, defaults = experiment.wandb, Wandb()
    project = ours.project if ours.project != defaults.project else client.project or ours.project
    job_type = ours.job_type if ours.job_type != defaults.job_type else client.run_job_type or ours.job_type
    folder = workdir.absolute().name
    if private:  # A sweep names each trial's workdir by its settings.
        folder = re.sub(r"(data\.\w+)=[^,]*[^\d.,][^,]*", r"\1", folder)
    return {
        "project": _fitted("project", project),
        "entity": ours.entity,
        "name": ours.name or client.run_name or f"{experiment.name}/{folder}",
        "group": _fitted("group", ours.group or client.run_group or experiment.name),
        "job_type": _fitted("job type", job_type),
        "tags": _tags([*ours.tags, *(client.run_tags or ())]),
    }


def _mend_variables() -> None:
    """The client refuses to load any of its settings if one of these is not valid."""
    if project := os.environ.pop("WANDB_PROJECT", ""):
        os.environ["WANDB_PROJECT"] = _fitted("project", project)
    if tags := _tags(os.environ.pop("WANDB_TAGS", "").split(",")):
        os.environ["WANDB_TAGS"] = ",".join(tags)


def _tags(tags: list[str]) -> list[str]:
    return list(dict.fromkeys(_fitted("tag", tag) for tag in tags if tag))


def _fitted(kind: str, label: str) -> str:
    """`label` as W&B accepts it. Otherwise one label would cost the whole log."""
    allowed = re.sub(r"[/\\#?%:]", "-", label) if kind == "project" else label
    fitted = allowed[: _LONGEST[kind]]
    if fitted != label:
        log.warning("W&B does not accept the %s %r, so it is logged as %r.", kind, label, fitted)
    return fitted
