"""Sends a run's numbers, pictures and tables to Weights & Biases."""

import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from kireji.common.console import log
from kireji.common.errors import brief
from kireji.training.evaluation import Scores
from kireji.training.experiment import Experiment
from kireji.training.reporting import wandb_run
from kireji.training.reporting.pictures import map_panels
from kireji.training.tasks.base import Picture
from kireji.training.tasks.metrics import class_scores
from kireji.training.workdir.history import History, Row
from kireji.training.workdir.layout import Workdir

Job = Callable[[Any], None]
"""Something to do with the W&B run."""
Media = Callable[[Scores, Sequence[str]], dict[str, Any]]

_SUMMARY_SECONDS = 15
_MOST_CELLS = 10_000
"""W&B's charts read no more rows than this."""
_MOST_MISTAKES = 200
_SIDE = 1024
"""Pictures of twice this side or more are thinned."""


class Tracker:
    """Logs to W&B from a thread of its own, so that neither its failure nor its delay reaches training."""

    def __init__(self, experiment: Experiment, workdir: Path, run_id: str) -> None:
        self.experiment, self.workdir, self.run_id = experiment, workdir, run_id
        self._jobs: queue.SimpleQueue[Job | int] = queue.SimpleQueue()
        """Jobs, and last the exit status."""
        self._thread = threading.Thread(target=self._work, name="wandb", daemon=True)
        self._failed: set[Media] = set()

    def start(self) -> None:
        """Starts the thread. Call it once `metrics.jsonl` is cut back to the step that training starts from."""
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
                self._attach(run, pictures, scores)
            # No `step=`: W&B drops one below any that it has seen, and a resume can go back.
            run.log(self._renamed(row))

        self._submit(job)

    def configure(self, keys: dict[str, int]) -> None:
        """Updates keys of the run's config."""
        self._submit(lambda run: run.config.update(keys, allow_val_change=True))

    def show(self, scores: Scores) -> None:
        """Adds the pictures to the next row."""
        self._submit(lambda run: self._attach(run, pictures, scores))

    def summarize(self, summary: Row, scores: list[Scores]) -> None:
        """Ends the W&B run, and waits a little for it: a run that is marked finished is never sent again."""

        def job(run: Any) -> None:
            run.summary.update(self._renamed(summary))
            for split in scores:
                for media in (pictures, worst_cases, per_class, confusion):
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
        held = wandb_run.repair_logs(run, self.workdir)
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
        if self._private and media not in (per_class, confusion):
            return
        try:
            if values := media(scores, self._classes):
                run.log(values, commit=False)
        except Exception as error:
            if media not in self._failed:
                log.warning("W&B could not take %s/%s (%s).", scores.split, media.__name__, brief(error))
            self._failed.add(media)


def pictures(scores: Scores, classes: Sequence[str]) -> dict[str, Any]:
    """Returns the examples under `<split>/pictures`, and each kind of map under `<split>/maps/<name>`."""
    import wandb

    logged = {f"{scores.split}/pictures": [_image(picture, classes) for picture in scores.pictures]}
    for picture in scores.pictures:
        for name, panel in map_panels(picture).items():
            image = wandb.Image(_thinned(panel), caption=picture.caption or None)
            logged.setdefault(f"{scores.split}/maps/{name}", []).append(image)
    return {key: images for key, images in logged.items() if images}


def worst_cases(scores: Scores, classes: Sequence[str]) -> dict[str, Any]:
    """Returns the pictures under `<split>/worst`, their error maps, and a classifier's confident mistakes."""
    import wandb

    logged: dict[str, Any] = {"worst": [_image(picture, classes) for picture in scores.worst]}
    errors = [(picture.maps["errors"], picture.caption) for picture in scores.worst if "errors" in picture.maps]
    logged["worst_errors"] = [wandb.Image(_thinned(panel), caption=caption) for panel, caption in errors]
    if scores.evidence and (mistakes := scores.evidence.mistakes()):
        header, *rows = scores.evidence.table(mistakes[:_MOST_MISTAKES])
        logged["mistakes"] = wandb.Table(header, rows)
    return {f"{scores.split}/{name}": media for name, media in logged.items() if not isinstance(media, list) or media}


def _image(picture: Picture, classes: Sequence[str]) -> Any:
    import wandb

    labels = dict(enumerate(classes))
    masks = {name: {"mask_data": _thinned(mask), "class_labels": labels} for name, mask in picture.masks.items()}
    return wandb.Image(_thinned(picture.image), caption=picture.caption or None, masks=masks or None)


def _thinned(image: np.ndarray) -> np.ndarray:
    every = max(max(image.shape[:2]) // _SIDE, 1)
    return image[::every, ::every]


def per_class(scores: Scores, classes: Sequence[str]) -> dict[str, Any]:
    import wandb

    if scores.confusion is None:
        return {}
    by_class = class_scores(scores.confusion)
    columns = [[None if np.isnan(value) else value for value in column.tolist()] for column in by_class.values()]
    rows = [list(row) for row in zip(classes, *columns, strict=True)]
    return {f"{scores.split}/per_class": wandb.Table(["class", *by_class], rows)}


def confusion(scores: Scores, classes: Sequence[str]) -> dict[str, Any]:
    import wandb

    if scores.confusion is None:
        return {}
    cells, title = _cells(scores.confusion), scores.split
    if len(cells) > _MOST_CELLS:
        title += f": the {_MOST_CELLS:,} largest of {len(cells):,} cells that are not 0"
        log.warning("W&B's confusion table is cut to fit its chart (%s). The table by class counts them all.", title)
        largest = np.argsort(-cells[:, 2], kind="stable")[:_MOST_CELLS]
        cells = cells[np.sort(largest)]
    fields = ["Actual", "Predicted", "nPredictions"]
    rows = [[classes[actual], classes[predicted], count] for actual, predicted, count in cells.tolist()]
    chart = wandb.plot_table(
        "wandb/confusion_matrix/v1", wandb.Table(fields, rows), {field: field for field in fields}, {"title": title}
    )
    return {f"{scores.split}/confusion": chart}


def _cells(matrix: Any) -> np.ndarray:
    """Lists (actual, predicted, count) for a dense or sparse matrix, with the zeros only if all cells fit."""
    matrix = scipy.sparse.coo_array(matrix).tocsr().tocoo()  # This adds up repeated cells, in a copy.
    if matrix.shape[0] ** 2 <= _MOST_CELLS:
        actual, predicted = np.indices(matrix.shape).reshape(2, -1)
        counts = matrix.toarray().ravel()
    else:
        matrix.eliminate_zeros()
        actual, predicted, counts = matrix.row, matrix.col, matrix.data
    return np.stack([actual, predicted, counts], axis=1).astype(np.int64)
