"""Draws each dataset's test score against the budget, for Kireji and its peer."""

import math
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.auto.problems import PROBLEMS

Results = dict[str, dict[str, dict[float, dict[str, float]]]]
"""By dataset, method and budget."""
_COLUMNS = 4
_MIN_SCORE_RANGE = 0.1
"""The smallest range of the score axis, so that a difference within chance does not fill a panel."""
_PEERS = {"unet": "U-Net", "nnunet": "nnU-Net", "resnet": "ResNet-18"}


def draw(results: Results, path: Path) -> None:
    results = {name: methods for name, methods in results.items() if any(methods.values())}
    rows = math.ceil(len(results) / _COLUMNS)
    figure = Figure((2.6 * _COLUMNS, 2.3 * rows), layout="constrained")
    for number, (name, methods) in enumerate(results.items(), 1):
        axes, problem = figure.add_subplot(rows, _COLUMNS, number), PROBLEMS[name]
        for method, runs in methods.items():
            label, style = ("Kireji", "C0o-") if method == "ours" else (_PEERS[problem.peer], "C1s--")
            if budgets := sorted(runs):
                axes.plot(budgets, [runs[minutes]["score"] for minutes in budgets], style, label=label)
        axes.set(title=problem.title, xlabel="minutes", ylabel=problem.metric.replace("_", " "), xscale="log")
        axes.set_xticks([1, 2, 5, 15], ["1", "2", "5", "15"])
        axes.set_xlim(0.8, 19)
        axes.margins(y=0.2)
        low, high = axes.get_ylim()
        spare = max(0, _MIN_SCORE_RANGE - (high - low)) / 2
        axes.set_ylim(low - spare, high + spare)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kireji"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
