"""Objects as a target: the network gives each position's class, and its depth within its object.

A mask of objects holds `class + 256 × id`, so its low byte is an ordinary mask. For training, the depth takes the id's
place: 0 at the outline and 255 at the deepest point. Both are scalars, so no flip or warp has to correct them.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from kireji.data.examples import IGNORE
from kireji.data.targets import Target

LEVELS = 16
"""Maps are logits in int8, with this many levels to 1."""
_RIDGE = 0.75
"""The least depth along the middle of an object that would otherwise fall apart at a neck."""
_STEPS = (0.6, 0.5, 0.4, 0.3, 0.2, 0.1)
"""The depths at which peaks are told apart. A dip that stays above the first never splits an object."""
_SLIGHT = 0.05
"""A true object gets ridges if it has several peaks of this prominence."""
_BLOCK, _HALO = {2: 2048, 3: 192}, {2: 128, 3: 32}
_CHUNK = 2**22


class Objects(Target):
    """An object, with its class, for each position."""

    dense = has_classes = True

    def encode(self, targets: Any, classes: int) -> jax.Array:
        """Appends the depth, from 0 to 1, to the one-hot classes."""
        depth, labels = jnp.divmod(jnp.asarray(targets, jnp.int32), 256)
        return jnp.concatenate([jax.nn.one_hot(labels, classes), depth[..., None] / 255], -1)

    def decoded(self, encoded: np.ndarray) -> np.ndarray:
        def one(example: np.ndarray) -> np.ndarray:
            labels = Target.decoded(self, example[..., :-1]).astype(np.uint8)
            is_ignored = labels == IGNORE
            maps = Maps(np.where((labels > 0) & ~is_ignored, 1, -1), _logit(example[..., -1]), labels)
            return np.where(is_ignored, IGNORE, separated(maps))

        return np.stack(list(map(one, encoded)))

    def probabilities(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.softmax(jnp.asarray(outputs)[..., :-1])


class Maps(NamedTuple):
    foreground: np.ndarray
    depth: np.ndarray
    """Both as logits, times `LEVELS`."""
    labels: np.ndarray | None
    """The likeliest class but the background, where there are several."""


def maps_of(outputs: np.ndarray) -> Maps:
    """Reduces the network's `[*space, classes + 1]` to a byte for each map."""
    background, objects, depth = outputs[..., 0], np.moveaxis(outputs[..., 1:-1], -1, 0), outputs[..., -1]
    logits = (np.logaddexp.reduce(objects) if len(objects) > 1 else objects[0]) - background, depth
    foreground, depth = (np.rint(LEVELS * np.nan_to_num(x)).clip(-127, 127).astype(np.int8) for x in logits)
    return Maps(foreground, depth, 1 + objects.argmax(0).astype(np.uint8) if len(objects) > 1 else None)


def with_depths(mask: np.ndarray, spacing: Sequence[float] = ()) -> np.ndarray:
    """Returns a mask of objects in its form for training."""
    ids, depths = mask >> 8, np.zeros(mask.shape, np.uint16)
    highest, lowest = (
        scipy.ndimage.maximum_filter(ids, 3),
        scipy.ndimage.minimum_filter(np.where(ids, ids, ids.max()), 3),
    )
    touches = highest != lowest
    for number, box in enumerate(scipy.ndimage.find_objects(ids), 1):
        if box is None:
            continue
        # An object that the image's edge cuts is deep up to that edge.
        box = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in box)
        region = ids[box] == number
        if not (apart := region & ~touches[box]).any():  # Seeds must not touch, but each object needs one.
            apart = region
        distances = (region if region.all() else scipy.ndimage.distance_transform_edt(region, spacing or None)) * apart
        depths[box][region] = np.rint(255 * distances[region] / distances.max())
    seeds = scipy.ndimage.label(_seeds(ids > 0, _logit(np.arange(256) / 255)[depths], _SLIGHT), _around(ids))[0]
    for number, box in enumerate(scipy.ndimage.find_objects(ids), 1):
        if box and len(own := np.setdiff1d(seeds[box][region := ids[box] == number], 0)) > 1:
            peaks = scipy.ndimage.maximum_position(depth := depths[box] * region, seeds[box], own)
            depths[box][region] = np.rint(255 * _ridged(depth / 255, peaks)[region])
    return depths << 8 | mask.astype(np.uint8)


def _ridged(depth: np.ndarray, peaks: Sequence[tuple[int, ...]]) -> np.ndarray:
    """Joins an object's peaks by ridges along its middle, and flattens those that no ridge can reach."""
    from skimage.graph import MCP_Geometric

    paths, ridges = MCP_Geometric(np.where(depth > 0, 1 / np.maximum(depth, 1e-9) ** 2, -1)), np.zeros_like(depth, bool)
    costs, _ = paths.find_costs([scipy.ndimage.maximum_position(depth)])
    for peak in peaks:
        if np.isfinite(costs[peak]):
            ridges[tuple(np.transpose(paths.traceback(peak)))] = True
    # A warp would break a line of one pixel.
    ridges = scipy.ndimage.binary_dilation(ridges, _around(depth)) & (depth > 0)
    return np.maximum(depth, _RIDGE * ridges) * np.isfinite(costs)


def _seeds(inside: np.ndarray, depth: np.ndarray, prominence: float) -> np.ndarray:
    """Marks each peak that rises by `prominence` above a depth at which it has not met a higher one."""
    seeds, areas = np.zeros_like(inside), np.zeros(inside.shape, np.int32)
    for level in (*_STEPS, None):
        low, high = (-128, -128) if level is None else _logit(np.array([level, level + prominence]))
        is_new = np.zeros(1 + scipy.ndimage.label(inside & (depth > low), _around(inside), areas), bool)
        for rows in chunks(areas):
            is_new[areas[rows][depth[rows] > high]] = True
        is_new[0] = is_new[areas[seeds]] = False
        for rows in chunks(areas) if is_new.any() else ():
            seeds[rows] |= is_new[areas[rows]]
    return seeds


def separated(maps: Maps, foreground: float = 0.5, prominence: float = 0.2, smallest: int = 0) -> np.ndarray:
    """Turns maps into a mask of objects. Each peak of the depth is a seed, which grows through the foreground.

    Args:
        foreground: The least probability of an object's positions.
        prominence: How far its peak rises above the dip to a neighbour. A piece of foreground without one counts too.
        smallest: The fewest positions of an object.
    """
    from skimage.segmentation import watershed

    inside = maps.foreground > _logit(np.array(foreground))
    ids, count = scipy.ndimage.label(_seeds(inside, maps.depth, prominence), _around(inside))

    # The seeds are numbered over the whole image, so an object that crosses blocks stays one.
    block, halo = _BLOCK[ids.ndim], _HALO[ids.ndim]
    corners = list(itertools.product(*(range(0, length, block) for length in inside.shape)))
    for corner in corners:
        wide = tuple(slice(max(at - halo, 0), at + block + halo) for at in corner)
        own = tuple(slice(at - side.start, at - side.start + block) for at, side in zip(corner, wide, strict=True))
        open_ = inside[wide] & (ids[wide] == 0)
        near = inside[wide] & scipy.ndimage.maximum_filter(open_, 3)  # Only the rim of a seed has anywhere to grow.
        grown = watershed(-maps.depth[wide].astype(np.int16), ids[wide] * near, ids.ndim, mask=near)
        ids[wide][own] += (grown * open_)[own]
        if (open_ & (grown == 0))[own].any():  # Its seed lies beyond the halo, so it waits for the other blocks.
            corners.append(corner)
    return _numbered(ids, count, maps.labels, smallest)


def _numbered(ids: np.ndarray, count: int, labels: np.ndarray | None, smallest: int) -> np.ndarray:
    """Drops the small objects, numbers the others from 1, and gives each the class that most of it has."""
    classes = 2 if labels is None else 1 + int(labels[ids > 0].max(initial=1))
    votes = np.zeros((count + 1) * classes, np.int64)
    for rows in chunks(ids):
        found = ids[rows] > 0
        votes += np.bincount(
            ids[rows][found] * classes + (1 if labels is None else labels[rows][found]), None, len(votes)
        )
    by_class = votes.reshape(-1, classes)
    is_kept = by_class.sum(1) >= max(smallest, 1)
    codes = np.where(is_kept, is_kept.cumsum() << 8 | by_class.argmax(1), 0).astype(np.int32)
    for rows in chunks(ids):
        ids[rows] = codes[ids[rows]]
    return ids


def _logit(shares: np.ndarray) -> np.ndarray:
    """Returns values from 0 to 1 in the form of `Maps`."""
    return np.rint(LEVELS * scipy.special.logit(shares.clip(0, 1))).clip(-127, 127).astype(np.int8)


def _around(array: np.ndarray) -> np.ndarray:
    return np.ones((3,) * array.ndim, bool)


def chunks(array: np.ndarray) -> list[slice]:
    """Cuts the first axis into stretches, since indexing and counting widen their inputs to 64 bits."""
    step = max(_CHUNK // array[0].size, 1)
    return [slice(start, start + step) for start in range(0, len(array), step)]
