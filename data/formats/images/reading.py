"""Reads an image file by its content: as its own values, or as pixels."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from kireji.data.formats.images import dicom, intensity, pillow, tiff
from kireji.data.formats.images.raster import BadFile, File, Raster, blamed, name_of, turned

SUFFIXES = (
    ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".jp2", ".j2k", ".jxl", ".ppm",
    ".pgm", ".pbm", ".tga", ".dcm", ".dicom",
)  # fmt: skip
_HEAD = 132  # Bytes, which reach past DICOM's preamble.
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL ")


def read_raster(file: File, upright: bool = True, name: str = "") -> Raster:
    """Reads the file's own values, of any type and number of bands, with its palette and its no-data value.

    `upright` applies its EXIF orientation. Any file that cannot be read raises a `BadFile` that names it.
    """
    name = name or name_of(file)
    head = _head(file, name)
    if dicom.has_magic(head) and not isinstance(file, bytes):
        raster = dicom.read(Path(file))
    elif head.startswith(tiff.SIGNATURES):
        raster = tiff.read(file, name)
    elif head.startswith(_JPEG_XL):
        with blamed(name):
            raster = _by_imagecodecs(file, "jpegxl")
    else:
        with pillow.first_frame(file, name) as image:
            # Pillow keeps only the high byte of deep colours, and stretches 12 bits of JPEG 2000 to 16.
            raster = _by_imagecodecs(file, "jpeg2k") if image.format == "JPEG2000" else pillow.to_raster(image)
            if _is_deep_png(head) and raster.values.dtype == np.uint8:
                raster = replace(_by_imagecodecs(file, "png"), orientation=raster.orientation)
    if not upright:
        return raster
    spacing = raster.spacing[::-1] if raster.orientation > 4 else raster.spacing
    return replace(raster, values=turned(raster.values, raster.orientation), spacing=spacing)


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


def _by_imagecodecs(file: File, codec: str) -> Raster:
    import imagecodecs

    logging.getLogger("imagecodecs").disabled = True  # It logs damage without the file's name, and then raises.
    values = getattr(imagecodecs, f"{codec}_decode")(file if isinstance(file, bytes) else Path(file).read_bytes())
    bands = np.atleast_3d(values).shape[-1]
    return Raster(np.atleast_3d(values), codec.upper(), rgb=bands in (3, 4), alpha=bands in (2, 4))
