"""Runs trials, each in a process of its own, one after another or side by side."""

import contextlib
import importlib.util
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kireji import experiments, flags
from kireji.common.cache import digest
from kireji.common.console import log, quiet
from kireji.common.errors import UserError, bullets
from kireji.common.files import write_atomically
from kireji.data.seen import Seen
from kireji.search.progress import Goal
from kireji.training.checks import checked
from kireji.training.hardware.signals import SIGNALS, Stopped
from kireji.training.resolve import set_up
from kireji.training.workdir import own_code
from kireji.training.workdir.layout import Workdir
from kireji.training.workdir.manifest import Manifest
from kireji.training.workdir.resume import OtherSettings, comparable, reconcile, with_stored_defaults

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Trial:
    number: int
    folder: Path
    arguments: list[str]
    finished: bool
    goal: Goal
    """The metric that picks its best checkpoint."""

    @classmethod
    def of(cls, number: int, name: str, changes: dict[str, Any], folder: Path, devices: int | None) -> "Trial":
        """Builds a trial and checks its settings, so that a mistake in the last shows before the first has run."""
        experiment, workdir = checked(flags.apply(experiments.get(name), changes)), Workdir(folder)
        if workdir.config.exists():
            try:
                stored = Manifest.read(workdir)
                reconcile(stored, with_stored_defaults(stored, experiment, flags.with_implied(changes)), accept=False)
            except OtherSettings as error:
                remedy = "Give the command its earlier flags, or a new --workdir."
                raise UserError(
                    f"These settings differ from the run in {folder}:{bullets(error.lines)}\n{remedy}"
                ) from error
        arguments = {"experiment": name, "workdir": folder} | ({"devices": devices} if devices else {}) | changes
        words, goal = (
            [f"--{key}={value}" for key, value in arguments.items()],
            Goal(experiment.best_metric, experiment.goal == "maximize"),
        )
        return cls(number, folder, words, workdir.summary.exists(), goal)


def check_same_data(trials: Sequence[Trial]) -> None:
    """Refuses trials whose data has changed since they trained, as their scores would not compare with the others'."""
    checked_already = set()
    for workdir in (Workdir(trial.folder) for trial in trials):
        stored = Manifest.read(workdir) if workdir.saved_steps() else None
        if not stored or (key := digest(stored.experiment["data"], stored.data)) in checked_already:
            continue
        checked_already.add(key)
        with quiet(), own_code.set_aside():
            experiment = stored.load(workdir)
            if experiment.data.public:
                continue
            found = set_up(experiment, stored=True, seen=Seen.read(workdir.seen)).splits.fingerprint()
        if comparable(found, stored.data) != stored.data:
            raise UserError(
                f"The data has changed since {workdir} trained on it, so its scores would not compare with those of "
                "other trials. Restore the files, or use a new --workdir."
            )


@dataclass(frozen=True)
class Seat:
    """One trial's share of the machine. An empty one is all of it."""

    gpus: tuple[str, ...] = ()
    cores: tuple[int, ...] = ()


def seats(count: int) -> list[Seat]:
    """Divides the GPUs, or without any the CPU's cores, into equal shares. Asking JAX would claim the devices."""
    if count == 1:
        return [Seat()]
    if importlib.util.find_spec("libtpu"):
        raise UserError("--parallel shares out GPUs or CPU cores, but not TPUs.")
    present = ",".join(map(str, range(len(list(Path("/dev").glob("nvidia[0-9]*"))))))
    gpus = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", present).split(",") if gpu not in ("", "-1")]
    cores = sorted(os.sched_getaffinity(0))
    units = gpus or cores
    if count > len(units):
        raise UserError(f"--parallel={count}, but there are only {len(units)} {'GPUs' if gpus else 'CPU cores'}.")
    shares = (tuple(share.tolist()) for share in np.array_split(units[: len(units) // count * count], count))
    return [Seat(gpus=share) if gpus else Seat(cores=share) for share in shares]


def run_all(
    trials: Sequence[Trial],
    parallel: int = 1,
    further: Iterator[Trial] = iter(()),  # noqa: B008
    should_stop: Callable[[Trial], bool] | None = None,
) -> bool:
    """Runs the trials, past any failure, and returns whether all succeeded. A signal lets them save first.

    Each of `further` is asked for only when a share of the machine is free, so it can depend on the results so far.
    `should_stop` is asked about each running trial several times a second.
    """
    check_same_data(trials)
    waiting, lock = itertools.chain(trials, further), threading.Lock()
    started: list[subprocess.Popen] = []
    statuses: list[tuple[Trial, int]] = []

    def take() -> Trial | None:
        with lock:
            return None if received else next(waiting, None)

    def run(trial: Trial, seat: Seat) -> int:
        if trial.finished:
            log.info("Trial %d has finished already: %s", trial.number, trial.folder.name)
            return 0
        if should_stop and should_stop(trial):  # It was interrupted, and is behind already.
            return give_up(trial)
        log.info("\nTrial %d: %s", trial.number, trial.folder.name)
        with _started(trial, seat) as process, ThreadPoolExecutor(1) as watcher:
            started.append(process)
            if received:
                process.terminate()
            was_stopped = watcher.submit(_watch, process, trial, should_stop)
            for line in process.stdout or ():
                log.info("[%d] %s", trial.number, line.rstrip())
        has_obeyed = process.returncode in (128 + signal.SIGTERM, -signal.SIGTERM)
        return give_up(trial) if was_stopped.result() and has_obeyed else process.returncode

    def give_up(trial: Trial) -> int:
        write_atomically(Workdir(trial.folder).stopped, "A sweep stopped this trial, since it fell behind.\n")
        log.info("Trial %d is stopped early, since it has fallen behind.", trial.number)
        return 0

    def work(seat: Seat) -> None:
        while trial := take():
            statuses.append((trial, run(trial, seat)))

    def stop_all() -> None:
        # A terminal's Ctrl-C has reached the trials too, and a second one would stop them saving.
        for process in started:
            process.terminate()

    with _on_signals(stop_all) as received, ThreadPoolExecutor(parallel) as pool:
        list(pool.map(work, seats(parallel)))
    if received:
        raise Stopped(received[0])
    if started and len(statuses) > 1:
        check_same_data([trial for trial, _ in statuses])
    in_order = sorted(statuses, key=lambda pair: pair[0].number)
    if failed := [f"{trial.folder} (exit status {status})" for trial, status in in_order if status]:
        log.error("These trials failed:%s", bullets(failed, len(failed)))
    return not failed


def _watch(process: subprocess.Popen, trial: Trial, should_stop: Callable[[Trial], bool] | None) -> bool:
    """Tells a trial to save and stop once it should. Returns whether it did so before the trial ended."""
    while should_stop and process.poll() is None:
        if should_stop(trial):
            process.terminate()
            return True
        time.sleep(_POLL_SECONDS)
    return False


def _started(trial: Trial, seat: Seat) -> subprocess.Popen:
    # -P keeps the working directory, with any `data/` or `models.py` of the user's, off the path.
    start = f"import os, sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); sys.argv[0] = {sys.argv[0]!r}; "
    if seat.cores:
        start += f"os.sched_setaffinity(0, {seat.cores}); "
    command = [sys.executable, "-P", "-c", start + "from kireji.cli import main; main()", *trial.arguments]
    if seat == Seat():
        return subprocess.Popen(command, stdout=sys.__stderr__)
    environment = dict(os.environ) | ({"CUDA_VISIBLE_DEVICES": ",".join(seat.gpus)} if seat.gpus else {})
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )


@contextlib.contextmanager
def _on_signals(act: Callable[[], None]) -> Iterator[list[int]]:
    """Calls `act` at each signal, and yields the list of those that have come."""
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        received.append(number)
        act()

    heeded = [n for n in SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handle) for number in heeded}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
