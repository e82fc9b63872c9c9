"""Scores from confusion matrices."""

import numpy as np


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """`top / bottom`, and NaN where there is nothing to score."""
    return np.divide(top, bottom, out=np.full(np.shape(top), np.nan), where=bottom > 0)


def mean_of_present(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return ratio(np.nansum(values, axis), np.sum(~np.isnan(values), axis))


def class_scores(confusion: np.ndarray) -> dict[str, np.ndarray]:
    """Scores by class, from one or a stack of confusion matrices.

    A class in neither truth nor prediction has no IoU or Dice; predicting an absent class scores 0.
    """
    right, true, predicted = np.diagonal(confusion, 0, -2, -1), confusion.sum(-1), confusion.sum(-2)
    return {
        "count": true,
        "precision": ratio(right, predicted),
        "recall": ratio(right, true),
        "iou": ratio(right, true + predicted - right),
        "dice": ratio(2 * right, true + predicted),
    }
