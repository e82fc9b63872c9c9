"""Tells the smear that JPEG and resizing leave in a mask from a class that nobody listed.

Smear lies along edges, or close to a proper value. An area of some other value is never taken for it.
"""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from kireji.data.folders.masks.codes import WHITE, as_colours
from kireji.data.folders.masks.stats import MaskStats

_LEAST_CONTRAST = 32
"""Two levels that are closer are not told from noise."""
_LEAST_GAP = 8
"""Values that are closer are ids, and the nearest of those means nothing."""


def nearest(codes: np.ndarray, anchors: Sequence[int]) -> np.ndarray:
    """Returns, for each code, the place of the nearest among `anchors`."""
    return np.square(_differences(codes, anchors)).sum(-1).argmin(1)


def is_smear(found: MaskStats, anchors: Sequence[int]) -> bool:
    """Tells whether the mask's codes that are not among `anchors` can safely snap to the nearest."""
    if len(anchors) < 2:
        return False
    codes = np.array(found.codes)
    gap = _distances(anchors, anchors)[np.triu_indices(len(anchors), 1)].min()
    strays = ~np.isin(codes, anchors)
    if not found.lossy and (len(codes) <= 2 or gap < _LEAST_GAP or not _lie_between(codes, anchors, gap / 4)):
        return False

    # Noise gathers around every value. Codes that crowd around one alone are indices or ids of their own.
    drawn_to = nearest(codes, anchors)
    if found.lossy:
        noisy = len(codes) == 1 or len(set(drawn_to)) > 1
    else:
        noisy = len(codes) > 8 and len(set(drawn_to[strays])) > 1
    close = _distances(codes, anchors).min(1) <= max(gap / 8, 2)
    suspects = strays & ~close if noisy else strays
    solid, pixels = np.array(found.solid)[suspects].sum(), np.array(found.counts)[suspects].sum()
    return bool(solid < max(0.1 * pixels, 4))


def two_levels(masks: Collection[MaskStats], ignored: Collection[int]) -> tuple[int, int] | None:
    """Returns the two values that all the masks were drawn with, if all else in them is smear."""
    counts: Counter[int] = Counter()
    solid: Counter[int] = Counter()
    for found in masks:
        counts.update(dict(zip(found.codes, found.counts, strict=True)))
        solid.update(dict(zip(found.codes, found.solid, strict=True)))
    codes = [code for code, _ in counts.most_common() if code not in ignored]
    lossy = any(found.lossy for found in masks)
    # One level along the edges may be a class of outlines, and a few that lie apart may be classes of thin lines.
    like_classes = len(codes) < 4 or (len(codes) < 8 and any(found.ridged for found in masks))
    if len(codes) < 2 or (like_classes and not lossy):
        return None

    commonest = codes[0]
    distance = dict(zip(codes, _distances(codes, [commonest])[:, 0], strict=True))
    farthest = max(distance.values())
    if farthest < _LEAST_CONTRAST:
        return None
    far = [code for code in codes if distance[code] > farthest / 2]
    opposite = max(far, key=lambda code: (solid[code], distance[code]))

    for levels in ((0, WHITE), (commonest, opposite)):
        drawn = all(level in distance and (lossy or solid[level]) for level in levels)
        anchors = [*levels, *ignored]
        if drawn and all(set(found.codes) <= set(anchors) or is_smear(found, anchors) for found in masks):
            return levels
    return None


def _differences(codes: Sequence[int] | np.ndarray, anchors: Sequence[int]) -> np.ndarray:
    """Returns `[codes, anchors, 3]`."""
    return as_colours(np.asarray(codes)).astype(np.float64)[:, None] - as_colours(np.asarray(anchors))


def _distances(codes: Sequence[int] | np.ndarray, anchors: Sequence[int]) -> np.ndarray:
    """Returns `[codes, anchors]`: the largest difference in red, green or blue."""
    return np.abs(_differences(codes, anchors)).max(-1)


def _lie_between(codes: np.ndarray, anchors: Sequence[int], overshoot: float) -> bool:
    """Tells whether each code could be a blend of the anchors."""
    colours, ends = as_colours(codes), as_colours(np.asarray(anchors))
    return bool(((colours >= ends.min(0) - overshoot) & (colours <= ends.max(0) + overshoot)).all())
