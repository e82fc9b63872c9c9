"""From a file's values to pixels, which run from 0 for black to their type's maximum for white."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from kireji.common.errors import UserError

LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def check_window(window: Sequence[float]) -> None:
    lows, highs = window[::2], window[1::2]
    if len(lows) != len(highs) or any(low >= high for low, high in zip(lows, highs, strict=True)):
        raise UserError("--data.window takes LOW,HIGH with LOW below HIGH, such as -1000,400.")


def windowed(values: np.ndarray, window: Sequence[float], dtype: type, missing: np.ndarray) -> np.ndarray:
    """Maps `[..., bands]` to pixels. `window` is LOW, HIGH for all bands or for each; `missing` becomes black."""
    bands = max(values.shape[-1], len(window) // 2)
    shape = (*values.shape[:-1], bands)
    values, missing = np.broadcast_to(values, shape), np.broadcast_to(missing, shape)
    pixels: np.ndarray = np.empty(shape, dtype)
    for band, (low, high) in enumerate(np.broadcast_to(np.reshape(window, (-1, 2)), (bands, 2))):
        plane = values[..., band].astype(np.float64)  # Float32 would lose levels of 32-bit integers.
        plane[missing[..., band]] = low
        pixels[..., band] = np.rint((plane.clip(low, high) - low) * (np.iinfo(dtype).max / (high - low)))
    return pixels


def by_own_depth(deep: np.ndarray, white: float | None = None, missing: np.ndarray | None = None) -> np.ndarray:
    """Scales to uint8, by default by the depth that the values need: 12-bit data often sits in 16-bit files."""
    if missing is not None:
        deep = np.where(missing, 0, deep)
    if not np.isfinite(deep).all():
        raise ValueError("it holds NaN or infinite values")
    if white is None:
        deep = deep.astype(np.float32) - min(float(deep.min()), 0)
        top = max(float(deep.max()), 1)
        white = top if top < 2 else next((2**bits - 1 for bits in (8, 12, 16) if top < 2**bits), top)
    return np.rint(np.clip(deep * np.float32(255 / white), 0, 255)).astype(np.uint8)


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Turns colour into grey, or grey into colour, where `channels` asks for it."""
    bands = pixels.shape[-1]
    if bands == 1:
        return pixels.repeat(channels, -1)
    if (bands, channels) != (3, 1):
        return np.ascontiguousarray(pixels)
    if pixels.dtype == np.uint8:
        return np.atleast_3d(np.asarray(Image.fromarray(pixels).convert("L")))
    return np.rint(pixels @ LUMA).astype(pixels.dtype)[..., None]


def to_bytes(pixels: np.ndarray) -> np.ndarray:
    """Rounds 16-bit pixels to 8 bits."""
    return np.rint(pixels / np.float32(257)).astype(np.uint8) if pixels.dtype == np.uint16 else pixels


def viewable(pixels: np.ndarray) -> np.ndarray:
    """Returns RGB uint8 for people to look at: the first three channels, or of fewer, the first as grey."""
    return to_bytes(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., :1].repeat(3, -1))
