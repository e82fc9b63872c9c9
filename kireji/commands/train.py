"""Trains an experiment, or resumes a workdir. Add --experiment=NAME to --help for its keys."""

from dataclasses import dataclass, replace
from pathlib import Path

from kireji import experiments, flags
from kireji.common.config import from_dict
from kireji.common.console import command, log
from kireji.common.errors import UserError
from kireji.score_table import score_table
from kireji.training.checks import checked
from kireji.training.experiment import Experiment
from kireji.training.hardware import runtime
from kireji.training.inference.loading import each_model
from kireji.training.run import train
from kireji.training.tasks.autoencoding import Autoencoding
from kireji.training.workdir.layout import Workdir
from kireji.training.workdir.manifest import Manifest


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
    if options.experiment:
        experiment = experiments.get(options.experiment)
    elif options.workdir:
        experiment = _as_requested(Workdir.for_training(options.workdir))
    else:
        raise UserError(
            f"Give --experiment=NAME to train, or --workdir=DIR to resume. `{command('list')}` has the names."
        )
    experiment = checked(flags.apply(experiment, keys))
    teachers = [Workdir.of_weights(place) for place in experiment.objective.teachers().values() if place]
    has_own_code = bool(experiment.code) or any(teacher.code.exists() for teacher in each_model(teachers))
    devices = runtime.start(hardware, onednn=not has_own_code)
    run = train(experiment, options.workdir, devices, options.accept_changes, flags.with_implied(keys))
    if devices.lead:
        print(score_table(run.summary, f"best step: {run.summary['best_step']}"), flush=True)
        log.info("\nNext:\n  %s", _next_command(experiment, run.workdir))


def _next_command(experiment: Experiment, workdir: Path) -> str:
    if isinstance(experiment.task, Autoencoding):
        return command("--experiment=NAME", "--data.dir=LABELLED", f"--model.pretrained={workdir}")
    return command("predict", f"--workdir={workdir}", "--input=FILE_OR_FOLDER", "--output=predictions")


def _as_requested(workdir: Workdir) -> Experiment:
    stored = Manifest.read(workdir)
    code = stored.load(workdir).code
    try:
        return replace(from_dict(Experiment, stored.requested), code=code)
    except UserError as error:
        raise UserError(f"{workdir.config}: {error}") from error
