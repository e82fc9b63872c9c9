"""Runs the grid of a W&B sweep file, without W&B: each trial in its own process and workdir.

Run it again to resume. It goes on past a failed trial, and then exits with 1.
"""

import itertools
import math
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import experiments
from common.cache import digest
from common.config import Count, Natural, flatten, to_dict
from common.console import command, log
from common.errors import UserError, bullets
from kireji import flags
from kireji.sweep_file import read_grid
from training.checks import checked
from training.hardware.signals import SIGNALS, Stopped
from training.workdir.layout import Workdir
from training.workdir.manifest import Manifest
from training.workdir.resume import OtherSettings, reconcile


@dataclass(frozen=True)
class Options:
    sweep: str
    """A W&B sweep file with `method: grid`."""
    workdir: str
    """The folder for the trials."""
    experiment: str | None = None
    """By default the sweep file's `experiment` parameter."""
    dry_run: bool = False
    """Check the trials and list them, numbered, without running any."""
    trial: Natural | None = None
    """Run only this trial, counted from 0, as in a job array."""
    devices: Count | None = None


OPTIONS, TAKES = (Options,), "keys"
MOST_TRIALS = 10_000


@dataclass(frozen=True)
class Trial:
    folder: Path
    arguments: list[str]
    finished: bool


def main(options: Options, keys: dict[str, str]) -> int:
    grid = read_grid(Path(options.sweep).expanduser())
    if both := [key for key in [*keys, options.experiment and "experiment"] if len(grid.get(key or "", ())) > 1]:
        raise UserError(f"--{both[0]} is swept by {options.sweep}, so it cannot be a flag too.")
    if options.experiment:
        grid["experiment"] = [options.experiment]
    if "experiment" not in grid:
        raise UserError("Give --experiment=NAME, or an `experiment` parameter in the sweep file.")
    if len({Path(name).stem for name in grid["experiment"]}) < len(set(grid["experiment"])):
        raise UserError(f"Two experiment files in {options.sweep} have one name, so their trials would too.")
    if (count := math.prod(map(len, grid.values()))) > MOST_TRIALS:
        raise UserError(f"--sweep: the `parameters` make {count:,} trials, over the limit of {MOST_TRIALS:,}.")
    planned = (
        _plan(dict(zip(grid, values, strict=True)), keys, options) for values in itertools.product(*grid.values())
    )
    trials = list(enumerate({trial.folder: trial for trial in planned}.values()))
    if options.trial is not None:
        if options.trial >= len(trials):
            raise UserError(f"--trial runs from 0 to {len(trials) - 1}.")
        trials = [trials[options.trial]]
    failed = []
    for number, trial in trials:
        if options.dry_run:
            print(f"{number}\t{'finished' if trial.finished else 'to run'}\t{command(*trial.arguments)}")
        elif trial.finished:
            log.info("Trial %d has finished already: %s", number, trial.folder.name)
        else:
            log.info("\nTrial %d: %s", number, trial.folder.name)
            if status := _run(trial):
                failed.append(f"{trial.folder} (exit status {status})")
    if failed:
        log.error("These trials failed:%s", bullets(failed, len(failed)))
    if not options.dry_run:
        log.info("\nNext:\n  %s", command("compare", options.workdir))
    return int(bool(failed))


def _plan(settings: dict[str, str], keys: dict[str, str], options: Options) -> Trial:
    """Checks a trial's settings, so that a mistake in the last one shows before the first has run."""
    name, root = settings.pop("experiment"), Workdir.at(options.workdir).path
    group = {} if os.environ.get("WANDB_RUN_GROUP") else {"wandb.group": root.absolute().name}
    changes = group | settings | keys
    experiment = flags.apply(experiments.get(name), changes)
    parsed = flatten(to_dict(experiment))
    parts = [f"{key}={_spelled(parsed[key])}" for key in sorted(settings)]
    label = ",".join([Path(name).stem, *parts])
    folder = root / (label if len(label) <= 200 else f"{label[:170]}-{digest(label)}")
    experiment, workdir = checked(experiment), Workdir(folder)
    if workdir.config.exists():
        try:
            reconcile(Manifest.read(workdir), experiment, accept=False)
        except OtherSettings as error:
            remedy = "Give the sweep its earlier flags, or a new --workdir."
            raise UserError(
                f"These settings differ from the run in {folder}:{bullets(error.lines)}\n{remedy}"
            ) from error
    hardware = {"devices": options.devices} if options.devices else {}
    arguments = {"experiment": name, "workdir": folder} | hardware | changes
    return Trial(folder, [f"--{key}={value}" for key, value in arguments.items()], workdir.summary.exists())


def _spelled(value: Any) -> str:
    return quote("+".join(map(str, value)) if isinstance(value, list) else str(value), safe="+")


def _run(trial: Trial) -> int:
    """A signal is passed on, so that the trial saves, and then it ends the sweep too."""
    # -P keeps the working directory, with any `data/` or `models.py` of the user's, off the path.
    start = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); sys.argv[0] = {sys.argv[0]!r}; "
        "from kireji.cli import main; main()"
    )
    process = subprocess.Popen([sys.executable, "-P", "-c", start, *trial.arguments], stdout=sys.__stderr__)
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        # A terminal's Ctrl-C has reached the trial too, and a second one would stop it saving.
        process.terminate()

    previous = {
        n: signal.signal(n, forward) for n in SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN
    }
    try:
        status = process.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        raise Stopped(received[0])
    return status
