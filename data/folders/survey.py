"""Looks once at each of a dataset's images, for what decides its bands and its window."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from common.cache import cached
from data.cache.decoded import VERSION, attempt_all, stamps
from data.formats.images import BadFile, pillow, reading

# Values that mark gaps or saturation by custom, with no tag. Where one is a real value, so are its neighbours.
_FILL_VALUES = (-(2**31), -99999, -32768, -32767, -9999, 32767, 65535, 2**31 - 1, 2**32 - 1)
_HUGE = 1e30


@dataclass(frozen=True)
class Look:
    """What one image holds."""

    bands: int
    """Without alpha."""
    rgb: bool
    alpha: bool
    turned: bool
    dtype: str = "uint8"
    fractional: bool = False
    gaps: bool = False
    """Whether some values are no-data."""
    ranges: Sequence[Sequence[float] | None] = ()
    """For each band of a deep image, alpha too: its lowest and highest value, then the same without lone pixels."""

    @property
    def deep(self) -> bool:
        return bool(self.ranges)


def survey(files: Sequence[Path]) -> dict[Path, Look]:
    """A look at each file that can be read. The others are reported when they are decoded."""

    def build(folder: Path) -> None:
        looks = attempt_all(_look, files, "Looking at images")
        rows = [None if isinstance(look, BadFile) else asdict(look) for look in looks]
        (folder / "looks.json").write_text(json.dumps(rows))

    rows = json.loads((cached("pixels", (VERSION, stamps(files)), build) / "looks.json").read_text())
    return {file: Look(**row) for file, row in zip(files, rows, strict=True) if row}


def _look(file: Path) -> Look:
    if reading.is_plain(file):  # Its header says all.
        with pillow.first_frame(file, str(file)) as image:
            rgb = image.mode not in ("1", "L", "LA")
            return Look(3 if rgb else 1, rgb, image.mode in ("LA", "RGBA"), pillow.orientation_of(image) != 1)

    raster = reading.read_raster(file, upright=False).shown()
    values = raster.values
    layout = (values.shape[-1] - raster.alpha, raster.rgb, raster.alpha, raster.orientation != 1)
    if not raster.deep:
        return Look(*layout)
    missing = raster.missing
    fractional = values.dtype.kind == "f" and bool((~missing & (values != np.rint(values))).any())
    ranges = [_range(values[..., band], missing[..., band]) for band in range(values.shape[-1])]
    return Look(*layout, values.dtype.name, fractional, bool(missing.any()), ranges)


def _range(band: np.ndarray, missing: np.ndarray) -> list[float] | None:
    plane = band.astype(np.result_type(band.dtype, np.float32))
    plane[missing] = np.nan
    filled = np.isin(plane, _FILL_VALUES) | (np.abs(plane) > _HUGE)
    rest = np.where(filled, np.nan, plane)
    if _lowest(rest) < _highest(rest) or not filled.any():
        plane = rest
    elif np.isnan(rest).all() or _lowest(plane) < 0 or _highest(plane) > _HUGE:
        plane = rest  # An empty or flat tile. What is left is a picture in black and white, whose white counts.
    low, high = _lowest(plane), _highest(plane)
    if np.isnan(low):
        return None

    # A value is not lone if a neighbour is as extreme. NaN spreads through `maximum` and `minimum`.
    pairs = [(plane[1:], plane[:-1]), (plane[:, 1:], plane[:, :-1])]
    shared_low = np.fmin(*(_lowest(np.maximum(*pair)) for pair in pairs))
    shared_high = np.fmax(*(_highest(np.minimum(*pair)) for pair in pairs))
    return [low, high, float(shared_low), float(shared_high)] if shared_low <= shared_high else [low, high, low, high]


def _lowest(values: np.ndarray) -> float:
    """NaN only if there is no other value."""
    return float(np.fmin.reduce(values, axis=None, initial=np.nan))


def _highest(values: np.ndarray) -> float:
    return float(np.fmax.reduce(values, axis=None, initial=np.nan))
