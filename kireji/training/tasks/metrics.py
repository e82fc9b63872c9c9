"""Scores from confusion matrices, calibration, and the components and surfaces of masks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Divides `top` by `bottom`, giving NaN where there is nothing to score."""
    return np.divide(top, bottom, out=np.full(np.shape(top), np.nan), where=bottom > 0)


def mean_of_present(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return ratio(np.nansum(values, axis), np.sum(~np.isnan(values), axis))


def margins(confusion: Any) -> np.ndarray:
    """Counts each class's right, true and predicted, as `[..., 3, classes]`. `confusion` may be a stack, or sparse."""
    right = np.diagonal(confusion, 0, -2, -1) if isinstance(confusion, np.ndarray) else confusion.diagonal()
    return np.stack([right, confusion.sum(-1), confusion.sum(-2)], axis=-2)


def class_scores(confusion: Any) -> dict[str, np.ndarray]:
    return scores_from(margins(confusion))


def scores_from(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Computes scores by class from `margins`.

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
    """Computes the mean gap between confidence and accuracy, over equally wide bins of confidence."""
    places = np.clip(np.nan_to_num(np.ceil(confidence * bins)), 1, bins).astype(int)
    return float(np.abs(np.bincount(places, confidence - is_right.astype(float))).sum() / len(confidence))


def strays(region: np.ndarray) -> np.ndarray:
    """Marks what lies outside the largest component. Corners connect."""
    pieces, count = scipy.ndimage.label(region, np.ones((3,) * region.ndim))
    return region & (pieces != np.bincount(pieces[region]).argmax()) if count > 1 else np.zeros_like(region)


def surface_scores(
    predicted: np.ndarray, true: np.ndarray, spacing: Sequence[float], tolerance: float
) -> tuple[float, float]:
    """Computes surface Dice and HD95 between the centres of the voxels on each surface, as MONAI defines them.

    Both are NaN where neither region exists. Where only one does, they are 0 and the image's diagonal.
    """
    if not (predicted.any() or true.any()):
        return np.nan, np.nan
    if not (predicted.any() and true.any()):
        return 0.0, float(np.linalg.norm(np.multiply(true.shape, spacing)))
    ours, theirs = (_surface(region) * spacing for region in (predicted, true))
    there, back = scipy.spatial.KDTree(theirs).query(ours)[0], scipy.spatial.KDTree(ours).query(theirs)[0]
    near = np.concatenate([there, back]) <= tolerance * (1 + 1e-6)
    return float(near.mean()), float(max(np.percentile(there, 95), np.percentile(back, 95)))


def _surface(region: np.ndarray) -> np.ndarray:
    """Finds the voxels that have a face to the outside."""
    (box,) = scipy.ndimage.find_objects(region.view(np.uint8))
    inside = region[box]
    return np.argwhere(inside & ~scipy.ndimage.binary_erosion(inside)) + [side.start for side in box]
