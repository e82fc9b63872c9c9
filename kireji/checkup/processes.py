"""The checks that start other processes. They come first, since a TPU serves one process at a time."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import kireji
from kireji.checkup import Finding
from kireji.training.workdir.history import History
from kireji.training.workdir.layout import Workdir

_ROOT = Path(kireji.__file__).parents[1]
_RUN = [
    *(sys.executable, "-m", "kireji", "--experiment=unetr_fake", "--wandb.mode=disabled", "--num_processes=1"),
    *("--train.steps=100", "--train.checkpoint_every=10", "--train.eval_every=100", "--train.log_every=10"),
    *("--optimizer.name=sgd", "--train.precision=float32"),
]
_LIMIT = 1e-3
"""A GPU may add in another order each time, which SGD in float32 does not magnify."""
_PATIENCE = 300


def kill_and_resume(devices: int | None) -> Finding:
    check = "A run that is killed, then resumed"
    flags = [f"--devices={devices}", f"--train.batch_size={4 * devices}"] if devices else []
    with tempfile.TemporaryDirectory() as folder:
        whole, killed = Workdir(Path(folder, "whole")), Workdir(Path(folder, "killed"))
        commands = [[*_RUN, *flags, f"--workdir={workdir.path}"] for workdir in (whole, killed)]
        _kill_once_saved(commands[1], killed)
        for command in commands:
            try:
                ended = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True, timeout=_PATIENCE)
            except subprocess.TimeoutExpired:
                return Finding(check, "FAILED", f"it hung for {_PATIENCE} s. On several GPUs, try NCCL_DEBUG=INFO.")
            if ended.returncode:
                return Finding(check, "FAILED", ended.stderr[-2000:])
        if "Resuming from step" not in ended.stderr:
            return Finding(check, "FAILED", "the run did not resume from a checkpoint")
        expected, found = ([row["train/loss"] for row in History(workdir).rows] for workdir in (whole, killed))
    if len(found) != len(expected):
        return Finding(check, "FAILED", f"it logged {len(found)} rows, not {len(expected)}")
    return Finding.within(check, max(abs(a / b - 1) for a, b in zip(found, expected, strict=True)), _LIMIT)


def _kill_once_saved(command: list[str], workdir: Workdir) -> None:
    with subprocess.Popen(command, cwd=_ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + _PATIENCE
        try:
            while process.poll() is None and not workdir.saved_steps() and time.monotonic() < deadline:
                time.sleep(0.01)
        finally:
            process.kill()


def beside_the_peers(python: str | None) -> Finding:
    """The benchmark prints its own table."""
    check = "Speed beside MONAI and timm"
    if not python or not (_ROOT / "benchmarks/speed").is_dir():
        return Finding(check, "not run", "it needs a checkout and --peers=PYTHON; see docs/performance.md")
    options = [f"--peers={os.path.abspath(python)}", "--rounds=2", "--networks", "vit_b", "unetr_small"]
    status = subprocess.run([sys.executable, "-m", "benchmarks.speed", "steps", *options], cwd=_ROOT).returncode
    return Finding(check, "FAILED" if status else "ok", "see above")
