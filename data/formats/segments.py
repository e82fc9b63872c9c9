"""Packs named regions into a raster's bands, and flattens those into one mask."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kireji.data.formats.images import BadFile, Raster
from kireji.data.formats.images.raster import Segment

OVER = "\0"
"""Parts the names of segments that overlap."""
_WHITE = 255
"""Values up to this one may have a meaning already, so those of overlaps start above it."""


def layered(regions: Iterable[tuple[str, np.ndarray]], shape: tuple[int, ...], path: Path) -> Raster:
    """Numbers the regions from 1, and puts each into the first band where it overlaps no other."""
    bands, segments = [np.zeros(shape, np.uint16)], []
    for value, (name, region) in enumerate(regions, 1):
        band = next((at for at, values in enumerate(bands) if not values[region].any()), len(bands))
        if band == len(bands):
            bands.append(np.zeros(shape, np.uint16))
        bands[band][region] = value
        segments.append(Segment(name.strip(), band, value))
    return Raster(np.stack(bands, -1), segments=tuple(segments), path=path)


def regions_of(raster: Raster) -> Iterator[tuple[str, np.ndarray]]:
    flat = flattened(raster)
    return ((name, flat.values[..., 0] == value) for name, _, value in flat.segments or ())


def together(rasters: Sequence[Raster]) -> Sequence[Raster]:
    """Layers several files into one, if each names segments that no other has."""
    names = [{segment.name.casefold() for segment in raster.segments or ()} for raster in rasters]
    if len(rasters) == 1 or not all(names) or sum(map(len, names)) > len(set().union(*names)):
        return rasters
    regions = (region for raster in rasters for region in regions_of(raster))
    return [layered(regions, rasters[0].shape, rasters[0].path or Path())]


def flattened(raster: Raster) -> Raster:
    """Returns a mask with one band. Each overlap gets a value, named after its segments from the smallest up."""
    if raster.segments is None:
        return raster
    bands = raster.values.shape[-1]
    if lost := [segment.name for segment in raster.segments if not 0 <= segment.band < bands]:
        raise BadFile(f"{raster.path}: its header puts {lost[0]} into a layer that the file does not have")
    if bands == 1:
        return raster
    are_distinct = len({segment.value for segment in raster.segments}) == len(raster.segments)
    values = {segment: segment.value if are_distinct else at for at, segment in enumerate(raster.segments, 1)}
    names, mask = {value: segment.name for segment, value in values.items()}, np.zeros((*raster.shape, 1), np.uint16)

    def region(segment: Segment) -> np.ndarray:
        return raster.values[..., segment.band] == segment.value

    for segment in sorted(values, key=lambda segment: -np.count_nonzero(region(segment))):
        below, table = mask[inside := region(segment)], np.full(2**16, values[segment], np.uint16)
        for value in np.unique(below[below > 0]).tolist():
            table[value] = new = max(*names, _WHITE) + 1
            names[new] = segment.name + OVER + names[value]
        mask[inside] = table[below]
    return replace(raster, values=mask, segments=tuple(Segment(name, 0, value) for value, name in names.items()))
