"""Opens a W&B run under the client's own settings and logins, and repairs the logs of its earlier starts."""

import json
import os
import re
import struct
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kireji.common.cache import digest
from kireji.common.console import log
from kireji.common.errors import brief
from kireji.common.files import write_atomically
from kireji.training.experiment import Experiment, Wandb
from kireji.training.planning.planner import spelled
from kireji.training.reporting import privacy
from kireji.training.workdir import settings
from kireji.training.workdir.layout import Workdir
from kireji.training.workdir.manifest import Manifest

_LONGEST = {"tag": 64, "job type": 64, "group": 128, "project": 128, "name": 128}
_LONGEST_VALUE = 40
VARIANT = "variant"
"""The key of the config that is equal for runs that differ only in their seed or fold."""
# A log has LevelDB's format: after a header, records in chunks, none of which crosses the end of a block.
_HEADER_BYTES, _BLOCK_BYTES = 7, 32_768
_CHUNK_HEADER = struct.Struct("<IHB")
"""A chunk's checksum, length and kind."""
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4


def is_off(asked: Wandb) -> bool:
    """Tells whether W&B is disabled, as far as is known without importing the client, which takes a second."""
    return asked.mode == "disabled" or (asked.mode == "auto" and os.environ.get("WANDB_MODE") == "disabled")


@dataclass
class Record:
    """Says where a run was logged and under which keys it has pictures, for `dashboard`."""

    entity: str | None
    project: str
    is_online: bool
    media: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, workdir: Workdir) -> "Record | None":
        try:
            return cls(**json.loads(workdir.wandb_record.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def write(self, workdir: Workdir) -> None:
        write_atomically(workdir.wandb_record, json.dumps(asdict(self)))


def client_settings() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    _fix_variables()
    import wandb

    return wandb.setup().settings


def open_run(
    experiment: Experiment, workdir: Path, run_id: str, private: bool, manifest: Manifest | None
) -> Any | None:
    """Opens the run, or returns None if W&B is disabled. A `private` one names no local file, offline either."""
    client, config = client_settings(), privacy.config(experiment, private)
    import wandb

    mode = choose_mode(experiment.wandb.mode, client)
    if mode == "disabled":
        return None
    # The client's metadata holds the command line and the working folder. Only this `x_` setting leaves it out.
    withheld = {"x_disable_meta": True, "save_code": False, "program": "kireji"} if private else {}
    changes = _changes(manifest, config, workdir) if manifest else {}
    options: dict[str, Any] = {
        **_labels(experiment, workdir, client, private, changes),
        "id": run_id,
        "resume": "allow",  # Offline too, or each synced folder of a resumed run would replace the one before.
        "reinit": "create_new",
        "dir": workdir,
        "config": config | ({VARIANT: _variant(manifest, changes)} if manifest else {}),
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


def choose_mode(asked: str, client: Any) -> Any:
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


def _labels(
    experiment: Experiment, workdir: Path, client: Any, private: bool, changes: dict[str, str]
) -> dict[str, Any]:
    """Chooses the run's labels: a changed `wandb.` key, else the client's setting, else our default. Tags add up."""
    ours, defaults = experiment.wandb, Wandb()
    job_type = ours.job_type if ours.job_type != defaults.job_type else client.run_job_type or ours.job_type
    folder = workdir.absolute().name
    if private:  # A sweep names each trial's workdir by its settings.
        folder = re.sub(r"(data\.\w+)=[^,]*[^\d.,][^,]*", r"\1", folder)
        for key, value in privacy.config(experiment, private).items():
            folder = re.sub(rf"{re.escape(key)}=[^,]*", key, folder) if privacy.WITHHELD in str(value) else folder
    return {
        "project": project_of(ours.project, client),
        "entity": ours.entity,
        "name": ours.name
        or client.run_name
        or (_named(experiment.name, changes) if changes else f"{experiment.name}/{folder}"),
        "group": _fitted("group", ours.group or client.run_group or experiment.name),
        "job_type": _fitted("job type", job_type),
        "tags": _tags([*ours.tags, *(client.run_tags or ())]),
    }


def project_of(key: str, client: Any) -> str:
    return _fitted("project", key if key != Wandb.project else client.project or key)


def _changes(manifest: Manifest, config: dict[str, Any], workdir: Path) -> dict[str, str]:
    """Spells the keys in which a run departs from its recipe, as far as W&B may know their values."""
    as_asked = settings.asked(manifest, settings.resolved(manifest))
    keys = [key for key in manifest.asked if key in as_asked and key in config and key not in ("name", "code")]
    # A sweep names a trial's workdir by the keys that it varies. The other flags are the same for all.
    keys = [key for key in as_asked if f",{key}=" in workdir.name and key in config] or keys
    values = {key: spelled(config[key]) for key in keys if as_asked[key] not in ("auto", None)}
    return {
        key: value for key, value in values.items() if privacy.WITHHELD not in value and len(value) <= _LONGEST_VALUE
    }


def _named(name: str, changes: dict[str, str]) -> str:
    """Lists the changes without their sections, as in `norm=group`, with seed and fold last. It may lose its middle."""
    in_order = sorted(changes, key=lambda key: key in settings.REPEATS)
    short = {key: key if key.endswith((".kind", ".name", ".size")) else key.split(".", 1)[-1] for key in changes}
    text = " ".join([name, *(f"{short[key]}={changes[key]}" for key in in_order)])
    return text if len(text) <= _LONGEST["name"] else f"{text[:80]}…{text[-47:]}"


def _variant(manifest: Manifest, changes: dict[str, str]) -> str:
    """Names the runs that `compare --over=seed,data.fold` averages, by their changes and a hash of their settings."""
    as_asked = settings.asked(manifest, settings.resolved(manifest))
    over = [key for key in settings.REPEATS if key in as_asked]
    changes = {key: value for key, value in changes.items() if key not in over}
    return f"{_named(as_asked['name'], changes)} #{digest(settings.identity(manifest, as_asked, over))[:6]}"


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
