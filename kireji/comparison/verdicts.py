"""Tests each row against a baseline, allowing for the luck of both the examples and the seeds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kireji.common.errors import UserError
from kireji.comparison.runs import Group
from kireji.training.evidence.bootstrap import Variance, over_examples, p_value

_LEVEL = 0.05


@dataclass(frozen=True)
class Verdict:
    words: str
    difference: float | None = None
    p: float | None = None
    caveat: str = ""

    def __str__(self) -> str:
        if self.p is None:
            return self.words
        p = "p < 0.001" if self.p < 0.001 else f"p = {self.p:.3f}"
        return f"{self.words} ({', '.join(filter(None, [f'{self.difference:+.4f}', p, self.caveat]))})"


def find_baseline(groups: Sequence[Group], folder: str | None) -> Group:
    """The row with the runs in or below `folder`, or else the best."""
    if folder is None:
        return groups[0]
    place = Path(folder).expanduser().resolve()
    found = [group for group in groups if any(run.workdir.path.resolve().is_relative_to(place) for run in group.runs)]
    if len(found) != 1:
        raise UserError(f"--baseline must hold the runs of exactly one row, but {folder} has {len(found)}.")
    return found[0]


def verdicts(groups: Sequence[Group], baseline: Group) -> list[Verdict]:
    metric = baseline.reported_metric
    alike = [group for group in groups if group.aim == baseline.aim and group.data == baseline.data]
    pooled = _pooled_over_seeds([group.values(metric) for group in alike])
    return [Verdict("baseline") if group is baseline else _against(group, baseline, pooled) for group in groups]


def _against(group: Group, baseline: Group, pooled: Variance | None) -> Verdict:
    metric = baseline.reported_metric
    ours, theirs = group.values(metric), baseline.values(metric)
    if group.data != baseline.data or group.aim != baseline.aim:
        return Verdict("not comparable")
    if not (ours and theirs) or {run.status for run in (*group.runs, *baseline.runs)} != {"finished"}:
        return Verdict("no test: not finished")
    seeds = _by_fold(group, baseline, metric) or [part for row in (ours, theirs) if (part := _of_the_mean(row, pooled))]
    examples = _paired(group, baseline, metric)
    if not (seeds or examples):
        return Verdict("no test: one seed, and no scores on the same examples")
    difference = statistics.fmean(ours) - statistics.fmean(theirs)
    p = p_value(difference, [*seeds, *examples])
    is_better = (difference > 0) == (baseline.aim.goal == "maximize")
    words = "cannot be told apart" if not p < _LEVEL else "better" if is_better else "worse"
    caveat = "seeds not counted" if not seeds else "examples not counted" if not examples else ""
    return Verdict(words, difference, p, caveat)


def _paired(group: Group, baseline: Group, metric: str) -> list[Variance]:
    ours, theirs = group.resampled(metric), baseline.resampled(metric)
    if not (ours and theirs and ours.splits == theirs.splits and ours.groups > 1):
        return []
    count = min(len(ours.replicates), len(theirs.replicates))
    return [over_examples(ours.replicates[:count] - theirs.replicates[:count], ours.groups)]


def _by_fold(group: Group, baseline: Group, metric: str) -> list[Variance]:
    """A hard fold is hard for both rows, so only the differences vary."""
    ours, theirs = group.by_data(metric), baseline.by_data(metric)
    part = _of_the_mean([ours[fold] - theirs[fold] for fold in ours if fold in theirs], None)
    return [part] if part else []


def _of_the_mean(values: list[float], pooled: Variance | None) -> Variance | None:
    """A row with one run is taken to vary as the rows with several do."""
    return Variance(statistics.variance(values) / len(values), len(values) - 1) if len(values) > 1 else pooled


def _pooled_over_seeds(rows: list[list[float]]) -> Variance | None:
    repeated = [values for values in rows if len(values) > 1]
    freedom = sum(len(values) - 1 for values in repeated)
    squares = sum(statistics.variance(values) * (len(values) - 1) for values in repeated)
    return Variance(squares / freedom, freedom) if repeated else None
