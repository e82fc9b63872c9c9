"""A run from start to end: claim the workdir, begin or resume, train, score the best checkpoint."""

import contextlib
import functools
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from kireji.common import stopwatch
from kireji.common.parts import has_own_parts
from kireji.training import idle, stages, start
from kireji.training.checks import checked, devices_for
from kireji.training.evaluation import Evaluator
from kireji.training.experiment import Experiment
from kireji.training.hardware.devices import Devices
from kireji.training.hardware.signals import Signals
from kireji.training.inference.exports import trial
from kireji.training.inference.predictor import Predictor
from kireji.training.loop import Loop
from kireji.training.planning import time_budget
from kireji.training.probes.scoring import Probes
from kireji.training.reporting.report import Listener, Report
from kireji.training.resolve import Setup, inherited, set_up
from kireji.training.stages import StoredRun, score_the_best
from kireji.training.workdir import manifest, resume
from kireji.training.workdir.checkpoints import checksum
from kireji.training.workdir.history import History, Logbook, Row
from kireji.training.workdir.keeper import Keeper
from kireji.training.workdir.layout import Workdir
from kireji.training.workdir.lock import claim


@dataclass(frozen=True)
class Run:
    """A finished run, as `kireji.train` returns it.

    Example:
        >>> run = kireji.train(kireji.get("vit_fake"), "runs/first")
        >>> run.summary["test/accuracy"], run.history[-1]["train/loss"]
    """

    workdir: Path
    """The run's folder, which `kireji.load` opens."""
    summary: Row
    """The content of `summary.json`."""

    @property
    def history(self) -> list[Row]:
        """The rows of `metrics.jsonl`."""
        return History(Workdir(self.workdir)).warn().rows


def train(
    requested: Experiment,
    folder: str | os.PathLike | None,
    devices: Devices,
    accept_changes: bool = False,
    flags: Collection[str] = (),
) -> Run:
    """Trains, or resumes the run in `folder`. Only host 0 touches it. `flags` are the keys that a command set."""
    requested = checked(requested)
    if not requested.is_unplanned:
        devices_for(requested, devices)  # A batch that cannot work is refused before a workdir is made.
    path = Workdir.for_training(folder).path if folder else None
    if requested.train.is_untimed and not devices.from_lead(lambda: bool(path and Workdir(path).config.exists())):
        time_budget.check(requested)
    with Signals().installed() as signals, contextlib.ExitStack() as stack:
        claimed = claim(path, requested.name, functools.partial(resume.is_run_of, requested, flags))
        workdir = Workdir(Path(devices.from_lead(lambda: str(stack.enter_context(claimed)))))
        with Logbook() as logbook, stages.explained(workdir, devices):
            summary = _train(requested, workdir, devices, accept_changes, flags, signals, logbook)
    return Run(workdir.path, summary)


def _train(
    requested: Experiment,
    workdir: Workdir,
    devices: Devices,
    accept: bool,
    flags: Collection[str],
    signals: Signals,
    logbook: Logbook,
) -> Row:
    # Decide what to run. A finished run that is asked for nothing new only says so.
    stored = StoredRun.read(workdir, devices)
    accept = accept or not stored.has_trained
    if stored.manifest and stored.has_trained:
        today, requested = requested, resume.with_stored_defaults(stored.manifest, requested, flags)
        resume.say_what_is_kept(today, requested)
    experiment, changed_keys = stored.continued(requested, accept)
    finished = stored.is_finished and not changed_keys
    if finished and not accept and stored.has_same_data_folder(experiment):
        return stored.say_finished(workdir, experiment)

    is_stored = experiment is not requested
    seen = stored.seen if is_stored else None
    if seen and changed_keys:  # They may name another teacher.
        seen |= inherited(experiment)
    may_refuse = (
        experiment.train.is_untimed and not is_stored and devices.host.total == 1
    )  # Hosts must refuse together.
    with stopwatch.refusing_beyond(experiment.train.minutes if may_refuse else None):
        setup = set_up(experiment, devices, stored=is_stored, seen=seen).for_training()
    predictor = Predictor(setup.network, setup.devices)
    probes = Probes.during(setup, predictor)
    now = _describe(setup, requested, stored, probes)
    stages.check_hosts_agree(now, devices)
    other_data = stored.manifest and stored.has_trained and resume.compare_origins(stored.manifest, now, accept)
    if finished and not other_data:
        return stored.say_finished(workdir, setup.experiment)

    # Get ready. Until the keeper begins, a refusal leaves the workdir as it was.
    stages.check(setup, requested)
    idle.warn_of_idle_augmentation(requested, setup.network, setup.dataset)
    stages.introduce(setup, workdir)
    evaluator = Evaluator(predictor, setup.dataset, lambda: bool(signals.received), probes)
    pace = time_budget.Pace(setup, evaluator) if time_budget.is_needed(setup.experiment, not is_stored) else None
    keeper = Keeper(workdir, now, stored.manifest) if devices.lead else None
    ready, step, first = start.prepare(setup, keeper, pace, is_new=not is_stored)
    if keeper and ready is not setup:
        keeper.manifest = _describe(ready, requested, stored, probes)
    setup, loop = ready, Loop(ready, step, evaluator, signals, first, pace)
    del first  # The loop has its own copy on the devices.
    may_be_refused = changed_keys or other_data or has_own_parts(requested) or setup.teachers
    if may_be_refused:
        loop.rehearse_step()
        loop.rehearse_evaluation()

    # Train. From here on a signal lets the loop save first.
    signals.deferred = True
    listener = Listener()
    if keeper:
        keeper.begin(setup.experiment, changed_keys)
        stages.record_examples(setup, workdir, probes)
        logbook.open(workdir)
        listener = Report(setup.experiment, keeper)
    with stages.closing(listener, signals, devices):
        last = loop.run(listener, workdir)
        listener.settle()
        summary, scores = score_the_best(setup, evaluator, keeper, last)
        if keeper:
            trial.keep_sample(setup.dataset, setup.experiment.data, workdir)
        listener.conclude(summary, scores)
    return summary


def _describe(setup: Setup, requested: Experiment, stored: StoredRun, probes: Probes | None) -> manifest.Manifest:
    return manifest.describe(
        setup.experiment,
        requested,
        stored.manifest,
        data=setup.splits.fingerprint(),
        total_steps=setup.total_steps,
        teachers={name: checksum(teacher.weights.flat()) for name, teacher in setup.teachers.items()},
        unlabelled=setup.unlabelled.fingerprint() if setup.unlabelled else {},
        probed=probes.splits.fingerprint() if probes else {},
    )
