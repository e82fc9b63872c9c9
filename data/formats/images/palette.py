"""The colours of classes, in overlays and in the masks that are written."""

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from kireji.data.formats.images.intensity import viewable
from kireji.data.formats.images.pillow import opened
from kireji.data.formats.images.raster import BadFile

# Okabe and Ito's colours, which stay apart for colour-blind readers, then golden-ratio hues.
_FIRST = ["000000", "e69f00", "56b4e9", "009e73", "f0e442", "0072b2", "d55e00", "cc79a7"]
PALETTE = np.array(
    [list(bytes.fromhex(colour)) for colour in _FIRST]
    + [[round(255 * c) for c in colorsys.hsv_to_rgb(i * 0.618034 % 1, 0.8, 0.95)] for i in range(247)]
    + [[255, 255, 255]],
    np.uint8,
)
_SOFTWARE = "Kireji"


def overlay(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Tints `image` with each class's colour."""
    return viewable(image) // 2 + PALETTE[mask] // 2


def is_saved_mask(path: Path) -> bool:
    try:
        with opened(path) as image:
            return image.info.get("Software") == _SOFTWARE or bytes(image.getpalette() or ()) == PALETTE.tobytes()
    except BadFile:
        return False


def save_mask(mask: np.ndarray, path: Path, palette: bool = True) -> None:
    """Writes a PNG of class numbers with a palette, or else of the levels or the RGB colours that `mask` holds."""
    png = Image.fromarray(mask.astype(np.uint8) if palette else mask)
    if palette:
        png.putpalette(PALETTE.tobytes())
    info = PngImagePlugin.PngInfo()
    info.add_text("Software", _SOFTWARE)
    png.save(path, "PNG", pnginfo=info)
