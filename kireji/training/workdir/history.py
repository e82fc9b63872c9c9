"""The logs of a run: `metrics.jsonl`, with a line for each logged step, and `log.txt`."""

import contextlib
import json
import logging
import logging.handlers
import os
from typing import Any, Self

from kireji.common.console import log
from kireji.common.files import write_atomically
from kireji.training.workdir.layout import Workdir

Row = dict[str, Any]


class History:
    def __init__(self, workdir: Workdir) -> None:
        self.path = workdir.history
        self.rows: list[Row] = []
        self.damage = ""
        """A sentence on the first line that cannot be read, if there is one."""
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        for number, line in enumerate(lines, 1):
            cut_by_a_kill = not line.endswith(b"\n")
            if row := _parsed(line):
                self.rows.append(row)
            elif line.strip() and not cut_by_a_kill:
                self.damage = self.damage or f"{self.path} is damaged at line {number}."

    def warn(self) -> Self:
        if self.damage:
            log.warning("%s Lines that cannot be read are passed over.", self.damage)
        return self

    def at(self, step: int) -> Row | None:
        return next((row for row in self.rows if row["step"] == step), None)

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


class Minutes:
    """Adds `minutes` to each row of a run in turn: the time of its steps so far, without compiling and scoring."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size, self._step, self._minutes = batch_size, 0, 0.0

    def __call__(self, row: Row) -> Row:
        if speed := row.get("train/examples_per_second"):
            self._minutes += (row["step"] - self._step) * self._batch_size / speed / 60
        self._step = row["step"]
        return row | {"minutes": self._minutes}


def validation(row: Row) -> Row:
    """The row's validation scores. It has none if its step was not evaluated."""
    return {name: value for name, value in row.items() if name.startswith("valid/")}


def _parsed(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    is_row = isinstance(row, dict) and isinstance(row.get("step"), int)
    return row if is_row and all(isinstance(value, int | float | None) for value in row.values()) else None


class Logbook(logging.handlers.MemoryHandler):
    """Copies messages to `log.txt`, holding them back until there is a run to file them under."""

    def __init__(self) -> None:
        super().__init__(capacity=1)

    def open(self, workdir: Workdir) -> None:
        file = logging.FileHandler(workdir.log, encoding="utf-8", errors="backslashreplace")
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        file.handleError = lambda record: None  # type: ignore[method-assign]  # A full disk has its own message.
        self.setTarget(file)
        self.flush()

    def __enter__(self) -> "Logbook":
        log.addHandler(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            log.debug("The run failed.", exc_info=error)
        log.removeHandler(self)
        if self.target:
            with contextlib.suppress(OSError):
                self.target.close()
        self.close()
