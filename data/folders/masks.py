"""A user's images with masks: find the pairs, check them, decide what the values mean, decode, and split."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from kireji.common.cache import digest
from kireji.common.config import Count, Range
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data.cache.decoded import stamps
from kireji.data.folders import proposals
from kireji.data.folders.annotations import matching, run_lengths
from kireji.data.folders.entries import Entry
from kireji.data.folders.pixels import PictureFolder
from kireji.data.folders.segmentation import decoding, finding, meanings, stacks
from kireji.data.folders.segmentation.checking import Checked, check_once
from kireji.data.folders.segmentation.finding import Found
from kireji.data.folders.segmentation.layouts import NNUNET_IMAGES
from kireji.data.folders.segmentation.meanings import Meaning
from kireji.data.folders.splitting import Paired, report
from kireji.data.formats import images
from kireji.data.formats.images import intensity
from kireji.data.source import Case, Splits

_ABOUT_VALUES = """If the values are meant, list them in class order with --data.mask_values; smear then snaps to them.
--data.ignore_values names values with no class, and --data.nonzero_is_foreground=true makes all but 0 one class."""
_ABOUT_MISSING = "If an image without a mask has nothing to mark, give --data.missing_is_empty=true."
_SAMPLED = 50


@dataclass(frozen=True)
class MaskFolder(PictureFolder, Paired, kind="mask_folder"):
    """Your own images with masks: as files, as COCO or LabelMe shapes, or as run lengths."""

    size: tuple[Count, ...] = (256, 256)
    layout: str | None = None
    """The known layout to read where there are no patterns, such as voc. By default the first that fits."""
    mask_values: tuple[str, ...] = ()
    """Each class's number, #rrggbb colour or shape label; by default inferred. If 255 is not one, it is ignored."""
    run_order: Literal["columns", "rows"] | None = None
    """How a table of run lengths numbers the pixels. By default down columns, unless rows give far smoother shapes."""
    channel_files: tuple[str, ...] = ()
    """The values of {channel}, where a case has several files. It is inferred."""
    tiles: bool | None = None
    """Train on crops at native resolution and predict by sliding window. By default for large images and strips."""
    scale: Annotated[float, Range(0.001, 8)] = 1.0
    """Resize images by this factor before tiles are cut from them."""
    original_masks: bool = False
    """Score against the masks at their own size, one image at a time, where images are resized."""

    target: ClassVar = "mask"

    def __post_init__(self) -> None:
        if matching.is_annotation(self.masks):
            replace(self, masks=None)  # Checks all else: an annotation file needs no {id}.
            return
        super().__post_init__()
        finding.check_layout(self.layout)
        if self.nonzero_is_foreground and self.mask_values:
            raise UserError("Give --data.mask_values or --data.nonzero_is_foreground, not both.")
        if len(set(self.mask_values)) < len(self.mask_values):
            raise UserError("--data.mask_values names a value twice.")

    @property
    def windowed(self) -> bool:
        return bool(self.tiles)

    @property
    def scored_whole(self) -> bool:
        return self.windowed or self.original_masks

    @property
    def tile_scale(self) -> float:
        return self.scale

    def idle_keys(self) -> dict[str, str]:
        if self.tiles:
            return super().idle_keys() | {"original_masks": "tiled images are always scored against their own masks"}
        return super().idle_keys() | {"scale": "it applies to tiles only, and these images are resized to --data.size"}

    def load(self) -> Splits:
        found = finding.find(self.folder(finding.EXPECTED), self.images, self.masks, self.layout, self.encoding)
        entries, problems = finding.entries_of(found, self.missing_is_empty)
        finding.report(found, entries)

        image_files, unstacked = self._image_files(found, entries)
        entries = [entry for entry in entries if entry.name in image_files]
        source, about_pixels = self.decide_pixels(list(image_files.values()))

        def size_of(entry: Entry) -> tuple[int, int]:
            return source.image_size(image_files[entry.name])

        files_key = (_stamps(entries), source.pixel_key)
        checked, misfits, unreadable = check_once(files_key, entries, size_of, found.drawings, self.exif)
        meaning = self._meaning(found, checked)
        self._refuse_faults(found, [*problems, *misfits], meaning, [*unstacked, *unreadable])
        if not checked:
            raise UserError(f"--data.dir: none of the images in {found.root} can be read.")

        decided: dict[str, Any] = {
            "layout": found.layout.name or self.layout,
            "channel_files": found.channel_files,
            "mask_values": meaning.mask_values,
            "ignore_values": meaning.ignore_values,
            "run_order": self._run_order(found, checked),
            "tiles": self._tiles(checked),
        }
        source = replace(source, **decided)
        masks_key = (meaning.legend, meaning.labels, meaning.background, source.run_order, self.encoding)
        read_mask = source._mask_reader(found, meaning)
        decoded = decoding.decode(source, (files_key, masks_key), checked, image_files, read_mask)
        return replace(self._divided(found, checked, meaning, decoded), inferred=about_pixels | decided)

    def list_inputs(self, given: Path, skip: tuple[str, ...] = ()) -> Iterator[tuple[Path, Path]]:
        """Where each channel is a file, a case is predicted once, and named by its id."""
        for path, saved in super().list_inputs(given, skip):
            case = stacks.case_of(path, self._image_pattern, self.channel_files) if self.channel_files else None
            if not case:
                yield path, saved
            elif path == given or path.absolute() == case.files[0] or not case.files[0].exists():
                yield path, saved.with_name(case.id + self.output_suffix)

    def read_case(self, path: Path) -> Case:
        """Where each channel is a file, any one of a case's files stands for them all."""
        if not self.channel_files:
            return super().read_case(path)
        if not (case := stacks.case_of(path, self._image_pattern, self.channel_files)):
            needed = f"a file for each of {', '.join(self.channel_files)}, named as in {self._image_pattern}"
            raise images.BadFile(f"{path}: this model needs {needed}")
        image = self.to_pixels(stacks.stacked(case.files, self.exif))
        return Case(self.prepare(image)[None], image.shape[:2], images.save_mask, intensity.viewable(image))

    @property
    def _image_pattern(self) -> str:
        return self.images or NNUNET_IMAGES

    def _image_files(self, found: Found, entries: Sequence[Entry]) -> tuple[dict[str, Path], list[str]]:
        """The one file to read for each entry's name, and a line for each entry that has none."""
        channels = found.channel_files
        if self.channel_files and channels != self.channel_files:
            has = ", ".join(channels) or "none"
            raise UserError(f"--data.channel_files is {', '.join(self.channel_files)}, but these cases have {has}.")
        if channels:
            return stacks.as_single_files(entries, self.exif)
        return {entry.name: entry.image for entry in entries}, []

    def _meaning(self, found: Found, checked: Sequence[Checked]) -> Meaning:
        keys = meanings.Keys(self.classes, self.mask_values, self.ignore_values, self.nonzero_is_foreground)
        if found.drawings:
            return meanings.of_drawings(keys, found.annotations.all_labels())
        surveys = {pair.entry.mask: pair.survey for pair in checked if pair.entry.mask and pair.survey}
        settled = (self.classes and self.mask_values) or not surveys
        return meanings.of_files(keys, surveys, [] if settled else found.label_maps())

    def _refuse_faults(self, found: Found, problems: list[str], meaning: Meaning, unreadable: list[str]) -> None:
        hints = []
        if found.pairing.unmasked and not self.missing_is_empty:
            hints.append(_ABOUT_MISSING)
        if found.pairing.unmasked and found.pairing.unused:
            hints.append(proposals.advice(found.names, images.SUFFIXES))
        if meaning.problems:
            hints.append(_ABOUT_VALUES)
        self.usable([*problems, *meaning.problems], unreadable, "\n".join(hints))

    def _run_order(self, found: Found, checked: Sequence[Checked]) -> str | None:
        if not found.has_run_lengths:
            return self.run_order
        drawn = [(found.drawings[pair.entry.name], pair.size) for pair in checked if pair.entry.mask]
        sample = [(drawing, size) for drawing, size in drawn if drawing.shapes][:_SAMPLED]
        order = self.run_order or ("rows" if run_lengths.go_along_rows(sample) else "columns")
        log.info("Runs:       they go by %s; check with `show`, since --data.run_order=columns|rows sets it", order)
        return order

    def _tiles(self, checked: Sequence[Checked]) -> bool:
        """Whether resizing would lose too much: the images are large, or they are long strips."""
        sizes = np.array([pair.size for pair in checked])
        short, long = np.median(sizes.min(1)), np.median(sizes.max(1))
        limit = 3 * max(self.size)
        tiles = bool(short > limit or long > max(limit, 2 * short)) if self.tiles is None else self.tiles
        if tiles:
            resolution = "their own resolution" if self.scale == 1 else f"{self.scale:g} times their resolution"
            how = f"cut into %d×%d crops at {resolution}; --data.tiles=false resizes them instead"
        else:
            how = "resized to %d×%d; --data.tiles=true crops them instead"
        log.info("Images:     " + how, *self.size)
        return tiles

    def _mask_reader(self, found: Found, meaning: Meaning) -> Callable[[Checked], np.ndarray]:
        by_rows = self.run_order == "rows" and found.has_run_lengths

        def read(pair: Checked) -> np.ndarray:
            if drawing := found.drawings.get(pair.entry.name):
                drawing = run_lengths.along_rows(drawing) if by_rows else drawing
                return drawing.paint(pair.size, meaning.labels, meaning.background)
            if pair.entry.mask:
                return meaning.legend.read(pair.entry.mask, self.exif)
            return np.full(pair.size, meaning.background, np.uint8)

        return read

    def _divided(self, found: Found, checked: list[Checked], meaning: Meaning, decoded: decoding.Decoded) -> Splits:
        entries, hashes = [pair.entry for pair in checked], [pair.hash for pair in checked]
        pixels = decoded.pixels[:, : len(meaning.classes)]
        if np.count_nonzero(pixels.sum(0)) < 2 and not self.mask_values:
            raise UserError("No mask marks anything: together they hold at most one value.")
        total = sum(height * width for height, width in (pair.size for pair in checked))
        meanings.report(meaning, pixels.sum(0), total, chosen_by_user=bool(self.mask_values))
        decoded.warn_of_erased(entries, meaning.classes, self.scored_whole)

        present = pixels > 0
        rarest = np.where(present, present.sum(0), np.inf).argmin(1)
        splits = self.assign(entries, rarest, hashes, found.folds() if self.given_splits else [])
        test_is_blank = splits["test"].any() and not present[splits["test"]].any()
        if test_is_blank and found.layout.name != "plain":  # Cityscapes withholds its test labels in this way.
            log.info("The test masks hold no class, so they are not scored. `predict` can label those images.")
            splits["test"][:] = False
        report(entries, meaning.classes, present, splits)
        train, valid, test = splits.values()
        return Splits(
            decoded.training.select(train),
            decoded.whole.select(valid),
            decoded.whole.select(test),
            meaning.classes,
            content=digest(hashes, pixels.tolist()),
            eval_train=decoded.whole.select(train),
            counts=pixels[train].sum(0),
            groups=self.groups_by_name(entries, [entry.name for entry in entries]),
        )


def _stamps(entries: Sequence[Entry]) -> object:
    """Changes when a file does, and when the files are paired in another way."""
    paths = dict.fromkeys(path for entry in entries for path in (*entry.files, entry.mask) if path)
    return stamps(paths), digest([(entry.name, entry.mask) for entry in entries])
