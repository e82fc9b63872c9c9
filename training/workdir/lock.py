"""Claims a run's folder: one run at a time, and never over someone else's files."""

import contextlib
import errno
import fcntl
import itertools
import os
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from common.errors import UserError, bullets

OURS = (
    "metrics.jsonl",
    "summary.json",
    "checkpoints",
    "images",
    "wandb",
    "log.txt",
    "experiment.py",
    "profile",
    "damaged",
    "diverged.txt",
)
HEARTBEAT_SECONDS = 5.0


def new_workdir(name: str) -> Path:
    """`runs/<name>/<time>`, or under Slurm the job's id, so that a requeued job finds its run."""
    parent, env = Path("runs") / re.sub(r"[^\w.-]|^\.", "_", name), os.environ
    if "WANDB_SWEEP_ID" in env and "WANDB_RUN_ID" in env:  # An agent runs many trials in one job.
        return parent / Path(env["WANDB_RUN_ID"]).name
    if "SLURM_ARRAY_JOB_ID" in env and "SLURM_ARRAY_TASK_ID" in env:
        return parent / f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    if "SLURM_JOB_ID" in env:
        return parent / env["SLURM_JOB_ID"]
    now = time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        path = parent / (now if attempt == 1 else f"{now}-{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
    raise AssertionError("unreachable")


@contextlib.contextmanager
def claim(path: Path | None, name: str) -> Iterator[Path]:
    """Locks the workdir. If the run fails before it has begun, nothing is left behind."""
    existed = path is not None and path.exists()
    with contextlib.ExitStack() as stack:
        try:
            path = path or new_workdir(name)
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_locked(path / ".kireji.lock"))
        except OSError as error:
            raise UserError(f"Cannot write to the workdir: {error}. Choose another with --workdir.") from error
        try:
            if not (path / "config.json").exists() and (taken := [n for n in OURS if (path / n).exists()]):
                raise UserError(
                    f"{path} is not a run, yet holds names that a run writes:{bullets(taken)}\n"
                    "Choose another --workdir."
                )
            yield path
        finally:
            if not (path / "metrics.jsonl").exists():
                (path / ".kireji.lock").unlink(missing_ok=True)
                if not existed and not any(path.iterdir()):
                    path.rmdir()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The kernel drops a `flock` when its process dies. Without `flock`, a heartbeat shows life."""
    busy = UserError(f"Another run is using {path.parent}. Stop it, or choose another --workdir.")
    used_before, done = path.exists(), threading.Event()

    def last_beat() -> bytes:
        return path.read_bytes()  # Opening the file anew makes NFS check with the server.

    def beat() -> None:
        for count in itertools.count():
            with contextlib.suppress(OSError):
                path.write_text(f"{os.uname().nodename} {os.getpid()} {count}\n")
            if done.wait(HEARTBEAT_SECONDS):
                return

    with path.open("a") as file:
        heart = threading.Thread(target=beat, daemon=True)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise busy from None
            seen = last_beat()
            time.sleep(3 * HEARTBEAT_SECONDS if used_before else 0)
            if last_beat() != seen:
                raise busy from None
            heart.start()
        try:
            yield
        finally:
            done.set()
            if heart.is_alive():
                heart.join()
