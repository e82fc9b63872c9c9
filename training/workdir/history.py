"""`metrics.jsonl`: the record of a run, one line for each logged step."""

import json
import os
from pathlib import Path
from typing import Any

from common.files import write_atomically
from training.experiment import Experiment

Row = dict[str, Any]


class Record:
    def __init__(self, workdir: Path) -> None:
        self.path = workdir / "metrics.jsonl"
        self.rows: list[Row] = []
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            try:
                self.rows.append(json.loads(line))
            except ValueError:  # A kill can cut the last line short.
                continue

    @property
    def last_step(self) -> int:
        return self.rows[-1]["step"] if self.rows else 0

    def cut_back(self, step: int) -> None:
        """Forgets what came after `step`, which a resumed run will do again."""
        self.rows = [row for row in self.rows if row["step"] <= step]
        write_atomically(self.path, "".join(json.dumps(row) + "\n" for row in self.rows))

    def append(self, row: Row) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())  # No checkpoint may reach the disk ahead of the lines before it.
        self.rows.append(row)

    def ranked(self, experiment: Experiment) -> list[Row]:
        """The evaluated steps, best first. Of equals, the later has trained more and wins."""
        evaluated = [row for row in reversed(self.rows) if experiment.best_metric in row]
        return sorted(evaluated, key=lambda row: experiment.ranking(row[experiment.best_metric]))
