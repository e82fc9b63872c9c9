"""One self-contained HTML page: the table, curves as inline SVG, and predictions side by side."""

import base64
import io
import math
from html import escape

import numpy as np
from PIL import Image

from data.formats.images import PALETTE
from kireji.comparison.runs import Result
from kireji.comparison.table import Table

_STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; margin: 2rem; color: #222; background: #fff }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .35rem .9rem; border-bottom: 1px solid #ddd; text-align: left; white-space: nowrap }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); gap: 1.5rem }
figure { margin: 0 } figcaption { font-weight: 600; overflow-wrap: anywhere } img, svg { width: 100% }
svg text { font-size: 12px; fill: #555 }
polyline { fill: none; stroke-width: 1.5 } polyline:hover { stroke-width: 4 }
"""
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _PAD = 480, 280, 52, 38, 14


def _colour(number: int) -> str:
    order = [5, 6, 3, 7, 1, 2, 0, *range(8, 255)]  # The darkest first, and no yellow on white.
    return "#" + PALETTE[order[number % len(order)]].tobytes().hex()


def _dot(number: int) -> str:
    return f'<span style="color:{_colour(number)}">●</span>'


def _figure(caption: str, content: str) -> str:
    return f"<figure><figcaption>{caption}</figcaption>{content}</figure>"


def _ticks(low: float, high: float) -> np.ndarray:
    """Round numbers that enclose the range."""
    span = (high - low) or abs(high) or 1
    step = next(s for k in (1, 2, 5, 10) if span / (s := k * 10.0 ** math.floor(math.log10(span / 5))) <= 6)
    first = math.floor(low / step)
    return step * np.arange(first, max(math.ceil(high / step), first + 1) + 1)


def _chart(table: Table, metric: str) -> str:
    lines: list[tuple[int, Result, np.ndarray]] = [
        (number, run, np.array(logged[:: 1 + len(logged) // 500]))
        for number, group in enumerate(table.groups)
        for run in group.runs
        if (logged := [(row["step"], row[metric]) for row in run.rows if row.get(metric) is not None])
    ]
    if not lines:
        return ""
    every = np.concatenate([points for _, _, points in lines])
    xs, ys = _ticks(0, every[:, 0].max()), _ticks(every[:, 1].min(), every[:, 1].max())

    def place(step: float, value: float) -> tuple[str, str]:
        x, y = (
            np.interp(step, xs[[0, -1]], [_LEFT, _WIDTH - _PAD]),
            np.interp(value, ys[[0, -1]], [_HEIGHT - _BOTTOM, _PAD]),
        )
        return f"{x:.1f}", f"{y:.1f}"

    parts = [f'<text x="{(_LEFT + _WIDTH) // 2}" y="{_HEIGHT - 2}" text-anchor="middle">step</text>']
    parts += [f'<text x="{place(x, 0)[0]}" y="{_HEIGHT - _BOTTOM + 17}" text-anchor="middle">{x:g}</text>' for x in xs]
    for value in ys:
        y = place(0, value)[1]
        parts.append(
            f'<path d="M{_LEFT} {y}H{_WIDTH - _PAD}" stroke="#e4e4e4"/>'
            f'<text x="{_LEFT - 6}" y="{y}" dy="4" text-anchor="end">{value:.4g}</text>'
        )
    for number, run, points in lines:
        places = [place(*point) for point in points]
        path = " ".join(map(",".join, places))
        parts.append(
            f'<polyline points="{path}" stroke="{_colour(number)}"><title>{escape(str(run.workdir))}</title></polyline>'
        )
        parts += [
            f'<circle cx="{x}" cy="{y}" r="2.5" fill="{_colour(number)}"/>' for x, y in places if len(places) <= 12
        ]
    return _figure(escape(metric), f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(parts)}</svg>')


def _predictions(run: Result, caption: str) -> str:
    if not (path := run.workdir.newest_sheet()):
        return ""
    try:
        with Image.open(path) as sheet:
            sheet.convert("RGB").save(buffer := io.BytesIO(), "JPEG", quality=85)
    except OSError:  # A live run is writing it.
        return ""
    source = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return _figure(caption, f'<img alt="Predictions of {escape(str(run.workdir))}" src="{source}">')


def page(table: Table) -> str:
    header, *rows = table.located()
    head = "<th></th>" + "".join(f"<th>{escape(cell)}</th>" for cell in header)
    body = "".join(
        f"<tr><td>{_dot(i)}</td>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>"
        for i, row in enumerate(rows)
    )
    curves = [metric for metric in table.metrics if metric.startswith("valid/")] + ["train/loss", "valid/loss"]
    labels = [
        ", ".join(f"{key}={value}" for key, value in zip(table.keys, table.settings(g), strict=True) if value != "-")
        for g in table.groups
    ]
    pictures = (_predictions(group.runs[0], f"{_dot(i)} {escape(labels[i])}") for i, group in enumerate(table.groups))
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Kireji runs</title><link rel="icon" href="data:,"><style>{_STYLE}</style>
<h1>Runs</h1><p>Each run's best checkpoint, ranked by validation: mean ± sample standard deviation over n runs.</p>
<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>
<h2>Curves</h2><div class="grid">{"".join(_chart(table, metric) for metric in dict.fromkeys(curves))}</div>
<h2>Predictions on validation examples</h2><p>From the first run of each row.</p>
<div class="grid">{"".join(pictures)}</div>
</html>
"""
