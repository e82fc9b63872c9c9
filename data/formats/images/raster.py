"""The values of an image or a volume as its file holds them, and the error for a file that cannot be read."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kireji.common.errors import UserError, brief

MAX_PIXELS = 100_000_000
File = Path | bytes


class BadFile(UserError):
    """One file cannot be used. The message starts with its name."""


class BandLayout(NamedTuple):
    """A file's bands."""

    bands: int
    """How many, without alpha."""
    rgb: bool
    alpha: bool

    @property
    def with_alpha(self) -> int:
        return self.bands + self.alpha

    @property
    def is_picture(self) -> bool:
        """Whether it can be shown as grey or as colour without choosing among its bands."""
        return self.bands in (1, 3) or self.rgb


class Segment(NamedTuple):
    """A named region of a mask: where one of its bands has this value. Segments in different bands may overlap."""

    name: str
    band: int
    value: int


UNITS = {2: ("area_mm2", "area_m2"), 3: ("volume_ml",)}
"""What the columns of physical sizes are called, by rank."""


@dataclass(frozen=True)
class Raster:
    """A file's own values, which a `Reader` gives. Only colour spaces such as CMYK have been converted, to RGB.

    Example:
        >>> kireji.Raster(np.load(path), spacing=(0.8, 0.8, 2.5))
    """

    values: np.ndarray
    """`[*space, bands]` in the file's sample type, in native byte order. A 1-bit image is bool, with white True."""
    format: str = ""
    """Such as JPEG, whose masks may be smeared."""
    rgb: bool = False
    """Whether the file calls its first three bands red, green and blue."""
    alpha: bool = False
    """Whether it calls its last band opacity."""
    palette: np.ndarray | None = None
    """`[indices, 3]` uint8 colours, if the first band holds indices. A fourth column is their opacity."""
    inverted: bool = False
    """Whether ImageJ's inverting table has been applied, so that a stored 255 is 0 here."""
    nodata: float | None = None
    """The value that the file declares to mean "no data"."""
    orientation: int = 1
    """The EXIF orientation that the file declares, whether or not it has been applied. 1 is upright."""
    spacing: tuple[float, ...] = ()
    """The size of a pixel or voxel in mm, if the file gives it."""
    shear: float = 1.0
    """A voxel's volume over the product of its sides. A gantry tilt lowers it."""
    georeferenced: bool = False
    segments: tuple[Segment, ...] | None = None
    """What a mask calls its regions, if its own file says."""
    passed_over: int = 0
    """How many files in a series' folder are no slices of it."""
    modalities: tuple[str, ...] = ()
    """A volume's modality for each channel, such as CT."""
    subject: str = ""
    """The patient. Files that name the same one stay in one split."""
    header: object = None
    """Whatever else the reader keeps of the file."""
    path: Path | None = None

    @classmethod
    def stacked(cls, rasters: Sequence["Raster"]) -> "Raster":
        """Puts the bands of several rasters on one grid side by side, without alpha. No-data becomes NaN."""
        planes = []
        for raster in (raster.shown() for raster in rasters):
            has_gaps = raster.deep and raster.nodata is not None
            values = np.where(raster.missing, np.float32("nan"), raster.values) if has_gaps else raster.values
            planes.append(values[..., : raster.layout.bands])
        modalities = tuple(modality for raster in rasters for modality in raster.modalities)
        plain: dict[str, Any] = {"rgb": False, "alpha": False, "palette": None, "nodata": None, "inverted": False}
        return replace(rasters[0], values=np.concatenate(planes, axis=-1), modalities=modalities, **plain)

    @property
    def shape(self) -> tuple[int, ...]:
        """The sides, without the bands."""
        return self.values.shape[:-1]

    @property
    def layout(self) -> BandLayout:
        return BandLayout(self.values.shape[-1] - self.alpha, self.rgb, self.alpha)

    @property
    def missing(self) -> np.ndarray:
        """Where `values` holds no data: the declared value, NaN or infinity."""
        missing = ~np.isfinite(self.values)
        if self.nodata is not None:
            missing |= self.values == self.nodata
        return missing

    @property
    def no_data(self) -> np.ndarray | None:
        """The positions at which nothing was measured, or None if there are none."""
        nothing = self.values[..., -1] == 0 if self.alpha and self.georeferenced else np.False_
        if self.palette is None and (self.nodata is not None or self.values.dtype.kind == "f"):
            missing = self.missing[..., : self.layout.bands]
            # Black is also a real value of one band, and so is any byte.
            needs_all = self.nodata == 0 or not self.deep or missing.all(tuple(range(missing.ndim - 1))).any()
            nothing = nothing | (missing.all(-1) if needs_all else missing.any(-1))
        return np.asarray(nothing) if nothing.any() else None

    @property
    def position_size(self) -> dict[str, float]:
        """The area of a pixel or the volume of a voxel, under its name in `UNITS`. Empty without a spacing."""
        size = math.prod(self.spacing) * self.shear
        if len(self.spacing) == 3:
            return {"volume_ml": size / 1e3}
        return {} if not self.spacing else {"area_m2": size / 1e6} if self.georeferenced else {"area_mm2": size}

    @property
    def deep(self) -> bool:
        """Whether the values need a window to become pixels."""
        return self.palette is None and self.values.dtype not in (np.uint8, np.bool_)

    def only(self, indices: list[int]) -> "Raster":
        """Returns some of its bands, counted from 0."""
        if indices == list(range(self.values.shape[-1])):
            return self
        return replace(self, values=self.values.take(indices, axis=-1), rgb=False, alpha=False)

    def shown(self) -> "Raster":
        """Returns this raster with colours for its indices, and 0 and 255 for its bits."""
        if self.palette is not None:
            colours = self.palette.take(self.values[..., 0], axis=0, mode="clip")
            return replace(self, values=colours, rgb=True, alpha=colours.shape[-1] > 3, palette=None, nodata=None)
        if self.values.dtype == np.bool_:
            return replace(self, values=self.values * np.uint8(255), nodata=None)
        return self

    def on_paper(self) -> "Raster":
        """Returns a transparent picture as a viewer shows it: over white, or over black if all of it is white.

        A band that is called opacity but is seldom empty or full is a measurement, such as near infrared.
        """
        shown = self.shown()
        if not shown.alpha or shown.georeferenced or shown.values.dtype.kind != "u":
            return self
        top, colours, alpha = np.iinfo(shown.values.dtype).max, shown.values[..., :-1], shown.values[..., -1:]
        if alpha.min() == top or not alpha.any() and colours.any() or np.isin(alpha, (0, top)).mean() < 0.5:
            return self
        paper = 0 if alpha.any() and colours[alpha[..., 0] > alpha.max() // 2].min() > 0.9 * top else top
        blended = np.rint(paper + (colours - np.float32(paper)) * (alpha / np.float32(top)))
        return replace(shown, values=np.concatenate([blended.astype(alpha.dtype), alpha], -1))


def millimetres_in(unit: str) -> float | None:
    """Returns the length of a unit as headers spell it, or None for any other word."""
    spelled = unit.strip().lower().replace("\\u00b5", "u").replace("µ", "u").replace("μ", "u").removesuffix("s")
    return {"m": 1e3, "cm": 10.0, "mm": 1.0, "um": 1e-3, "micron": 1e-3, "nm": 1e-6}.get(spelled)


def turned(values: np.ndarray, orientation: int) -> np.ndarray:
    """Turns stored rows and columns as a viewer shows them under an EXIF orientation."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    return values


def name_of(file: File) -> str:
    return "an image" if isinstance(file, bytes) else str(file)


def too_large(name: str) -> BadFile:
    return BadFile(f"{name}: it has more than the limit of {MAX_PIXELS:,} pixels; cut it into tiles")


def several_pages(name: str) -> BadFile:
    return BadFile(f"{name}: it is a TIFF with several pages; for a stack of slices add --data.reader=volumes")


@contextlib.contextmanager
def blamed(name: str) -> Iterator[None]:
    """Blames the file for whatever goes wrong. Given damaged bytes, decoders raise errors of every type."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise BadFile(f"{name}: it cannot be read ({brief(error)})") from error
