"""Reads JPEG, PNG and the other formats of pictures, through Pillow."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageOps

from kireji.data.formats.images.raster import (
    MAX_PIXELS,
    BadFile,
    File,
    Raster,
    blamed,
    name_of,
    several_pages,
    too_large,
)

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "JPEG2000", "PPM", "TGA")
_COLOUR_SPACES = ("CMYK", "YCbCr", "LAB")


@contextlib.contextmanager
def first_frame(file: File, name: str) -> Iterator[Image.Image]:
    """Opens the file's first frame, undecoded. Whatever goes wrong inside the block is blamed on the file."""
    warnings.filterwarnings("ignore", module="PIL")
    with blamed(name):
        try:
            image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=_FORMATS)
        except Image.DecompressionBombError as error:
            raise too_large(name) from error
        except Image.UnidentifiedImageError as error:
            raise BadFile(f"{name}: it is not a JPEG, PNG, TIFF or other image that is read") from error
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large(name)
            yield image


@contextlib.contextmanager
def opened(file: File, name: str = "", upright: bool = True) -> Iterator[Image.Image]:
    """Opens the file with Pillow, which may see less than a TIFF holds. `read_raster` gives all of it."""
    name = name or name_of(file)
    with first_frame(file, name) as image:
        if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
            raise several_pages(name)
        if upright:
            ImageOps.exif_transpose(image, in_place=True)
        yield image


def orientation_of(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def to_raster(image: Image.Image) -> Raster:
    """Returns a Pillow image's values, as they are stored."""
    form, orientation = image.format or "", orientation_of(image)
    if image.mode in _COLOUR_SPACES:
        image = image.convert("RGB")
    values = np.atleast_3d(np.asarray(image))
    if image.mode == "1":
        values = values.view(np.uint8) > 0  # Pillow's True is the byte 255, which NumPy does not expect.
    bands = image.getbands()
    palette = _palette(image) if bands[0] == "P" else None
    return Raster(
        values.astype(values.dtype.newbyteorder("="), copy=False),
        "JPEG" if form == "MPO" else form,
        rgb=bands[0] == "R",
        alpha=bands[-1] == "A",
        palette=palette,
        inverted=palette is not None and is_inverting(palette),
        orientation=orientation,
    )


def _palette(image: Image.Image) -> np.ndarray:
    image.apply_transparency()
    mode = "RGBA" if image.palette and image.palette.mode == "RGBA" else "RGB"
    colours = np.array(image.getpalette(mode) or (), np.uint8).reshape(-1, len(mode))
    return np.pad(colours, [(0, 256 - len(colours)), (0, 0)])


def is_inverting(palette: np.ndarray) -> bool:
    """Tells whether a palette runs through every grey from white to black, as ImageJ's inverting table does."""
    return len(palette) == 256 and bool((np.arange(255, -1, -1) == palette[:, :3].T).all())
