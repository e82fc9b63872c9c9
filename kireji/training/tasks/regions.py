"""The geometry of masks: components, and distances between surfaces."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, spatial


def strays(region: np.ndarray) -> np.ndarray:
    """What lies outside the largest component. Corners connect."""
    pieces, count = ndimage.label(region, np.ones((3,) * region.ndim))
    return region & (pieces != np.bincount(pieces[region]).argmax()) if count > 1 else np.zeros_like(region)


def surface_scores(
    predicted: np.ndarray, true: np.ndarray, spacing: Sequence[float], tolerance: float
) -> tuple[float, float]:
    """Surface Dice and HD95, between the centres of the voxels on each surface, as MONAI defines them.

    Both are NaN where neither region exists. Where only one does, they are 0 and the image's diagonal.
    """
    if not (predicted.any() or true.any()):
        return np.nan, np.nan
    if not (predicted.any() and true.any()):
        return 0.0, float(np.linalg.norm(np.multiply(true.shape, spacing)))
    ours, theirs = (_surface(region) * spacing for region in (predicted, true))
    there, back = spatial.KDTree(theirs).query(ours)[0], spatial.KDTree(ours).query(theirs)[0]
    near = np.concatenate([there, back]) <= tolerance * (1 + 1e-6)
    return float(near.mean()), float(max(np.percentile(there, 95), np.percentile(back, 95)))


def _surface(region: np.ndarray) -> np.ndarray:
    """The places of the voxels that have a face to the outside."""
    (box,) = ndimage.find_objects(region.view(np.uint8))
    inside = region[box]
    return np.argwhere(inside & ~ndimage.binary_erosion(inside)) + [side.start for side in box]
