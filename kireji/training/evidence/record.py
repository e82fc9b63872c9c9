"""Holds a split's scores by example and their bootstrap, and reads and writes them."""

import csv
import functools
import io
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy

from kireji.common.cache import digest
from kireji.common.console import log
from kireji.common.errors import brief
from kireji.common.files import write_atomically
from kireji.common.text import csv_cell
from kireji.data.source import Source
from kireji.training.evidence import bootstrap
from kireji.training.evidence.bootstrap import Bootstrap
from kireji.training.tasks.base import Stats, Task
from kireji.training.tasks.metrics import margins

_TABLES = ("stats", "scores", "replicates")
_CLASS_STATS = tuple(f"stats/{name}" for name in ("label", "true", "margins", "confusion"))


@dataclass(frozen=True)
class Evidence:
    names: np.ndarray
    groups: np.ndarray
    """Each example's group, or without groups its own name."""
    stats: Stats
    """As the task measured them."""
    scores: Stats
    """The columns of the table of examples."""
    replicates: Stats
    """The bootstrap of each of the task's main metrics."""

    @classmethod
    def of(cls, names: Sequence[str], groups: Sequence[object], stats: Stats, task: Task, source: Source) -> Self:
        def main_metrics(resample: Stats) -> dict[str, float]:
            losses = {"loss": resample["loss"].mean()} if "loss" in resample else {}
            return {name: value for name, value in task.finish(resample, source).items() if "/" not in name} | losses

        group_names = np.array(stats.get("group", groups), str)
        try:
            replicates = bootstrap.replicates(stats, group_names, main_metrics)
        except Exception as error:  # A user's `finish` may need its sums, or every class. That must not cost the run.
            log.warning("There are no intervals, since `finish` fails on resampled examples: %s", brief(error))
            replicates = {}
        return cls(np.array(names, str), group_names, stats, task.by_example(stats, source), replicates)

    @property
    def pairing(self) -> str:
        """Returns a hash that is equal for splits whose replicates were drawn alike."""
        return digest(self.names.tobytes(), self.groups.tobytes())

    def resampled(self, metric: str) -> Bootstrap:
        _, group = np.unique(self.groups, return_inverse=True)
        return Bootstrap.of(self.replicates[metric], _one_hot(group).T @ _class_counts(self.stats, metric, len(group)))

    def intervals(self) -> dict[str, tuple[float, float]]:
        """Returns the 95% interval of each metric that has one."""
        return {name: ends for name, ends in self._intervals.items() if not isinstance(ends, str)}

    def no_interval(self) -> dict[str, str]:
        """Returns the reason for each metric that has none, such as "too few groups"."""
        return {name: reason for name, reason in self._intervals.items() if isinstance(reason, str)}

    @functools.cached_property
    def _intervals(self) -> dict[str, tuple[float, float] | str]:
        return {name: self.resampled(name).interval(name) for name in self.replicates}

    def table(self, rows: Sequence[int] | None = None) -> list[list[Any]]:
        """Returns a header, and a line for each example. A score that does not exist is None."""
        columns = {"name": self.names, **self.scores}
        if len(np.unique(self.groups)) < len(self.names):
            columns["group"] = self.groups
        chosen = slice(None) if rows is None else list(rows)
        lines = zip(*(column[chosen].tolist() for column in columns.values()), strict=True)
        return [list(columns), *([None if cell != cell else cell for cell in line] for line in lines)]

    def mistakes(self) -> list[int] | None:
        """Returns the rows of a classifier's wrong answers, the most confident first, or None for another task."""
        if not {"accuracy", "confidence"} <= self.scores.keys():
            return None
        order = np.argsort(-self.scores["confidence"], kind="stable")
        return order[self.scores["accuracy"][order] == 0].tolist()

    def write_table(self, path: Path, rows: Sequence[int] | None = None) -> None:
        text = io.StringIO()
        csv.writer(text).writerows([map(csv_cell, line) for line in self.table(rows)])
        write_atomically(path, text.getvalue().encode(errors="surrogateescape"))

    def write(self, path: Path, metrics: dict[str, float | None]) -> None:
        """Writes an .npz file. It includes `metrics`, so that a reader can match it with a summary."""
        arrays = {f"{table}/{name}": column for table in _TABLES for name, column in getattr(self, table).items()}
        arrays |= {f"metrics/{name}": np.array(metrics.get(name), float) for name in self.replicates}
        buffer = io.BytesIO()
        np.savez_compressed(buffer, allow_pickle=False, names=self.names, groups=self.groups, **arrays)
        write_atomically(path, buffer.getvalue())

    @classmethod
    def read(cls, path: Path, only: tuple[str, float] | None = None) -> Self | None:
        """Reads the file, or returns None if it is damaged. `only` reads one metric, if that has the value given."""
        try:
            with np.load(path) as file:
                if only and file[f"metrics/{only[0]}"] != only[1]:
                    return None
                wanted = [key for key in file if not only or key in (f"replicates/{only[0]}", *_CLASS_STATS)]
                tables = ({k.partition("/")[2]: file[k] for k in wanted if k.startswith(f"{t}/")} for t in _TABLES)
                return cls(file["names"], file["groups"], *tables)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
            return None


def _class_counts(stats: Stats, metric: str, examples: int) -> Any:
    """Returns each example's weight in each class that the metric averages over. A rare class rests on few groups."""
    dimensions = {name: column.ndim for name, column in stats.items()}
    if dimensions.get("margins") == 3 or dimensions.get("confusion") == 3:
        right, true, predicted = np.moveaxis(
            stats["margins"] if "margins" in stats else margins(stats["confusion"]), 1, 0
        )
        counts = {
            "mean_iou": true + predicted - right,
            "balanced_accuracy": true,
            "pixel_accuracy": true.sum(1)[:, None],
        }
        # The commonest class stands for the background, which these three leave out.
        has_class = np.delete(true + predicted > 0, true.sum(0).argmax(), 1)
        if metric in (counts := counts | dict.fromkeys(("dice", "surface_dice", "hd95"), has_class)):
            return counts[metric]
    if metric == "balanced_accuracy" and dimensions.get("label") == 1:
        return _one_hot(np.unique(stats["label"], return_inverse=True)[1])
    if metric in ("mean_average_precision", "auroc", "f1") and dimensions.get("true") == 2:
        return stats["true"] != 0
    return np.ones((examples, 1))


def _one_hot(indices: np.ndarray) -> Any:
    return scipy.sparse.csr_array((np.ones(len(indices)), (np.arange(len(indices)), indices)))
