"""Reads images: decides their bands, window and depth from the whole folder, and turns their values into pixels."""

import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.folders.readers import window as windows
from kireji.data.folders.readers.bands import Bands
from kireji.data.folders.readers.base import Reader, Survey
from kireji.data.formats import images
from kireji.data.formats.images import BadFile, BandLayout, Raster, intensity
from kireji.data.preparation import FromValues, Preparation
from kireji.data.source import Case

_UNREAD = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".svs", ".psd", ".dng", ".cr2", ".nef", ".ppm", ".pgm")
_DARK = 32
"""Grey levels below this cannot be seen, so masks of such values get a palette."""


class ImageReader(Reader, kind="images"):
    """Reads JPEG, PNG, TIFF, WebP, BMP and GIF. A subclass's `read` gives `[height, width]` or `[..., bands]`.

    Example:
        >>> class Npy(kireji.ImageReader, kind="npy"):
        ...     suffixes = (".npy",)
        ...
        ...     def read(self, path):
        ...         return kireji.Raster(np.load(path))
    """

    suffixes = images.SUFFIXES
    output_suffix = ".png"
    rank, pixels, noun, size = 2, True, "image", (224, 224)
    uses = ("window", "white", "bands", "file_bands", "bits", "scale_each_image", "exif")

    def read(self, path: Path) -> Raster:
        return images.read_raster(path, self.keys.exif)

    def write(self, mask: np.ndarray, path: Path, like: Path) -> None:
        values = self.keys.class_values
        images.save_mask(mask, path, palette=values is None or (values.ndim == 1 and values.max() < _DARK))

    def aligned(self, raster: Raster, like: Raster) -> Raster:
        check_size(f"{raster.path}: it", raster.shape, like.shape)
        return raster

    def measure(self, raster: Raster, mask: Raster | None) -> dict[str, Any]:
        shown = raster.shown()
        turned = raster.orientation != 1 and not (mask and mask.orientation == raster.orientation)
        stats = {
            "layout": shown.layout,
            "turned": turned,
            "transposed": turned and raster.orientation > 4 and len(set(raster.shape)) > 1,
        }
        return stats | (windows.measure(shown) if shown.deep else {})

    def decide(self, surveys: Sequence[Survey], channel_names: tuple[str, ...]) -> dict[str, Any]:
        self._report_turned(surveys)
        if self.keys.scale_each_image:
            return {}
        layouts = [BandLayout(*survey.stats["layout"]) for survey in surveys]
        bands = self._bands.decided(layouts)
        if fitting := [layout for layout in layouts if bands.indices(layout)]:
            bands.report(fitting)
        decided = {"bands": bands.chosen, "file_bands": bands.in_file, "channels": bands.channels}
        return decided | self._window(surveys, bands)

    def misfit(self, survey: Survey) -> str | None:
        layout = BandLayout(*survey.stats["layout"])
        return None if self._bands.indices(layout) else self._bands.misfit(layout)

    def case(self, paths: Sequence[Path]) -> Case:
        pixels = self.to_pixels(self.open_all(paths)) if paths[1:] else self.keys.read_image(paths[0])
        save = functools.partial(self.write, like=paths[0])
        return Case(self.keys.prepare(pixels)[None], pixels.shape[:2], save, intensity.viewable(pixels))

    def check(self, paths: Sequence[Path], case: Case) -> None:
        if not self._ends or "window" in self.keys.allow or np.isin(np.asarray(case.picture), (0, 255)).mean() < 0.99:
            return
        raster = self.open_all(paths)
        values = raster.values[~raster.missing]
        outside = (values < min(self._ends)) | (values > max(self._ends))
        if raster.deep and values.size and values.min() < values.max() and outside.mean() > 0.99:
            raise BadFile(
                f"{paths[0]}: its values, {values.min():g} to {values.max():g}, lie outside the run's window, "
                f"{windows.spelled(self._ends)}; give its own as --data.window, or add --data.allow=window"
            )

    def preparation(self, resizing: Preparation) -> Preparation:
        keys = self.keys
        if not (keys.bands or keys.window or keys.bits == 16) or getattr(resizing, "in_python", False):
            return resizing
        file_bands = max(keys.file_bands, *keys.bands) if keys.bands and keys.file_bands else None
        return FromValues(keys.bands, file_bands, self._ends, keys.bits or 8, resizing)

    def to_pixels(self, raster: Raster) -> np.ndarray:
        """Returns a file's values as `[height, width, channels]` pixels of the source's `pixel_type`."""
        keys, raster, name = self.keys, raster.shown(), raster.path or "This array"
        if keys.scale_each_image:
            return images.as_viewed(raster, keys.channels, keys.white, str(name))
        if (indices := self._bands.indices(raster.layout)) is None:
            raise BadFile(f"{name}: {self._bands.misfit(raster.layout)}")
        raster = raster.only(indices)
        pixels = raster.values
        if raster.deep and not self._ends:
            raise BadFile(
                f"{name}: it is {pixels.dtype}, but the run's images are 8-bit; give its black and white as "
                "--data.window=LOW,HIGH, or scale it by its own depth with --data.scale_each_image=true"
            )
        if raster.deep:
            pixels = intensity.windowed(pixels, self._ends, keys.pixel_type, raster.missing)
        if pixels.dtype != keys.pixel_type:
            pixels = pixels * np.uint16(257)
        return intensity.with_channels(pixels, keys.channels)

    @property
    def _bands(self) -> Bands:
        return Bands(self.keys.bands, self.keys.file_bands, self.keys.channels)

    @property
    def _ends(self) -> windows.Window:
        return (0.0, self.keys.white) if self.keys.white else self.keys.window

    def _window(self, surveys: Sequence[Survey], bands: Bands) -> dict[str, Any]:
        keys, count = self.keys, len(bands.chosen) or 3
        if len(keys.window) not in (0, 2, 2 * count):
            raise UserError(f"--data.window takes LOW,HIGH, or such a pair for each band that is used: {count}.")
        deep, spreads = [], {}
        for survey in surveys:
            if "spreads" in survey.stats and (indices := bands.indices(BandLayout(*survey.stats["layout"]))):
                used = [windows.Spread(*survey.stats["spreads"][index]) for index in indices]
                spreads[survey.entry.image] = used * (count // len(indices))
                deep.append(survey.stats)
        if not deep:
            if self._ends:
                log.warning("--data.window and --data.white have no effect: all the images are 8-bit.")
            return {"window": keys.window, "bits": keys.bits or 8}

        window = self._ends or windows.infer(spreads)
        bits = keys.bits or (16 if windows.has_many_levels(window, any(stats["fractional"] for stats in deep)) else 8)
        ranges = ", ".join(f"{low:.12g} to {high:.12g}" for low, high in windows.pairs(window))
        log.info(
            "Window:     black to white is %s%s in the %s images, kept in %d bits; %s sets it",
            *(ranges, ", band by band," * (len(window) > 2), " and ".join(Counter(s["dtype"] for s in deep)), bits),
            f"--data.white={keys.white:.12g}" if keys.white else f"--data.window={windows.spelled(window)}",
        )
        if gaps := sum(stats["gaps"] for stats in deep):
            log.info("            %d images have no-data or fill values, which do not count towards it", gaps)
        if plain := len(surveys) - len(deep):
            log.warning("The window holds for %d deep images. The other %d keep their 8 bits.", len(deep), plain)
        windows.report_fit(window, spreads, keys)
        return {"window": window, "bits": bits}

    def _report_turned(self, surveys: Sequence[Survey]) -> None:
        turned = [survey for survey in surveys if survey.stats["turned"]]
        if not (turned and self.keys.exif):
            return
        what = f"{len(turned)} of the {len(surveys)} images are turned upright by their EXIF orientation"
        # A mask that fits an image whose sides were swapped shows that the labelling tool turned it too.
        if self.keys.target_type.dense and not any(survey.mask and survey.stats["transposed"] for survey in turned):
            self.keys.doubt(
                "exif",
                f"{what}, such as {turned[0].entry.image}, and the files do not show whether their masks were drawn "
                "that way; `show` draws both. If they were drawn on the pixels as stored, add --data.exif=false.",
                "If they were drawn upright",
            )
        else:
            log.info("EXIF:       %s; --data.exif=false takes them as stored", what)


def check_size(subject: str, size: Sequence[int], wanted: Sequence[int]) -> None:
    """Refuses a mask or a channel that is not of its image's size."""
    if tuple(size) != tuple(wanted):
        turned = "; one of them may carry an EXIF rotation" * (tuple(size) == tuple(wanted)[::-1])
        raise BadFile(f"{subject} is {size[1]}×{size[0]}, but its image is {wanted[1]}×{wanted[0]}{turned}")


def warn_of_unread(folder: Path, reader: Reader) -> None:
    """Counts the pictures in formats that the reader leaves out."""
    unread = tuple(suffix for suffix in _UNREAD if suffix not in reader.suffixes)
    if found := Counter(path.suffix.lower() for path in files.walk(folder, unread)):
        counts = ", ".join(f"{count} {suffix}" for suffix, count in found.items())
        log.warning("Leaving out files in formats that are not read: %s. Convert them to JPEG or PNG.", counts)
