"""The report's charts, as Plotly figures. Plotly reads tags in labels, so users' text is escaped for it."""

from collections import defaultdict
from html import escape
from typing import Any

import numpy as np

from kireji.comparison.runs import Group
from kireji.comparison.table import Table

Figure = dict[str, Any]
_COLOURS = ("0072b2", "d55e00", "009e73", "cc79a7", "e69f00", "56b4e9", "7a4fbf", "555555")
_MOST_POINTS, _MOST_CLASSES = 200, 60


def colour(row: int, opacity: float = 1) -> str:
    return "rgba({},{},{},{})".format(*bytes.fromhex(_COLOURS[row % len(_COLOURS)]), opacity)


def label(table: Table, row: int) -> str:
    values = [value for value in table.settings(table.groups[row]) if value != "-"]
    return f"#{row + 1} {', '.join(values)}"


def curves(table: Table) -> list[Figure]:
    metrics = [*(metric for metric in table.metrics if metric.startswith("valid/")), "train/loss", "valid/loss"]
    figures = []
    for metric in dict.fromkeys(metrics):
        if traces := [trace for row in range(len(table.groups)) for trace in _curve(table, row, metric)]:
            figures.append(_figure(metric, traces, {"title": {"text": "step"}}))
    return figures


def _curve(table: Table, row: int, metric: str) -> list[dict[str, Any]]:
    """The mean over a row's runs, in a band from the lowest to the highest. Runs may log at different steps."""
    lines: list[np.ndarray] = [
        np.transpose(points)
        for run in table.groups[row].runs
        if (points := [(line["step"], line[metric]) for line in run.rows if line.get(metric) is not None])
    ]
    if not lines:
        return []
    steps = np.unique(np.concatenate([line[0] for line in lines]))
    steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), _MOST_POINTS)).astype(int)]
    values = [np.interp(steps, x, y, left=np.nan, right=np.nan) for x, y in lines]
    mean = _of_row(table, row) | {"x": steps.tolist(), "y": _rounded(np.nanmean(values, 0))}
    mean |= {"mode": "lines+markers" if len(steps) <= 12 else "lines", "line": {"color": colour(row)}}
    if len(lines) == 1:
        return [mean]
    outline = {"x": [*mean["x"], *mean["x"][::-1]], "y": _rounded([*np.nanmax(values, 0), *np.nanmin(values, 0)[::-1]])}
    style = {"fill": "toself", "fillcolor": colour(row, 0.18), "mode": "none", "showlegend": False, "hoverinfo": "skip"}
    return [_of_row(table, row) | outline | style, mean]


def by_setting(table: Table) -> list[Figure]:
    """A point for each run, against each setting that differs."""
    metric, figures = table.baseline.aim.metric, []
    for key in table.keys:
        points = [
            (run.settings.get(key), run.scores[metric], row)
            for row, group in enumerate(table.groups)
            for run in group.runs
            if run.scores.get(metric) is not None
        ]
        if len({str(value) for value, _, _ in points}) < 2:
            continue
        values, scores, rows = zip(*points, strict=True)
        is_number = all(type(value) in (int, float) for value in values)
        is_wide = is_number and 0 < 20 * min(values) <= max(values)
        trace = {
            "x": values if is_number else [escape(str(value)) for value in values],
            "y": scores,
            "mode": "markers",
            "marker": {"color": [colour(row, 0.8) for row in rows], "size": 9},
            "text": [escape(label(table, row)) for row in rows],
            "showlegend": False,
        }
        axis = {"title": {"text": escape(key)}, "type": "log" if is_wide else "linear" if is_number else "category"}
        figures.append(_figure(metric, [trace], axis))
    return figures


def by_class(table: Table) -> list[Figure]:
    split = table.baseline.reported_metric.partition("/")[0]
    families = defaultdict(list)
    for metric in table.baseline.runs[0].scores:
        if metric.startswith(f"{split}/") and metric.count("/") > 1:
            _, score, name = metric.split("/", 2)
            families[f"{split}/{score}"].append(name)
    return [_class_figure(table, family, names) for family, names in families.items()]


def _class_figure(table: Table, family: str, names: list[str]) -> Figure:
    def means(group: Group) -> list[float | None]:
        return [group.spread(f"{family}/{name}")[0] for name in names[:_MOST_CLASSES]]

    classes = [escape(name) for name in names[:_MOST_CLASSES]]
    traces = [
        _of_row(table, row) | {"type": "bar", "x": classes, "y": means(group), "marker": {"color": colour(row)}}
        for row, group in enumerate(table.groups)
    ]
    cut = f", the first {_MOST_CLASSES} classes" if len(names) > _MOST_CLASSES else ""
    return _figure(family + cut, traces, {"type": "category"})


def _of_row(table: Table, row: int) -> dict[str, Any]:
    """Rows beyond the colours start switched off."""
    name = label(table, row)
    short = escape(name if len(name) <= 32 else f"{name[:31]}…")
    return {"name": short, "legendgroup": str(row), "visible": row < len(_COLOURS) or "legendonly"}


def _figure(title: str, traces: list[dict[str, Any]], x_axis: dict[str, Any]) -> Figure:
    layout = {
        "xaxis": x_axis | {"automargin": True},
        "yaxis": {"title": {"text": escape(title)}, "automargin": True},
        "margin": {"l": 60, "r": 10, "t": 24, "b": 45},
        "font": {"family": "system-ui, sans-serif", "size": 13},
        "hovermode": "closest",
    }
    return {"data": traces, "layout": layout}


def _rounded(values: Any) -> list[float]:
    return [float(f"{value:.5g}") for value in values]
