"""One self-contained HTML page: the table, the charts, and the examples where two runs differ most."""

import io
import os
from pathlib import Path

from PIL import Image

from kireji.comparison import charts, differences
from kireji.comparison.runs import Result
from kireji.comparison.table import Table

_MOST_SHEETS = 4


def page(table: Table) -> str:
    import jinja2
    from plotly.offline import get_plotlyjs

    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    header, *rows = table.cells()
    pair = _pair(table)
    examples = differences.largest(*(table.groups[row].runs[number] for row, number in pair)) if pair else []
    sheets = [] if examples else [(row, _sheet(group.runs[0])) for row, group in enumerate(table.groups[:_MOST_SHEETS])]
    return environment.get_template("page.html").render(
        table=table,
        header=header,
        rows=zip(rows, _places(table), strict=True),
        colour=charts.colour,
        label=lambda row: charts.label(table, row),
        sections={
            "Curves": charts.curves(table),
            "Score by setting": charts.by_setting(table),
            "Score by class": charts.by_class(table),
        },
        pair=pair,
        examples=examples,
        sheets=[(row, source) for row, source in sheets if source],
        plotly=get_plotlyjs(),
    )


def _pair(table: Table) -> list[tuple[int, int]]:
    """Two runs, each as its row and its place there: the baseline and the best other row, or else two seeds."""
    baseline = next(row for row, group in enumerate(table.groups) if group is table.baseline)
    others = [row for row, group in enumerate(table.groups) if row != baseline and group.data == table.baseline.data]
    if others:
        return [(baseline, 0), (others[0], 0)]
    return [(baseline, 0), (baseline, 1)] if len(table.baseline.runs) > 1 else []


def _places(table: Table) -> list[str]:
    """Each row's workdirs, from the folder that all share. The page gets passed on, so it names nothing above."""
    root = os.path.commonpath([run.workdir.path.absolute().parent for group in table.groups for run in group.runs])
    return ["\n".join(os.path.relpath(run.workdir.path, root) for run in group.runs) for group in table.groups]


def _sheet(run: Result) -> str | None:
    if not (path := run.workdir.newest_sheet()):
        return None
    try:
        with Image.open(path) as sheet:
            sheet.convert("RGB").save(buffer := io.BytesIO(), "JPEG", quality=85)
    except OSError:  # A live run is writing it.
        return None
    return differences.embedded(buffer.getvalue(), "jpeg")
