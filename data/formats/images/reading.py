"""Reads an image file by its content: as its own values, or as pixels."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from kireji.data.formats.images import intensity, pillow, tiff
from kireji.data.formats.images.raster import BadFile, File, Raster, blamed, name_of, turned

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif")
_HEAD = 26  # Bytes, which reach to a PNG's bit depth and colour type.


def read_raster(file: File, upright: bool = True, name: str = "") -> Raster:
    """Reads the file's own values, of any type and number of bands, with its palette and its no-data value.

    `upright` applies its EXIF orientation. Any file that cannot be read raises a `BadFile` that names it.
    """
    name = name or name_of(file)
    head = _head(file, name)
    if head.startswith(tiff.SIGNATURES):
        raster = tiff.read(file, name)
    else:
        with pillow.first_frame(file, name) as image:
            raster = pillow.to_raster(image)
            if _is_deep_png(head) and raster.values.dtype == np.uint8:
                raster = _with_both_bytes(raster, file)
    return replace(raster, values=turned(raster.values, raster.orientation)) if upright else raster


def read_image(file: File, channels: int = 3, white: float | None = None) -> np.ndarray:
    """Reads a file as `as_viewed` gives it."""
    return as_viewed(read_raster(file).shown(), channels, white, name_of(file))


def as_viewed(raster: Raster, channels: int, white: float | None, name: str) -> np.ndarray:
    """Returns `[height, width, channels]` in uint8, as a viewer shows a raster without a palette.

    A deep image is scaled by `white`, or else by the depth that its own values need.
    """
    layout = raster.layout
    if channels > 3 and channels in (layout.bands, layout.with_alpha):
        kept = channels
    elif layout.is_picture or layout.bands == channels:
        kept = min(layout.bands, 3)
    else:
        raise BadFile(f"{name}: it has {layout.bands} bands, but --data.channels is {channels}")
    raster = raster.only(list(range(kept)))
    pixels = intensity.by_own_depth(raster.values, white, raster.missing) if raster.deep else raster.values
    return intensity.with_channels(pixels, channels)


def to_array(image: Image.Image, channels: int, white: float | None = None) -> np.ndarray:
    """Does `read_image` for an image that Pillow has opened."""
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(intensity.by_own_depth(np.asarray(image), white))
    return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))


def _head(file: File, name: str) -> bytes:
    if isinstance(file, bytes):
        return file[:_HEAD]
    with blamed(name), open(file, "rb") as stream:
        return stream.read(_HEAD)


def _is_deep_png(head: bytes) -> bool:
    return head.startswith(b"\x89PNG") and head[24:25] == b"\x10"


def _with_both_bytes(raster: Raster, file: File) -> Raster:
    """Decodes a 16-bit PNG with colour or alpha again, since Pillow keeps only its high bytes."""
    import imagecodecs

    logging.getLogger("imagecodecs").disabled = True  # It logs damage without the file's name, and then raises.
    values = imagecodecs.png_decode(file if isinstance(file, bytes) else Path(file).read_bytes())
    bands = values.shape[-1]
    return replace(raster, values=values, rgb=bands > 2, alpha=bands in (2, 4))
