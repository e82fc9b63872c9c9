"""A row's curves as a mean in a band, and their figure for a paper."""

import math
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kireji.common.errors import UserError
from kireji.comparison.latex import heading
from kireji.comparison.runs import RunGroup
from kireji.comparison.table import Comparison
from kireji.training.workdir.history import Minutes

COLOURS = ("0072b2", "d55e00", "009e73", "cc79a7", "e69f00", "56b4e9", "7a4fbf", "555555")
_MOST_POINTS = 200
_LINE = 100
"""The characters that fit across the figure."""


class Band(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def band(group: RunGroup, metric: str, against: str = "step") -> Band | None:
    """Spans from a row's lowest run to its highest, against steps or minutes. Runs may log at different points."""
    lines: list[np.ndarray] = []
    for run in group.runs:
        rows = map(Minutes(run.manifest.experiment["train"]["batch_size"]), run.rows)
        if points := [(row[against], row[metric]) for row in rows if row.get(metric) is not None]:
            lines.append(np.transpose(points))
    if not lines:
        return None
    # Runs of one length take different times, so their minutes are averaged like their scores.
    if against != "step" and len({line.shape for line in lines}) == 1:
        x, values = np.mean(lines, 0)[0], [y for _, y in lines]
    else:
        x = np.unique(np.concatenate([line[0] for line in lines]))
        x = x[np.linspace(0, len(x) - 1, min(len(x), _MOST_POINTS)).astype(int)]
        values = [np.interp(x, line[0], line[1], left=np.nan, right=np.nan) for line in lines]
    return Band(x, np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0))


def save_figure(table: Comparison, path: Path) -> None:
    """Draws the main metric against steps and minutes, and the training loss, for as many rows as there are colours."""
    import matplotlib
    from matplotlib.figure import Figure

    main = table.baseline.aim.metric
    charts = [(main, "step"), (main, "minutes"), ("train/loss", "step")]
    charts = [chart for chart in charts if any((b := band(row, *chart)) and len(b.x) > 1 for row in table.groups)]
    if not charts:
        raise UserError("These runs have logged no curve to draw. Save their table as .tex.")
    labels = [", ".join(table.settings(group))[-_LINE:] for group in table.groups[: len(COLOURS)]]
    across = min(max(_LINE // (max(map(len, labels)) + 8), 1), 4)
    height = 2.2 + 0.17 * math.ceil(len(labels) / across)
    # Journals refuse the default Type 3 fonts, and a `$` in a user's text must not start a formula.
    with matplotlib.rc_context({"font.size": 8, "pdf.fonttype": 42, "text.parse_math": False}):
        figure, lines = Figure((7, height), layout="constrained"), {}
        for axes, (metric, against) in zip(figure.subplots(1, len(charts), squeeze=False)[0], charts, strict=True):
            axes.set(xlabel="Step" if against == "step" else "Minutes of training", ylabel=heading(metric))
            axes.spines[["top", "right"]].set_visible(False)
            for group, colour, label in zip(table.groups, COLOURS, labels, strict=False):
                if found := band(group, metric, against):
                    axes.fill_between(found.x, found.low, found.high, color=f"#{colour}", alpha=0.18, linewidth=0)
                    style = {"color": f"#{colour}", "linewidth": 1.2, "marker": "." if len(found.x) <= 12 else ""}
                    lines[colour] = axes.plot(found.x, found.mean, **style)[0], label
        if lines:
            title = textwrap.shorten(", ".join(table.keys), _LINE)
            figure.legend(
                *zip(*lines.values(), strict=True), title=title, loc="outside upper center", ncols=across, frameon=False
            )
        figure.savefig(path)
