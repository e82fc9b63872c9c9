"""Reads how trials are doing, and stops those that fall behind, as W&B's `early_terminate: hyperband` does."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kireji.common.errors import UserError, suggest
from kireji.training.workdir.history import History, Row
from kireji.training.workdir.layout import Workdir


def _stamp(path: Path) -> object:
    return path.exists() and (path.stat().st_size, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=4096)
def _rows(folder: Path, stamp: object) -> list[Row]:
    return History(Workdir(folder)).rows


@dataclass(frozen=True)
class Goal:
    metric: str
    maximize: bool

    def losses(self, folder: Path) -> list[float]:
        """Returns the metric each time that a trial has logged it, with the sign that makes lower better."""
        is_finished = Workdir(folder).summary.exists()
        rows = _rows(folder, _stamp(Workdir(folder).history))
        if is_finished and self.metric not in (logged := set().union(*rows)):
            raise UserError(
                f"The sweep's metric is {self.metric}, which {folder} does not log. {suggest(self.metric, logged)}"
            )
        values = (row[self.metric] for row in rows if self.metric in row)
        return [math.inf if value is None else -value if self.maximize else value for value in values]


@dataclass(frozen=True)
class Hyperband:
    """At each band, only the best one in `eta` of the trials that have come so far goes on."""

    first: float
    """The first band, in times that the metric has been logged. Each further one is `eta` times as far."""
    eta: float = 3
    last: float = math.inf

    def stops(self, losses: Sequence[float], others: Sequence[Sequence[float]]) -> bool:
        """Judges a trial at the last band that it has passed, by its best value up to there."""
        bands = (max(math.floor(self.first * self.eta**number + 1e-9), 1) for number in range(64))
        if not (band := max((band for band in bands if band <= min(len(losses), self.last)), default=0)):
            return False
        rivals = [min(other[:band]) for other in others if len(other) >= band]
        ahead = sum(rival < min(losses[:band]) for rival in rivals)
        return len(rivals) + 1 >= self.eta and ahead >= math.ceil((len(rivals) + 1) / self.eta)
