"""Recognises examples by their content: exactly by an id, and approximately by a thumbnail."""

import functools
import hashlib
from collections.abc import Iterable

import numpy as np

from kireji.data.formats.images.intensity import LUMA

_CELLS = {2: 16, 3: 8}
_ALIKE = 0.998
"""The correlation from which two signatures may be of one picture. Saving as JPEG stays above it."""
_CROWD = 9
_STANDS_OUT = 3
"""A copy is this many times nearer than the last of an example's `_CROWD` nearest neighbours."""
_AT_ONCE = 1024
BLANK = 0
"""The id of any input with one value throughout. Having seen one teaches nothing about another."""


def id_of(parts: Iterable[bytes]) -> int:
    """Hashes bytes to 64 bits. Among a million examples, two collide once in 37 million datasets."""
    hasher = hashlib.blake2b(digest_size=8)
    for part in parts:
        hasher.update(part)
    return int.from_bytes(hasher.digest())


def content_id(values: np.ndarray) -> int:
    """Returns the id of `[*space, channels]` values. It ignores the file's format, and grey saved as colour."""
    if values.min() == values.max():
        return BLANK
    if (
        values.shape[-1] == 3
        and values.dtype == np.uint8
        and all(np.array_equal(values[..., 0], values[..., c]) for c in (1, 2))
    ):
        values = values[..., :1]
    planes = np.moveaxis(values, 2, 0) if values.ndim == 4 else [values]
    return id_of(plane.astype(np.uint8 if values.dtype == np.uint8 else np.float32).tobytes() for plane in planes)


def signature(values: np.ndarray) -> np.ndarray:
    """Returns a grey thumbnail with mean 0 and length 1, so that the product of two is their correlation.

    That of a blank image is all zeros.
    """
    cells = _CELLS[values.ndim - 1]
    sample = np.asarray(values[tuple(np.s_[:: 1 + side // cells // 64] for side in values.shape[:-1])], np.float32)
    if values.dtype.kind == "f":
        sample = np.where(np.abs(sample) < 1e15, sample, 0)  # NaN, infinity and the huge values that mark gaps.
    thumbnail = np.tensordot(sample, LUMA, 1) if sample.shape[-1] == 3 else sample.mean(-1)
    thumbnail -= thumbnail.flat[0]
    for axis, side in enumerate(thumbnail.shape):
        thumbnail = np.moveaxis(np.tensordot(_averaging(side, cells), thumbnail, (1, axis)), 0, axis)
    centred = (thumbnail - thumbnail.mean()).ravel()
    return centred / (np.linalg.norm(centred) or np.float32(1))


@functools.lru_cache(maxsize=64)
def _averaging(side: int, cells: int) -> np.ndarray:
    """Returns `[cells, side]`: the share of each cell that a pixel covers."""
    edges = np.linspace(0, side, cells + 1)
    covered = np.clip(edges[:, None] - np.arange(side), 0, 1)
    return (np.diff(covered, axis=0) * cells / side).astype(np.float32)


def are_among(signatures: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Tells for each signature whether one of `others` is of the same picture."""
    chunks = np.array_split(signatures, 1 + len(signatures) // _AT_ONCE)
    return np.concatenate([(chunk @ others.T).max(1) > _ALIKE for chunk in chunks])


def copies(ids: np.ndarray, signatures: np.ndarray) -> list[tuple[int, int]]:
    """Returns the pairs of examples that are one picture, also after it was rescaled or saved as JPEG.

    Blank images are no copies of each other. Nor are pictures that all look alike, as parts on one conveyor do.
    """
    from scipy.spatial import KDTree

    shown = np.flatnonzero(signatures.any(1))
    _, firsts, kinds = np.unique(ids[shown], return_index=True, return_inverse=True)
    distinct = shown[firsts]
    pairs = [(a, b) for a, b in zip(distinct[kinds].tolist(), shown.tolist(), strict=True) if a != b]
    if len(distinct) < 2:
        return pairs

    points = signatures[distinct].astype(np.float32)
    # A projection only shortens distances, so a search in its few dimensions loses no near pair.
    axes = np.linalg.svd(points[:: 1 + len(points) // _AT_ONCE], full_matrices=False)[2][:16]
    near, projected = np.sqrt(2 * (1 - _ALIKE)), points @ axes.T
    _, nearest = KDTree(projected).query(projected, 1 + _CROWD, distance_upper_bound=_STANDS_OUT * near)
    for point in np.flatnonzero(nearest[:, 1] < len(points)).tolist():
        found = nearest[point][nearest[point] < len(points)]
        distances = np.linalg.norm(points[found] - points[point], axis=1)
        is_crowded = len(found) > _CROWD or len(found) == len(points) > 2
        close = found[distances < (min(near, distances.max() / _STANDS_OUT) if is_crowded else near)]
        pairs += [(int(distinct[point]), other) for other in distinct[close[close != point]].tolist()]
    return pairs
