"""A split's evidence, and its files."""

import csv
import io
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from kireji.common.cache import digest
from kireji.common.console import log
from kireji.common.errors import brief
from kireji.common.files import write_atomically
from kireji.common.text import csv_text
from kireji.data.source import Source
from kireji.training.evidence import bootstrap
from kireji.training.tasks.base import Stats, Task

_TABLES = ("stats", "scores", "replicates")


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
    def group_count(self) -> int:
        return len(np.unique(self.groups))

    @property
    def pairing(self) -> str:
        """Equal for splits whose replicates were drawn alike."""
        return digest(self.names.tobytes(), self.groups.tobytes())

    def intervals(self) -> dict[str, tuple[float, float]]:
        count = self.group_count
        return {name: ends for name, values in self.replicates.items() if (ends := bootstrap.interval(values, count))}

    def table(self, rows: Sequence[int] | None = None) -> list[list[Any]]:
        """A header, and a line for each example. A score that does not exist is None."""
        columns = {"name": self.names, **self.scores}
        if self.group_count < len(self.names):
            columns["group"] = self.groups
        chosen = slice(None) if rows is None else list(rows)
        lines = zip(*(column[chosen].tolist() for column in columns.values()), strict=True)
        return [list(columns), *([None if cell != cell else cell for cell in line] for line in lines)]

    def mistakes(self) -> list[int] | None:
        """A classifier's wrong answers, the most confident first. None for another task."""
        if not {"accuracy", "confidence"} <= self.scores.keys():
            return None
        order = np.argsort(-self.scores["confidence"], kind="stable")
        return order[self.scores["accuracy"][order] == 0].tolist()

    def write_table(self, path: Path, rows: Sequence[int] | None = None) -> None:
        text = io.StringIO()
        csv.writer(text).writerows([map(_cell, line) for line in self.table(rows)])
        write_atomically(path, text.getvalue().encode(errors="surrogateescape"))

    def write(self, path: Path, metrics: dict[str, float | None]) -> None:
        """`metrics` go with it, so that a reader can tell whether it belongs to a summary."""
        arrays = {f"{table}/{name}": column for table in _TABLES for name, column in getattr(self, table).items()}
        arrays |= {f"metrics/{name}": np.array(metrics.get(name), float) for name in self.replicates}
        buffer = io.BytesIO()
        np.savez_compressed(buffer, allow_pickle=False, names=self.names, groups=self.groups, **arrays)
        write_atomically(path, buffer.getvalue())

    @classmethod
    def read(cls, path: Path, only: tuple[str, float] | None = None) -> Self | None:
        """None if the file is missing or damaged. `only` reads one metric, and only if that has the value given."""
        try:
            with np.load(path) as file:
                if only and file[f"metrics/{only[0]}"] != only[1]:
                    return None
                wanted = [key for key in file if not only or key == f"replicates/{only[0]}"]
                tables = ({k.partition("/")[2]: file[k] for k in wanted if k.startswith(f"{t}/")} for t in _TABLES)
                return cls(file["names"], file["groups"], *tables)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
            return None


def _cell(value: Any) -> Any:
    return csv_text(value) if isinstance(value, str) else f"{value:.7g}" if isinstance(value, float) else value
