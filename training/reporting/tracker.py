"""Weights & Biases, in a thread of its own, so that neither its failure nor its delay reaches training."""

import netrc
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from common.config import flatten, to_dict
from common.console import log
from common.errors import brief
from training.evaluation import Scores
from training.experiment import Experiment
from training.tasks.base import Picture
from training.tasks.metrics import class_scores
from training.workdir.history import Row

_MOST_CELLS = 10_000


def has_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


def choose_mode(asked: str) -> str:
    if asked == "auto" and os.environ.get("WANDB_MODE") in ("online", "offline", "disabled"):
        asked = os.environ["WANDB_MODE"]
    if asked == "online" and not has_key():
        log.warning("W&B has no API key, so this run is logged offline. Run `wandb login`.")
    if asked in ("auto", "online"):
        return "online" if has_key() else "offline"
    return asked


class Tracker:
    def __init__(self, experiment: Experiment, workdir: Path, run_id: str) -> None:
        self.experiment, self.workdir, self.run_id = experiment, workdir, run_id
        self.mode = choose_mode(experiment.wandb.mode)
        self._jobs: queue.SimpleQueue[Callable[[Any], None] | int] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="wandb", daemon=True)

    def start(self) -> None:
        if self.mode != "disabled":
            self._thread.start()

    def log(self, row: Row, scores: Scores | None = None) -> None:
        # W&B drops a `step=` below one it has seen, as happens after a resume. A metric can go back.
        self._submit(lambda run: run.log(row | (self._pictures(scores) if scores else {})))

    def summarize(self, summary: Row, scores: list[Scores]) -> None:
        def job(run: Any) -> None:
            for split in scores:
                run.log(self._pictures(split) | self._tables(split) | {"step": summary["steps"]})
            run.summary.update(summary)

        self._submit(job)

    def close(self, status: int, seconds: float) -> None:
        if self._thread.is_alive():
            self._jobs.put(status)
            self._thread.join(seconds)
        if self._thread.is_alive():
            log.warning(
                "W&B did not finish within %.0f s. `wandb sync` can send what is in %s.",
                seconds,
                self.workdir / "wandb",
            )

    def _submit(self, job: Callable[[Any], None]) -> None:
        if self._thread.is_alive():
            self._jobs.put(job)

    def _work(self) -> None:
        try:
            run = self._open()
            while callable(job := self._jobs.get()):
                job(run)
            run.finish(job)
        except Exception as error:
            log.warning("W&B failed (%s). Training goes on, and metrics.jsonl has every number.", brief(error))

    def _open(self) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        experiment, settings = self.experiment, self.experiment.wandb
        config = {key: value for key, value in flatten(to_dict(experiment)).items() if not key.startswith("wandb.")}

        def init(mode: Any) -> Any:
            return wandb.init(
                project=os.environ.get("WANDB_PROJECT", settings.project)
                if settings.project == "kireji"
                else settings.project,
                entity=settings.entity,
                name=settings.name or f"{experiment.name}/{self.workdir.absolute().name}",
                group=settings.group or experiment.name,
                tags=settings.tags,
                job_type=settings.job_type,
                id=self.run_id,
                resume="allow" if mode == "online" else None,
                reinit="create_new",
                mode=mode,
                dir=self.workdir,
                config=config,
                settings=wandb.Settings(silent=True, console="off", init_timeout=30, disable_git=True),
            )

        try:
            run = init(self.mode)
        except wandb.Error as error:
            if self.mode != "online":
                raise
            log.warning("W&B cannot be reached (%s), so this run is logged offline.", brief(error))
            wandb.teardown()  # Until then the failed attempt holds the run's id.
            run = init("offline")
        if not run.offline:
            log.info("W&B:        %s", run.url)
        run.define_metric("*", step_metric="step")
        return run

    def _pictures(self, scores: Scores) -> dict[str, Any]:
        import wandb

        labels = dict(enumerate(self.experiment.data.class_names()))

        def image(picture: Picture) -> Any:
            every = max(max(picture.image.shape) // 1024, 1)
            masks = {
                name: {"mask_data": m[::every, ::every], "class_labels": labels} for name, m in picture.masks.items()
            }
            return wandb.Image(picture.image[::every, ::every], caption=picture.caption or None, masks=masks or None)

        return {f"{scores.split}/pictures": [image(picture) for picture in scores.pictures]}

    def _tables(self, scores: Scores) -> dict[str, Any]:
        import wandb

        if (confusion := scores.confusion) is None:
            return {}
        names, by_class = self.experiment.data.class_names(), class_scores(confusion)
        columns = [[None if np.isnan(value) else value for value in column.tolist()] for column in by_class.values()]
        table = wandb.Table(["class", *by_class], [list(row) for row in zip(names, *columns, strict=True)])
        largest = np.argsort(-confusion, axis=None, kind="stable")[:_MOST_CELLS]
        cells = [
            [names[i], names[j], int(confusion[i, j])]
            for i, j in zip(*np.divmod(np.sort(largest), len(names)), strict=True)
        ]
        fields = ["Actual", "Predicted", "nPredictions"]
        chart = wandb.plot_table(
            "wandb/confusion_matrix/v1", wandb.Table(fields, cells), {f: f for f in fields}, {"title": scores.split}
        )
        return {f"{scores.split}/per_class": table, f"{scores.split}/confusion": chart}
