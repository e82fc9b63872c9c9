"""Tests each row against a baseline, allowing for the luck of both the examples and the seeds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kireji.common.errors import UserError
from kireji.comparison.runs import RunGroup, RunResult
from kireji.training.evidence.bootstrap import MIN_GROUPS, TOO_FEW, Variance, holm, p_value

_LEVEL = 0.05
CANNOT_TELL = "cannot be told apart"


@dataclass(frozen=True)
class Verdict:
    words: str
    difference: float | None = None
    p: float | None = None
    p_adjusted: float | None = None
    """Corrected for the number of rows. It decides the words."""
    caveat: str = ""

    def __str__(self) -> str:
        if self.p_adjusted is None:
            return self.words
        p = "p < 0.001" if self.p_adjusted < 0.001 else f"p = {self.p_adjusted:.3f}"
        return f"{self.words} ({', '.join(filter(None, [f'{self.difference:+.4f}', p, self.caveat]))})"


def find_baseline(groups: Sequence[RunGroup], folder: str | None) -> RunGroup:
    """Returns the row with the runs in or below `folder`, or else the best."""
    if folder is None:
        return groups[0]
    place = Path(folder).expanduser().resolve()
    found = [group for group in groups if any(run.workdir.path.resolve().is_relative_to(place) for run in group.runs)]
    if len(found) != 1:
        raise UserError(f"--baseline must hold the runs of exactly one row, but {folder} has {len(found)}.")
    return found[0]


def verdicts(groups: Sequence[RunGroup], baseline: RunGroup, is_chosen: bool) -> list[Verdict]:
    """Tests each row. A baseline that the user has not chosen is the best of many, so every pair of rows counts."""
    alike = [group for group in groups if group.aim == baseline.aim and group.data == baseline.data]
    pooled = _pooled_over_seeds([_by_seed(group, baseline.reported_metric) for group in alike])
    found = [Verdict("baseline") if group is baseline else _against(group, baseline, pooled) for group in groups]
    tested = {row: verdict.p for row, verdict in enumerate(found) if verdict.p is not None}
    tests = len(tested) if is_chosen else len(tested) * (len(tested) + 1) // 2
    for row, p in zip(tested, holm(list(tested.values()), tests), strict=True):
        found[row] = replace(found[row], p_adjusted=p, words=found[row].words if p < _LEVEL else CANNOT_TELL)
    return found


def _against(group: RunGroup, baseline: RunGroup, pooled: Variance | None) -> Verdict:
    """Returns the direction of a row's difference and its uncorrected p-value, or the reason for no test."""
    metric = baseline.reported_metric
    ours, theirs = _by_seed(group, metric), _by_seed(baseline, metric)
    if group.data != baseline.data or group.aim != baseline.aim:
        return Verdict("not comparable")
    if not (ours and theirs) or {run.status for run in (*group.runs, *baseline.runs)} != {"finished"}:
        return Verdict("no test: not finished")
    first, second = group.resampled(metric), baseline.resampled(metric)
    if first and second and first.splits != second.splits:
        return Verdict("not comparable: scored on other examples")
    if any(row.bootstrap.groups < MIN_GROUPS for row in (first, second) if row):
        return Verdict(f"no test: {TOO_FEW}")
    examples = first.bootstrap.difference(second.bootstrap) if first and second else None
    seeds = _by_fold(group, baseline, metric) or [part for row in (ours, theirs) if (part := _of_the_mean(row, pooled))]
    if not (seeds or examples):
        return Verdict("no test: one seed, and no scores on the same examples")
    difference = statistics.fmean(group.values(metric)) - statistics.fmean(baseline.values(metric))
    words = "better" if (difference > 0) == (baseline.aim.goal == "maximize") else "worse"
    caveat = "seeds not counted" if not seeds else "examples not counted" if not examples else ""
    return Verdict(words, difference, p_value(difference, examples, seeds), caveat=caveat)


def _by_seed(group: RunGroup, metric: str) -> list[float]:
    """Returns one value for each seed. Counting a repeated seed twice would understate their spread."""
    return list(group.means_by(RunResult.identity, metric).values())


def _by_fold(group: RunGroup, baseline: RunGroup, metric: str) -> list[Variance]:
    """Returns the variance of the differences by fold, since a hard fold is hard for both rows."""
    ours, theirs = (row.means_by(lambda run: run.data, metric) for row in (group, baseline))
    part = _of_the_mean([ours[fold] - theirs[fold] for fold in ours if fold in theirs], None)
    return [part] if part else []


def _of_the_mean(values: list[float], pooled: Variance | None) -> Variance | None:
    """Returns the variance of the mean. A single run is taken to vary as the rows with several do."""
    return Variance(statistics.variance(values) / len(values), len(values) - 1) if len(values) > 1 else pooled


def _pooled_over_seeds(rows: list[list[float]]) -> Variance | None:
    repeated = [values for values in rows if len(values) > 1]
    freedom = sum(len(values) - 1 for values in repeated)
    squares = sum(statistics.variance(values) * (len(values) - 1) for values in repeated)
    return Variance(squares / freedom, freedom) if repeated else None
