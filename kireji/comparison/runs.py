"""Finds runs, and groups those that differ only in their seed."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.config import flatten
from common.errors import UserError, suggest
from data import files
from training.workdir.history import Record, Row
from training.workdir.manifest import Manifest
from training.workdir.resume import is_harmless

SPEED = "examples/s"


@dataclass(frozen=True)
class Result:
    folder: Path
    manifest: Manifest
    rows: list[Row]
    status: str
    """finished, unfinished or diverged."""
    scores: Row
    """The best checkpoint's metrics, as far as there are any, and the median speed."""

    @property
    def settings(self) -> dict[str, Any]:
        # A limit on evaluation leaves the weights alone, but not the scores.
        flat = flatten(self.manifest.experiment).items()
        settings = {key: value for key, value in flat if key in ("name", "train.eval_batches") or not is_harmless(key)}
        # An edited experiment file is another experiment, not another seed.
        return settings | ({"code": own[:7]} if (own := self.manifest.code.get("own")) else {})


@dataclass(frozen=True)
class Group:
    """Runs with the same settings, data and status."""

    runs: list[Result]

    def spread(self, metric: str) -> tuple[float | None, float | None]:
        """The mean and the sample standard deviation."""
        values = [value for run in self.runs if (value := run.scores.get(metric)) is not None]
        return statistics.fmean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None

    @property
    def data(self) -> frozenset[str]:
        return frozenset(run.manifest.data.get("hash", "") for run in self.runs)


def _workdirs(folder: Path, depth: int = 4) -> Iterator[Path]:
    if (folder / "config.json").exists() and (folder / "metrics.jsonl").exists():
        yield folder
    elif depth:
        for path in files.visible(folder):
            yield from _workdirs(path, depth - 1) if path.is_dir() else ()


def read_runs(folders: Sequence[str]) -> list[Result]:
    """The runs in or below `folders`. Their own code is not run."""
    found: dict[Path, Path] = {}
    for folder in (Path(folder).expanduser() for folder in folders):
        if not (inside := list(_workdirs(folder)) if folder.is_dir() else []):
            raise UserError(f"There is no run in {folder}.")
        found |= {path.resolve(): path for path in inside}
    return [_read(folder) for folder in found.values()]


def _read(folder: Path) -> Result:
    manifest, rows = Manifest.read(folder), Record(folder).rows
    if (folder / "summary.json").exists():
        status, scores = "finished", json.loads((folder / "summary.json").read_text())
    else:
        status = "diverged" if (folder / "diverged.txt").exists() else "unfinished"
        scored = [row for row in rows if row.get(manifest.best_metric) is not None]
        scores = (max if manifest.goal == "maximize" else min)(
            scored, key=lambda row: row[manifest.best_metric], default={}
        )
    speeds = [row["train/examples_per_second"] for row in rows if "train/examples_per_second" in row]
    return Result(folder, manifest, rows, status, scores | {SPEED: statistics.median(speeds) if speeds else None})


def group(runs: list[Result], over: Sequence[str]) -> list[Group]:
    """Ranked by validation, finished runs first. Runs that differ only in the keys `over` are averaged."""
    known = {key for run in runs for key in run.settings}
    if unknown := [key for key in over if key not in known]:
        raise UserError(f"--over: no run has the key {unknown[0]}. {suggest(unknown[0], known)}")
    members = defaultdict(list)
    for run in runs:
        data = (
            None if any(key.startswith("data.") for key in over) else run.manifest.data
        )  # Folds differ in data by design.
        settings = {key: value for key, value in run.settings.items() if key not in over}
        members[json.dumps([settings, run.status, data], sort_keys=True)].append(run)

    def rank(group: Group) -> tuple[object, ...]:
        first = group.runs[0]
        mean, _ = group.spread(first.manifest.best_metric)
        sign = -1 if first.manifest.goal == "maximize" else 1
        return first.manifest.best_metric, first.status != "finished", mean is None, sign * (mean or 0)

    return sorted(map(Group, members.values()), key=rank)
