"""Measures what a planner knows of a dataset: a few numbers from its training split."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy

from kireji.common.console import quiet
from kireji.data import identity
from kireji.data.dataset import Dataset
from kireji.data.examples import IGNORE
from kireji.data.folders.folder import glancing
from kireji.data.folders.masks import MaskFolder, ObjectFolder
from kireji.data.folders.readers import VolumeReader
from kireji.data.formats.images import resize_mask
from kireji.data.objects import Objects
from kireji.data.source import Source, Splits, splits_of
from kireji.data.unlabelled.pool import with_few_labels

_MOST_EXAMPLES, _MOST_POSITIONS = 48, 2**28
_MASKS_A_CLASS = 24
"""A rare class is looked for, in all the masks if need be, until this many have held it."""
_MOST_LABELLED, _SIDED = 512, 0.03
_THUMBNAIL = (32, 32)
_ALL_OF_CT = (-1024.0, 3072.0)
THICK = 3
"""Slices are thick from this many times the spacing within them."""


class ClassStats(NamedTuple):
    """Describes one class, in one mask or over many. A label has only a share."""

    share: float
    thickness: float = math.nan
    """In pixels: twice the area over the outline, which is a line's width and half a disc's."""
    in_one_piece: float = math.nan
    """The share of masks in which one component holds nearly all of it."""


@dataclass(frozen=True)
class Fingerprint:
    """Describes a dataset to a planner.

    Example:
        >>> rarest = min(stats.share for stats in data.classes.values())
    """

    shape: tuple[int, ...]
    """The median of each axis: of the masks, or without any, of the files or the inputs."""
    spacing: tuple[float, ...]
    """In mm for volumes, and 1 for images."""
    train: int
    valid: int
    test: int
    classes: dict[int, ClassStats]
    """Those that the training examples hold."""
    background: int
    """The class that Dice leaves out, or −1."""
    symmetric_axes: tuple[int, ...] = ()
    """The axes along which no class keeps to one side, by the masks or else by small copies of the inputs."""
    ct_range: tuple[float, float] | None = None
    """Where the foreground lies in a CT channel, in Hounsfield units."""
    object_radius: float | None = None
    """In pixels, the lower quartile over the images of their objects' median radius."""
    is_grey: bool = False
    """Whether the inputs have no colour. It is measured for data without masks."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def thickness(self) -> float:
        """The harmonic mean over the foreground, since a misplaced outline costs a class 1 / its thickness."""
        if self.object_radius:
            return self.object_radius
        foreground = [shape.thickness for label, shape in self.classes.items() if label != self.background]
        return len(foreground) / sum(1 / thickness for thickness in foreground)

    @property
    def thick_axis(self) -> int | None:
        return thick_axis_of(self.spacing)


def thick_axis_of(spacing: tuple[float, ...]) -> int | None:
    *_, second, coarsest = sorted(spacing)
    return spacing.index(coarsest) if coarsest > THICK * second else None


def first_look(source: Source) -> tuple[Source, Splits]:
    """Returns the source in the form that is cheapest to measure, and its splits."""
    if isinstance(source, ObjectFolder) and source.pixels:
        source = replace(source, scale=1)  # Most plans keep that scale, and so this cache.
    elif isinstance(source, MaskFolder) and source.pixels and not source.fake:
        source = replace(source, size=_THUMBNAIL, tiles=False, original_masks=True)
    elif isinstance(source, MaskFolder) and not source.fake:
        source = replace(source, window=_ALL_OF_CT)
    with quiet(), glancing():
        splits = with_few_labels(splits_of(source), source.labelled)
    return replace(source, classes=splits.classes or source.classes, **(splits.inferred or {})), splits  # type: ignore[arg-type]


def take(source: Source, splits: Splits, background: int) -> Fingerprint:
    """Measures the fingerprint of the `source` and `splits` that `first_look` returned."""
    spacing = tuple(np.resize(getattr(source, "spacing", ()) or 1.0, source.rank).tolist())
    train, valid, test = (len(split or ()) for split in (splits.train, splits.valid, splits.test))
    data = Fingerprint(source.size, spacing, train, valid, test, {}, background)
    if source.has_classes and source.target_type.dense:
        return _with_masks(data, source, splits)
    return _with_labels(data, source, Dataset(splits, 1, 1))


def _with_labels(data: Fingerprint, source: Source, dataset: Dataset) -> Fingerprint:
    """Measures a sample of the inputs. At a glance, a folder gives thumbnails, and its files' shapes and spacings."""
    shapes, spacings, thumbnails, targets, colour = [], [], [], [], False
    for batch in dataset.evaluation("train", _MOST_LABELLED):
        inputs = batch["inputs"][0]
        shapes.append(batch["shape"][0] if "shape" in batch else inputs.shape[:-1])
        spacings.append(batch["spacing"][0] if "spacing" in batch else data.spacing)
        thumbnails.append(identity.signature(inputs))
        targets.append(np.zeros(1) if source.target_type.dense else np.ravel(batch.get("targets", 0)))
        colour |= bool(batch["colour"][0] if "colour" in batch else (inputs != inputs[..., :1]).any())
        if len(shapes) * inputs.size > _MOST_POSITIONS:
            break
    counts = Counter(() if (labels := dataset.examples("train").labels) is None else labels.tolist())
    classes = {label: ClassStats(count / data.train) for label, count in sorted(counts.items())}
    known = np.equal(targets, np.unique(targets)) if source.has_classes else np.array(targets)
    side = round(len(thumbnails[0]) ** (1 / data.rank))
    grids = np.reshape(thumbnails, (-1, *[side] * data.rank))
    axes = tuple(axis for axis in range(data.rank) if not _is_sided(grids, known, axis))
    spacing = tuple(np.median(spacings, axis=0).tolist())
    return replace(
        data, shape=_median(shapes), spacing=spacing, classes=classes, symmetric_axes=axes, is_grey=not colour
    )


def _is_sided(thumbnails: np.ndarray, targets: np.ndarray, axis: int) -> bool:
    """Tells whether the targets explain, beyond chance, part of what a flip along `axis` changes in the inputs."""
    changed = (thumbnails - np.flip(thumbnails, 1 + axis)).reshape(len(thumbnails), -1)
    known = np.column_stack([np.ones(len(targets)), targets])
    fit, _, rank, _ = np.linalg.lstsq(known, changed, rcond=None)
    if 2 * rank > len(known):
        return True
    unexplained = np.square(changed - known @ fit).sum() / (len(known) - rank)
    return bool(unexplained < (1 - _SIDED) * np.square(changed).sum() / len(known))


def _with_masks(data: Fingerprint, source: Source, splits: Splits) -> Fingerprint:
    """Measures a random sample of the training masks, and then only those that hold a class that is still rare."""
    examples = Dataset(splits, 1, 1).examples("eval_train")
    shuffled = Dataset(Splits(examples.select(np.random.default_rng(0).permutation(len(examples)))), 1, 1)
    expected = range(len(source.classes)) if splits.counts is None else np.flatnonzero(splits.counts).tolist()
    in_plane = [axis for axis in range(data.rank) if axis != data.thick_axis]
    shapes, centres, hounsfield = list[tuple[int, ...]](), list[dict[int, np.ndarray]](), []
    positions, searched, radii = 0, Counter[int](), []
    by_class: dict[int, list[ClassStats]] = defaultdict(list)
    for read, example in enumerate(shuffled.evaluation("eval_train")):
        inputs, codes = example["inputs"][0], np.asarray(example["targets"][0])
        mask = codes.astype(np.uint8, copy=False)
        wanted = list(range(IGNORE))
        if read >= _MOST_EXAMPLES or positions > _MOST_POSITIONS:
            wanted = [label for label in expected if len(by_class[label]) < _MASKS_A_CLASS]
        if not wanted:
            break
        searched.update(wanted)
        if shapes and not np.isin(mask, wanted).any():
            continue
        positions += mask.size
        if source.rank == 3:  # Volumes are trained on at `spacing`, whatever their own.
            mask, codes = (resize_mask(each, inputs.shape[:-1]) for each in (mask, codes))
        if isinstance(source.target_type, Objects) and codes.max() > IGNORE:
            radii.append(_median_radius(codes >> 8, in_plane))
        shapes.append(mask.shape)
        centres.append({})
        for label, region, centre in _regions(mask):
            centres[-1][label] = centre
            if label in wanted:
                by_class[label].append(_stats_of(region, mask.size, in_plane))
        hounsfield.append(_hounsfield(source, inputs, (mask != data.background) & (mask != IGNORE)))
    pooled = np.concatenate(hounsfield)
    return replace(
        data,
        shape=_median(shapes),
        classes={label: _pooled(found, searched[label]) for label, found in sorted(by_class.items()) if found},
        symmetric_axes=tuple(axis for axis in range(data.rank) if not _has_sides(centres, axis)),
        object_radius=float(np.percentile(radii, 25)) if radii else None,
        ct_range=tuple(np.percentile(pooled, [0.5, 99.5]).round().tolist()) if len(pooled) else None,
    )


def _median(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(int(side) for side in np.median(shapes, axis=0))


def _regions(mask: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yields each class, its region within its own box, and its centre as a share of each side."""
    for label, box in enumerate(scipy.ndimage.find_objects(mask.astype(np.int16) + 1, IGNORE)):
        if box:
            region = mask[box] == label
            profiles = [region.sum(tuple(set(range(mask.ndim)) - {axis})) for axis in range(mask.ndim)]
            centre = [np.average(np.arange(at.start, at.stop), weights=n) for at, n in zip(box, profiles, strict=True)]
            yield label, region, (np.array(centre) + 0.5) / mask.shape


def _stats_of(region: np.ndarray, positions: int, axes: list[int]) -> ClassStats:
    area = np.count_nonzero(region)
    crossings = sum(np.count_nonzero(np.diff(region, axis=axis, prepend=False, append=False)) for axis in axes)
    pieces, _ = scipy.ndimage.label(region, np.ones((3,) * region.ndim))
    largest = np.bincount(pieces[region]).max()
    # A slanted outline crosses more pixel borders than its length, by 4/π on average.
    return ClassStats(area / positions, 2 * area / (crossings * math.pi / 4), float(largest > 0.98 * area))


def _median_radius(ids: np.ndarray, axes: list[int]) -> float:
    boxes = [(number, box) for number, box in enumerate(scipy.ndimage.find_objects(ids), 1) if box]
    sample = boxes[:: 1 + len(boxes) // _MOST_EXAMPLES]
    return float(np.median([_stats_of(ids[box] == number, 1, axes).thickness for number, box in sample]))


def _pooled(shapes: list[ClassStats], masks: int) -> ClassStats:
    shares, thicknesses, in_one_piece = np.transpose(shapes)
    return ClassStats(float(shares.sum() / masks), float(np.median(thicknesses)), float(in_one_piece.mean()))


def _has_sides(centres: list[dict[int, np.ndarray]], axis: int) -> bool:
    """Tells whether a class may keep to one side of another or of the image, as a left kidney or the sky does.

    A class in few masks counts as sided unless those show it on both sides or in the middle.
    """
    labels = sorted({label for found in centres for label in found})
    places = np.array([[0.5, *(found[c][axis] if c in found else np.nan for c in labels)] for found in centres])
    for one, other in itertools.combinations(places.T, 2):
        offsets = (one - other)[~np.isnan(one - other)]
        if len(offsets) < min(8, np.isfinite(one).sum() / 2, np.isfinite(other).sum() / 2):
            continue  # Two classes that seldom meet say nothing of each other.
        is_steady = abs(offsets.mean()) > 1.5 * offsets.std() or np.mean(offsets * offsets.mean() < 0) < 0.1
        if is_steady and abs(offsets.mean()) > 0.03:  # An offset of a few pixels is no side, however steady.
            return True
    return False


def _hounsfield(source: Source, inputs: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    """Samples the foreground's values in the first CT channel, if there is one."""
    reader = source.file_reader if isinstance(source, MaskFolder) and not source.fake else None
    windows = reader.windows() if isinstance(reader, VolumeReader) else ()
    for channel, window in enumerate(windows):
        if window:
            values = inputs[..., channel][foreground]
            return np.interp(values[:: 1 + len(values) // 10_000], (-1, 1), window)
    return np.zeros(0)


def described(data: Fingerprint, names: tuple[str, ...]) -> list[str]:
    """Words a fingerprint for the terminal."""
    spacing = f" of {'×'.join(f'{side:.3g}' for side in data.spacing)} mm" if data.rank == 3 else ""
    lines = [f"Measured:   {data.train:,} training examples, at the median {'×'.join(map(str, data.shape))}{spacing}"]
    if data.object_radius:
        return [*lines, f"  in a quarter of them, the objects are up to {2 * data.object_radius:.0f} pixels across"]
    for label, stats in data.classes.items():
        if stats.thickness > 0:
            lines.append(f"  {names[label]}: {100 * stats.share:.2g}% of all, {stats.thickness:.1f} pixels thick")
    return lines
