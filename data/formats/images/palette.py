"""The colours of classes, in overlays and in the masks that are written."""

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image

from kireji.data.formats.images.intensity import viewable

# Okabe and Ito's colours, which stay apart for colour-blind readers, then golden-ratio hues.
_FIRST = ["000000", "e69f00", "56b4e9", "009e73", "f0e442", "0072b2", "d55e00", "cc79a7"]
PALETTE = np.array(
    [list(bytes.fromhex(colour)) for colour in _FIRST]
    + [[round(255 * c) for c in colorsys.hsv_to_rgb(i * 0.618034 % 1, 0.8, 0.95)] for i in range(247)]
    + [[255, 255, 255]],
    np.uint8,
)


def overlay(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Tints `image` with each class's colour."""
    return viewable(image) // 2 + PALETTE[mask] // 2


def save_mask(mask: np.ndarray, path: Path, palette: bool = True) -> None:
    """Writes a PNG of class numbers with a palette, or else of the levels or the RGB colours that `mask` holds."""
    png = Image.fromarray(mask.astype(np.uint8) if palette else mask)
    if palette:
        png.putpalette(PALETTE.tobytes())
    png.save(path, "PNG")
