"""Times the real command line, from outside."""

import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.turns import ROOT

RUN = [sys.executable, str(ROOT / "run.py")]


def seconds_to_exit(status: int, *arguments: str) -> float:
    began = time.perf_counter()
    if (ended := subprocess.run([*RUN, *arguments], capture_output=True, text=True)).returncode != status:
        sys.exit(f"This command failed: {' '.join(arguments)}\n{ended.stderr}")
    return time.perf_counter() - began


@contextlib.contextmanager
def logged_rows(*flags: str) -> Iterator[Iterator[tuple[float, dict]]]:
    """Starts a run, and gives each row of its metrics.jsonl with the seconds since the command."""

    def rows() -> Iterator[tuple[float, dict]]:
        seen = 0
        while True:
            ended = process.poll() is not None
            for line in (record.read_text() if record.exists() else "").split("\n")[seen:-1]:
                seen += 1
                yield time.perf_counter() - began, json.loads(line)
            if ended and process.returncode:
                sys.exit(f"This run failed: {' '.join(command)}\n{messages.read_text()}")
            if ended:
                return
            time.sleep(0.05)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        record, messages = Path(folder, "run/metrics.jsonl"), Path(folder, "messages")
        command, began = [*RUN, *flags, f"--workdir={folder}/run"], time.perf_counter()
        with messages.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
            try:
                yield rows()
            finally:
                process.kill()


def seconds_to_first_step(*flags: str) -> float:
    with logged_rows(*flags, "--train.log_every=1") as rows:
        return next(rows)[0]


def seconds_to_score(score: float, *flags: str) -> float:
    with logged_rows(*flags) as rows:
        return next((seconds for seconds, row in rows if row.get("valid/mean_iou", 0) >= score), float("inf"))


def steps_per_second(*flags: str) -> float:
    """By the wall clock, over 100 steps that log five times and save once."""
    every = ["--train.log_every=20", "--train.checkpoint_every=70", "--train.eval_every=1000"]
    with logged_rows(*flags, "--train.steps=1000", *every) as rows:
        (began, first), *_, (ended, last) = itertools.islice(rows, 6)
    return (last["step"] - first["step"]) / (ended - began)
