"""Turns a split's pictures and tables into W&B's media."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from kireji.common.console import log
from kireji.training.evaluation import Scores
from kireji.training.reporting.pictures import map_panels
from kireji.training.tasks.base import Picture
from kireji.training.tasks.metrics import class_scores

_MOST_CELLS = 10_000
"""W&B's charts read no more rows than this."""
_MOST_MISTAKES = 200
_SIDE = 1024
"""Pictures of twice this side or more are thinned."""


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
