"""Pixels as the first release read them, for its runs: what Pillow sees, with each image on its own scale."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from kireji.data.formats.images import intensity
from kireji.data.formats.images.pillow import opened
from kireji.data.formats.images.reading import read_raster, to_array


def read_image(file: Path, channels: int, white: float | None) -> np.ndarray:
    with opened(file, upright=False) as image:
        if not _is_deep_colour(image):
            ImageOps.exif_transpose(image, in_place=True)
            return to_array(image, channels, white)
        planar = image.format == "TIFF" and image.getexif().get(ExifTags.Base.PlanarConfiguration) == 2
    deep = read_raster(file).values[..., :3]
    if planar:  # It was given the high byte twice.
        deep = (deep >> 8) * 257
    return to_array(Image.fromarray(intensity.by_own_depth(deep, white)), channels)


def _is_deep_colour(image: Image.Image) -> bool:
    """Whether Pillow is about to decode 16-bit RGB or RGBA."""
    modes = [tile.args[0] if isinstance(tile.args, tuple) else tile.args for tile in getattr(image, "tile", ())]
    return any(str(mode).startswith(("RGB;16", "RGBA;16")) for mode in modes)
