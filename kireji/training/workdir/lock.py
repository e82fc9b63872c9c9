"""Claims a run's folder: one run at a time, and never over someone else's files."""

import contextlib
import glob
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kireji.common.console import log
from kireji.common.errors import UserError, bullets
from kireji.common.files import Busy, exclusively
from kireji.training.workdir.layout import Workdir


def new_workdir(name: str) -> Path:
    """Names a new workdir: `runs/<name>/<time>`, or under Slurm the job's id, so that a requeued job finds it."""
    parent, env = Path("runs") / re.sub(r"[^\w.-]|^\.", "_", name), os.environ
    if "WANDB_SWEEP_ID" in env and "WANDB_RUN_ID" in env:  # An agent runs many trials in one job.
        return parent / Path(env["WANDB_RUN_ID"]).name
    if "SLURM_ARRAY_JOB_ID" in env and "SLURM_ARRAY_TASK_ID" in env:
        return parent / f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    if "SLURM_JOB_ID" in env:
        return parent / env["SLURM_JOB_ID"]
    for path in _numbered(parent / time.strftime("%Y%m%d-%H%M%S")):
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
    raise AssertionError("unreachable")


@contextlib.contextmanager
def claim(path: Path | None, name: str, is_this_run: Callable[[Path], bool] = lambda _: True) -> Iterator[Path]:
    """Locks the workdir. If the run fails before it has begun, nothing is left behind.

    Without `path`, `is_this_run` tells this run's folder from those of other runs in the same Slurm job.
    """
    existed = path is not None and path.exists()
    with contextlib.ExitStack() as stack:
        try:
            path = _lock(path, stack) if path else _lock_default(new_workdir(name), is_this_run, stack)
        except Busy:
            raise UserError(f"Another run is using {path}. Stop it, or choose another --workdir.") from None
        except OSError as error:
            raise UserError(f"Cannot write to the workdir: {error}. Choose another with --workdir.") from error
        try:
            if not _holds_a_run(path) and (taken := [entry.name for entry in Workdir(path).written_by_a_run()]):
                raise UserError(
                    f"{path} is not a run, yet holds names that a run writes:{bullets(taken)}\n"
                    "Choose another --workdir."
                )
            yield path
        finally:
            if not Workdir(path).history.exists():
                Workdir(path).lock.unlink(missing_ok=True)
                stack.close()
                if not existed:
                    with contextlib.suppress(OSError):  # It is not empty.
                        path.rmdir()


def _holds_a_run(folder: Path) -> bool:
    return Workdir(folder).config.exists()


def _lock(folder: Path, stack: contextlib.ExitStack) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    stack.enter_context(exclusively(Workdir(folder).lock, wait=False))
    return folder


def _lock_default(first: Path, is_this_run: Callable[[Path], bool], stack: contextlib.ExitStack) -> Path:
    """Locks this run's folder among `JOB`, `JOB-2` and so on. After a requeue each run finds its own."""
    siblings = [first, *sorted(first.parent.glob(f"{glob.escape(first.name)}-*"))]
    for folder in siblings:
        if _holds_a_run(folder) and is_this_run(folder):
            try:
                return _lock(folder, stack)
            except Busy:
                log.warning("A live run with these same settings is using %s, so this one is a second.", folder)
    for folder in _numbered(first):
        if not _holds_a_run(folder):
            with contextlib.suppress(Busy):  # Another run is starting there.
                return _lock(folder, stack)
    raise AssertionError("unreachable")


def _numbered(first: Path) -> Iterator[Path]:
    yield first
    for number in itertools.count(2):
        yield first.with_name(f"{first.name}-{number}")
