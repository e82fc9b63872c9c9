"""Everything that a run tells people: the terminal, the record, pictures and W&B. Host 0 does it."""

import json
import time
from pathlib import Path

from tqdm import tqdm

from common.console import interactive, log
from common.files import write_atomically
from training.evaluation import Scores
from training.experiment import Experiment
from training.reporting.pictures import save_sheet
from training.reporting.tracker import Tracker
from training.workdir.history import Record, Row


class Silence:
    """The report of the other hosts."""

    def advance(self, step: int, loss: float) -> None:
        """A step has finished."""

    def write(self, row: Row, scores: Scores | None) -> None:
        """A step is logged."""

    def conclude(self, summary: Row, scores: list[Scores]) -> None:
        """The run is complete."""

    def close(self, status: int) -> None:
        """The run ends with this exit status."""


class Report(Silence):
    def __init__(
        self, experiment: Experiment, workdir: Path, record: Record, run_id: str, start: int, total: int
    ) -> None:
        self.experiment, self.workdir, self.record, self.total = experiment, workdir, record, total
        self.tracker = Tracker(experiment, workdir, run_id)
        self.tracker.start()
        self._bar = tqdm(total=total, initial=start, unit="step", dynamic_ncols=True, disable=not interactive())
        self._loss: float | None = None
        self._printed, self._warned = 0.0, False

    def advance(self, step: int, loss: float) -> None:
        if self._loss is None and not self._bar.disable:
            self._bar.unpause()  # Compilation says nothing of the time left.
        self._loss = loss if self._loss is None else 0.9 * self._loss + 0.1 * loss
        self._bar.set_postfix_str(f"loss {self._loss:.4f}", refresh=False)
        self._bar.update()

    def write(self, row: Row, scores: Scores | None) -> None:
        self.record.append(row)
        self.tracker.log(row, scores)
        line = f"step {row['step']}/{self.total}"
        if speed := row.get("train/examples_per_second"):
            left = tqdm.format_interval((self.total - row["step"]) * self.experiment.train.batch_size / speed)
            line += f"  loss {row['train/loss']:.4f}  {speed:.1f} examples/s  {left} left"
        if scores:
            self._draw(scores, f"valid_{row['step']:07d}")
            value = row[self.experiment.best_metric]
            log.info("%s  %s %s", line, self.experiment.best_metric, "undefined" if value is None else f"{value:.4f}")
        elif not interactive() and time.monotonic() - self._printed > 5:
            self._printed = time.monotonic()
            log.info("%s", line)
        waits = [logged.get("train/input_wait", 0) for logged in self.record.rows[-3:]]
        if len(waits) == 3 and min(waits) > 0.25 and not self._warned:
            self._warned = True
            log.warning(
                "This run spends %.0f%% of its time waiting for input. Give it more cores or a faster disk.",
                100 * waits[-1],
            )

    def conclude(self, summary: Row, scores: list[Scores]) -> None:
        for split in scores:
            self._draw(split, f"best_{split.split}")
        self.tracker.summarize(summary, scores)
        write_atomically(self.workdir / "summary.json", json.dumps(summary, indent=1) + "\n")

    def _draw(self, scores: Scores, name: str) -> None:
        save_sheet(scores.pictures, self.experiment.data.class_names(), self.workdir / "images" / f"{name}.png")

    def close(self, status: int) -> None:
        self._bar.close()
        self.tracker.close(status, 120 if status == 0 else 10)
