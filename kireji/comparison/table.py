"""Lays groups of runs out as a table, in text or CSV."""

import csv
import functools
import io
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tabulate import tabulate

from kireji.common.text import csv_text
from kireji.comparison.runs import SPEED, RunGroup, RunResult
from kireji.comparison.verdicts import Verdict, find_baseline, verdicts

_MOST_KEYS = 6


@dataclass(frozen=True)
class Comparison:
    """Runs side by side, with a row for each group of them."""

    groups: list[RunGroup]
    keys: list[str]
    """The settings that differ between the groups."""
    metrics: list[str]
    baseline: RunGroup
    verdicts: list[Verdict]

    @classmethod
    def of(cls, groups: list[RunGroup], over: Sequence[str], extra: Sequence[str], baseline: str | None = None) -> Self:
        keys, metrics = telling_keys(groups, over), _shown_metrics(groups, extra)
        against = find_baseline(groups, baseline)
        return cls(groups, keys, metrics, against, verdicts(groups, against, is_chosen=baseline is not None))

    def settings(self, group: RunGroup) -> list[str]:
        values = (group.runs[0].settings.get(key, "-") for key in self.keys)
        return [",".join(map(str, value)) if isinstance(value, list) else str(value) for value in values]

    @functools.cached_property
    def _datasets(self) -> dict[frozenset[str], int]:
        distinct = dict.fromkeys(group.data for group in self.groups)
        return {data: number for number, data in enumerate(distinct, 1)}

    def note(self, group: RunGroup) -> str:
        first, notes = group.runs[0], []
        if first.status != "finished":
            steps = max(run.rows[-1]["step"] if run.rows else 0 for run in group.runs)
            is_untimed = first.settings.get("train.minutes") and first.settings.get("train.steps") is None
            notes.append(
                f"{first.status}, logged to step {steps}" + f" of {first.manifest.total_steps}" * (not is_untimed)
            )
        notes += _changes(first.manifest.changes_by_user)
        if any(run.manifest.was_edited for run in group.runs):
            notes.append("config.json was edited after training")
        if len({run.identity() for run in group.runs}) < len(group.runs):
            notes.append("repeats a seed")
        if keys := [key for key, value in first.plan.items() if any(run.plan.get(key) != value for run in group.runs)]:
            notes.append(f"plans differ in {', '.join(keys)}")
        if len(self._datasets) > 1:
            notes.append(f"different data (set {self._datasets[group.data]})")
        return "; ".join(notes)

    def cells(self) -> list[list[str]]:
        """Returns the header and the rows as text."""
        lines = [[*self.keys, "n", *self.metrics]]
        for group in self.groups:
            scores = [_spread(group, metric) for metric in self.metrics]
            lines.append([*self.settings(group), str(len(group.runs)), *scores])
        intervals = [group.interval(group.reported_metric) for group in self.groups]
        if set(intervals) != {"-"}:
            spans = [ends if isinstance(ends, str) else "{:.4f} to {:.4f}".format(*ends) for ends in intervals]
            lines = _with_column(lines, "95% interval", spans)
        if len(self.groups) > 1:
            lines = _with_column(lines, f"verdict on {self.baseline.reported_metric}", list(map(str, self.verdicts)))
        notes = list(map(self.note, self.groups))
        return _with_column(lines, "note", notes) if any(notes) else lines

    def text(self) -> str:
        header, *rows = _with_column(self.cells(), "workdir", list(map(_place, self.groups)))
        return tabulate(rows, header, disable_numparse=True)

    def csv(self) -> str:
        out = io.StringIO()
        writer = csv.writer(out)
        score_columns = [name for metric in self.metrics for name in (metric, f"{metric} std")]
        evidence_columns = ["tested", "low", "high", "verdict", "difference", "p", "p_adjusted"]
        writer.writerow(map(csv_text, [*self.keys, "n", *score_columns, "note", "workdirs", *evidence_columns]))
        for group, verdict in zip(self.groups, self.verdicts, strict=True):
            settings = map(csv_text, self.settings(group))
            numbers = [value for metric in self.metrics for value in group.spread(metric)]
            folders = " ".join(str(run.workdir) for run in group.runs)
            ends = (None, None) if isinstance(found := group.interval(group.reported_metric), str) else found
            words = "; ".join(filter(None, [verdict.words, verdict.caveat]))
            evidence = [group.reported_metric, *ends, words, verdict.difference, verdict.p, verdict.p_adjusted]
            writer.writerow([*settings, len(group.runs), *numbers, self.note(group), csv_text(folders), *evidence])
        return out.getvalue()


def _changes(changes: list[dict]) -> list[str]:
    """Lists the settings that changed on a resume, since the row shows only their last values."""
    by_step = defaultdict(list)
    for change in changes:
        by_step[change["step"]].append(change["key"])
    return [f"changed at step {step}: {', '.join(keys)}" for step, keys in by_step.items()]


def _spread(group: RunGroup, metric: str) -> str:
    digits = ".1f" if metric == SPEED else ".4f"
    return " ± ".join(format(value, digits) for value in group.spread(metric) if value is not None) or "-"


def _place(group: RunGroup) -> str:
    first, *others = group.runs
    return f"{first.workdir} and {len(others)} more" if others else str(first.workdir)


def _with_column(lines: list[list[str]], heading: str, cells: list[str]) -> list[list[str]]:
    return [[*line, cell] for line, cell in zip(lines, [heading, *cells], strict=True)]


def telling_keys(groups: list[RunGroup], over: Sequence[str]) -> list[str]:
    """Chooses the settings that tell the rows apart."""
    runs = [group.runs[0] for group in groups]
    keys = [key for key in differing([run.settings for run in runs]) if key not in over]
    # What merely follows from a setting, such as a width from a size, would crowd it out.
    asked = differing([run.asked for run in runs])
    keys = [key for key in keys if key in asked or key == "data.tiles"]
    if len(keys) > _MOST_KEYS:  # Unrelated experiments differ in nearly everything, and their names say it better.
        keys = _narrowed(keys, {"name", *_varied_within_an_experiment(runs)}, runs)
    return sorted(keys, key=lambda key: key != "name") or ["name"]


def _shown_metrics(groups: list[RunGroup], extra: Sequence[str]) -> list[str]:
    wanted = [*(group.runs[0].manifest.best_metric for group in groups), *extra]
    names = dict.fromkeys(metric.removeprefix("valid/").removeprefix("test/") for metric in wanted)
    columns = [f"{split}/{name}" for name in names for split in ("valid", "test")]
    return [metric for metric in [*columns, SPEED] if any(group.spread(metric)[0] is not None for group in groups)]


def differing(configs: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]


def is_wide(values: Sequence[Any]) -> bool:
    """Tells whether a setting's values are numbers that call for a logarithmic axis."""
    return all(type(value) in (int, float) for value in values) and 0 < 20 * min(values) <= max(values)


def _varied_within_an_experiment(runs: list[RunResult]) -> set[str]:
    by_name = defaultdict(list)
    for run in runs:
        by_name[run.settings["name"]].append(run.settings)
    return {key for configs in by_name.values() for key in differing(configs)}


def _narrowed(keys: list[str], preferred: set[str], runs: list[RunResult]) -> list[str]:
    """Returns the preferred ones among `keys`, if they tell as many runs apart as all of them do."""

    def told_apart(columns: list[str]) -> int:
        return len({json.dumps([run.status, *map(run.settings.get, columns)]) for run in runs})

    fewer = [key for key in keys if key in preferred]
    return fewer if told_apart(fewer) == told_apart(keys) else keys
