"""Writes a comparison as a table for a paper."""

import re
from collections.abc import Iterable, Sequence

from kireji.comparison.runs import SPEED, RunGroup
from kireji.comparison.table import Comparison
from kireji.comparison.verdicts import CANNOT_TELL, verdicts

_ESCAPES = {c: "\\" + c for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}",
}  # fmt: skip
_WORDS = {word.lower(): word for word in "IoU Dice HD95 AUROC SSIM PSNR MSE NMSE MAE RMSE F1 EMA MLP".split()}  # noqa: SIM905
_WORDS |= {"valid": "validation", "train": "training", "top5": "top-5", "r2": "R²"}
_INTERVAL = "95% interval"


def heading(metric: str) -> str:
    """Turns `valid/mean_iou` into `Validation mean IoU`, and `test/dice/liver` into `Test Dice, liver`."""
    *names, of_class = [*metric.split("/", 2), ""][:3]
    text = " ".join(_WORDS.get(word, word) for word in "_".join(filter(None, names)).split("_"))
    return text[0].upper() + text[1:] + (f", {of_class}" if of_class else "")


def _setting_headings(keys: list[str]) -> list[str]:
    """Names each key by as few of its last words as tell it from the others. A part's `kind` goes by the part."""
    paths = [key.removesuffix(".kind").split(".") for key in keys]
    lengths = [
        next(n for n in range(1, 9) if n >= len(path) or sum(other[-n:] == path[-n:] for other in paths) == 1)
        for path in paths
    ]
    shortened = (
        "_".join(path[-max(n, 1 + (path[-1] in ("name", "weight"))) :]) for path, n in zip(paths, lengths, strict=True)
    )
    return [heading(name) for name in shortened]


def _rounded(values: Sequence[str]) -> Sequence[str]:
    """Shortens fractions to three digits, if that tells as many apart."""
    short = [f"{float(text):.3g}" if re.fullmatch(r"-?\d+\.\d{4,}(e-\d+)?", text) else text for text in values]
    return short if len(set(short)) == len(set(values)) else values


def _escaped(text: str) -> str:
    return text.translate(str.maketrans(_ESCAPES))


def _best_mean(table: Comparison, metric: str) -> float | None:
    """Finds the best among the finished rows that compare with the first, if it is known which way is better."""
    first = table.groups[0]
    manifest, name = first.runs[0].manifest, metric.partition("/")[2].partition("/")[0]
    is_main = f"valid/{name}" == manifest.best_metric
    if not (is_main or name in manifest.scores):
        return None
    pick = min if (manifest.goal == "minimize" if is_main else name in manifest.lower_is_better) else max
    return pick((mean for group in _rivals(table) if (mean := group.spread(metric)[0]) is not None), default=None)


def _rivals(table: Comparison) -> list[RunGroup]:
    return [
        group for group in table.groups if group.data == table.groups[0].data and group.runs[0].status == "finished"
    ]


def _score(table: Comparison, group: RunGroup, metric: str) -> str:
    mean, std = group.spread(metric)
    if mean is None:
        return "--"
    digits = ".3f"
    text, best = format(mean, digits), _best_mean(table, metric)
    rivals = _rivals(table)
    if (
        len(rivals) > 1
        and any(group is rival for rival in rivals)
        and best is not None
        and text == format(best, digits)
    ):
        text = rf"\mathbf{{{text}}}"
    return f"${text}$" if std is None else rf"${text} \pm {std:{digits}}$"


def latex(table: Comparison) -> str:
    groups, reported = table.groups, table.groups[0].reported_metric
    is_close = [verdict.words == CANNOT_TELL for verdict in verdicts(groups, groups[0], is_chosen=False)]
    # A column of notes would run off the page, so they are footnotes.
    notes = [re.sub(r", logged to step \d+( of \d+)?", "", table.note(group)) for group in groups]
    letters = {note: str(number) for number, note in enumerate(dict.fromkeys(filter(None, notes)), 1)}
    values = zip(_setting_headings(table.keys), zip(*map(table.settings, groups), strict=True), strict=True)
    columns = [(name, "l", list(map(_escaped, _rounded(column)))) for name, column in values]
    for row, (note, close) in enumerate(zip(notes, is_close, strict=True)):
        columns[0][2][row] += r"$^\dagger$" * close + (f"$^{{({letters[note]})}}$" if note else "")
    columns.append(("Runs", "r", [str(len(group.runs)) for group in groups]))
    for metric in (metric for metric in table.metrics if metric != SPEED):
        columns.append((heading(metric), "c", [_score(table, group, metric) for group in groups]))
        intervals = [group.interval(metric) for group in groups] if metric == reported else []
        if not all(isinstance(ends, str) for ends in intervals):
            cells = ["--" if isinstance(ends, str) else "$[{:.3f}, {:.3f}]$".format(*ends) for ends in intervals]
            columns.append((_INTERVAL, "c", cells))
    names, alignment, body = zip(*columns, strict=True)
    lines = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{''.join(alignment)}}}", r"\toprule"]
    lines += [_row(map(_two_lines, names)), r"\midrule", *map(_row, zip(*body, strict=True)), r"\bottomrule"]
    legend = [r"Mean $\pm$ standard deviation over the runs."] * any(len(group.runs) > 1 for group in groups)
    legend += ["The interval is a bootstrap over the examples, not over the runs."] * (_INTERVAL in names)
    legend += [r"$^\dagger$Cannot be told from the first row, the best on validation."] * any(is_close)
    legend += [f"$^{{({letter})}}${_escaped(note[0].upper() + note[1:])}." for note, letter in letters.items()]
    lines += [rf"\multicolumn{{{len(columns)}}}{{l}}{{\footnotesize {line}}} \\" for line in legend]
    return "\n".join([*lines, r"\end{tabular}", ""])


def _two_lines(name: str) -> str:
    """Puts a score's split above its name, which keeps the table narrow."""
    split, _, rest = _escaped(name).partition(" ")
    return (
        rf"\shortstack{{{split}\strut\\{rest}\strut}}" if split in ("Validation", "Test") and rest else _escaped(name)
    )


def _row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"
