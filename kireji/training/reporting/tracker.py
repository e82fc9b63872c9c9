"""Weights & Biases, in a thread of its own, so that neither its failure nor its delay reaches training."""

import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kireji.common.console import log
from kireji.common.errors import brief
from kireji.training.evaluation import Scores
from kireji.training.experiment import Experiment
from kireji.training.reporting import wandb_logs, wandb_media, wandb_run
from kireji.training.workdir.history import History, Row
from kireji.training.workdir.layout import Workdir

Job = Callable[[Any], None]
"""Something to do with the W&B run."""
Media = Callable[[Scores, Sequence[str]], dict[str, Any]]

_SUMMARY_SECONDS = 15


class Tracker:
    def __init__(self, experiment: Experiment, workdir: Path, run_id: str) -> None:
        self.experiment, self.workdir, self.run_id = experiment, workdir, run_id
        self._jobs: queue.SimpleQueue[Job | int] = queue.SimpleQueue()
        """Jobs, and last the exit status."""
        self._thread = threading.Thread(target=self._work, name="wandb", daemon=True)
        self._failed: set[Media] = set()

    def start(self) -> None:
        """Call it once `metrics.jsonl` is cut back to the step that training starts from."""
        if wandb_run.is_off(self.experiment.wandb):
            return
        self._private = not (self.experiment.wandb.pictures or self.experiment.data.public)
        self._classes = wandb_run.class_names(self.experiment, self._private)
        earlier = History(Workdir(self.workdir)).rows
        self._jobs.put(lambda run: self._catch_up(run, earlier))
        self._thread.start()

    def log(self, row: Row, scores: Scores | None = None) -> None:
        def job(run: Any) -> None:
            if scores:
                self._attach(run, wandb_media.pictures, scores)
            # No `step=`: W&B drops one below any that it has seen, and a resume can go back.
            run.log(self._renamed(row))

        self._submit(job)

    def show(self, scores: Scores) -> None:
        """Its pictures go with the next row."""
        self._submit(lambda run: self._attach(run, wandb_media.pictures, scores))

    def summarize(self, summary: Row, scores: list[Scores]) -> None:
        """Ends the W&B run, and waits a little for it: a run that is marked finished is never sent again."""

        def job(run: Any) -> None:
            run.summary.update(self._renamed(summary))
            for split in scores:
                for media in (
                    wandb_media.pictures,
                    wandb_media.worst_cases,
                    wandb_media.per_class,
                    wandb_media.confusion,
                ):
                    self._attach(run, media, split)
            run.log({"step": summary["steps"]})

        self._submit(job)
        self._finish(0, _SUMMARY_SECONDS)

    def close(self, status: int, seconds: float) -> None:
        self._finish(status, seconds)
        if self._thread.is_alive():
            log.warning(
                "W&B did not finish within %.0f s. `wandb sync --include-online` can send what is in %s.",
                seconds,
                Workdir(self.workdir).wandb,
            )

    def _submit(self, job: Job) -> None:
        if self._thread.is_alive():
            self._jobs.put(job)

    def _finish(self, status: int, seconds: float) -> None:
        if self._thread.is_alive():
            self._jobs.put(status)
            self._thread.join(seconds)

    def _work(self) -> None:
        try:
            run = wandb_run.open_run(self.experiment, self.workdir, self.run_id, self._private)
            if run is None:
                return
            while callable(job := self._jobs.get()):
                job(run)
            run.finish(job)
        except Exception as error:
            log.warning("W&B failed (%s). Training goes on, and metrics.jsonl has every number.", brief(error))

    def _catch_up(self, run: Any, earlier: list[Row]) -> None:
        """Sends the rows that a kill caught between `metrics.jsonl` and W&B."""
        held = wandb_logs.take_stock(run, self.workdir)
        for row in earlier:
            if row["step"] > held:
                run.log(self._renamed(row))

    def _renamed(self, row: Row) -> Row:
        """Returns a row whose scores by class, such as `valid/dice/NAME`, name the classes as W&B shows them."""
        shown = dict(zip(self.experiment.data.class_names(), self._classes, strict=True))
        parts = {key: key.split("/", 2) for key in row}
        return {"/".join([*path[:2], *(shown.get(n, n) for n in path[2:])]): row[key] for key, path in parts.items()}

    def _attach(self, run: Any, media: Media, scores: Scores) -> None:
        """Adds pictures or a table to the next row. If they fail, the numbers still go."""
        if self._private and media not in (wandb_media.per_class, wandb_media.confusion):
            return
        try:
            if values := media(scores, self._classes):
                run.log(values, commit=False)
        except Exception as error:
            if media not in self._failed:
                log.warning("W&B could not take %s/%s (%s).", scores.split, media.__name__, brief(error))
            self._failed.add(media)
