"""Sends the loop's results to the workdir, the terminal, pictures and W&B. Only host 0 reports."""

import functools
import time
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from kireji.common.background import Background
from kireji.common.config import override
from kireji.common.console import interactive, log
from kireji.training.evaluation import Scores
from kireji.training.experiment import Experiment
from kireji.training.inference.exports.weights import write_model
from kireji.training.inference.loading import read_checkpoint
from kireji.training.inference.trained import Trained
from kireji.training.planning.time_budget import Revision
from kireji.training.reporting.pictures import as_pictures, save_album, save_sheet
from kireji.training.reporting.tracker import Tracker
from kireji.training.state import State
from kireji.training.tasks.base import Picture
from kireji.training.workdir.history import Row
from kireji.training.workdir.keeper import Keeper

_SECONDS_BETWEEN_LINES = 5
_STARVED_SHARE, _STARVED_ROWS = 0.25, 3


class Listener:
    """Receives a run's events, and ignores them. Host 0 uses `Report` instead."""

    def advance(self, step: int, loss: float) -> None:
        """Notes that a step has finished."""

    def save(self, state: State, sums: dict[str, Any]) -> None:
        """Starts a checkpoint. `sums` are those of the unfinished log line."""

    def draw(self, step: int, arrays: dict[str, np.ndarray]) -> None:
        """Shows the objective's pictures of a step that is about to be logged."""

    def write(self, row: Row, scores: Scores | None) -> None:
        """Logs a step."""

    def reschedule(self, step: int, revision: Revision) -> None:
        """Records the length that the time budget gives the run from `step` on."""

    def alert(self, text: str) -> None:
        """Tells the user that the run has diverged."""

    def evaluations_since_best(self) -> int:
        return 0

    def settle(self) -> None:
        """Returns once any checkpoint under way is on the disk."""

    def conclude(self, summary: Row, scores: list[Scores]) -> None:
        """Writes the final scores, and marks the run as finished."""

    def close(self, status: int) -> None:
        """Ends the reporting, with the run's exit status."""


class Report(Listener):
    """Writes and draws in two threads, so that no step waits for the disk. Only one thread has the keeper at a time."""

    def __init__(self, experiment: Experiment, keeper: Keeper) -> None:
        self._source, self._class_names, self._keeper = experiment.data, experiment.data.class_names(), keeper
        self._tracker = Tracker(experiment, keeper.workdir.path, keeper.manifest.run_id, keeper.manifest)
        self._experiment = experiment
        self._tracker.start()
        self._records, self._drawing = Background("records"), Background("drawing")
        is_untimed = experiment.train.is_untimed
        self._terminal = Terminal(experiment, keeper.start, None if is_untimed else keeper.manifest.total_steps)

    def advance(self, step: int, loss: float) -> None:
        self._terminal.advance(loss)
        if self._records.is_idle:
            self._records.submit(self._keeper.settle_if_saved)

    def save(self, state: State, sums: dict[str, Any]) -> None:
        self._records.wait()
        self._keeper.save(state, sums)

    def draw(self, step: int, arrays: dict[str, np.ndarray]) -> None:
        pictures = as_pictures(arrays, self._source)
        self._draw(pictures, "train", step)
        self._tracker.show(Scores("train", {}, None, pictures))

    def write(self, row: Row, scores: Scores | None) -> None:
        self._records.submit(self._keeper.log, row)
        self._tracker.log(row, scores)
        if scores:
            self._draw(scores.pictures, scores.split, row["step"])
        self._terminal.write(row)

    def _draw(self, pictures: list[Picture], split: str, step: int) -> None:
        self._drawing.submit(save_sheet, pictures, self._class_names, self._keeper.workdir.sheet(split, step))

    def reschedule(self, step: int, revision: Revision) -> None:
        self._terminal.resize(revision.keys["train.steps"])
        if revision.is_stored:
            self._records.wait()
            self._keeper.reschedule(step, revision.keys)
            self._tracker.configure(revision.keys)

    def alert(self, text: str) -> None:
        self._tracker.alert(text)

    def evaluations_since_best(self) -> int:
        self._records.wait()
        return self._keeper.evaluations_since_best()

    def settle(self) -> None:
        try:
            self._records.wait()
        finally:
            self._keeper.settle()
        self._drawing.wait()

    def conclude(self, summary: Row, scores: list[Scores]) -> None:
        for split in scores:
            save_sheet(split.pictures, self._class_names, self._keeper.workdir.sheet(split.split))
            self._write_evidence(split)
        if self._experiment.wandb.artifact:
            self._tracker.log_weights(functools.partial(self._export, summary.get("tuned", {})), summary)
        self._tracker.summarize(summary, scores)
        self._keeper.finish(summary)

    def _export(self, tuned: Row, folder: Path) -> None:
        weights, origin = read_checkpoint(self._keeper.workdir, self._experiment, "best")
        write_model(Trained(override(self._experiment, tuned), weights, str(origin)), self._keeper.workdir, folder)

    def _write_evidence(self, scores: Scores) -> None:
        workdir, split, evidence = self._keeper.workdir, scores.split, scores.evidence
        assert evidence
        evidence.write(workdir.evidence(split), {key.partition("/")[2]: value for key, value in scores.metrics.items()})
        evidence.write_table(workdir.examples_table(split))
        save_sheet(scores.worst, self._class_names, workdir.worst_sheet(split))
        if (mistakes := evidence.mistakes()) is not None:
            evidence.write_table(workdir.mistakes_table(split), mistakes)
        if split == "valid":
            save_album(scores.album, workdir.album)

    def close(self, status: int) -> None:
        self._terminal.close()
        self._tracker.close(status, 120 if status == 0 else 10)


class Terminal:
    """Shows progress: a bar in a terminal, and plain lines in a log."""

    def __init__(self, experiment: Experiment, start: int, total: int | None) -> None:
        self._metric, self._batch_size, self._total = experiment.best_metric, experiment.train.batch_size, total
        self._bar = tqdm(total=total, initial=start, unit="step", dynamic_ncols=True, disable=not interactive())
        self._loss: float | None = None
        self._printed_at = 0.0
        self._starved_rows, self._has_warned = 0, False

    def resize(self, total: int) -> None:
        self._total = self._bar.total = total

    def advance(self, loss: float) -> None:
        if self._loss is None and not self._bar.disable:
            self._bar.unpause()  # Compilation says nothing of the time left.
        self._loss = loss if self._loss is None else 0.9 * self._loss + 0.1 * loss
        self._bar.set_postfix_str(f"loss {self._loss:.4f}", refresh=False)
        self._bar.update()

    def write(self, row: Row) -> None:
        line = f"step {row['step']}" + (f"/{self._total}" if self._total else "")
        if self._total and (speed := row.get("train/examples_per_second")):
            left = tqdm.format_interval((self._total - row["step"]) * self._batch_size / speed)
            line += f"  loss {row['train/loss']:.4f}  {speed:.1f} examples/s  {left} left"
        if self._metric in row:
            value = row[self._metric]
            log.info("%s  %s %s", line, self._metric, "undefined" if value is None else f"{value:.4f}")
        elif not interactive() and time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            log.info("%s", line)
        self._warn_if_starved(row.get("train/input_wait", 0))

    def _warn_if_starved(self, share: float) -> None:
        self._starved_rows = self._starved_rows + 1 if share > _STARVED_SHARE else 0
        if self._starved_rows == _STARVED_ROWS and not self._has_warned:
            self._has_warned = True
            log.warning(
                "This run waits for input %.0f%% of the time. Give it more cores or a faster disk.", 100 * share
            )

    def close(self) -> None:
        self._bar.close()
