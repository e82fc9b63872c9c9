"""How a folder's files become pixels: decided once from all of them, said, and stored with the run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np

from common.config import Count, Range, added
from data.folders import window
from data.folders.splitting import Folder
from data.folders.survey import survey
from data.formats import images
from data.formats.images import earlier, intensity


@dataclass(frozen=True)
class PictureFolder(Folder, abstract=True):
    """A subclass's `load` calls `decide_pixels`, and reads every image through the source that it returns."""

    bands: tuple[Count, ...] = ()
    """The bands that become the channels, counted from 1: 4,3,2. By default all but alpha."""
    file_bands: Count | None = None
    """How many bands every file must have, without alpha; grey passes for 3. By default as many as they do have."""
    window: tuple[float, ...] = ()
    """LOW,HIGH: black and white in 16-bit and float images, or a pair for each band. By default from all the images."""
    white: Annotated[float, Range(1e-9)] | None = None
    """Sets the window to 0,WHITE."""
    bits: Literal[8, 16] | None = None
    """The depth of the pixels that the network is given. By default 16 if the window holds over 256 levels."""
    exif: bool = True
    """Turn images as their EXIF orientation says. If not, they are taken as they are stored."""
    pixel_rules: Literal[1, 2] = added(2, earlier=1)
    """Runs of the first release have 1: they read what Pillow reads, and scale each deep image by itself."""

    def decide_pixels(self, files: Sequence[Path]) -> tuple[Self, dict[str, object]]:
        """Decides the bands, channels, window and depth from all the dataset's images, and says so.

        Returns the source to read them with, and the settings for `Splits.inferred`. From then on use that source's
        `read_image`, `image_size`, `channels`, `pixel_type` and `pixel_key`. Settings that are given or stored are
        kept. Files that cannot be read are passed over here: `read_image` and `image_size` raise `BadFile` for them.
        """
        looks = survey(files) if self.pixel_rules > 1 else {}
        if not looks:
            return self, {}
        decided: dict[str, Any] = {}
        counts = {look.bands for look in looks.values()}
        bands = self.bands or (() if counts <= {1, 3} else tuple(range(1, min(counts) + 1)))
        decided |= {"bands": bands, "channels": len(bands) or self.channels}
        if deep := [look for look in looks.values() if look.deep]:
            decided |= {"window": self.window or window.infer(deep, bands or (1, 2, 3)), "bits": self.bits or 16}
        return replace(self, **decided), decided

    @property
    def pixel_key(self) -> list[object]:
        """All that shapes `read_image`'s result, for a cache key. It leaves out the files and `size`."""
        return [
            self.channels,
            self.bands,
            self.file_bands,
            self.window,
            self.white,
            self.bits,
            self.exif,
            self.pixel_rules,
        ]

    @property
    def pixel_type(self) -> type[np.unsignedinteger]:
        """The type of `read_image`'s arrays. A stand-in for an unreadable image must have it too."""
        return np.uint16 if self.bits == 16 else np.uint8

    def image_size(self, file: Path) -> tuple[int, int]:
        """The height and width of `read_image(file)`, which its mask must have. It fails wherever that would."""
        height, width, _ = self.read_image(file).shape
        return height, width

    def read_image(self, file: Path) -> np.ndarray:
        """`[height, width, channels]` of `pixel_type`."""
        if self.pixel_rules == 1:
            return earlier.read_image(file, self.channels, self.white)
        raster = images.read_raster(file, self.exif).shown()
        chosen = [band - 1 for band in self.bands] or list(range(3 if raster.values.shape[-1] > 2 else 1))
        values = raster.values[..., chosen]
        if raster.deep:
            ends = (0, self.white) if self.white else self.window or (0, 65535)
            values = intensity.windowed(values, ends, self.pixel_type, raster.missing[..., chosen])
        elif self.bits == 16:
            values = values * np.uint16(257)
        return intensity.with_channels(values, self.channels)
