"""The table of groups, as text, CSV or LaTeX."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass

from tabulate import tabulate

from common.config import flatten
from common.text import csv_text
from kireji.comparison.runs import SPEED, Group

_LATEX = {c: "\\" + c for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "[": "{[}", "*": "{*}",
}  # fmt: skip
_MOST_KEYS = 6


@dataclass(frozen=True)
class Table:
    groups: list[Group]
    keys: list[str]
    """The settings that differ between the groups."""
    metrics: list[str]

    @classmethod
    def of(cls, groups: list[Group], over: Sequence[str], extra: Sequence[str]) -> "Table":
        firsts = [group.runs[0] for group in groups]

        def differing(configs: list[dict[str, object]]) -> list[str]:
            keys = dict.fromkeys(key for config in configs for key in config if key not in over)
            return [key for key in keys if len({json.dumps(config.get(key)) for config in configs}) > 1]

        keys = differing([run.settings for run in firsts])
        # What merely follows from a setting, such as a width from a size, would crowd it out.
        asked = {
            *differing([flatten(run.manifest.requested) for run in firsts]),
            "train.precision",
            "data.tiles",
            "code",
        }
        # Unrelated experiments differ in nearly everything, and their names say it better.
        by_name = [
            [run.settings for run in firsts if run.settings["name"] == other.settings["name"]] for other in firsts
        ]
        varied = {"name", *(key for configs in by_name for key in differing(configs))}

        def narrowed(keys: list[str], kept: set[str]) -> list[str]:
            """Those of `keys` in `kept`, if they tell as many rows apart."""
            choices = [key for key in keys if key in kept], keys
            return max(choices, key=lambda c: len({json.dumps([r.status, *map(r.settings.get, c)]) for r in firsts}))

        keys = narrowed(keys, asked)
        keys = narrowed(keys, varied) if len(keys) > _MOST_KEYS else keys
        names = [run.manifest.best_metric.removeprefix("valid/") for run in firsts] + [
            m.removeprefix("valid/").removeprefix("test/") for m in extra
        ]
        metrics = [f"{split}/{name}" for name in dict.fromkeys(names) for split in ("valid", "test")]
        measured = [m for m in [*metrics, SPEED] if any(group.spread(m)[0] is not None for group in groups)]
        return cls(groups, sorted(keys, key=lambda key: key != "name") or ["name"], measured)

    def settings(self, group: Group) -> list[str]:
        values = (group.runs[0].settings.get(key, "-") for key in self.keys)
        return [",".join(map(str, value)) if isinstance(value, list) else str(value) for value in values]

    def note(self, group: Group) -> str:
        first, notes = group.runs[0], []
        if first.status != "finished":
            steps = max(run.rows[-1]["step"] if run.rows else 0 for run in group.runs)
            notes.append(f"{first.status}, logged to step {steps} of {first.manifest.total_steps}")
        if len({json.dumps(run.settings, sort_keys=True) for run in group.runs}) < len(group.runs):
            notes.append("repeats a seed")
        if len(datasets := list(dict.fromkeys(other.data for other in self.groups))) > 1:
            notes.append(f"different data (set {datasets.index(group.data) + 1})")
        return "; ".join(notes)

    def cells(self) -> list[list[str]]:
        """The header and the rows, for people."""

        def spread(group: Group, metric: str) -> str:
            digits = ".1f" if metric == SPEED else ".4f"
            return " ± ".join(format(value, digits) for value in group.spread(metric) if value is not None) or "-"

        rows = [
            [*self.settings(g), str(len(g.runs)), *(spread(g, m) for m in self.metrics), self.note(g)]
            for g in self.groups
        ]
        width = None if any(row[-1] for row in rows) else -1
        return [row[:width] for row in [[*self.keys, "n", *self.metrics, "note"], *rows]]

    def located(self) -> list[list[str]]:
        """`cells`, with where each row's runs are."""
        places = [str(g.runs[0].folder) + f" and {len(g.runs) - 1} more" * (len(g.runs) > 1) for g in self.groups]
        return [[*row, place] for row, place in zip(self.cells(), ["workdir", *places], strict=True)]

    def text(self) -> str:
        header, *rows = self.located()
        return tabulate(rows, header, disable_numparse=True)

    def csv(self) -> str:
        writer = csv.writer(out := io.StringIO())
        writer.writerow(
            map(
                csv_text,
                [*self.keys, "n", *(m + end for m in self.metrics for end in ("", " std")), "note", "workdirs"],
            )
        )
        for group in self.groups:
            numbers = [value for metric in self.metrics for value in group.spread(metric)]
            folders = " ".join(str(run.folder) for run in group.runs)
            writer.writerow(
                [*map(csv_text, self.settings(group)), len(group.runs), *numbers, self.note(group), csv_text(folders)]
            )
        return out.getvalue()

    def latex(self) -> str:
        header, *rows = (
            " & ".join("".join(_LATEX.get(c, c) for c in cell) for cell in row) + r" \\" for row in self.cells()
        )
        columns = ("l" * len(self.keys) + "r" * (1 + len(self.metrics))).ljust(len(self.cells()[0]), "l")
        lines = [
            r"% Needs \usepackage{booktabs}.",
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            header,
            r"\midrule",
            *rows,
        ]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
