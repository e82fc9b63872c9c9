"""Measures what a planner knows of a dataset: a few numbers from its training split."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from kireji.common.console import quiet
from kireji.data.dataset import Dataset
from kireji.data.examples import IGNORE, Batch
from kireji.data.folders.masks import MaskFolder
from kireji.data.folders.volumes.reading import VolumeFolder
from kireji.data.formats.images import resize_mask
from kireji.data.source import Source, Splits, splits_of
from kireji.data.unlabelled.withholding import with_few_labels

_MOST_EXAMPLES, _MOST_POSITIONS = 48, 2**28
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
        rarest = min(stats.share for stats in data.classes.values())
    """

    shape: tuple[int, ...]
    """The median of each axis: of the masks, or without any, of the inputs as the source gives them."""
    spacing: tuple[float, ...]
    """In mm for volumes, and 1 for images."""
    train: int
    valid: int
    test: int
    classes: dict[int, ClassStats]
    """Those that the training examples hold."""
    background: int
    """The class that Dice leaves out, or −1."""
    lopsidedness: tuple[float, ...]
    """For each axis, how reliably some class keeps to one side of the others: the mean offset over its spread."""
    ct_range: tuple[float, float] | None = None
    """Where the foreground lies in a CT channel, in Hounsfield units."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def thickness(self) -> float:
        """The harmonic mean over the foreground, since a misplaced outline costs a class 1 / its thickness."""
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
    if isinstance(source, MaskFolder) and not source.fake:
        source = replace(source, size=_THUMBNAIL, tiles=False, original_masks=True)
    if isinstance(source, VolumeFolder) and not source.fake:
        source = replace(source, window=_ALL_OF_CT)
    with quiet():
        splits = with_few_labels(splits_of(source), source.labelled)
    return replace(source, classes=splits.classes or source.classes, **(splits.inferred or {})), splits  # type: ignore[arg-type]


def take(source: Source, splits: Splits, background: int) -> Fingerprint:
    """Measures the fingerprint of the `source` and `splits` that `first_look` returned."""
    is_volume, counts = (
        isinstance(source, VolumeFolder),
        [len(s or ()) for s in (splits.train, splits.valid, splits.test)],
    )
    spacing = tuple(np.resize(getattr(source, "spacing", ()) or 1.0, source.rank).tolist())
    if not (source.has_classes and source.target_type.dense):
        dataset = Dataset(splits, 1, 1)
        shape = np.median([batch["inputs"].shape[1:-1] for batch in dataset.evaluation("train", _MOST_EXAMPLES)], 0)
        each = Counter(() if (known := dataset.examples("train").labels) is None else known.tolist())
        shares = {label: ClassStats(count / each.total()) for label, count in sorted(each.items())}
        return Fingerprint(
            tuple(shape.astype(int).tolist()), spacing, *counts, shares, background, (0.0,) * source.rank
        )
    in_plane = [axis for axis in range(source.rank) if axis != thick_axis_of(spacing)]
    shapes, by_mask, centres, hounsfield = [], [], [], []
    for example in _sample(splits):
        inputs, mask = example["inputs"][0], np.asarray(example["targets"][0])
        if is_volume:  # Volumes are trained on at `spacing`, whatever their own.
            mask = resize_mask(mask, inputs.shape[:-1])
        regions = dict(_regions(mask))
        shapes.append(mask.shape)
        by_mask.append({label: _shape_of(region, mask.size, in_plane) for label, (region, _) in regions.items()})
        centres.append({label: centre for label, (_, centre) in regions.items()})
        hounsfield.append(_hounsfield(source, inputs, (mask != background) & (mask != IGNORE)))
    labels = sorted({label for found in by_mask for label in found})
    pooled = np.concatenate(hounsfield)
    return Fingerprint(
        shape=tuple(int(side) for side in np.median(shapes, axis=0)),
        spacing=spacing,
        train=len(splits.train or ()),
        valid=len(splits.valid or ()),
        test=len(splits.test or ()),
        classes={
            label: _pooled([found[label] for found in by_mask if label in found], len(by_mask)) for label in labels
        },
        background=background,
        lopsidedness=tuple(_lopsidedness(centres, labels, axis) for axis in range(source.rank)),
        ct_range=tuple(np.percentile(pooled, [0.5, 99.5]).round().tolist()) if len(pooled) else None,
    )


def _sample(splits: Splits) -> Iterator[Batch]:
    """Training examples from all over the split. Where foreground is rare, it reads on until it has seen some."""
    dataset = Dataset(splits, 1, 1)
    examples = dataset.examples("eval_train")
    order = np.random.default_rng(0).permutation(len(examples))
    positions, labels = 0, set[int]()
    shuffled = Dataset(Splits(examples.select(order)), 1, 1)
    for count, example in enumerate(shuffled.evaluation("eval_train"), 1):
        yield example
        mask = np.asarray(example["targets"][0])
        positions += mask.size
        if len(labels) < 2:
            labels |= set(np.unique(mask).tolist()) - {IGNORE}
        if len(labels) > 1 and (count >= _MOST_EXAMPLES or positions > _MOST_POSITIONS):
            return


def _regions(mask: np.ndarray) -> Iterator[tuple[int, tuple[np.ndarray, np.ndarray]]]:
    """Each class's region within its own box, and its centre as a share of each side."""
    for label, box in enumerate(ndimage.find_objects(mask.astype(np.int16) + 1, IGNORE)):
        if box:
            region = mask[box] == label
            profiles = [region.sum(tuple(set(range(mask.ndim)) - {axis})) for axis in range(mask.ndim)]
            centre = [np.average(np.arange(at.start, at.stop), weights=n) for at, n in zip(box, profiles, strict=True)]
            yield label, (region, (np.array(centre) + 0.5) / mask.shape)


def _shape_of(region: np.ndarray, positions: int, axes: list[int]) -> ClassStats:
    area = np.count_nonzero(region)
    crossings = sum(np.count_nonzero(np.diff(region, axis=axis, prepend=False, append=False)) for axis in axes)
    pieces, _ = ndimage.label(region, np.ones((3,) * region.ndim))
    largest = np.bincount(pieces[region]).max()
    # A slanted outline crosses more pixel borders than its length, by 4/π on average.
    return ClassStats(area / positions, 2 * area / (crossings * math.pi / 4), float(largest > 0.98 * area))


def _pooled(shapes: list[ClassStats], masks: int) -> ClassStats:
    shares, thicknesses, in_one_piece = np.transpose(shapes)
    return ClassStats(float(shares.sum() / masks), float(np.median(thicknesses)), float(in_one_piece.mean()))


def _lopsidedness(centres: list[dict[int, np.ndarray]], labels: list[int], axis: int) -> float:
    """A flip would swap a left kidney and a right one, or the sky and the road."""
    places = np.array([[found[label][axis] if label in found else np.nan for label in labels] for found in centres])
    offsets = (places[:, :, None] - places[:, None, :]).reshape(len(places), -1)
    pairs = [known for column in offsets.T if len(known := column[~np.isnan(column)]) >= min(len(places), 8)]
    # The floor keeps an offset of a few pixels from counting, however reliable it is.
    return max((float(abs(pair.mean()) / max(pair.std(), 0.02)) for pair in pairs), default=0.0)


def _hounsfield(source: Source, inputs: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    """Some of the foreground's values in the first CT channel, if there is one."""
    windows = source.windows() if isinstance(source, VolumeFolder) and not source.fake else ()
    for channel, window in enumerate(windows):
        if window:
            values = inputs[..., channel][foreground]
            return np.interp(values[:: 1 + len(values) // 10_000], (-1, 1), window)
    return np.zeros(0)


def described(data: Fingerprint, names: tuple[str, ...]) -> list[str]:
    """Words a fingerprint for the terminal."""
    spacing = f" of {'×'.join(f'{side:.3g}' for side in data.spacing)} mm" if data.rank == 3 else ""
    lines = [f"Measured:   {data.train:,} training examples, at the median {'×'.join(map(str, data.shape))}{spacing}"]
    for label, stats in data.classes.items():
        if stats.thickness > 0:
            lines.append(f"  {names[label]}: {100 * stats.share:.2g}% of all, {stats.thickness:.1f} pixels thick")
    return lines
