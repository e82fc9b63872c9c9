"""Ranks the runs in or below the folders given: compare DIR [DIR ...]"""

from dataclasses import dataclass

from kireji.common.console import log
from kireji.common.errors import UserError, suggest
from kireji.common.outputs import OutputFile, Replacing
from kireji.comparison.curves import save_figure
from kireji.comparison.latex import latex
from kireji.comparison.page import page
from kireji.comparison.runs import group, read_runs
from kireji.comparison.table import Comparison
from kireji.training.workdir.layout import local_path


@dataclass(frozen=True)
class Options:
    output: str | None = None
    """Also write a table as .csv or .tex, a report as .html, or the curves as .pdf or .svg."""
    metrics: tuple[str, ...] = ()
    """More metrics to show, such as dice,iou/border."""
    over: tuple[str, ...] = ("seed",)
    """Average over these keys. For cross-validation: seed,data.fold."""
    baseline: str | None = None
    """The workdir of a run to test every row against. By default the best row."""


OPTIONS, TAKES = (Options, Replacing), "words"
_FORMATS = {".csv": Comparison.csv, ".tex": latex, ".html": page}
_FIGURES = (".pdf", ".svg")


def main(options: Options, replacing: Replacing, folders: list[str]) -> None:
    output = local_path(options.output, "output") if options.output else None
    if output and output.suffix.lower() not in (*_FORMATS, *_FIGURES):
        raise UserError(f"--output must end in one of {', '.join([*_FORMATS, *_FIGURES])}.")
    if not folders:
        raise UserError("Name the folders of the runs: compare DIR [DIR ...]")
    runs = read_runs(folders)
    file = output and OutputFile(output, "compare", replacing.overwrite, [run.workdir.scores for run in runs])
    known = {name for run in runs for key in run.scores if "/" in key for name in (key, key.partition("/")[2])}
    if unknown := [metric for metric in options.metrics if metric not in known]:
        raise UserError(f"--metrics: no run has {unknown[0]!r}. {suggest(unknown[0], known)}")
    table = Comparison.of(group(runs, options.over), options.over, options.metrics, options.baseline)
    print(table.text())
    if file:
        with file.drafted() as draft:
            if draft.suffix.lower() in _FIGURES:
                save_figure(table, draft)
            else:
                draft.write_text(_FORMATS[draft.suffix.lower()](table), "utf-8", "replace", newline="")
        log.info("Wrote %s.", output)
