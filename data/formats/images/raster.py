"""The values of an image or a volume as its file holds them, and the error for a file that cannot be read."""

import contextlib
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
    """`[indices, 3]` uint8 colours, if the first band holds indices."""
    nodata: float | None = None
    """The value that the file declares to mean "no data"."""
    orientation: int = 1
    """The EXIF orientation that the file declares, whether or not it has been applied. 1 is upright."""
    spacing: tuple[float, ...] = ()
    """A volume's voxel size in mm. Without one, it is 1."""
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
        plain: dict[str, Any] = {"rgb": False, "alpha": False, "palette": None, "nodata": None}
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
            return replace(self, values=colours, rgb=True, alpha=False, palette=None, nodata=None)
        if self.values.dtype == np.bool_:
            return replace(self, values=self.values * np.uint8(255), nodata=None)
        return self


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
    return BadFile(f"{name}: it is a TIFF with several pages; save each page as a file")


@contextlib.contextmanager
def blamed(name: str) -> Iterator[None]:
    """Blames the file for whatever goes wrong. Given damaged bytes, decoders raise errors of every type."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise BadFile(f"{name}: it cannot be read ({brief(error)})") from error
