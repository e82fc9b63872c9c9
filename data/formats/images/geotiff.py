"""Reads a GeoTIFF's place on the map, and writes masks and probabilities as TIFFs in the same place."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import numpy as np

from kireji.data.formats.images.raster import BadFile, blamed

Tags = tuple[tuple[Any, ...], ...]
"""The tags that hold the grid and the coordinate system, as tifffile writes them."""
_SCALE, _TIEPOINTS, _MATRIX, _RATIONAL_POLYNOMIALS, _GDAL_METADATA = 33550, 33922, 34264, 50844, 42112
_KEYS = (34735, 34736, 34737)
_METRES = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}  # By EPSG's codes for metres, feet and US survey feet.
_OWN_SYSTEM, _GEOGRAPHIC, _WGS_84 = 32767, 2, 4326
_MODEL_TYPE, _RASTER_TYPE, _GEOGRAPHIC_SYSTEM, _PROJECTED_SYSTEM, _LINEAR_UNIT = 1024, 1025, 2048, 3072, 3076
_PIXEL_IS_POINT, _TILE = 2, 256


def tags_of(page: Any) -> Tags:
    placing = (_TIEPOINTS, _MATRIX, _RATIONAL_POLYNOMIALS)
    if not any(code in page.tags for code in placing):
        return ()
    found = (page.tags[code] for code in (_SCALE, *placing, *_KEYS) if code in page.tags)
    return tuple((t.code, t.dtype, t.count, t.value.encode() if isinstance(t.value, str) else t.value) for t in found)


def tags_in(path: Path) -> Tags:
    """Returns a file's tags, or none if it is no GeoTIFF."""
    import tifffile

    if not path.name.lower().endswith((".tif", ".tiff")):
        return ()
    try:
        with blamed(str(path)), tifffile.TiffFile(path) as tiff:
            return tags_of(tiff.pages.first)
    except BadFile:  # Reading the file reports it.
        return ()


def grid_of(tags: Any) -> np.ndarray | None:
    """Returns the `[2, 3]` matrix from a pixel's corner, as column and row, to the map."""
    values = {code: np.ravel(value) for code, _, _, value in tags}
    if _MATRIX in values:
        grid = values[_MATRIX].reshape(4, 4)[:2, [0, 1, 3]]
    elif _SCALE in values and _TIEPOINTS in values:
        (across, down, *_), (column, row, _, x, y, *_) = values[_SCALE], values[_TIEPOINTS]
        grid = np.array([[across, 0, x - column * across], [0, -down, y + row * down]])
    else:
        return None
    shift = -0.5 * (_key(tags, _RASTER_TYPE) == _PIXEL_IS_POINT)
    return grid @ [[1, 0, shift], [0, 1, shift], [0, 0, 1]]


def epsg_of(tags: Any) -> int | None:
    code = _key(tags, _GEOGRAPHIC_SYSTEM if _key(tags, _MODEL_TYPE) == _GEOGRAPHIC else _PROJECTED_SYSTEM)
    return None if code == _OWN_SYSTEM else code


def _key(tags: Any, key: int) -> int | None:
    directory = next((value for code, _, _, value in tags if code == _KEYS[0]), ())
    return next((int(value) for found, _, _, value in np.reshape(directory, (-1, 4))[1:] if found == key), None)


def spacing_of(page: Any) -> tuple[float, ...]:
    """Returns the sides of the central pixel on the ground, in mm, or none if the coordinate system is unknown."""
    tags = tags_of(page)
    if (to_map := grid_of(tags)) is None:
        return ()
    column, row = page.imagewidth / 2, page.imagelength / 2
    points = to_map @ np.array([[column, row, 1], [column, row + 1, 1], [column + 1, row, 1]]).T
    on_map = np.linalg.norm(points[:, 1:] - points[:, :1], axis=0)

    code = _WGS_84 if _key(tags, _MODEL_TYPE) == _GEOGRAPHIC else epsg_of(tags) or _OWN_SYSTEM
    metres = on_map * _METRES.get(_key(tags, _LINEAR_UNIT) or 0, np.nan)
    if system := _system(code):
        crs, to_degrees = system
        longitudes, latitudes = to_degrees.transform(*points)
        ground = np.array(crs.get_geod().inv(longitudes[[0, 0]], latitudes[[0, 0]], longitudes[1:], latitudes[1:])[2])
        nominal = on_map * crs.axis_info[0].unit_conversion_factor
        # A local projection's own metres are what its users expect. Degrees and Web Mercator are far from the ground's.
        metres = nominal if np.allclose(nominal, ground, rtol=0.01, atol=0) else ground
    return tuple((1e3 * metres).tolist()) if (metres > 0).all() else ()


@functools.cache
def _system(code: int) -> tuple[Any, Any] | None:
    """Returns an EPSG coordinate system, and its way to longitude and latitude."""
    import pyproj

    try:
        crs = pyproj.CRS.from_epsg(code)
        return crs, pyproj.Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True)
    except pyproj.exceptions.ProjError:
        return None


def save_mask(mask: np.ndarray, path: Path, tags: Any, palette: np.ndarray | None, valid: np.ndarray | None) -> None:
    """Writes levels, colours or indices into `palette`. GDAL takes what is not `valid` for no data."""
    import tifffile

    colours: dict[str, Any] = {} if palette is None else {"colormap": palette.T.astype(np.uint16) * 257}
    with tifffile.TiffWriter(path) as tiff:
        values = mask if palette is None else mask.astype(np.uint8)
        tiff.write(values, compression="zlib", extratags=tags, metadata=None, **colours)
        if valid is not None:
            tiff.write(valid, compression="zlib", photometric="mask", subfiletype=4, metadata=None)


def save_bands(blocks: Iterator[np.ndarray], height: int, names: Sequence[str], path: Path, tags: Any) -> None:
    """Writes named bands from blocks of rows. All but the last have one height, which is a multiple of 16."""
    import tifffile

    first = next(blocks)
    rows, width, bands = first.shape
    items = (
        # GDAL unescapes these twice.
        f'<Item name="DESCRIPTION" sample="{band}" role="description">{escape(escape(name))}</Item>'
        for band, name in enumerate(names)
    )
    described: Any = (_GDAL_METADATA, "s", 0, f"<GDALMetadata>{''.join(items)}</GDALMetadata>".encode(errors="replace"))
    tiles = (block[:, at : at + _TILE] for block in itertools.chain([first], blocks) for at in range(0, width, _TILE))
    layout: dict[str, Any] = {"shape": (height, width, bands), "dtype": first.dtype, "tile": (rows + -rows % 16, _TILE)}
    tifffile.imwrite(
        path,
        tiles,
        bigtiff=height * first[0].nbytes > 2**31,
        photometric="minisblack",
        planarconfig="contig",
        compression="zlib",
        compressionargs={"level": 1},
        buffersize=2**24,
        extratags=[*tags, described],
        metadata=None,
        **layout,
    )
