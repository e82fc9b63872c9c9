"""Opens the masks of one example: one file, a file for each class, or several parts."""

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


def opened(keys: MaskKeys, entry: FileEntry, like: Raster) -> Iterator[Raster]:
    """Yields each part of the mask on the grid of `like`. The files of several classes together are one part."""
    parts = (_as_stored(keys.file_reader.open_mask(path, like), keys) for path in entry.mask_files)
    if entry.mask and entry.mask_classes:
        regions = zip(entry.mask_classes, map(marked, parts), strict=True)
        yield segments.flattened(segments.layered(regions, like.shape, entry.mask))
    else:
        yield from (segments.flattened(_named_by_list(part)) for part in parts)


def measure(
    keys: MaskKeys, stats_of: Callable[[Raster], MaskStats], entry: FileEntry, like: Raster
) -> tuple[list[dict[str, Any]], Raster]:
    """Returns the `MaskStats` of each part, and the first part."""
    parts = opened(keys, entry, like)
    found = [stats_of(first := next(parts))]
    covered = marked(first) if entry.masks and not entry.mask_classes else None
    for part in parts:
        region = marked(part)
        both, either = np.count_nonzero(region & covered), np.count_nonzero(covered := region | covered)
        found.append(replace(stats_of(part), overlap=float(both / (either or 1))))
    return list(map(asdict, found)), first


def marked(raster: Raster) -> np.ndarray:
    """Returns where a mask marks anything. Between black and white, it is cut halfway."""
    found = codes.read(raster).codes.reshape(raster.shape)
    return found > (codes.WHITE // 2 if found.max() > codes.WHITE // 2 and raster.segments is None else 0)


def _as_stored(raster: Raster, keys: MaskKeys) -> Raster:
    if not raster.inverted or keys.masks_as_shown:
        return raster
    return replace(raster, values=~raster.values if raster.palette is None else raster.values, palette=None)


def _named_by_list(raster: Raster) -> Raster:
    if not raster.path or raster.values.shape[-1] > 1 or not list_beside(raster.path).is_file():
        return raster
    names = [line.strip() for line in files.read_text(list_beside(raster.path)).splitlines() if line.strip()]
    return replace(raster, palette=None, segments=tuple(Segment(name, 0, at) for at, name in enumerate(names) if at))
