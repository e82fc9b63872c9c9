"""Finds runs, and groups those that differ only in their seed."""

import functools
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kireji.common.console import log
from kireji.common.errors import UserError, suggest
from kireji.data import files
from kireji.training.evidence.bootstrap import Bootstrap
from kireji.training.evidence.record import Evidence
from kireji.training.workdir import settings
from kireji.training.workdir.history import History, Row, validation
from kireji.training.workdir.layout import Damaged, Workdir
from kireji.training.workdir.manifest import Manifest
from kireji.training.workdir.ranking import Aim, Ranking

SPEED = "examples/s"


@dataclass(frozen=True)
class RunResult:
    """A run as its files describe it."""

    workdir: Workdir
    manifest: Manifest
    rows: list[Row]
    status: str
    """finished, unfinished, stopped early or diverged."""
    scores: Row
    """The best checkpoint's metrics, as far as there are any, and the median speed."""

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return settings.resolved(self.manifest)

    @functools.cached_property
    def plan(self) -> dict[str, Any]:
        return settings.plan_of(self.manifest)

    @functools.cached_property
    def asked(self) -> dict[str, Any]:
        return settings.asked(self.manifest, self.settings)

    @property
    def data(self) -> str:
        return self.manifest.data.get("hash", "")

    def identity(self) -> str:
        """Returns a text that is equal for runs that repeat a seed."""
        return json.dumps([self.settings, self.data], sort_keys=True)

    def evidence(self, metric: str) -> Evidence | None:
        """Reads the replicates of a metric such as `test/dice`. Runs of the first release have none."""
        split, _, name = metric.partition("/")
        value = self.scores.get(metric) if self.status == "finished" else None
        return None if value is None else Evidence.read(self.workdir.evidence(split), only=(name, value))


class Resampled(NamedTuple):
    """The bootstrap of a row's mean over its runs."""

    bootstrap: Bootstrap
    splits: frozenset[str]
    """Equal for two rows that were scored on the same examples."""


@dataclass(frozen=True)
class RunGroup:
    """Runs with the same settings, data, status and changes on the way."""

    runs: list[RunResult]
    _resampled: dict[str, Resampled | None] = field(default_factory=dict, compare=False)

    def values(self, metric: str) -> list[float]:
        return [value for run in self.runs if (value := run.scores.get(metric)) is not None]

    def spread(self, metric: str) -> tuple[float | None, float | None]:
        """Returns the mean and the sample standard deviation."""
        values = self.values(metric)
        return statistics.fmean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None

    def means_by(self, key: Callable[[RunResult], str], metric: str) -> dict[str, float]:
        """Averages the metric over the runs that share a key."""
        parts = {shared: [run for run in self.runs if key(run) == shared] for shared in map(key, self.runs)}
        return {
            shared: mean for shared, runs in parts.items() if (mean := RunGroup(runs).spread(metric)[0]) is not None
        }

    def resampled(self, metric: str) -> Resampled | None:
        """Returns the bootstrap of the mean, or None unless every run has kept its evidence."""
        if metric not in self._resampled:
            self._resampled[metric] = self._mean_of_replicates(metric)
        return self._resampled[metric]

    def _mean_of_replicates(self, metric: str) -> Resampled | None:
        found = [evidence for run in self.runs if (evidence := run.evidence(metric))]
        if len(found) < len(self.runs):
            return None
        each = [evidence.resampled(metric.partition("/")[2]) for evidence in found]
        count = min(len(one.values) for one in each)
        groups = {evidence.pairing: one.groups for evidence, one in zip(found, each, strict=True)}
        # Folds count alike, so the smallest limits their mean. One with under three groups hides its own variance.
        total = len(groups) ** 2 / sum(1 / n for n in groups.values()) if min(groups.values()) >= 3 else 0
        mean = np.mean([one.values[:count] for one in each], axis=0)
        return Resampled(Bootstrap(mean, round(total, 6)), frozenset(groups))

    def interval(self, metric: str) -> tuple[float, float] | str:
        """Returns the 95% interval of the mean, or the reason why it has none."""
        found = self.resampled(metric)
        return found.bootstrap.interval(metric) if found else "-"

    @property
    def aim(self) -> Aim:
        return Aim(self.runs[0].manifest.best_metric, self.runs[0].manifest.goal)

    @property
    def reported_metric(self) -> str:
        """Names the metric on the test split if there is one, since validation has already picked the winner."""
        on_test = self.aim.metric.replace("valid/", "test/", 1)
        return on_test if self.values(on_test) else self.aim.metric

    @functools.cached_property
    def data(self) -> frozenset[str]:
        return frozenset(run.data for run in self.runs)


def read_runs(folders: Sequence[str]) -> list[RunResult]:
    """Reads the runs in or below `folders`, less any that is damaged. Their own code is not run."""
    found: dict[Path, Workdir] = {}
    for folder in (Workdir.at(folder).path for folder in folders):
        if not (inside := list(_workdirs(folder)) if folder.is_dir() else []):
            raise UserError(f"There is no run in {folder}.")
        found |= {workdir.path.resolve(): workdir for workdir in inside}
    runs = []
    for workdir in found.values():
        try:
            runs.append(_read(workdir))
        except UserError as error:
            log.warning("%s That run is left out.", error)
    if not runs:
        raise UserError("None of these runs can be read.")
    return runs


def _workdirs(folder: Path, depth: int = 4) -> Iterator[Workdir]:
    if Workdir(folder).is_run:
        yield Workdir(folder)
    elif depth:
        for inner in filter(Path.is_dir, files.visible(folder)):
            yield from _workdirs(inner, depth - 1)


def _read(workdir: Workdir) -> RunResult:
    manifest, history, summary = Manifest.read(workdir), History(workdir), workdir.read_summary()
    if history.damage:
        raise Damaged(history.damage)
    if summary:
        status, scores = "finished", summary
    else:
        status = (
            "diverged" if workdir.diverged.exists() else "stopped early" if workdir.stopped.exists() else "unfinished"
        )
        scores = _best_so_far(workdir, manifest, history)
    speeds = [speed for row in history.rows if (speed := row.get("train/examples_per_second"))]
    speed = statistics.median(speeds) if speeds else None
    return RunResult(workdir, manifest, history.rows, status, scores | {SPEED: speed})


def _best_so_far(workdir: Workdir, manifest: Manifest, history: History) -> Row:
    """Returns the scores of the checkpoint that `predict` would take, or without any, the history's best."""
    aim = Aim(manifest.best_metric, manifest.goal)
    if ranked := Ranking.read(workdir, manifest).ranked(aim):
        return ranked[0][1]
    evaluated = [row for row in history.rows if aim.metric in row]
    return validation(min(evaluated, key=lambda row: aim.rank(row["step"], row), default={}))


def group(runs: list[RunResult], over: Sequence[str]) -> list[RunGroup]:
    """Groups runs that differ only in the keys `over`, and ranks the groups by validation, finished first."""
    known = {key for run in runs for key in run.settings}
    if unknown := [key for key in over if key not in known]:
        raise UserError(f"--over: no run has the key {unknown[0]}. {suggest(unknown[0], known)}")
    over_data = any(key.startswith("data.") for key in over)  # Folds differ in data by design.
    members = defaultdict(list)
    for run in runs:
        members[settings.identity(run.manifest, run.asked, over), run.status].append(run)
    return sorted((RunGroup(alike) for runs in members.values() for alike in _by_targets(runs, over_data)), key=_rank)


def _by_targets(runs: list[RunResult], over_data: bool) -> list[list[RunResult]]:
    """Splits runs whose targets are known to differ. The first release did not hash them."""
    hashes = {run.manifest.data.get("targets") for run in runs}
    if over_data or len(hashes - {None}) < 2:
        return [runs]
    return [[run for run in runs if run.manifest.data.get("targets") == value] for value in hashes]


def _rank(group: RunGroup) -> tuple[object, ...]:
    first, aim = group.runs[0], group.aim
    mean, _ = group.spread(aim.metric)
    return aim.metric, first.status != "finished", aim.rank(0, {aim.metric: mean})
