"""Reads images as a viewer shows them, whatever their name says, and writes masks."""

import colorsys
import contextlib
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from common.errors import UserError, brief

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif")
MAX_PIXELS = 100_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")

# Okabe and Ito's colours, which stay apart for colour-blind readers, then golden-ratio hues.
_FIRST = ["000000", "e69f00", "56b4e9", "009e73", "f0e442", "0072b2", "d55e00", "cc79a7"]
PALETTE = np.array(
    [list(bytes.fromhex(colour)) for colour in _FIRST]
    + [[round(255 * c) for c in colorsys.hsv_to_rgb(i * 0.618034 % 1, 0.8, 0.95)] for i in range(247)]
    + [[255, 255, 255]],
    np.uint8,
)


class BadFile(UserError):
    """One file cannot be used. The message starts with its name."""


@contextlib.contextmanager
def opened(file: Path | bytes, name: str = "", upright: bool = True, low_bytes: bool = False) -> Iterator[Image.Image]:
    """The first frame, upright. Whatever goes wrong inside the block is blamed on the file."""
    name = name or (str(file) if isinstance(file, Path) else "an image")
    too_large = f"{name}: it has more than the limit of {MAX_PIXELS:,} pixels; cut it into tiles"
    warnings.filterwarnings("ignore", module="PIL")
    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadFile(too_large)
            if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
                raise BadFile(f"{name}: it is a TIFF with several pages; save each page as a file")
            _choose_bytes(image, low_bytes)
            if upright:
                ImageOps.exif_transpose(image, in_place=True)
            yield image
    except Image.DecompressionBombError as error:
        raise BadFile(too_large) from error
    except Image.UnidentifiedImageError as error:
        raise BadFile(f"{name}: it is not a JPEG, PNG, WebP, BMP, TIFF or GIF image") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BadFile(f"{name}: it cannot be read ({brief(error)})") from error


def read_image(file: Path | bytes, channels: int = 3, white: float | None = None) -> np.ndarray:
    """`[height, width, channels]` in uint8. `white` scales 16-bit and float images."""
    with opened(file) as image:
        if not image.info.get("16-bit colour"):
            return to_array(image, channels, white)
        with opened(file, low_bytes=True) as low:
            deep = np.asarray(image, np.uint16)[..., :3] << 8 | np.asarray(low)[..., :3]
        return to_array(Image.fromarray(_to_bytes(deep, white)), channels)


def to_array(image: Image.Image, channels: int, white: float | None = None) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_to_bytes(np.asarray(image), white))
    return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))


def _to_bytes(deep: np.ndarray, white: float | None) -> np.ndarray:
    """By default scales by the bit depth that the values need, since 12-bit data often sits in 16-bit files."""
    if not np.isfinite(deep).all():
        raise ValueError("it holds NaN or infinite values")
    if white is None:
        deep = deep.astype(np.float32) - min(float(deep.min()), 0)
        top = max(float(deep.max()), 1)
        white = top if top < 2 else next((2**bits - 1 for bits in (8, 12, 16) if top < 2**bits), top)
    return np.rint(np.clip(deep * np.float32(255 / white), 0, 255)).astype(np.uint8)


def _choose_bytes(image: Any, low: bool) -> None:
    """Pillow keeps one byte of 16-bit colour. Told the opposite byte order, it keeps the other."""
    for number, tile in enumerate(image.tile):
        raw, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if str(raw).startswith(("RGB;16", "RGBA;16")):
            image.info["16-bit colour"] = True
            if low:
                image.tile[number] = tile._replace(args=(raw[:-1] + ("L" if raw.endswith("B") else "B"), *rest))


def resize(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Bilinear with antialiasing. It rounds once, at the end, so it equals TensorFlow's resize."""
    if image.shape[:2] == tuple(size):
        return image
    planes = (Image.fromarray(image[..., c]).convert("F") for c in range(image.shape[-1]))
    resized = [np.asarray(plane.resize((size[1], size[0]), Image.Resampling.BILINEAR)) for plane in planes]
    return np.rint(np.stack(resized, axis=-1)).astype(np.uint8)


def resize_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Nearest neighbour in any rank: interpolating would invent classes."""
    for axis, (old, new) in enumerate(zip(mask.shape, shape, strict=True)):
        if old != new:
            mask = mask.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
    return mask


def centre_box(height: int, width: int, fraction: float | None) -> tuple[int, int, int, int]:
    """Top, left, height and width of the central square with `fraction` of the short side."""
    if fraction is None:
        return 0, 0, height, width
    side = max(min(height, width) * round(fraction * 1000) // 1000, 1)
    return (height - side) // 2, (width - side) // 2, side, side


def overlay(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """`image` tinted with each class's colour."""
    return image // 2 + PALETTE[mask] // 2


def is_saved_mask(path: Path) -> bool:
    try:
        with opened(path) as image:
            return image.mode == "P" and bytes(image.getpalette() or ()) == PALETTE.tobytes()
    except BadFile:
        return False


def save_mask(mask: np.ndarray, path: Path) -> None:
    """Writes a palette PNG of class indices."""
    png = Image.fromarray(mask.astype(np.uint8))
    png.putpalette(PALETTE.tobytes())
    png.save(path, "PNG")
