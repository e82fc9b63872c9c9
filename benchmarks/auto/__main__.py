"""Runs the planned experiments and their peers, each with the same minutes: python -m benchmarks.auto --help

Results are kept in the output folder, so a second call runs only what is missing.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tyro
from tabulate import tabulate

from benchmarks.auto import plot
from benchmarks.auto.problems import PROBLEMS, Problem, score, write_splits

HERE = Path(__file__).parent
Result = dict[str, float]


@dataclass(frozen=True)
class Options:
    data: Path
    """The folder that holds the datasets, under the names in problems.py."""
    output: Path = Path("runs/auto")
    only: tuple[str, ...] = tuple(PROBLEMS)
    minutes: tuple[float, ...] = ()
    """In place of each dataset's own budgets."""
    peers: Path | None = None
    """The Python of an environment with benchmarks/auto/requirements.txt. Without it the peers are not run."""
    ours: bool = True
    plot: Path | None = None
    """Where to draw all the scores in the output folder against their minutes. By default into scores.svg there."""


def timed(*command: object, **variables: str) -> Result:
    def cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    wall, cpu = time.monotonic(), cpu_seconds()
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr, env=os.environ | variables)
    return {"minutes": (time.monotonic() - wall) / 60, "cpu_minutes": (cpu_seconds() - cpu) / 60}


def ours(problem: Problem, minutes: float, options: Options, folder: Path) -> Result:
    """Each run has an empty cache, so it decodes its files and compiles its programs within its budget."""
    keys = problem.keys(options.data, options.output) | {"train.minutes": minutes, "workdir": folder}
    flags = [f"--experiment={problem.experiment}", "--wandb.mode=disabled", *(f"--{k}={v}" for k, v in keys.items())]
    with tempfile.TemporaryDirectory() as cache:
        began, cost = time.time(), timed(sys.executable, HERE.parents[1] / "run.py", *flags, KIREJI_CACHE=cache)
    summary = json.loads((folder / "summary.json").read_text())
    until_test = ((folder / "metrics.jsonl").stat().st_mtime - began) / 60
    scores = {"score": summary[f"test/{problem.metric}"], "valid": summary[f"valid/{problem.metric}"]}
    return cost | scores | {"minutes_until_test": until_test}


def peer(problem: Problem, minutes: float, options: Options, folder: Path) -> Result:
    """A peer has the whole budget for training. Its start and its predictions come on top."""
    source = write_splits(problem, problem.keys(options.data, options.output), folder)
    how = ["crops"] if problem.thin else []
    cost = timed(options.peers, HERE / f"{problem.peer}.py", folder, len(source.classes), minutes, *how)
    return cost | {"score": score(source, folder, problem.metric)}


def kept(name: str, method: str, options: Options) -> dict[float, Result]:
    """Reads the results so far, by their budget."""
    paths = options.output.glob(f"{name}-*min-{len(os.sched_getaffinity(0))}cores-{method}.json")
    return {float(path.name.split("-")[1].removesuffix("min")): json.loads(path.read_text()) for path in paths}


def cell(name: str, minutes: float, method: Callable[..., Result], is_wanted: bool, options: Options) -> str:
    folder = options.output / f"{name}-{minutes:g}min-{len(os.sched_getaffinity(0))}cores-{method.__name__}"
    if is_wanted and minutes not in kept(name, method.__name__, options):
        result = method(PROBLEMS[name], minutes, options, folder)
        folder.with_name(folder.name + ".json").write_text(json.dumps(result))
    if not (found := kept(name, method.__name__, options).get(minutes)):
        return "not run"
    return "{score:.3f} in {minutes:.1f} min, {cpu_minutes:.1f} of CPU".format(**found)


def main(options: Options) -> None:
    rows = []
    for name in options.only:
        problem = PROBLEMS[name]
        for minutes in options.minutes or problem.minutes:
            row = [name, problem.metric, minutes, cell(name, minutes, ours, options.ours, options), problem.peer]
            rows.append([*row, cell(name, minutes, peer, bool(options.peers and problem.peer), options)])
    print(tabulate(rows, ["data", "test", "budget", "Kireji", "peer", ""], "github"))
    results = {name: {method: kept(name, method, options) for method in ("ours", "peer")} for name in PROBLEMS}
    plot.draw(results, options.plot or options.output / "scores.svg")


if __name__ == "__main__":
    main(tyro.cli(Options))
