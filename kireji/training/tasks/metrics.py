"""Scores from confusion matrices, and calibration."""

from typing import Any

import numpy as np


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """`top / bottom`, and NaN where there is nothing to score."""
    return np.divide(top, bottom, out=np.full(np.shape(top), np.nan), where=bottom > 0)


def mean_of_present(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return ratio(np.nansum(values, axis), np.sum(~np.isnan(values), axis))


def margins(confusion: Any) -> np.ndarray:
    """`[..., 3, classes]`: each class's right, true and predicted counts. `confusion` may be a stack, or sparse."""
    right = np.diagonal(confusion, 0, -2, -1) if isinstance(confusion, np.ndarray) else confusion.diagonal()
    return np.stack([right, confusion.sum(-1), confusion.sum(-2)], axis=-2)


def class_scores(confusion: Any) -> dict[str, np.ndarray]:
    return scores_from(margins(confusion))


def scores_from(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Scores by class, from `margins`.

    A class in neither truth nor prediction has no IoU or Dice; predicting an absent class scores 0.
    """
    right, true, predicted = np.moveaxis(counts, -2, 0)
    return {
        "count": true,
        "precision": ratio(right, predicted),
        "recall": ratio(right, true),
        "iou": ratio(right, true + predicted - right),
        "dice": ratio(2 * right, true + predicted),
    }


def calibration_error(confidence: np.ndarray, is_right: np.ndarray, bins: int = 15) -> float:
    """The mean gap between confidence and accuracy, over equally wide bins of confidence."""
    places = np.clip(np.nan_to_num(np.ceil(confidence * bins)), 1, bins).astype(int)
    return float(np.abs(np.bincount(places, confidence - is_right.astype(float))).sum() / len(confidence))
