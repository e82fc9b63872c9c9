"""Kills a run again and again at random times, and checks that it ends as an undisturbed one does.

    python benchmarks/soak.py FOLDER [KILLS]

The undisturbed run has 10,000 steps, so it also shows whether host memory stays flat.
"""

import json
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

STEPS = 10_000
COMMAND = [
    sys.executable, str(Path(__file__).parents[1] / "run.py"), "--experiment=unetr_fake", f"--train.steps={STEPS}",
    "--data.size=8", "--model.stride=2", "--model.features=4", "--model.encoder.width=8", "--model.encoder.depth=1",
    "--model.encoder.dropout=0.1", "--augment.mixup=0.2", "--train.ema=0.99", "--train.accumulate=2",
    "--train.batch_size=4", "--train.eval_batch_size=64", "--train.log_every=70", "--train.checkpoint_every=100",
    "--train.eval_every=500", "--wandb.mode=disabled",
]  # fmt: skip


def rows(workdir: Path) -> list[dict]:
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def outcome(workdir: Path) -> tuple:
    timed = ("train/peak_host_memory_gb", "train/examples_per_second", "train/input_wait")
    record = [{key: value for key, value in row.items() if key not in timed} for row in rows(workdir)]
    progress = json.loads((workdir / f"checkpoints/{STEPS}/progress/metadata").read_text())
    return record, progress["checksums"], (workdir / "summary.json").read_text()


def kill_once(workdir: Path, rng: random.Random) -> None:
    """One kill in five lands in start-up; the others once the run has logged a step."""
    with subprocess.Popen([*COMMAND, f"--workdir={workdir}"], stderr=subprocess.PIPE, text=True) as process:
        if rng.random() > 0.2:
            next((line for line in process.stderr if line.startswith("step ")), None)
        time.sleep(rng.uniform(0, 2.5))
        if process.poll() is not None:
            sys.exit(f"The run ended by itself, with status {process.returncode}, before all kills were made.")
        process.kill()


def run_calmly(workdir: Path) -> None:
    """Prints resident memory along the way. The logged peak would not do: compilation sets it."""
    with subprocess.Popen([*COMMAND, f"--workdir={workdir}"], stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if "valid/" in line and (step := re.match(r"step (\d+000)/", line)):
                print(f"step {step[1]}: {psutil.Process(process.pid).memory_info().rss / 1e9:.3f} GB", flush=True)
    if process.returncode:
        sys.exit(f"The undisturbed run failed: see {workdir / 'log.txt'}.")


def main(folder: Path, kills: int) -> None:
    calm, killed, rng, mid_save = folder / "calm", folder / "killed", random.Random(0), 0
    run_calmly(calm)
    for _ in range(kills):
        kill_once(killed, rng)
        mid_save += any(killed.glob("checkpoints/*tmp*"))
    subprocess.run([*COMMAND, f"--workdir={killed}"], check=True, capture_output=True)
    same = outcome(killed) == outcome(calm)
    print(f"{kills} kills, {mid_save} with a half-written checkpoint on disk: {'identical' if same else 'DIFFERENT'}")
    sys.exit(not same)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 30)
