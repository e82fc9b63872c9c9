"""Loads a folder whose masks tell objects apart: by ids, by a file or a shape for each, or by gaps between them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data import files, objects, shapes
from kireji.data.examples import IGNORE, Batch
from kireji.data.folders.annotations.drawing import UNKNOWN, Drawing, blamed_on
from kireji.data.folders.masks import codes, named, opening, overlapping, stats
from kireji.data.folders.masks.finding import FoundLayout
from kireji.data.folders.masks.legend import Legend, Masks
from kireji.data.folders.masks.meanings import MaskClasses
from kireji.data.folders.masks.source import MaskFolder
from kireji.data.folders.naming import FileEntry
from kireji.data.formats.images import Raster
from kireji.data.formats.segments import OVER
from kireji.data.source import Splits

_CLASSES = ("background", "object")
_REUSED = 2
"""Values that cover more pieces than this, on average, are not ids."""


@dataclass(frozen=True)
class ObjectFolder(MaskFolder, kind="object_folder"):
    """Reads your own images or volumes with a mask of objects, in any layout of `MaskFolder`.

    Example:
        >>> kireji.ObjectFolder(dir="cells", test_fraction=0.2)
    """

    tiles: bool | None = True
    ids: bool | None = None
    """Whether each value of a mask is an object. If not, values are classes, and each connected piece is an object."""

    target: ClassVar = objects.Objects()
    windowed: ClassVar = True
    class_values: ClassVar = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tiles is False:
            raise UserError("Objects are always predicted in tiles. --data.scale resizes the images.")

    def default_classes(self) -> tuple[str, ...]:
        return self.classes or _CLASSES

    def in_own_values(self, prediction: np.ndarray) -> np.ndarray:
        """Returns the ids, in 16 bits if they fit."""
        ids = np.empty(prediction.shape, np.uint16 if prediction.max() >> 8 < 2**16 - 1 else np.uint32)
        return np.right_shift(prediction, 8, out=ids, casting="unsafe")

    def list_inputs(self, given: Path, skip: tuple[str, ...] = ()) -> Iterator[tuple[Path, Path]]:
        found = super().list_inputs(given, skip)
        return ((path, name.with_suffix(".tif") if self.pixels else name) for path, name in found)

    def mask_stats(self, mask: Raster) -> stats.MaskStats:
        mask = _with_small_ids(mask)
        return replace(stats.measure(mask), pieces=int(_pieces(_values(mask)).max()))

    def keys_of(self, meaning: MaskClasses) -> dict[str, object]:
        return super().keys_of(meaning) | {"ids": meaning.by_id}

    def meaning(self, found: FoundLayout, masks: Masks) -> MaskClasses:
        if found.drawings or not self._are_ids(found, masks):
            meaning = super().meaning(found, masks)
            if meaning.background:
                raise UserError("For objects, the background must be the first of --data.classes.")
            if masks and not any(entry.masks and not entry.mask_classes for entry in found.pairing.entries):
                log.info("Objects:    each connected piece of a class is one; --data.ids=true makes each value one")
            return replace(meaning, regions=())
        if len(self.classes) not in (0, 2):
            raise UserError(
                "Masks of ids give no classes, so --data.classes names only the background and the objects."
            )
        held = {code for each in masks.values() for code in each.indices or each.codes}
        tops = {each.top for each in masks.values()} | {each.nodata or 0 for each in masks.values()}
        # A type's highest value far above all the ids marks an area that nobody labelled.
        voids = (
            {top for top in tops & held if 1 < max(held - {top}, default=0) < top / 2} if self.ids is None else set()
        )
        ignored = (*(codes.parse(value, "ignore_values") for value in self.ignore_values), *sorted(voids))
        log.info("Objects:    %s, each with a value of its own", f"{sum(m.distinct - 1 for m in masks.values()):,}")
        spelled = tuple(dict.fromkeys(map(codes.spell, ignored)))
        meaning = MaskClasses(self.classes or _CLASSES, (), spelled, Legend(ignored=ignored), by_id=True)
        return replace(meaning, reuses_ids=_pieces_by_value(masks) > _REUSED)

    def _are_ids(self, found: FoundLayout, masks: Masks) -> bool:
        """Tells ids from classes, whose values each cover many pieces."""
        has_classes = self.mask_values or len(self.classes) > 2 or found.label_maps(is_settled=False)
        if self.ids is not None or has_classes or any(entry.mask_classes for entry in found.pairing.entries):
            return bool(self.ids)
        pieces = _pieces_by_value(masks)
        is_binary = all(m.distinct <= 2 or m.lossy for m in masks.values()) or stats.two_levels(masks.values(), ())
        if is_binary or self.nonzero_is_foreground or pieces > _REUSED and any(m.names for m in masks.values()):
            return False
        if pieces > _REUSED:
            raise UserError(
                f"Each value of a mask covers {pieces:.0f} separate pieces on average. If the values are "
                "classes, add --data.ids=false. If they only tell touching objects apart, add --data.ids=true."
            )
        return True

    def painted(self, drawing: Drawing, shape: tuple[int, ...], meaning: MaskClasses) -> np.ndarray:
        mask, ids, classes = np.zeros(shape, np.int32), dict[object, int](), meaning.labels | {UNKNOWN: IGNORE}
        with blamed_on(drawing.file, f"the shapes of {drawing.image} cannot be drawn"):
            for at, each in sorted(enumerate(drawing.shapes), key=lambda pair: not pair[1].is_crowd):
                if (label := IGNORE if each.is_crowd else classes.get(each.label)) is not None:
                    number = ids.setdefault(at if each.group is None else (each.label, each.group), len(ids) + 1)
                    mask[each.region.pixels(*shape)] = label if label in (0, IGNORE) else number << 8 | label
        return mask

    def joined(self, entry: FileEntry, like: Raster, meaning: MaskClasses) -> np.ndarray:
        mask, count = np.zeros(like.shape, np.int32), 0
        for classes, ids in self._parts(entry, like, meaning):
            mask = np.where(classes, np.where(ids, ids + count, 0) << 8 | classes, mask).astype(np.int32)
            count += int(ids.max())
        return mask

    def _parts(self, entry: FileEntry, like: Raster, meaning: MaskClasses) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the classes and the ids that each of an example's files gives."""
        if entry.mask_classes and not meaning.by_id:
            for name, marks in opening.class_marks(self, entry, like):
                label = overlapping.class_of(files.folded(name).split(OVER), meaning)
                yield (marks > 0) * label, _pieces(marks) * (label not in (0, IGNORE))
            return
        for part in map(_with_small_ids, opening.opened(self, entry, like)):
            if meaning.by_id:
                values = _values(part)
                is_ignored = (values < 0) | np.isin(values, meaning.legend.ignored)
                ids = np.where(is_ignored, 0, values)
                classes = np.where(is_ignored, np.uint8(IGNORE), values != 0)
                yield classes, _pieces(ids) if meaning.reuses_ids else _numbered(ids)
            else:
                classes = named.read(part, meaning)
                found = np.where(classes == IGNORE, 0, classes)
                yield classes, found.astype(np.int32) if entry.masks else _pieces(found)

    def for_training(self, mask: np.ndarray) -> np.ndarray:
        return objects.with_depths(mask, tuple(np.broadcast_to(self.spacing, 3)) if self.spacing else ())

    def generate(self) -> Splits:
        classes = self.default_classes()

        def make(rng: np.random.Generator, _: int, step: np.random.Generator | None) -> Batch:
            pixels, mask = shapes.balls(rng, self.size, self.channels, len(classes))
            return {"inputs": self.file_reader.imitate(pixels), "targets": self.for_training(mask) if step else mask}

        return Splits(*shapes.in_splits(make, {"train": 256, "valid": 8, "test": 8}), classes)


def _values(mask: Raster) -> np.ndarray:
    """Returns what tells a mask's positions apart, with 0 for the background. Colours count, or their indices."""
    coded = codes.read(mask)
    values = coded.codes if coded.indices is None else coded.indices
    if coded.codes[values == 0].all() and np.count_nonzero(coded.codes) < np.count_nonzero(values):
        values = coded.codes  # An optimiser has moved black from the start of the palette.
    return values.reshape(mask.shape)


def _with_small_ids(mask: Raster) -> Raster:
    """Numbers ids anew that are too large for a code. The type's highest value stays."""
    values = mask.values
    if values.dtype.kind not in "iu" or values.dtype.itemsize < 4:
        return mask
    is_large = (values >= codes.COLOUR // 2) & (values < np.iinfo(values.dtype).max)
    values = values.copy()
    values[is_large] = codes.COLOUR // 2 + np.unique(values[is_large], return_inverse=True)[1]
    return replace(mask, values=values)


def _pieces(values: np.ndarray) -> np.ndarray:
    from skimage.measure import label

    return label(values).astype(np.int32)


def _numbered(values: np.ndarray) -> np.ndarray:
    inside, ids = values != 0, np.zeros(values.shape, np.int32)
    ids[inside] = 1 + np.unique(values[inside], return_inverse=True)[1]
    return ids


def _pieces_by_value(masks: Masks) -> float:
    """Returns how many separate pieces a value of a mask covers on average."""
    return sum(m.pieces for m in masks.values()) / max(sum(m.distinct - (0 in m.codes) for m in masks.values()), 1)
