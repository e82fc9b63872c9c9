"""Packs named regions into a raster's bands, and flattens those into one mask."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from kireji.data.formats.images import BadFile, Raster
from kireji.data.formats.images.raster import Segment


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


def flattened(raster: Raster, is_drawn: Callable[[str], bool] = lambda name: True) -> Raster:
    """Returns a mask with one band. Where segments overlap the smaller wins, as a tumour does over its organ."""
    if raster.segments is None:
        return raster
    bands = raster.values.shape[-1]
    if lost := [segment.name for segment in raster.segments if not 0 <= segment.band < bands]:
        raise BadFile(f"{raster.path}: its header puts {lost[0]} into a layer that the file does not have")
    if bands == 1:
        return raster
    are_distinct = len({segment.value for segment in raster.segments}) == len(raster.segments)
    values = {segment: segment.value if are_distinct else at for at, segment in enumerate(raster.segments, 1)}

    def region(segment: Segment) -> np.ndarray:
        return raster.values[..., segment.band] == segment.value

    mask = np.zeros((*raster.shape, 1), np.min_scalar_type(max(values.values(), default=0)))
    for segment in sorted((s for s in values if is_drawn(s.name)), key=lambda s: -np.count_nonzero(region(s))):
        mask[region(segment)] = values[segment]
    return replace(raster, values=mask, segments=tuple(Segment(s.name, 0, value) for s, value in values.items()))
