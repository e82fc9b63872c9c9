"""A run from start to end: claim the workdir, begin or resume, train, score the best checkpoint."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import jax

from common.cache import write_atomically
from common.console import command, log
from common.errors import Fault, UserError, brief
from data.dataset import Dataset
from models.transfer import Pretrained
from training import manifest, resolve, resume
from training.checkpoints import Checkpoints
from training.devices import Devices
from training.evaluation import Evaluator, Interrupted
from training.experiment import Experiment
from training.loop import Diverged, Loop
from training.manifest import Manifest
from training.meter import Meter
from training.network import Network, count
from training.record import Record, Row
from training.report import Report, Silence
from training.signals import Signals, Stopped
from training.step import State, initial_state
from training.trained import WEIGHTS_FILE, find_pretrained, read_checkpoint
from training.workdir import Logbook, claim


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
        stack.enter_context(_explained(folder))
        found = devices.from_lead(lambda: asdict(Manifest.read(folder)) if (folder / "config.json").exists() else None)
        stored, pretrained = found and Manifest(**found), None
        if stored:
            experiment, changed = resume.reconcile(stored, requested, accept_changes)
            if not changed and (summary := devices.from_lead(lambda: _read_summary(folder))):
                log.info("The run in %s has already finished.", folder)
                return Run(folder, summary)
        else:
            pretrained = find_pretrained(requested.model.pretrained)
            experiment = resolve.with_weights(requested, pretrained)
        experiment, splits = resolve.with_data(resolve.with_precision(experiment), pretrained)
        network, dataset = Network(experiment), resolve.make_dataset(experiment, splits, devices)
        dataset.examples("valid")
        total = experiment.train.total_steps(dataset.train_plan().size)
        run_id = stored.run_id if stored else os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
        now = manifest.describe(experiment, requested, data=splits.fingerprint(), total_steps=total, run_id=run_id)
        if stored:
            resume.compare_origins(stored, now, accept_changes)
        _introduce(network, dataset, devices, folder, total)

        checkpoints, record = Checkpoints(folder), Record(folder)
        state, meter = _first_state(network, checkpoints, record, pretrained, devices, total)
        step, report = int(state.step), Silence()
        signals.deferred = True
        if devices.lead:
            _file(now, stored or None, experiment, folder)
            logbook.open(folder)
            record.cut_back(step)
            report = Report(experiment, folder, record, run_id, step, total)
        stack.enter_context(_closing(report, checkpoints))
        evaluator = Evaluator(network, dataset, devices)
        state = devices.replicate(state)
        Loop(
            network,
            dataset,
            devices,
            evaluator,
            folder,
            checkpoints,
            record,
            report,
            signals,
            total,
            state,
            step,
            meter,
        ).run()
        del state
        return Run(folder, _conclude(network, evaluator, devices, folder, report, signals, total))


def _read_summary(folder: Path) -> Row | None:
    return json.loads(path.read_text()) if (path := folder / "summary.json").exists() else None


def _introduce(network: Network, dataset: Dataset, devices: Devices, folder: Path, total: int) -> None:
    experiment, params = network.experiment, network.blank.params
    if not (trained := count(experiment.optimizer.partition(params)[0])):
        raise UserError("Every parameter is frozen. Raise --optimizer.encoder_learning_rate.")
    sizes = ", ".join(f"{name} {len(split):,}" for name, split in dataset.splits.present().items())
    log.info("Experiment: %s, %s steps of batch %d, in %s", experiment.name, f"{total:,}", dataset.batch_size, folder)
    log.info("Devices:    %s, %s", devices, experiment.train.precision)
    log.info("Model:      %s, %s parameters, %s trained", experiment.model.kind, f"{count(params):,}", f"{trained:,}")
    log.info("Data:       %s%s", sizes, " (generated)" if experiment.data.fake else "")


def _first_state(
    network: Network,
    checkpoints: Checkpoints,
    record: Record,
    pretrained: Pretrained | None,
    devices: Devices,
    total: int,
) -> tuple[State, Meter]:
    experiment = network.experiment
    states = [initial_state(experiment, network.blank)]

    def read() -> dict[str, Any]:
        if not (restored := checkpoints.restore_latest(states[0])):
            states[0] = initial_state(
                experiment, network.initial(pretrained or find_pretrained(experiment.model.pretrained))
            )
            return {}
        states[0], step = restored[0], int(restored[0].step)
        if step > total:
            raise UserError(f"This run is already at step {step}, past the {total} asked for. Raise --train.steps.")
        log.info("Resuming from step %d.", step)
        return {} if any(row["step"] == step for row in record.rows) else restored[1]["meter"]

    meter = Meter(devices.from_lead(read))
    return devices.broadcast(states[0]), meter


def _file(now: Manifest, stored: Manifest | None, experiment: Experiment, folder: Path) -> None:
    """Writes `config.json` and the experiment's own code."""
    copy = folder / manifest.CODE
    from_copy = experiment.code and copy.exists() and copy.samefile(experiment.code)
    if stored and from_copy:  # Keep the note of where the file came from: its imports are there.
        now = replace(now, experiment=now.experiment | {"code": stored.experiment["code"]})
    for outcome in ("summary.json", "diverged.txt"):
        (folder / outcome).unlink(missing_ok=True)
    now.write(folder)
    if experiment.code and not from_copy:
        shutil.copyfile(experiment.code, copy)


def _conclude(
    network: Network,
    evaluator: Evaluator,
    devices: Devices,
    folder: Path,
    report: Silence,
    signals: Signals,
    total: int,
) -> Row:
    """Scores the best checkpoint, read back from the disk as `evaluate` would."""
    weights = [network.blank]

    def read() -> tuple[int, str]:
        weights[0], step, origin = read_checkpoint(folder, network.experiment, "best")
        return step, origin

    step, origin = devices.from_lead(read)
    log.info("Scoring the %s.", origin)
    best = devices.replicate(devices.broadcast(weights[0]))
    try:
        splits = [split for split in ("valid", "test") if split in evaluator.dataset.splits.present()]
        scores = [evaluator(best, split, lambda: bool(signals.received)) for split in splits]
    except Interrupted:
        raise Stopped(signals.received) from None
    summary: Row = {"best_step": step, "steps": total, "weights": "ema" if network.experiment.train.ema else "plain"}
    for split in scores:
        summary |= split.metrics
    report.conclude(summary, scores)
    return summary


@contextlib.contextmanager
def _closing(report: Silence, checkpoints: Checkpoints) -> Iterator[None]:
    """However the run ends, a save under way is finished first, and then the logs."""
    status = 1
    try:
        try:
            yield
        finally:
            checkpoints.close()
        status = 0
    except Stopped as stop:
        status = stop.status
        raise
    finally:
        report.close(status)


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    """Says what to do next when a run ends early."""
    mark = folder / "diverged.txt"
    try:
        yield
    except Stopped:
        if (folder / "config.json").exists():
            at = (
                f"Saved step {steps[-1]}" if (steps := Checkpoints(folder).steps()) else "Stopped before the first step"
            )
            log.info("%s. To resume:\n  %s", at, command(f"--workdir={folder}"))
        raise
    except Diverged as error:
        if jax.process_index() == 0:
            write_atomically(mark, f"{error}\n")
        raise
    except OSError as error:
        raise Fault(
            f"{error}. The disk may be full or read-only. Earlier checkpoints are intact: make room, then resume."
        ) from error
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(
            sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")
        ):
            raise
        raise Fault(
            f"Out of memory: {brief(error)}\n"
            "Lower --train.batch_size (and --train.eval_batch_size), keep it but split it "
            "with --train.accumulate=N, or rematerialise with --model.encoder.remat=true."
        ) from error
