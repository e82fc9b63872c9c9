"""`unetr_auto` beside a plain U-Net and nnU-Net, each with the same minutes: python -m benchmarks.auto --help

Results are kept in the output folder, so a second call runs only what is missing.
"""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tyro
from tabulate import tabulate

from benchmarks.auto.problems import PROBLEMS, Problem, score, write_splits

HERE = Path(__file__).parent
Result = dict[str, float]


@dataclass(frozen=True)
class Options:
    data: Path
    """The folder that holds the datasets, under the names in problems.py."""
    output: Path = Path("runs/auto")
    only: tuple[str, ...] = tuple(PROBLEMS)
    minutes: float | None = None
    """In place of each dataset's own budget."""
    peers: Path | None = None
    """The Python of an environment with benchmarks/auto/requirements.txt. Without it the peers are not run."""
    ours: bool = True


def timed(*command: object) -> Result:
    def cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    wall, cpu = time.monotonic(), cpu_seconds()
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)
    return {"minutes": (time.monotonic() - wall) / 60, "cpu_minutes": (cpu_seconds() - cpu) / 60}


def ours(problem: Problem, minutes: float, options: Options, folder: Path) -> Result:
    keys = problem.keys(options.data) | {"train.minutes": minutes, "workdir": folder, "wandb.mode": "disabled"}
    flags = (f"--{key}={value}" for key, value in keys.items())
    cost = timed(sys.executable, HERE.parents[1] / "run.py", "--experiment=unetr_auto", *flags)
    summary = json.loads((folder / "summary.json").read_text())
    return cost | {"score": summary[f"test/{problem.metric}"]}


def peer(problem: Problem, minutes: float, options: Options, folder: Path) -> Result:
    """A peer has the whole budget for training. Its start and its predictions come on top."""
    source = write_splits(problem, options.data, folder)
    how = ["crops"] if problem.thin else []
    cost = timed(options.peers, HERE / f"{problem.peer}.py", folder, len(source.classes), minutes, *how)
    return cost | {"score": score(source, folder, problem.metric)}


def cell(name: str, method: Callable[..., Result], is_wanted: bool, options: Options) -> str:
    problem, cores = PROBLEMS[name], len(os.sched_getaffinity(0))
    minutes = options.minutes or problem.minutes
    folder = options.output / f"{name}-{minutes:g}min-{cores}cores-{method.__name__}"
    kept = folder.with_name(folder.name + ".json")
    if is_wanted and not kept.exists():
        kept.write_text(json.dumps(method(problem, minutes, options, folder)))
    if not kept.exists():
        return "not run"
    return "{score:.3f} in {minutes:.1f} min, {cpu_minutes:.0f} of CPU".format(**json.loads(kept.read_text()))


def main(options: Options) -> None:
    rows = []
    for name in options.only:
        problem = PROBLEMS[name]
        row = {"data": name, "test": problem.metric, "unetr_auto": cell(name, ours, options.ours, options)}
        if problem.peer:
            row[problem.peer] = cell(name, peer, bool(options.peers), options)
        rows.append(row)
    print(tabulate(rows, "keys", "github"))


if __name__ == "__main__":
    main(tyro.cli(Options))
