"""A run from start to end: claim the workdir, begin or resume, train, score the best checkpoint."""

import contextlib
import json
import os
import secrets
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from common.cache import digest
from common.console import log
from common.errors import UserError
from common.files import write_atomically
from models.pretrained.transfer import Pretrained
from training import endings, resolve
from training.experiment import Experiment
from training.hardware.devices import Devices
from training.hardware.signals import Signals
from training.inference.trained import WEIGHTS_FILE, find_pretrained, read_checkpoint
from training.loop import Loop
from training.network import Network, count
from training.reporting.meter import Meter
from training.reporting.report import Report
from training.step import State, initial_state
from training.workdir import manifest, own_code, resume
from training.workdir.checkpoints import Checkpoints
from training.workdir.history import Record, Row
from training.workdir.lock import claim
from training.workdir.logbook import Logbook
from training.workdir.manifest import Manifest


@dataclass(frozen=True)
class Run:
    """A finished run."""

    workdir: Path
    summary: Row
    """The content of `summary.json`."""


def train(requested: Experiment, workdir: Path | None, devices: Devices, accept_changes: bool = False) -> Run:
    """Trains, or resumes the run in `workdir`. Only host 0 touches the workdir."""
    requested = resolve.checked(requested)
    resolve.check_batches(requested, devices)
    if workdir and (workdir / WEIGHTS_FILE).exists():
        raise UserError(f"{workdir} is an export, not a run. To train from it, pass --model.pretrained={workdir}.")
    with Signals().installed() as signals, contextlib.ExitStack() as stack:
        folder = Path(devices.from_lead(lambda: str(stack.enter_context(claim(workdir, requested.name)))))
        logbook = stack.enter_context(Logbook())
        stack.enter_context(endings.explained(folder, devices))
        found = devices.from_lead(lambda: asdict(Manifest.read(folder)) if (folder / "config.json").exists() else None)
        stored, pretrained, summary = Manifest(**found) if found else None, None, None
        if stored:
            accept_changes = accept_changes or devices.from_lead(lambda: _never_trained(folder))
            experiment, changed = resume.reconcile(stored, requested, accept_changes)
            summary = None if changed else devices.from_lead(lambda: _read_summary(folder))
            if summary and experiment.data.dir == stored.experiment["data"]["dir"] and not accept_changes:
                return _finished(folder, summary, stored, experiment)
        else:
            pretrained = find_pretrained(requested.model.pretrained)
            experiment = resolve.with_weights(requested, pretrained)

        experiment, splits = resolve.with_data(resolve.with_precision(experiment), pretrained)
        loop = Loop(Network(experiment), resolve.make_dataset(experiment, splits, devices), devices, folder, signals)
        run_id = stored.run_id if stored else os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
        now = manifest.describe(experiment, requested, data=splits.fingerprint(), total_steps=loop.total, run_id=run_id)
        _check_hosts_agree(now, devices)
        if stored and not resume.compare_origins(stored, now, accept_changes) and summary:
            return _finished(folder, summary, stored, experiment)
        _introduce(loop)
        loop.begin(*_first_state(loop, pretrained))

        signals.deferred = True
        if devices.lead:
            _file(now, stored, experiment, folder)
            logbook.open(folder)
            loop.record.cut_back(loop.step)
            loop.report = Report(experiment, folder, loop.record, run_id, loop.step, loop.total)
        stack.enter_context(endings.closing(loop.report, loop.checkpoints, devices))
        loop.run()
        return Run(folder, _conclude(loop))


def _read_summary(folder: Path) -> Row | None:
    return json.loads(path.read_text()) if (path := folder / "summary.json").exists() else None


def _never_trained(folder: Path) -> bool:
    """A run that failed before it logged or saved anything has nothing to protect."""
    return not (Checkpoints(folder).steps() or Record(folder).rows or (folder / "diverged.txt").exists())


def _finished(folder: Path, summary: Row, stored: Manifest, experiment: Experiment) -> Run:
    log.info("The run in %s has already finished.", folder)
    if experiment.code and digest(own_code.text_of(experiment.code)) != stored.code.get("own"):
        log.warning("%s has changed since, so these are the old code's scores. Use a new --workdir.", experiment.code)
    return Run(folder, summary)


def _check_hosts_agree(now: Manifest, devices: Devices) -> None:
    """Hosts that disagree would hang in a collective, or silently train on different things."""
    mine = digest(now.data, [now.experiment[part] for part in ("train", "optimizer", "augment", "task", "seed")])
    if devices.anywhere(mine != devices.from_lead(lambda: mine)):
        raise UserError(f"The hosts differ in flags, precision or data. Host {devices.host.number} has {now.data}.")


def _introduce(loop: Loop) -> None:
    experiment, params = loop.experiment, loop.network.blank.params
    if not (trained := count(experiment.optimizer.partition(params)[0])):
        raise UserError("Every parameter is frozen. Raise --optimizer.encoder_learning_rate.")
    sizes = ", ".join(f"{name} {len(split):,}" for name, split in loop.dataset.splits.present().items())
    steps = f"{loop.total:,} steps of batch {loop.dataset.batch_size}"
    log.info("Experiment: %s, %s, in %s", experiment.name, steps, loop.workdir)
    log.info("Devices:    %s, %s", loop.devices, experiment.train.precision)
    log.info("Model:      %s, %s parameters, %s trained", experiment.model.kind, f"{count(params):,}", f"{trained:,}")
    log.info("Data:       %s%s", sizes, " (generated)" if experiment.data.fake else "")


def _first_state(loop: Loop, pretrained: Pretrained | None) -> tuple[State, Meter]:
    """The newest checkpoint, or else the first weights. Host 0 reads them for all."""
    experiment = loop.experiment
    state = initial_state(experiment, loop.network.blank)

    def read() -> dict[str, Any]:
        nonlocal state
        if not (restored := loop.checkpoints.restore_latest(state)):
            weights = loop.network.initial(pretrained or find_pretrained(experiment.model.pretrained))
            state = initial_state(experiment, weights)
            return {}
        state, progress = restored
        if state.step > loop.total:
            raise UserError(f"This run is at step {state.step}, past the {loop.total} asked for. Raise --train.steps.")
        log.info("Resuming from step %d.", state.step)
        return {} if any(row["step"] == state.step for row in loop.record.rows) else progress["meter"]

    meter = Meter(loop.devices.from_lead(read))
    return loop.devices.broadcast(state), meter


def _file(now: Manifest, stored: Manifest | None, experiment: Experiment, folder: Path) -> None:
    """Writes `config.json` and the experiment's own code."""
    copy = folder / own_code.COPY
    if stored and experiment.code == str(copy.absolute()):  # Keep where the file came from: its imports are there.
        now = replace(now, experiment=now.experiment | {"code": stored.experiment["code"]})
    for outcome in ("summary.json", "diverged.txt"):
        (folder / outcome).unlink(missing_ok=True)
    now.write(folder)
    if experiment.code:
        write_atomically(copy, own_code.text_of(experiment.code))


def _conclude(loop: Loop) -> Row:
    """Scores the best checkpoint, read back from the disk as `evaluate` would."""
    weights = loop.network.blank
    del loop.state  # Its memory is needed.

    def read() -> tuple[int, str]:
        nonlocal weights
        weights, step, origin = read_checkpoint(loop.workdir, loop.experiment, "best")
        return step, origin

    step, origin = loop.devices.from_lead(read)
    log.info("Scoring the %s.", origin)
    best = loop.devices.replicate(loop.devices.broadcast(weights))
    splits = [split for split in ("valid", "test") if split in loop.dataset.splits.present()]
    scores = [loop.evaluate(best, split) for split in splits]
    summary: Row = {"best_step": step, "steps": loop.total, "weights": origin.split()[0].lower()}
    for split in scores:
        summary |= split.metrics
    loop.report.conclude(summary, scores)
    return summary
