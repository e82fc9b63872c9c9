"""TIFF, through tifffile: any sample type, byte order, compression, layout and number of bands."""

import io
import logging
import math
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from kireji.data.formats.images import geotiff, pillow
from kireji.data.formats.images.raster import (
    MAX_PIXELS,
    BadFile,
    File,
    Raster,
    blamed,
    millimetres_in,
    several_pages,
    too_large,
    turned,
)

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MAX_VALUES = 16 * MAX_PIXELS
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6  # Values of PhotometricInterpretation.
_JPEG = 7  # A value of Compression.
_PREMULTIPLIED, _ALPHA = 1, 2  # Values of ExtraSamples.
_ORIENTATION, _GDAL_NODATA = 274, 42113
_SAMPLE_TAGS = {258, 320, 338, 339, _GDAL_NODATA}  # BitsPerSample, ColorMap, ExtraSamples and SampleFormat.


def read(file: File, name: str) -> Raster:
    """Reads the file's one image at full resolution, as it is stored. Overviews and thumbnails are passed over."""
    import tifffile

    logging.getLogger("tifffile").disabled = True  # It logs damage line by line, without the file's name.
    with blamed(name), tifffile.TiffFile(io.BytesIO(file) if isinstance(file, bytes) else file) as tiff:
        series = _only_image(tiff, name)
        page = series.keyframe
        rows, columns = _space(series, name)
        if series.shape[rows] * series.shape[columns] > MAX_PIXELS or math.prod(series.shape) > _MAX_VALUES:
            raise too_large(name)
        check_whole(series, tiff, name)
        orientation = page.tags.valueof(_ORIENTATION, 1)
        orientation = int(orientation) if orientation in range(1, 9) else 1
        on_map, sides = geotiff.tags_of(page), calibration(tiff)
        spacing = geotiff.spacing_of(page) if on_map else (sides["Y"], sides["X"]) if {*"XY"} <= sides.keys() else ()
        placed: dict[str, Any] = {"spacing": spacing, "georeferenced": bool(on_map), "header": on_map}
        if _needs_converting(page):
            return replace(_converted(file, name, orientation), **placed)

        values = np.moveaxis(series.asarray(maxworkers=1), (rows, columns), (0, 1))
        values = _levels(values.reshape(*values.shape[:2], -1), page)
        palette = _palette(page) if page.photometric == _PALETTE else None
        is_inverted = tiff.is_imagej and page.photometric == _MIN_IS_WHITE and values.dtype.kind == "u"
        return Raster(
            values,
            "TIFF",
            rgb=page.photometric in (_RGB, _YCBCR) and values.shape[-1] >= 3,
            alpha=values.shape[-1] > 1 and tuple(page.extrasamples[-1:]) in ((_PREMULTIPLIED,), (_ALPHA,)),
            palette=palette,
            inverted=is_inverted or palette is not None and pillow.is_inverting(palette),
            nodata=_nodata(page, values.dtype),
            orientation=orientation,
            **placed,
        )


def check_whole(series: Any, tiff: Any, name: str) -> None:
    if _lacks_data(series, tiff) or _lacks_tags(series.keyframe, tiff):
        raise BadFile(f"{name}: it cannot be read (part of it is missing; it may have been cut short)")


def calibration(tiff: Any) -> dict[str, float]:
    """Returns the step in mm along each of X, Y and Z that an OME or ImageJ file gives. Dots per inch mean nothing."""
    steps: dict[str, tuple[float, str]] = {}
    if tiff.is_ome and (pixels := ElementTree.fromstring(tiff.ome_metadata).find(".//{*}Pixels")) is not None:
        steps = {a: (float(pixels.get(f"PhysicalSize{a}", 0)), pixels.get(f"PhysicalSize{a}Unit", "µm")) for a in "XYZ"}
    elif tiff.is_imagej and (unit := str((about := tiff.imagej_metadata).get("unit", ""))):
        across, down = (1 / (pixels_a_unit or math.inf) for pixels_a_unit in tiff.pages.first.resolution)
        sides = {"X": across, "Y": down, "Z": abs(float(about.get("spacing", 1)))}
        steps = {axis: (side, str(about.get(f"{axis.lower()}unit", unit))) for axis, side in sides.items()}
    return {axis: side * mm for axis, (side, unit) in steps.items() if side > 0 and (mm := millimetres_in(unit))}


def _only_image(tiff: Any, name: str) -> Any:
    if not tiff.series or not math.prod(tiff.series[0].shape):
        raise BadFile(f"{name}: it is a TIFF with no image in it; it may have been cut short")
    levels = [level for series in tiff.series for level in series.levels]
    full = [level for level in levels if not _is_extra(level.keyframe)]
    if len(full) > 1:
        raise several_pages(name)
    return (full or levels)[0]


def _is_extra(page: Any) -> bool:
    """Tells whether the file marks the page as an overview, a thumbnail or a transparency mask."""
    return bool(page.is_reduced or page.is_mask or page.is_subifd)


def _space(series: Any, name: str) -> tuple[int, int]:
    """Returns the axes of the rows and the columns. Any other axis must count bands, not slices or moments."""
    axes, shape = series.axes, series.shape
    others = [axis for axis, size in zip(axes, shape, strict=True) if axis not in "YXSC" and size > 1]
    if not others:
        return axes.index("Y"), axes.index("X")
    if series.kind == "shaped" and axes == "QYX":  # A bare array from `tifffile.imwrite`: its short end is the bands.
        return (0, 1) if shape[2] < shape[0] else (1, 2)
    raise several_pages(name)


def _lacks_data(series: Any, tiff: Any) -> bool:
    """Tells whether the file is cut short. Some decoders silently make up what lies past its end."""
    if any(page is None for page in series.pages):
        return True
    parts = (part for page in series.pages for part in zip(page.dataoffsets, page.databytecounts, strict=False))
    return any(offset + size > tiff.filehandle.size for offset, size in parts)


def _lacks_tags(page: Any, tiff: Any) -> bool:
    """Tells whether tifffile passed over a damaged tag that says what the samples mean. It would use a default."""
    form, stream = tiff.tiff, tiff.filehandle
    stream.seek(page.offset)
    (count,) = struct.unpack(form.tagnoformat, stream.read(form.tagnosize))
    listed = {struct.unpack_from(f"{tiff.byteorder}H", stream.read(form.tagsize))[0] for _ in range(count)}
    return any(code not in page.tags for code in listed & _SAMPLE_TAGS)


def _levels(values: np.ndarray, page: Any) -> np.ndarray:
    """Returns values that grow with brightness. Those of 2 or 4 bits are spread over a byte."""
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


def _needs_converting(page: Any) -> bool:
    """Tells whether Pillow must make RGB of it, as of CMYK, Lab and colours multiplied by alpha."""
    if page.photometric == _RGB:
        return page.bitspersample == 8 and tuple(page.extrasamples) == (_PREMULTIPLIED,)
    if page.photometric == _YCBCR:
        return bool(page.compression != _JPEG)
    return page.photometric not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _PALETTE)


def _converted(file: File, name: str, orientation: int) -> Raster:
    content = file if isinstance(file, bytes) else Path(file).read_bytes()  # Pillow misreads turned files by path.
    with pillow.first_frame(content, name) as image:
        image.load()  # This turns a TIFF upright, which has to be undone.
        raster = pillow.to_raster(image)
    back = {6: 8, 8: 6}.get(orientation, orientation)
    return replace(raster, values=turned(raster.values, back), orientation=orientation)
