"""Trains an experiment, or resumes a workdir. Add --experiment=NAME to --help for its keys."""

from dataclasses import dataclass, replace
from pathlib import Path

from tabulate import tabulate

import experiments
from common.config import from_dict
from common.console import command, log
from common.errors import UserError
from kireji import flags
from training.experiment import Experiment
from training.hardware import runtime
from training.resolve import checked
from training.run import train
from training.workdir.history import Row
from training.workdir.manifest import Manifest


@dataclass(frozen=True)
class Options:
    experiment: str | None = None
    """A name from `list`, or a Python file."""
    workdir: str | None = None
    """The run's folder; by default a new one under runs/. A run that is there already resumes."""
    accept_changes: bool = False
    """Resume although hyperparameters or data have changed."""


OPTIONS, TAKES = (Options, runtime.Hardware), "keys"


def main(options: Options, hardware: runtime.Hardware, keys: dict[str, str]) -> None:
    workdir = Path(options.workdir).expanduser() if options.workdir else None
    if options.experiment:
        experiment = experiments.get(options.experiment)
    elif workdir:
        stored = Manifest.read(workdir)
        code = stored.load(workdir).code
        experiment = replace(from_dict(Experiment, stored.requested), code=code)
    else:
        raise UserError(
            f"Give --experiment=NAME to train, or --workdir=DIR to resume. `{command('list')}` has the names."
        )
    experiment = checked(flags.apply(experiment, keys))
    devices = runtime.start(hardware)
    run = train(experiment, workdir, devices, options.accept_changes)
    if devices.lead:
        print(_table(run.summary), flush=True)
        log.info(
            "\nNext:\n  %s",
            command("predict", f"--workdir={run.workdir}", "--input=FILE_OR_FOLDER", "--output=predictions"),
        )


def _table(summary: Row) -> str:
    splits = [split for split in ("valid", "test") if f"{split}/examples" in summary]
    names = [key.removeprefix("valid/") for key in summary if key.startswith("valid/")]

    def cell(value: float | None) -> str:
        return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)

    rows = [[name, *(cell(summary.get(f"{split}/{name}")) for split in splits)] for name in names]
    headers = [f"best step: {summary['best_step']}", *splits]
    return tabulate(rows, headers, disable_numparse=True, colalign=["left"] + ["right"] * len(splits))
