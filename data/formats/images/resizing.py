"""Resizes and crops pixels and masks, on the host."""

import numpy as np
from PIL import Image


def resize(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Bilinear with antialiasing. It rounds once, at the end, so it equals TensorFlow's resize."""
    if image.shape[:2] == tuple(size):
        return image
    planes = (Image.fromarray(image[..., c].astype(np.float32)) for c in range(image.shape[-1]))
    resized = [np.asarray(plane.resize((size[1], size[0]), Image.Resampling.BILINEAR)) for plane in planes]
    return np.rint(np.stack(resized, axis=-1)).astype(np.uint16 if image.dtype == np.uint16 else np.uint8)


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
