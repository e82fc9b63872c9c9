"""Opens the masks of one example: one file, a file for each class, or several parts."""

import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from kireji.data import files
from kireji.data.folders.masks import codes
from kireji.data.folders.masks.finding import MaskKeys
from kireji.data.folders.masks.stats import MaskStats
from kireji.data.folders.naming import FileEntry
from kireji.data.formats import segments
from kireji.data.formats.images import Raster
from kireji.data.formats.images.raster import Segment


def list_beside(mask: Path) -> Path:
    """Returns where LabelMe's export of one image names the values of its mask."""
    return mask.with_name("label_names.txt")


def _each_file(keys: MaskKeys, entry: FileEntry, like: Raster) -> Iterator[Raster]:
    return (_as_stored(keys.file_reader.open_mask(path, like), keys) for path in entry.mask_files)


def class_marks(keys: MaskKeys, entry: FileEntry, like: Raster) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each class file's name and marks. Names that were typed into a file win over one guessed from its path."""
    for name, part in zip(entry.mask_classes, _each_file(keys, entry, like), strict=True):
        typed = [each for each in part.segments or () if not re.fullmatch(r"Segment.?\d+", each.name)]
        if typed and "{class}" not in (keys.masks or ""):
            yield from segments.regions_of(part)
        else:
            yield name, _marks(part)


def opened(keys: MaskKeys, entry: FileEntry, like: Raster) -> Iterator[Raster]:
    """Yields each part of the mask on the grid of `like`. Files that each hold other classes together are one part."""
    if entry.mask and entry.mask_classes:
        regions = ((name, marks > 0) for name, marks in class_marks(keys, entry, like))
        yield segments.flattened(segments.layered(regions, like.shape, entry.mask))
        return
    parts = map(_named_by_list, _each_file(keys, entry, like))
    for part in parts:
        yield from map(segments.flattened, segments.together([part, *parts] if part.segments else [part]))


def measure(
    keys: MaskKeys, stats_of: Callable[[Raster], MaskStats], entry: FileEntry, like: Raster
) -> tuple[list[dict[str, Any]], Raster]:
    """Returns the `MaskStats` of each part, and the first part."""
    parts = opened(keys, entry, like)
    found = [stats_of(first := next(parts))]
    covered = _marks(first) > 0 if entry.masks and not entry.mask_classes else np.zeros((), bool)
    for part in parts:
        region = _marks(part) > 0
        both, either = np.count_nonzero(region & covered), np.count_nonzero(covered := region | covered)
        found.append(replace(stats_of(part), overlap=float(both / (either or 1))))
    return list(map(asdict, found)), first


def _marks(raster: Raster) -> np.ndarray:
    """Returns a mask's ids, or else where it marks anything. Smear between black and white is cut halfway."""
    coded = codes.read(raster)
    found = coded.codes.reshape(raster.shape)
    bright = found[found > codes.WHITE // 2]
    is_white = raster.segments is None and bright.size and (coded.lossy or np.mean(bright == codes.WHITE) > 0.2)
    return found > codes.WHITE // 2 if is_white or found.max() >= codes.COLOUR else found.clip(0)


def _as_stored(raster: Raster, keys: MaskKeys) -> Raster:
    if not raster.inverted or keys.masks_as_shown:
        return raster
    return replace(raster, values=~raster.values if raster.palette is None else raster.values, palette=None)


def _named_by_list(raster: Raster) -> Raster:
    if not raster.path or raster.values.shape[-1] > 1 or not list_beside(raster.path).is_file():
        return raster
    names = [line.strip() for line in files.read_text(list_beside(raster.path)).splitlines() if line.strip()]
    return replace(raster, palette=None, segments=tuple(Segment(name, 0, at) for at, name in enumerate(names) if at))
