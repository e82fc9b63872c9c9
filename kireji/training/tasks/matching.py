"""Matches predicted objects with true ones by their IoU, and draws what went wrong."""

from typing import NamedTuple, Self

import numpy as np
import scipy

from kireji.data.examples import IGNORE

THRESHOLDS = np.arange(10, 20) / 20
COLOURS = {
    "right": (0, 200, 120), "missed": (70, 160, 255), "false": (255, 60, 60), "merged": (255, 220, 0),
    "split": (255, 90, 255),
}  # fmt: skip


class Matching(NamedTuple):
    """The overlaps of two masks of objects. A predicted object that lies mostly in ignored areas is left out."""

    true: np.ndarray
    predicted: np.ndarray
    """Each object's `class + 256 × id`."""
    pairs: np.ndarray
    """`[pairs, 2]`: the places in those two of objects that overlap."""
    shares: np.ndarray
    """`[pairs, 2]`: the share of each that the other covers."""

    @classmethod
    def of(cls, true: np.ndarray, predicted: np.ndarray) -> Self:
        marked = (true > IGNORE) | (predicted > 0)
        both, counts = np.unique(true[marked].astype(np.int64) << 32 | predicted[marked], return_counts=True)
        ours, theirs = both >> 32, both & 2**32 - 1
        codes, places = np.unique(theirs, return_inverse=True)
        mostly_ignored = codes[np.bincount(places, counts * np.where(ours == IGNORE, 1, -1)) > 0]
        theirs = np.where((ours == IGNORE) | np.isin(theirs, mostly_ignored), 0, theirs)
        overlap, objects, pairs, shares = (ours > IGNORE) & (theirs > 0), [], [], []
        for side in (ours, theirs):
            is_object = side > IGNORE
            codes, places = np.unique(side[is_object], return_inverse=True)
            objects.append(codes)
            pairs.append(places[overlap[is_object]])
            shares.append(counts[overlap] / np.bincount(places, counts[is_object])[pairs[-1]])
        return cls(objects[0], objects[1], np.transpose(pairs), np.transpose(shares))

    @property
    def ious(self) -> np.ndarray:
        return 1 / ((1 / self.shares).sum(1) - 1)

    @property
    def matches(self) -> np.ndarray:
        """The pairs whose IoU is a half or more. An object that is cut exactly in two matches once."""
        found = np.flatnonzero(self.ious >= 0.5 - 1e-9)
        for side in (0, 1):
            found = found[np.unique(self.pairs[found, side], return_index=True)[1]]
        return found

    def counts(self) -> np.ndarray:
        """Returns the numbers of true and predicted objects, and then of matches at each of `THRESHOLDS`."""
        matched = (self.ious[self.matches, None] >= THRESHOLDS - 1e-9).sum(0)
        return np.array([len(self.true), len(self.predicted), *matched])

    def verdicts(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the place in `COLOURS` of each true object, and of each predicted one."""
        right, missed, false, merged, split = range(len(COLOURS))
        verdicts = np.full(len(self.true), missed), np.full(len(self.predicted), false)
        for side in (0, 1):
            verdicts[side][self.pairs[self.matches, side]] = right
        # A prediction that holds most of several true objects has merged them, and the reverse is a split.
        for side, verdict in ((0, merged), (1, split)):
            within = self.pairs[self.shares[:, side] > 0.5]
            several = within[np.bincount(within[:, 1 - side])[within[:, 1 - side]] > 1]
            verdicts[0][several[:, 0]] = verdicts[1][several[:, 1]] = verdict
        return verdicts


def outlined(image: np.ndarray, mask: np.ndarray, codes: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Draws the rim of each of the objects `codes` on an RGB image, and greys what is ignored."""
    drawn = np.where((mask == IGNORE)[..., None], image // 2 + 64, image) if (mask == IGNORE).any() else image.copy()
    rim, cross = np.zeros(mask.shape, bool), scipy.ndimage.generate_binary_structure(2, 1)
    for extreme in (scipy.ndimage.minimum_filter, scipy.ndimage.maximum_filter):
        rim |= extreme(mask, footprint=cross) != mask
    rim[rim] = np.isin(mask[rim], codes)
    drawn[rim] = colours[np.searchsorted(codes, mask[rim])]
    return drawn
