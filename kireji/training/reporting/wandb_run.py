"""Opens a W&B run under the client's own settings and logins, and repairs the logs of its earlier starts."""

import json
import os
import re
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal, get_origin, get_type_hints

from kireji.common.config import flatten, role_of, to_dict
from kireji.common.console import log
from kireji.common.errors import brief
from kireji.training.experiment import Experiment, Wandb
from kireji.training.workdir.layout import Workdir

_LONGEST = {"tag": 64, "job type": 64, "group": 128, "project": 128}
_WITHHELD, _IS_PATH = "(withheld)", re.compile(r"^[/~.]|/.*/")
# A log has LevelDB's format: after a header, records in chunks, none of which crosses the end of a block.
_HEADER_BYTES, _BLOCK_BYTES = 7, 32_768
_CHUNK_HEADER = struct.Struct("<IHB")
"""A chunk's checksum, length and kind."""
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4


def is_off(asked: Wandb) -> bool:
    """Tells whether W&B is disabled, as far as is known without importing the client, which takes a second."""
    return asked.mode == "disabled" or (asked.mode == "auto" and os.environ.get("WANDB_MODE") == "disabled")


def open_run(experiment: Experiment, workdir: Path, run_id: str, private: bool) -> Any | None:
    """Opens the run, or returns None if W&B is disabled. A `private` one names no local file, offline either."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    _fix_variables()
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
    hints = get_type_hints(type(experiment.data))
    choices = {"kind", *(name for name, hint in hints.items() if get_origin(hint) is Literal)}

    def shown(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [shown(key, item) for item in value]
        if not (isinstance(value, str) and value) or key == "name" or key.endswith(".kind"):
            return value
        if key.startswith("data."):
            return value if key.removeprefix("data.") in choices else _WITHHELD
        is_path = role_of(Experiment, key, config) == "path" or _IS_PATH.search(value) or os.path.exists(value)
        return _WITHHELD if is_path else value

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


def _choose_mode(asked: str, client: Any) -> Any:
    # The client reads its files once, and before it learns of WANDB_DIR, where `wandb offline` then writes.
    theirs: Any = os.environ.get("WANDB_MODE") or client.read_system_settings().all().get("mode") or client.mode
    theirs = "offline" if theirs == "dryrun" else theirs  # Its older name.
    held_back = theirs in ("offline", "disabled")
    if asked in ("offline", "disabled"):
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
    """Checks for a login. The public `wandb.login` would rewrite the user's settings files, and fails offline."""
    import wandb
    from wandb.sdk.lib import wbauth

    try:
        login = wbauth.authenticate_session(host=client.base_url, source="kireji", prompt=False, update_session=False)
    except wandb.Error as error:
        log.warning("W&B's login cannot be used (%s), so this run is logged offline.", brief(error))
        return False
    return login is not None and login.host.is_same_url(client.base_url)


def _labels(experiment: Experiment, workdir: Path, client: Any, private: bool) -> dict[str, Any]:
    """Chooses the run's labels: a changed `wandb.` key, else the client's setting, else our default. Tags add up."""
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


def _fix_variables() -> None:
    """Makes WANDB_PROJECT and WANDB_TAGS valid, or the client would refuse to load any of its settings."""
    if project := os.environ.pop("WANDB_PROJECT", ""):
        os.environ["WANDB_PROJECT"] = _fitted("project", project)
    if tags := _tags(os.environ.pop("WANDB_TAGS", "").split(",")):
        os.environ["WANDB_TAGS"] = ",".join(tags)


def _tags(tags: list[str]) -> list[str]:
    return list(dict.fromkeys(_fitted("tag", tag) for tag in tags if tag))


def _fitted(kind: str, label: str) -> str:
    """Returns `label` in a form that W&B accepts, since one invalid label makes it refuse the run."""
    allowed = re.sub(r"[/\\#?%:]", "-", label) if kind == "project" else label
    fitted = allowed[: _LONGEST[kind]]
    if fitted != label:
        log.warning("W&B does not accept the %s %r, so it is logged as %r.", kind, label, fitted)
    return fitted


def repair_logs(run: Any, workdir: Path) -> int:
    """Repairs the logs that a kill cut short, and returns the last step that W&B has, uploaded or ready to sync.

    `wandb sync` stops at a log that is empty or ends within a record, and never reaches the starts that follow.
    """
    on_server = -1 if run.offline else run.summary.get("step", -1)
    logs = Workdir(workdir).wandb.glob("*run-*/*.wandb")
    for path in sorted(logs, key=lambda path: path.parent.name.removeprefix("offline-"), reverse=True):
        offline = path.parent.name.startswith("offline")
        if path.parent.samefile(Path(run.dir).parent) or not (offline or run.offline):
            continue
        if offline:
            _cut_to_whole_records(path)
        steps = _logged_steps(path)
        if steps:
            return max(steps[-1], on_server)
        if offline and steps is not None:
            path.rename(path.with_suffix(".no-steps"))
    return on_server


def _cut_to_whole_records(path: Path) -> None:
    size = path.stat().st_size
    position = whole = min(_HEADER_BYTES, size)
    with path.open("rb") as file:
        while position + _CHUNK_HEADER.size <= size:
            file.seek(position)
            _, length, kind = _CHUNK_HEADER.unpack(file.read(_CHUNK_HEADER.size))
            position += _CHUNK_HEADER.size + length
            if position > size or kind not in (_WHOLE, _FIRST, _MIDDLE, _LAST):
                break
            if kind in (_WHOLE, _LAST):
                whole = position
            rest_of_block = -position % _BLOCK_BYTES
            if rest_of_block < _CHUNK_HEADER.size:
                position += rest_of_block
    if whole < size:
        os.truncate(path, whole)


def _logged_steps(path: Path) -> list[int] | None:
    """Reads the steps in a log's history with W&B's own program, or returns None if that fails.

    The log's summary would not do: it is written just before each row, and a kill can come between.
    """
    command = [sys.executable, "-P", "-m", "wandb", "leet", "inspect", str(path.absolute()), "--json"]
    try:
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True)
        records = map(json.loads, answer.stdout.splitlines())
        rows = (record["history"].get("item", {}) for record in records if record["type"] == "history")
        return [row["step"] for row in rows if "step" in row]
    except (OSError, subprocess.SubprocessError, ValueError, KeyError):
        return None
