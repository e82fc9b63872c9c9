"""TIFF, through tifffile: any sample type, byte order, compression, layout and number of bands."""

import io
import logging
import math
from dataclasses import replace
from typing import Any

import numpy as np

from data.formats.images import pillow
from data.formats.images.raster import MAX_PIXELS, BadFile, File, Raster, blamed, several_pages, too_large, turned

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MAX_VALUES = 16 * MAX_PIXELS
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6  # Values of PhotometricInterpretation.
_JPEG = 7  # A value of Compression.
_ALPHAS = (1, 2)  # Values of ExtraSamples.
_ORIENTATION, _GDAL_NODATA = 274, 42113


def read(file: File, name: str) -> Raster:
    """The file's one image at full resolution, as it is stored. Overviews and thumbnails are passed over."""
    import tifffile

    logging.getLogger("tifffile").disabled = True  # It logs damage line by line, without the file's name.
    with blamed(name), tifffile.TiffFile(io.BytesIO(file) if isinstance(file, bytes) else file) as tiff:
        series = _only_image(tiff, name)
        page = series.keyframe
        rows, columns = _space(series, name)
        if series.shape[rows] * series.shape[columns] > MAX_PIXELS or math.prod(series.shape) > _MAX_VALUES:
            raise too_large(name)
        _check_whole(series, tiff.filehandle.size, name)
        orientation = page.tags.valueof(_ORIENTATION, 1)
        orientation = int(orientation) if orientation in range(1, 9) else 1
        decodes_to_rgb = page.photometric == _RGB or (page.photometric, page.compression) == (_YCBCR, _JPEG)
        if not (decodes_to_rgb or page.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK, _PALETTE)):
            return _converted(file, name, orientation)

        values = np.moveaxis(series.asarray(maxworkers=1), (rows, columns), (0, 1))
        values = _levels(values.reshape(*values.shape[:2], -1), page)
        return Raster(
            values,
            "TIFF",
            rgb=decodes_to_rgb and page.imagewidth == values.shape[1],
            alpha=bool(page.extrasamples) and page.extrasamples[-1] in _ALPHAS,
            palette=_palette(page) if page.photometric == _PALETTE else None,
            nodata=_nodata(page, values.dtype),
            orientation=orientation,
        )


def _only_image(tiff: Any, name: str) -> Any:
    if not tiff.series or not math.prod(tiff.series[0].shape):
        raise BadFile(f"{name}: it is a TIFF with no image in it; it may have been cut short")
    first, *others = tiff.series
    further = [page for page in (series.keyframe for series in others) if not page.is_subifd]
    if any(not (page.is_reduced or page.is_mask) for page in further):
        raise several_pages(name)
    return first


def _space(series: Any, name: str) -> tuple[int, int]:
    """The axes of the rows and the columns. Any other axis must count bands, not slices or moments."""
    axes, shape = series.axes, series.shape
    others = [axis for axis, size in zip(axes, shape, strict=True) if axis not in "YXSC" and size > 1]
    if not others:
        return axes.index("Y"), axes.index("X")
    if series.kind == "shaped" and axes == "QYX":  # A bare array from `tifffile.imwrite`: its short end is the bands.
        return (0, 1) if shape[2] < shape[0] else (1, 2)
    raise several_pages(name)


def _check_whole(series: Any, file_size: int, name: str) -> None:
    """Some decoders fill in what a file that was cut short lacks, without a word."""
    for page in series.pages:
        parts = zip(page.dataoffsets, page.databytecounts, strict=False) if page else ()
        if page is None or any(offset + size > file_size for offset, size in parts):
            raise BadFile(f"{name}: it cannot be read (part of its image is missing; it may have been cut short)")


def _levels(values: np.ndarray, page: Any) -> np.ndarray:
    """Values that grow with brightness. Those of 2 or 4 bits are spread over a byte."""
    if values.dtype.kind == "c":
        return np.abs(values)
    if page.photometric == _PALETTE:
        return values.view(np.uint8) if values.dtype == np.bool_ else values
    if values.dtype == np.bool_:
        return ~values if page.photometric == _MIN_IS_WHITE else values
    if values.dtype.kind != "u" or not isinstance(page.bitspersample, int):
        return values
    top = 2**page.bitspersample - 1
    if page.photometric == _MIN_IS_WHITE:
        values = top - values
    return values * (255 // top) if top < 255 else values


def _palette(page: Any) -> np.ndarray:
    colours = page.colormap.T
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)  # Some writers store bytes.


def _nodata(page: Any, dtype: np.dtype) -> float | None:
    if (text := page.tags.valueof(_GDAL_NODATA)) is None:
        return None
    value = float(str(text).replace(",", "."))
    if dtype.kind == "f" and math.isfinite(value):  # The text may have more digits than a sample, or fewer.
        limit = float(np.finfo(dtype).max)
        return math.copysign(limit, value) if abs(value) > limit * 0.99999 else float(dtype.type(value))
    return value


def _converted(file: File, name: str, orientation: int) -> Raster:
    """CMYK, Lab and the like, which tifffile leaves as they are and Pillow turns into RGB."""
    with pillow.first_frame(file, name) as image:
        image.load()  # This turns a TIFF upright, which has to be undone.
        raster = pillow.to_raster(image)
    back = {6: 8, 8: 6}.get(orientation, orientation)
    return replace(raster, values=turned(raster.values, back), orientation=orientation)
