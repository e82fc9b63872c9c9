"""The keys that shape a folder's pixels, the decision that fills them in, and the reader that follows it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np

from kireji.common.config import Count, Range
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data.folders.pixels import window as windows
from kireji.data.folders.pixels.bands import Bands
from kireji.data.folders.pixels.survey import Look, survey
from kireji.data.folders.splitting import Folder
from kireji.data.formats import images
from kireji.data.formats.images import earlier, intensity
from kireji.data.preparation import FromValues, Preparation
from kireji.data.source import Case, Source

_DECIDED = ("bands", "file_bands", "channels", "window", "bits")


@dataclass(frozen=True)
class PictureFolder(Folder, abstract=True):
    """A subclass's `load` calls `decide_pixels`, and reads every image through the source that it returns."""

    bands: tuple[Count, ...] = ()
    """The bands that become the channels, counted from 1, such as 4,3,2. By default all but alpha."""
    file_bands: Count | None = None
    """How many bands each file must have, without alpha. By default as many as most of them have."""
    window: tuple[float, ...] = ()
    """LOW,HIGH: black and white in 16-bit and float images, or a pair for each band. By default from all the images."""
    white: Annotated[float, Range(1e-9)] | None = None
    """Makes the window 0,WHITE."""
    bits: Literal[8, 16] | None = None
    """The depth of the pixels that the network is given. By default 16 if the window holds over 256 levels."""
    exif: bool = True
    """Turn images as their EXIF orientation says. If not, they are taken as they are stored."""
    pixel_rules: Literal[1, 2] = field(default=2, kw_only=True)
    """Runs of the first release have 1: they read what Pillow reads, and scale each deep image by itself."""

    def __post_init__(self) -> None:
        super().__post_init__()
        intensity.check_window(self.window)
        if self.pixel_rules == 1 and (self.bands or self.file_bands or self.window or self.bits or not self.exif):
            raise UserError(
                "This run keeps the pixels of the first release (--data.pixel_rules=1), which knows none of "
                "--data.bands, --data.file_bands, --data.window, --data.bits and --data.exif. Train a new run for them."
            )

    def decide_pixels(self, files: Sequence[Path]) -> tuple[Self, dict[str, object]]:
        """Decides the bands, channels, window and depth from all the dataset's images, and says so.

        Returns the source to read them with, and the settings for `Splits.inferred`. From then on use that source's
        `read_image`, `image_size`, `channels`, `pixel_type` and `pixel_key`. Settings that are given or stored are
        kept. Files that cannot be read are passed over here: `read_image` and `image_size` raise `BadFile` for them.
        """
        looks = survey(files) if self.pixel_rules > 1 else {}
        if not looks:
            return self, {}
        decided = self._with_bands(looks)._with_window(looks)
        decided._report_turned(looks)
        return decided, {key: getattr(decided, key) for key in _DECIDED}

    @property
    def pixel_key(self) -> list[object]:
        """All that shapes `read_image`'s result, for a cache key. It leaves out the files and `size`."""
        return [getattr(self, key) for key in (*_DECIDED, "white", "exif", "pixel_rules")]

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
        return self._pixels(images.read_raster(file, self.exif), str(file))

    def to_pixels(self, values: np.ndarray) -> np.ndarray:
        """`read_image` for a file's values that are in memory already, as `[height, width, bands]`."""
        return self._pixels(images.Raster(np.atleast_3d(values), format=""), "This array")

    def read_case(self, path: Path) -> Case:
        case = super().read_case(path)
        if case.picture is None:
            return case
        picture = intensity.viewable(case.picture)
        if self.window and np.isin(picture, (0, 255)).mean() > 0.99:
            log.warning("%s is nearly all black or white in this run's window, %s.", path, windows.spelled(self._ends))
        return replace(case, picture=picture)

    def preparation(self) -> Preparation:
        then = super().preparation()
        is_plain = not (self.bands or self.window or self.bits == 16)
        if is_plain or self._has_own_steps:
            return then
        file_bands = max(self.file_bands, *self.bands) if self.bands and self.file_bands else None
        return FromValues(self.bands, file_bands, self._ends, self.bits or 8, then)

    @property
    def _has_own_steps(self) -> bool:
        """Whether a subclass reads or prepares images in its own way, which may count on bytes."""
        return type(self).read_image is not PictureFolder.read_image or type(self).prepare is not Source.prepare

    @property
    def _bands(self) -> Bands:
        return Bands(self.bands, self.file_bands, self.channels)

    @property
    def _ends(self) -> windows.Window:
        return (0.0, self.white) if self.white else self.window

    def _pixels(self, raster: images.Raster, name: str) -> np.ndarray:
        raster = raster.shown()
        indices = self._bands.indices(raster.layout)
        if indices is None:
            raise images.BadFile(f"{name}: {self._bands.misfit(raster.layout)}")
        raster = raster.only(indices)
        pixels = raster.values
        if raster.deep and self._ends:
            pixels = intensity.windowed(pixels, self._ends, self.pixel_type, raster.missing)
        elif raster.deep:
            log.warning("%s is %s, unlike the run's images. --data.window would fix its scale.", name, pixels.dtype)
            pixels = intensity.by_own_depth(pixels, missing=raster.missing)
        if pixels.dtype != self.pixel_type:
            pixels = pixels * np.uint16(257)
        return intensity.with_channels(pixels, self.channels)

    def _with_bands(self, looks: Mapping[Path, Look]) -> Self:
        if type(self).read_image is not PictureFolder.read_image:  # A subclass's own reader has its own bands.
            return self
        layouts = [look.layout for look in looks.values()]
        bands = self._bands.decided(layouts)
        if fitting := [layout for layout in layouts if bands.indices(layout)]:
            bands.report(fitting)
        return replace(self, bands=bands.chosen, file_bands=bands.in_file, channels=bands.channels)

    def _with_window(self, looks: Mapping[Path, Look]) -> Self:
        count = len(self.bands) or 3
        if len(self.window) not in (0, 2, 2 * count):
            raise UserError(f"--data.window takes LOW,HIGH, or such a pair for each band that is used: {count}.")
        spreads = {
            file: [look.spreads[index] for index in indices] * (count // len(indices))
            for file, look in looks.items()
            if look.spreads and (indices := self._bands.indices(look.layout))
        }
        if not spreads:
            if self._ends:
                log.warning("--data.window and --data.white have no effect: all the images are 8-bit.")
            return replace(self, bits=self.bits or 8)

        window = self._ends or windows.infer(spreads)
        needs_more = windows.has_many_levels(window, any(looks[file].fractional for file in spreads))
        bits = self.bits or (16 if needs_more and not self._has_own_steps else 8)
        decided = replace(self, window=window, bits=bits)
        decided._report_window([looks[file] for file in spreads], len(looks))
        windows.report_fit(window, spreads)
        return decided

    def _report_window(self, deep: Sequence[Look], total: int) -> None:
        types = " and ".join(Counter(look.dtype for look in deep))
        ranges = ", ".join(f"{low:.12g} to {high:.12g}" for low, high in windows.pairs(self.window))
        by_band = ", band by band," if len(self.window) > 2 else ""
        flag = f"--data.white={self.white:.12g}" if self.white else f"--data.window={windows.spelled(self.window)}"
        log.info(
            "Window:     black to white is %s%s in the %s images, kept in %d bits; %s sets it",
            *(ranges, by_band, types, self.bits, flag),
        )
        if gaps := sum(look.gaps for look in deep):
            log.info("            %d images have no-data or fill values, which do not count towards it", gaps)
        if len(deep) < total:
            log.warning(
                "The window holds for %d deep images. The other %d keep their 8 bits.", len(deep), total - len(deep)
            )

    def _report_turned(self, looks: Mapping[Path, Look]) -> None:
        turned = [file for file, look in looks.items() if look.turned]
        if not (turned and self.exif):
            return
        what = f"{len(turned)} of the {len(looks)} images are turned upright by their EXIF orientation"
        if self.target == "mask":
            log.warning(
                "%s, such as %s. If their masks were drawn on the pixels as stored, they now miss: "
                "look with `show`, and if so give --data.exif=false.",
                *(what, turned[0]),
            )
        else:
            log.info("EXIF:       %s; --data.exif=false takes them as stored", what)
