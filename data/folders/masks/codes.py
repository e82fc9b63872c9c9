"""Reads a mask as one integer code for each position. A volume's planes are laid end to end, as one image.

A level or an index stands for itself, and a colour is COLOUR + 0xRRGGBB. A grey colour is its level.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kireji.common.errors import UserError
from kireji.data.formats import images

COLOUR = 1 << 30
NO_DATA = -COLOUR
"""The code of NaN, and of a no-data value that is too large to stand for itself."""
WHITE = 255
_ROUNDING = 1e-3
"""Labels that are stored as floats may be this far off their whole number."""


@dataclass(frozen=True)
class Coded:
    codes: np.ndarray
    indices: np.ndarray | None
    """For a palette image, the index behind each pixel's code."""
    one_bit: bool
    lossy: bool
    top: int
    """The highest value of the file's sample type."""
    nodata: int | None
    soft: bool = False
    """Whether it held fractions along the edges between two levels, which are now cut halfway."""


def spell(code: int) -> str:
    if code == NO_DATA:
        return "no-data"
    return f"#{code - COLOUR:06x}" if code >= COLOUR else str(code)


def parse(value: str, key: str) -> int:
    if re.fullmatch(r"#[0-9a-fA-F]{6}", value):
        return of_colour(bytes.fromhex(value[1:]))
    if value == spell(NO_DATA):
        return NO_DATA
    if not re.fullmatch(r"-?\d+", value):
        raise UserError(f"--data.{key} takes numbers and colours such as #ff0000, not {value!r}.")
    return int(value) if abs(int(value)) < COLOUR else NO_DATA


def of_colour(rgb: Iterable[int]) -> int:
    return int(_of_colours(np.array(list(rgb))))


def as_colours(codes: np.ndarray) -> np.ndarray:
    """Puts red, green and blue on a new last axis, so that the distance between codes has a meaning."""
    codes = codes.astype(np.int32)[..., None]
    return np.where(codes >= COLOUR, codes >> np.array([16, 8, 0], np.int32) & 255, codes)


def table(values: Sequence[str]) -> np.ndarray | None:
    """Returns each class's number or RGB colour. None if those are the classes' own numbers, or labels of shapes."""
    if not all(re.fullmatch(r"#[0-9a-fA-F]{6}|-?\d+", value) for value in values):
        return None
    codes = np.array([parse(value, "mask_values") for value in values], np.int32)
    if (codes == np.arange(len(codes))).all():
        return None
    if codes.max() >= COLOUR:
        return as_colours(codes).astype(np.uint8)
    return codes.astype(np.promote_types(np.min_scalar_type(codes.min()), np.min_scalar_type(codes.max())))


def read(raster: images.Raster) -> Coded:
    path, values = raster.path or Path(), raster.values.reshape(-1, *raster.values.shape[-2:])
    if values.dtype.kind == "f" and np.allclose(values, whole := np.rint(values), 0, _ROUNDING, equal_nan=True):
        values = whole
    raster = replace(raster, values=values)
    if (crisp := _without_soft_edges(raster.values)) is not None:
        raster = replace(raster, values=crisp)
    values = raster.values
    indices = values[..., 0] if raster.palette is not None else None
    if raster.palette is not None:
        codes = _of_colours(raster.palette).take(values[..., 0], mode="clip")
    elif values.dtype == np.bool_:
        codes = values[..., 0] * np.uint8(WHITE)
    else:
        codes = _without_paper(_of_bands(raster, path), _painted(raster, path))

    top = int(np.iinfo(values.dtype).max) if values.dtype.kind in "iu" else WHITE
    declared = raster.nodata is not None and abs(raster.nodata) < COLOUR
    nodata = int(raster.nodata) if raster.nodata is not None and declared else None
    return Coded(codes, indices, values.dtype == np.bool_, raster.format == "JPEG", top, nodata, soft=crisp is not None)


def _without_soft_edges(values: np.ndarray) -> np.ndarray | None:
    """Thresholds floats of 0 and 1, or 0 and 255, that were blurred or resized. Returns None for any other mask."""
    if values.dtype.kind != "f" or not np.isfinite(values).all() or (values == np.rint(values)).all():
        return None
    top = 1 if values.max() < 1.25 else WHITE  # Cubic resizing overshoots.
    shares = values / top
    between = (shares > 1 / 32) & (shares < 31 / 32)
    flat = between[:-1, :-1] & (shares[:-1, :-1] == shares[1:, :-1]) & (shares[:-1, :-1] == shares[:-1, 1:])
    spans_both = -0.25 < shares.min() < 1 / 32 and 0.5 < shares.max() < 1.25
    if not spans_both or between.mean() > 0.5 or flat.sum() > 0.1 * between.sum():
        return None
    return (shares > 0.5).astype(values.dtype) * top


def _of_colours(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = (rgb[..., band].astype(np.int32) for band in range(3))
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def _of_bands(raster: images.Raster, path: Path) -> np.ndarray:
    bands = raster.values.shape[-1] - raster.alpha
    values = raster.values[..., : 3 if raster.rgb else bands]
    if raster.rgb and values.dtype == np.uint16 and not ((values > 0) & (values < 256)).any():
        values = (values >> 8).astype(np.uint8)  # Ordinary colours, saved with 16 bits.
    if bands == 1 or (values == values[..., :1]).all():
        return _of_levels(values[..., 0], raster.nodata, path)
    if values.shape[-1] != 3 or values.dtype.kind != "u":
        raise images.BadFile(f"{path}: it has {bands} bands of {values.dtype}, but a mask has one band or RGB colours")
    return _of_colours(values >> 8 if values.max() > 255 else values)


def _of_levels(levels: np.ndarray, nodata: float | None, path: Path) -> np.ndarray:
    if levels.min() >= 0 and levels.max() <= WHITE and ((small := levels.astype(np.uint8, copy=False)) == levels).all():
        return small
    too_large = ~((levels > -float(COLOUR)) & (levels < float(COLOUR)))
    no_data = ~np.isfinite(levels) | (levels == nodata)
    if levels.dtype.kind in "iu":
        no_data |= levels == np.iinfo(levels.dtype).max
    whole = ~too_large & (levels == np.rint(levels))
    if not (whole | no_data).all():
        raise images.BadFile(f"{path}: a mask must hold whole numbers below {COLOUR:,}")
    return np.where(whole, np.where(whole, levels, 0).astype(np.int32), NO_DATA)


def _painted(raster: images.Raster, path: Path) -> np.ndarray | None:
    """Finds where a mask is opaque, if the rest of it is transparent."""
    if raster.alpha:
        alpha = raster.values[..., -1]
        return alpha > alpha.max() // 2 if alpha.min() < alpha.max() else None
    if raster.rgb and raster.format == "PNG":
        with images.opened(path, upright=False) as image:
            see_through = image.info.get("transparency")
        if see_through and (painted := (raster.values != see_through).any(-1)).any():
            return None if painted.all() else painted
    return None


def _without_paper(codes: np.ndarray, painted: np.ndarray | None) -> np.ndarray:
    """Makes transparency the background. If all the paint on it is black, that paint is the foreground."""
    if painted is None:
        return codes
    return np.where(painted, codes if codes[painted].any() else WHITE, 0)
