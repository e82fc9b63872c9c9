"""Sets Bayesian search against random search: python -m benchmarks.search MNIST_FOLDER OUTPUT

It trains a grid of short `vit_mnist` runs once, and then replays each search on those runs for many sweep seeds.
A trial's curve comes from the real run with its settings, so only the choice and the stopping are played.
"""

import functools
import itertools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from tabulate import tabulate

import kireji
from kireji.common.console import quiet
from kireji.search.bayes import Search
from kireji.search.progress import Goal, Hyperband
from kireji.search.sweep_file import read_sweep
from kireji.search.trials import Trial
from kireji.training.workdir.history import History
from kireji.training.workdir.layout import Workdir

RATES, WARMUPS = np.logspace(-5, -1, 13), (0.0, 0.15, 0.45)
STEPS, EVERY, SEEDS, TRIALS = 400, 80, 30, 16
GOAL, RULE = Goal("valid/accuracy", maximize=True), Hyperband(first=1, eta=2)
SPACE = {
    "optimizer.learning_rate": {"distribution": "log_uniform_values", "min": 1e-5, "max": 0.1},
    "optimizer.warmup": {"min": 0.0, "max": 0.5},
}
Curves = dict[tuple[float, float], list[float]]


def trained(data: str, output: Path) -> Curves:
    curves = {}
    for rate, warmup in itertools.product(RATES, WARMUPS):
        keys = {"data.dir": data, "train.steps": STEPS, "train.eval_every": EVERY, "wandb.mode": "disabled"}
        keys |= {"optimizer.learning_rate": float(rate), "optimizer.warmup": warmup}
        if not (workdir := Workdir(output / f"{rate:.2e}_{warmup}")).summary.exists():
            with quiet():
                kireji.train(kireji.override(kireji.get("vit_mnist"), keys), workdir.path)
        curves[rate, warmup] = [row[GOAL.metric] for row in History(workdir).rows if GOAL.metric in row]
    return curves


def replayed(curves: Curves, method: str, stops: bool, seed: int, root: Path) -> tuple[list[float], int]:
    """Returns the best accuracy after each trial, and the steps that all took. A trial takes the nearest real run."""
    (root / "sweep.yaml").write_text(json.dumps({"method": method, "parameters": SPACE}))
    sweep = read_sweep(root / "sweep.yaml")
    search = Search(sweep, seed, root, lambda n, keys: Trial(n, root / ",".join(keys.values()), [], False, GOAL))
    drawn, played = sweep.trials(seed), []
    for _ in range(TRIALS):
        is_bayes = method == "bayes"
        folder = search.record(*search.propose(GOAL)).folder if is_bayes else root / ",".join(next(drawn).values())
        rate, warmup = map(float, folder.name.split(","))
        nearest = min(RATES, key=lambda r: abs(np.log(r / rate))), min(WARMUPS, key=lambda w: abs(w - warmup))
        losses = [-value for value in curves[nearest]]
        ends = (end for end in range(1, len(losses)) if stops and RULE.stops(losses[:end], played))
        played.append(losses[: next(ends, None)])
        folder.mkdir()
        rows = (json.dumps({"step": n, GOAL.metric: -loss}) + "\n" for n, loss in enumerate(played[-1]))
        Workdir(folder).history.write_text("".join(rows))
        Workdir(folder).summary.touch()
    return list(-np.minimum.accumulate([min(losses) for losses in played])), EVERY * sum(map(len, played))


def main(data: str, output: Path) -> None:
    curves, rows = trained(data, output), []
    for method, stops in itertools.product(("random", "bayes"), (False, True)):
        play, results = functools.partial(replayed, curves, method, stops), []
        for seed in range(SEEDS):
            with tempfile.TemporaryDirectory() as root:
                results.append(play(seed, Path(root)))
        best, steps = map(np.array, zip(*results, strict=True))
        means, errors = best.mean(0), best.std(0, ddof=1) / SEEDS**0.5
        row = {f"Best of {n}": f"{means[n - 1]:.3f} ± {errors[n - 1]:.3f}" for n in (4, 8, 12, TRIALS)}
        rows.append({"Search": method + ", hyperband" * stops} | row | {"Steps": f"{steps.mean():,.0f}"})
    print(tabulate(rows, "keys", "github"), f"\n\nThe best run of the grid has {max(map(max, curves.values())):.3f}.")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
