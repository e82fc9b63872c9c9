"""Image files, whatever their name says: from bytes to values, from values to pixels, and masks back to files."""

from kireji.data.formats.images.palette import PALETTE, overlay, save_mask
from kireji.data.formats.images.pillow import opened
from kireji.data.formats.images.raster import MAX_PIXELS, BadFile, BandLayout, Raster
from kireji.data.formats.images.reading import SUFFIXES, as_viewed, read_image, read_raster, to_array
from kireji.data.formats.resample import centre_box, resize, resize_mask

__all__ = [
    "MAX_PIXELS", "PALETTE", "SUFFIXES", "BadFile", "BandLayout", "Raster", "as_viewed", "centre_box",
    "opened", "overlay", "read_image", "read_raster", "resize", "resize_mask", "save_mask", "to_array",
]  # fmt: skip
