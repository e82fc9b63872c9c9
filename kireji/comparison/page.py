"""Renders one self-contained HTML page: the table, the charts, and the examples where two runs differ most."""

import base64
import io
import json
import os
import zipfile
from collections import defaultdict
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from kireji.comparison.curves import COLOURS, band
from kireji.comparison.runs import RunGroup, RunResult
from kireji.comparison.table import Comparison, is_wide
from kireji.training.evidence.record import Evidence

_MOST_SHEETS = 4
_MOST_EXAMPLES = 6
Figure = dict[str, Any]
"""A Plotly figure. Plotly reads tags in labels, so users' text is escaped for it."""
_MOST_CLASSES = 60


def page(table: Comparison) -> str:
    import jinja2
    from plotly.offline import get_plotlyjs

    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    header, *rows = table.cells()
    pair = _pair(table)
    examples = _largest_differences(*(table.groups[row].runs[number] for row, number in pair)) if pair else []
    sheets = [] if examples else [(row, _sheet(group.runs[0])) for row, group in enumerate(table.groups[:_MOST_SHEETS])]
    return environment.get_template("page.html").render(
        table=table,
        header=header,
        rows=zip(rows, _places(table), strict=True),
        colour=_colour,
        label=lambda row: _label(table, row),
        sections={
            "Curves": _curves(table),
            "Score by setting": _by_setting(table),
            "Score by class": _by_class(table),
        },
        pair=pair,
        examples=examples,
        sheets=[(row, source) for row, source in sheets if source],
        plotly=get_plotlyjs(),
    )


def _pair(table: Comparison) -> list[tuple[int, int]]:
    """Picks two runs, each as (row, place): the baseline and the best other row, or else two seeds."""
    baseline = next(row for row, group in enumerate(table.groups) if group is table.baseline)
    others = [row for row, group in enumerate(table.groups) if row != baseline and group.data == table.baseline.data]
    if others:
        return [(baseline, 0), (others[0], 0)]
    return [(baseline, 0), (baseline, 1)] if len(table.baseline.runs) > 1 else []


def _places(table: Comparison) -> list[str]:
    """Lists each row's workdirs relative to their common folder, so that a shared page shows no local path."""
    root = os.path.commonpath([run.workdir.path.absolute().parent for group in table.groups for run in group.runs])
    return ["\n".join(os.path.relpath(run.workdir.path, root) for run in group.runs) for group in table.groups]


def _sheet(run: RunResult) -> str | None:
    if not (path := run.workdir.newest_sheet()):
        return None
    try:
        with Image.open(path) as sheet:
            sheet.convert("RGB").save(buffer := io.BytesIO(), "JPEG", quality=85)
    except OSError:  # A live run is writing it.
        return None
    return _embedded(buffer.getvalue(), "jpeg")


def _largest_differences(first: RunResult, second: RunResult) -> list[dict[str, Any]]:
    """Finds the validation examples on which two runs differ most, among those of which both kept a picture."""
    ours, theirs = (Evidence.read(run.workdir.evidence("valid")) for run in (first, second))
    if not (ours and theirs and ours.pairing == theirs.pairing):
        return []
    shared = [name for name, column in ours.scores.items() if name in theirs.scores and column.dtype.kind == "f"]
    best_by = first.manifest.best_metric.removeprefix("valid/")
    if not (metric := next((name for name in (best_by, "loss", *shared) if name in shared), None)):
        return []
    gaps = np.nan_to_num(np.abs(ours.scores[metric] - theirs.scores[metric]))
    try:
        with zipfile.ZipFile(first.workdir.album) as one, zipfile.ZipFile(second.workdir.album) as other:
            files = [{int(e.filename.partition(".")[0]): e for e in album.infolist()} for album in (one, other)]
            rows = sorted(files[0].keys() & files[1].keys(), key=lambda row: (-gaps[row], row))[:_MOST_EXAMPLES]
            runs = [(one, files[0], ours.scores[metric]), (other, files[1], theirs.scores[metric])]
            views = {row: [_view(album, entry[row], scores[row]) for album, entry, scores in runs] for row in rows}
    except (OSError, zipfile.BadZipFile):
        return []
    return [{"name": ours.names[row], "metric": metric, "views": pair} for row, pair in views.items()]


def _embedded(content: bytes, suffix: str) -> str:
    return f"data:image/{suffix};base64,{base64.b64encode(content).decode()}"


def _view(album: zipfile.ZipFile, entry: zipfile.ZipInfo, score: float) -> dict[str, Any]:
    """Reads one run's picture of an example, with its panels' titles, and its caption less the example's name."""
    caption, *titles = json.loads(entry.comment)
    source = _embedded(album.read(entry), entry.filename.partition(".")[2])
    return {"score": score, "caption": caption.rpartition("\n")[0], "titles": titles, "source": source}


def _colour(row: int, opacity: float = 1) -> str:
    return "rgba({},{},{},{})".format(*bytes.fromhex(COLOURS[row % len(COLOURS)]), opacity)


def _label(table: Comparison, row: int) -> str:
    values = [value for value in table.settings(table.groups[row]) if value != "-"]
    return f"#{row + 1} {', '.join(values)}"


def _curves(table: Comparison) -> list[Figure]:
    metrics = [*(metric for metric in table.metrics if metric.startswith("valid/")), "train/loss", "valid/loss"]
    figures = []
    for metric in dict.fromkeys(metrics):
        if traces := [trace for row in range(len(table.groups)) for trace in _curve(table, row, metric)]:
            figures.append(_figure(metric, traces, {"title": {"text": "step"}}))
    return figures


def _curve(table: Comparison, row: int, metric: str) -> list[dict[str, Any]]:
    if not (found := band(table.groups[row], metric)):
        return []
    mean = _of_row(table, row) | {"x": found.x.tolist(), "y": _rounded(found.mean)}
    mean |= {"mode": "lines+markers" if len(found.x) <= 12 else "lines", "line": {"color": _colour(row)}}
    if len(table.groups[row].runs) == 1:
        return [mean]
    outline = {"x": [*mean["x"], *mean["x"][::-1]], "y": _rounded([*found.high, *found.low[::-1]])}
    style = {
        "fill": "toself",
        "fillcolor": _colour(row, 0.18),
        "mode": "none",
        "showlegend": False,
        "hoverinfo": "skip",
    }
    return [_of_row(table, row) | outline | style, mean]


def _by_setting(table: Comparison) -> list[Figure]:
    """Plots each run's score against each setting that differs."""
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
        trace = {
            "x": values if is_number else [escape(str(value)) for value in values],
            "y": scores,
            "mode": "markers",
            "marker": {"color": [_colour(row, 0.8) for row in rows], "size": 9},
            "text": [escape(_label(table, row)) for row in rows],
            "showlegend": False,
        }
        axis = {
            "title": {"text": escape(key)},
            "type": "log" if is_wide(values) else "linear" if is_number else "category",
        }
        figures.append(_figure(metric, [trace], axis))
    return figures


def _by_class(table: Comparison) -> list[Figure]:
    split = table.baseline.reported_metric.partition("/")[0]
    families = defaultdict(list)
    for metric in table.baseline.runs[0].scores:
        if metric.startswith(f"{split}/") and metric.count("/") > 1:
            _, score, name = metric.split("/", 2)
            families[f"{split}/{score}"].append(name)
    return [_class_figure(table, family, names) for family, names in families.items()]


def _class_figure(table: Comparison, family: str, names: list[str]) -> Figure:
    def means(group: RunGroup) -> list[float | None]:
        return [group.spread(f"{family}/{name}")[0] for name in names[:_MOST_CLASSES]]

    classes = [escape(name) for name in names[:_MOST_CLASSES]]
    traces = [
        _of_row(table, row) | {"type": "bar", "x": classes, "y": means(group), "marker": {"color": _colour(row)}}
        for row, group in enumerate(table.groups)
    ]
    cut = f", the first {_MOST_CLASSES} classes" if len(names) > _MOST_CLASSES else ""
    return _figure(family + cut, traces, {"type": "category"})


def _of_row(table: Comparison, row: int) -> dict[str, Any]:
    """Returns a row's legend entry. Rows beyond the number of colours start hidden."""
    name = _label(table, row)
    short = escape(name if len(name) <= 32 else f"{name[:31]}…")
    return {"name": short, "legendgroup": str(row), "visible": row < len(COLOURS) or "legendonly"}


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
