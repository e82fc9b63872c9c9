"""Measures what a mask holds, and tells the smear of JPEG and resizing from a class that nobody listed.

Smear lies along edges, or close to a proper value. An area of some other value is never taken for it.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from kireji.data.cache import count_classes
from kireji.data.folders.masks import codes as coding
from kireji.data.folders.masks.codes import COLOUR, WHITE, as_colours
from kireji.data.formats.images import Raster

_MOST_CODES = 300


@dataclass(frozen=True)
class MaskStats:
    """The codes of one mask, and the signs of smear in it."""

    size: int
    codes: list[int]
    """Of very many, only the commonest."""
    counts: list[int]
    solid: list[int]
    """For each code, the pixels that lie in an area of about that code, and so not on an edge or in noise."""
    indices: list[int] | None
    """For a palette image, the index behind each code."""
    distinct: int
    """The number of codes, however many there are."""
    one_bit: bool
    lossy: bool
    fringed: bool
    """Whether the codes between the lowest and the highest fill no area, as resizing leaves them along edges."""
    ridged: bool
    """Whether that fringe is mostly lines of its own, and not a ramp from one level to another."""
    top: int
    nodata: int | None
    soft: bool = False
    names: list[tuple[int, str]] | None = None
    """What the mask's own file calls each of its values."""
    overlap: float = 0
    """Its IoU with the earlier masks of the same image."""
    pieces: int = 0
    """The connected areas of one value other than 0, where objects are wanted."""

    @property
    def speckled(self) -> bool:
        """Whether there are many codes, most of them on very few and scattered pixels."""
        rare = sum(4 * solid < count < 1e-3 * self.size for count, solid in zip(self.counts, self.solid, strict=True))
        return len(self.codes) > 8 and 2 * rare > len(self.codes)


def measure(raster: Raster) -> MaskStats:
    mask = coding.read(raster)
    stored = mask.codes if mask.indices is None else mask.indices
    present, counts = _tally(stored)
    codes = present
    if mask.indices is not None:
        code_of_index = np.zeros(int(present[-1]) + 1, np.int32)
        code_of_index[mask.indices] = mask.codes
        codes = code_of_index[present]

    solid = dict(zip(*_tally(stored[:-1, :-1][_is_even(mask.codes, codes)]), strict=True))
    fringed = not mask.lossy and _is_fringed(mask, np.unique(codes))
    kept = np.sort(np.argsort(-counts, kind="stable")[:_MOST_CODES])
    return MaskStats(
        size=stored.size,
        codes=codes[kept].tolist(),
        counts=counts[kept].tolist(),
        solid=[int(solid.get(value, 0)) for value in present[kept]],
        indices=None if mask.indices is None else present[kept].tolist(),
        distinct=len(present),
        one_bit=mask.one_bit,
        lossy=mask.lossy,
        fringed=fringed,
        ridged=fringed and _is_ridged(mask.codes),
        top=mask.top,
        nodata=mask.nodata,
        soft=mask.soft,
        names=None if raster.segments is None else [(segment.value, segment.name) for segment in raster.segments],
    )


def _tally(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct values in order, and how often each occurs."""
    if values.dtype != np.uint8:
        return np.unique(values, return_counts=True)
    counts = count_classes(values)
    return np.flatnonzero(counts), counts[counts > 0]


def _spread(plane: np.ndarray) -> np.ndarray:
    """Returns the highest less the lowest value of each 2×2 block."""
    high, low = np.maximum(plane[1:], plane[:-1]), np.minimum(plane[1:], plane[:-1])
    return np.maximum(high[:, 1:], high[:, :-1]) - np.minimum(low[:, 1:], low[:, :-1])


def _is_even(pixels: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Tells for each 2×2 block whether it varies by no more than JPEG's noise."""
    noise = np.ptp(as_colours(codes), axis=0).max() // 32
    if codes.max() < COLOUR:
        return _spread(pixels) <= noise
    is_colour = pixels >= COLOUR
    planes = (np.where(is_colour, pixels >> shift, pixels).astype(np.uint8) for shift in (16, 8, 0))
    return np.all([_spread(plane) <= noise for plane in planes], axis=0)


def _is_fringed(mask: coding.Coded, codes: np.ndarray) -> bool:
    between = codes[1:-1]
    if not len(between) or as_colours(between).max() <= 32:  # Small numbers are indices.
        return False
    black_and_white = mask.indices is None and (codes[0], codes[-1]) == (0, WHITE)
    if len(between) < 6 and not black_and_white:
        return False
    is_between = (mask.codes != codes[0]) & (mask.codes != codes[-1])
    in_flat_block = is_between[:-1, :-1] & (_spread(mask.codes) == 0)
    return bool(in_flat_block.sum() < 0.1 * is_between.sum())


def _is_ridged(pixels: np.ndarray) -> bool:
    padded = np.pad(pixels, 1, "edge")
    neighbours = [padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]]
    on_ramp = (np.min(neighbours, axis=0) < pixels) & (pixels < np.max(neighbours, axis=0))
    is_between = (pixels.min() < pixels) & (pixels < pixels.max())
    return bool(on_ramp.sum() < is_between.sum() / 2)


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
