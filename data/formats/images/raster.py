"""What an image file holds, before anything is decided about it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kireji.common.errors import UserError, brief

MAX_PIXELS = 100_000_000
File = Path | bytes


class BadFile(UserError):
    """One file cannot be used. The message starts with its name."""


class Layout(NamedTuple):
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
    """A file's own values. Only colour spaces such as CMYK have been converted, to RGB."""

    values: np.ndarray
    """`[height, width, bands]` in the file's sample type, in native byte order. A 1-bit image is bool, white True."""
    format: str
    """JPEG, PNG, WEBP, BMP, TIFF or GIF."""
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

    @property
    def layout(self) -> Layout:
        return Layout(self.values.shape[-1] - self.alpha, self.rgb, self.alpha)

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
        """Some of its bands, counted from 0."""
        if indices == list(range(self.values.shape[-1])):
            return self
        return replace(self, values=self.values.take(indices, axis=-1), rgb=False, alpha=False)

    def shown(self) -> "Raster":
        """This raster with colours for its indices, and 0 and 255 for its bits."""
        if self.palette is not None:
            colours = self.palette.take(self.values[..., 0], axis=0, mode="clip")
            return replace(self, values=colours, rgb=True, alpha=False, palette=None, nodata=None)
        if self.values.dtype == np.bool_:
            return replace(self, values=self.values * np.uint8(255), nodata=None)
        return self


def turned(values: np.ndarray, orientation: int) -> np.ndarray:
    """Stored rows and columns, as a viewer shows them under an EXIF orientation."""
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
