"""Looks once at each of a dataset's images, for what decides its bands and its window."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kireji.common.cache import cached
from kireji.data.cache.decoded import VERSION, attempt_all, stamps
from kireji.data.formats.images import BadFile, Layout, pillow, reading

# These mark gaps by custom, with no tag to say so. Where one is a real value, so are its neighbours.
_FILL_VALUES = (-(2**31), -99999, -32768, -32767, -9999, 32767, 65535, 2**31 - 1, 2**32 - 1)
_HUGE = 1e30
_SAMPLED = 65_536


class Spread(NamedTuple):
    """The values of one band of one image, without no-data and fill values. All are NaN if it has no others."""

    low: float
    high: float
    joined_low: float
    joined_high: float
    """The same without lone pixels, which are more extreme than all four of their neighbours."""
    usual_low: float
    usual_high: float
    """The percentiles 1 and 99, without zeros."""


@dataclass(frozen=True)
class Look:
    """What one image holds."""

    layout: Layout
    turned: bool
    """Whether it has an EXIF orientation."""
    dtype: str = "uint8"
    fractional: bool = False
    gaps: bool = False
    """Whether it has no-data or fill values."""
    spreads: Sequence[Spread] = ()
    """One for each band of a deep image."""


def survey(files: Sequence[Path]) -> dict[Path, Look]:
    """A look at each file that can be read. The others are reported when they are decoded."""

    def build(folder: Path) -> None:
        looks = attempt_all(_look, files, "Looking at images")
        rows = [None if isinstance(look, BadFile) else asdict(look) for look in looks]
        (folder / "looks.json").write_text(json.dumps(rows))

    rows = json.loads((cached("looks", (VERSION, stamps(files)), build) / "looks.json").read_text())
    return {file: _restored(row) for file, row in zip(files, rows, strict=True) if row}


def _restored(row: dict[str, Any]) -> Look:
    layout = Layout(*row.pop("layout"))
    spreads = [Spread(*spread) for spread in row.pop("spreads")]
    return Look(layout, spreads=spreads, **row)


def _look(file: Path) -> Look:
    if reading.is_plain(file):  # Its header says all, which saves decoding it.
        with pillow.first_frame(file, str(file)) as image:
            rgb = image.mode not in ("1", "L", "LA")
            layout = Layout(3 if rgb else 1, rgb, alpha=image.mode in ("LA", "RGBA"))
            return Look(layout, turned=pillow.orientation_of(image) != 1)

    raster = reading.read_raster(file, upright=False).shown()
    if not raster.deep:
        return Look(raster.layout, turned=raster.orientation != 1)
    missing = raster.missing
    spreads, fractional, gaps = [], False, False
    for band in range(raster.values.shape[-1]):
        plane = _with_gaps_as_nan(raster.values[..., band], missing[..., band])
        spreads.append(_spread(plane))
        fractional |= bool((plane > np.floor(plane)).any())
        gaps |= bool(np.isnan(plane).any())
    return Look(raster.layout, raster.orientation != 1, raster.values.dtype.name, fractional, gaps, spreads)


def _with_gaps_as_nan(band: np.ndarray, missing: np.ndarray) -> np.ndarray:
    plane = band.astype(np.result_type(band.dtype, np.float32))
    plane[missing | np.isin(plane, _FILL_VALUES) | (np.abs(plane) > _HUGE)] = np.nan
    return plane


def _spread(plane: np.ndarray) -> Spread:
    low, high = _lowest(plane), _highest(plane)
    neighbours = [(plane[1:], plane[:-1]), (plane[:, 1:], plane[:, :-1])]
    joined_low = _lowest([_lowest(np.maximum(*pair)) for pair in neighbours])
    joined_high = _highest([_highest(np.minimum(*pair)) for pair in neighbours])
    if not joined_low <= joined_high:  # Every pixel is lone.
        joined_low, joined_high = low, high

    step = math.ceil(math.sqrt(plane.size / _SAMPLED))
    sample = plane[::step, ::step]
    sample = sample[np.abs(sample) > 0]
    usual_low, usual_high = np.percentile(sample, [1, 99]).tolist() if sample.size else (low, high)
    return Spread(low, high, joined_low, joined_high, usual_low, usual_high)


def _lowest(values: Any) -> float:
    """NaN only if there is no other value."""
    return float(np.fmin.reduce(values, axis=None, initial=np.nan))


def _highest(values: Any) -> float:
    return float(np.fmax.reduce(values, axis=None, initial=np.nan))
