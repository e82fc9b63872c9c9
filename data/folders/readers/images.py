"""Reads images: decides their bands, window and depth from the whole folder, and turns their values into pixels."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.common.parts import is_own
from kireji.data.folders.readers import usual
from kireji.data.folders.readers import window as windows
from kireji.data.folders.readers.bands import Bands
from kireji.data.folders.readers.base import Reader, Survey
from kireji.data.formats import images, volumes
from kireji.data.formats.images import BadFile, BandLayout, Raster, geotiff, intensity
from kireji.data.preparation import FromValues, Preparation
from kireji.data.source import Case

_CAPTION = 0.05
"""A grey image may have colour in this share of its pixels."""
_DARK = 32
"""Grey levels below this cannot be seen, so masks of such values get a palette."""


class ImageReader(Reader, kind="images"):
    """Reads JPEG, PNG, TIFF, DICOM and their like. A subclass's `read` gives `[height, width]` or `[..., bands]`.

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
    uses = ("window", "white", "bands", "file_bands", "bits", "scale_each_image", "eight_bits", "paper", "exif")

    def read(self, path: Path) -> Raster:
        return images.read_raster(path, self.keys.exif)

    def write(self, mask: np.ndarray, path: Path, like: Path) -> None:
        images.save_mask(mask, path, palette=self._has_palette)

    def takes(self, paths: Sequence[Path]) -> bool:
        return self.suffixes != images.SUFFIXES or not volumes.are_volumes(paths, self.keys.target_type.dense)

    def output_suffix_of(self, path: Path) -> str:
        return ".tif" if self.suffixes == images.SUFFIXES and geotiff.tags_in(path) else self.output_suffix

    def open_all(self, paths: Sequence[Path]) -> Raster:
        raster = super().open_all(paths)
        is_a_band = raster.layout.with_alpha in self.keys.bands
        return raster.on_paper() if self.keys.paper and not is_a_band else raster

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
        stats["colour"] = usual.coloured_share(shown.values) if shown.layout.bands >= 3 else 0
        stats["no_data"] = raster.no_data is not None
        return stats | (windows.measure(shown) | {"levels": windows.levels(shown)} if shown.deep else {})

    def decide(self, surveys: Sequence[Survey], channel_names: tuple[str, ...]) -> dict[str, Any]:
        self._report_turned(surveys)
        sizes = {key: getattr(self.keys, key) for key in ("usual_sides", "usual_spacings", "usual_grey")}
        if not self.keys.usual_sides:
            sizes["usual_grey"] = not any(survey.stats.get("colour", True) for survey in surveys)
            sizes["usual_sides"] = usual.span(survey.shape for survey in surveys)
            sizes["usual_spacings"] = usual.span(survey.spacing for survey in surveys)
        if self.keys.scale_each_image:
            return sizes
        layouts = [BandLayout(*survey.stats["layout"]) for survey in surveys]
        bands = self._bands.decided(layouts)
        if fitting := [layout for layout in layouts if bands.indices(layout)]:
            bands.report(fitting)
        decided = {"bands": bands.chosen, "file_bands": bands.in_file, "channels": bands.channels}
        return decided | sizes | self._window(surveys, bands)

    def misfit(self, survey: Survey) -> str | None:
        layout = BandLayout(*survey.stats["layout"])
        return None if self._bands.indices(layout) else self._bands.misfit(layout)

    def unlike(self, shape: tuple[int, ...], spacing: tuple[float, ...], stats: dict[str, Any]) -> str | None:
        keys, indices = self.keys, self._bands.indices(BandLayout(*stats["layout"]))
        try:
            keys.at_scale_of(shape, spacing)
        except BadFile as error:
            return str(error)
        if keys.usual_grey and stats.get("colour", 0) > _CAPTION and keys.channels > 1 and "colour" not in keys.allow:
            return "it has colour, but the run's images are all grey. Convert it, or add --data.allow=colour"
        if keys.scale_each_image or not (keys.usual_sides and indices):
            return None
        if cause := self._of_another_depth(stats.get("dtype")):
            return cause
        if "levels" not in stats or "window" in keys.allow:
            return None
        if cause := usual.unlike_values(self._levels(stats, self._bands), self._ends, keys.usual_values):
            return (
                f"{cause}. If they are in another unit, give their own black and white as --data.window=LOW,HIGH "
                f"(the run's are {windows.spelled(self._ends)}), and if not, add --data.allow=window"
            )
        return None

    def case(self, raster: Raster) -> Case:
        keys, path = self.keys.at_scale_of(raster.shape, raster.spacing), raster.path
        assert path
        has_own_reading = is_own(type(keys)) and len(keys.channel_patterns) < 2
        pixels = keys.read_image(path) if has_own_reading else self.to_pixels(raster)

        def save(mask: np.ndarray, saved: Path) -> None:
            if saved.suffix == ".tif" != self.output_suffix:
                valid = None if (no_data := raster.no_data) is None else ~no_data
                palette = images.PALETTE if self._has_palette and mask.dtype == np.uint8 else None
                geotiff.save_mask(mask, saved, raster.header if raster.georeferenced else (), palette, valid)
            else:
                self.write(mask, saved, path)

        original = raster if raster.shape == pixels.shape[:2] else Raster(pixels, path=path)
        inputs, picture = keys.prepare(pixels)[None], intensity.viewable(pixels)
        return Case(inputs, pixels.shape[:2], save, picture, original=original, tiled=keys.windowed)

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
        if cause := self._of_another_depth(pixels.dtype.name if raster.deep else None):
            raise BadFile(f"{name}: {cause}")
        if raster.deep or self._ends and keys.eight_bits == "values":
            pixels = intensity.windowed(pixels, self._ends, keys.pixel_type, raster.missing)
        if pixels.dtype != keys.pixel_type:
            pixels = pixels * np.uint16(257)
        return intensity.with_channels(pixels, keys.channels)

    def _of_another_depth(self, deep_type: str | None) -> str | None:
        if deep_type and not self._ends:
            return (
                f"it is {deep_type}, but the run's images are 8-bit; give its black and white as "
                "--data.window=LOW,HIGH, or scale it by its own depth with --data.scale_each_image=true"
            )
        if not deep_type and self.keys.eight_bits == "refuse":
            return (
                f"it is 8-bit, but the run's images are deeper, with the window {windows.spelled(self._ends)}. If it "
                "has the same values, add --data.eight_bits=values, and if 0 to 255 stands for that window, "
                "--data.eight_bits=pixels"
            )
        return None

    def _levels(self, stats: dict[str, Any], bands: Bands) -> usual.Levels:
        indices = bands.indices(BandLayout(*stats["layout"])) or []
        return [stats["levels"][index] for index in indices] * ((len(bands.chosen) or 3) // len(indices))

    @property
    def _has_palette(self) -> bool:
        values = self.keys.class_values
        return bool(values is None or (values.ndim == 1 and values.max() < _DARK))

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
        plain = len(surveys) - len(deep)
        eight_bits = keys.eight_bits or ("pixels" if plain or window in ((0, 1), (0, 255)) else "refuse")
        if plain and eight_bits == "pixels":
            message = "The window holds for %d deep images. The other %d keep their 8 bits; see --data.eight_bits."
            log.warning(message, len(deep), plain)
        windows.report_fit(window, spreads, keys)
        values = keys.usual_values or usual.values_of([self._levels(stats, bands) for stats in deep], window)
        return {"window": window, "bits": bits, "eight_bits": eight_bits, "usual_values": values}

    def _report_turned(self, surveys: Sequence[Survey]) -> None:
        turned = [survey for survey in surveys if survey.stats["turned"]]
        if not (turned and self.keys.exif):
            return
        what = f"{len(turned)} of the {len(surveys)} images are turned upright by their EXIF orientation"
        # A mask that fits an image whose sides were swapped shows that the labelling tool turned it too.
        if self.keys.target_type.dense and not any(survey.masks and survey.stats["transposed"] for survey in turned):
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
