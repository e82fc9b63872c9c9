"""Loads a folder with masks: pairs the files, decides what the masks' values mean, decodes, and splits."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import numpy as np

from kireji.common.cache import digest
from kireji.common.config import Count, Fraction, Range, setting
from kireji.common.console import log
from kireji.common.errors import bullets
from kireji.data.cache import Patches, Store, count_classes, decode_once, hashed, stamps
from kireji.data.examples import IGNORE, Batch, Examples, InMemory, Threaded
from kireji.data.folders import proposals
from kireji.data.folders.annotations import run_lengths
from kireji.data.folders.annotations.drawing import Drawing
from kireji.data.folders.folder import GLANCING
from kireji.data.folders.masks import codes, finding, layouts, meanings, named, opening, scales, stats
from kireji.data.folders.masks.finding import FoundLayout
from kireji.data.folders.masks.legend import Masks
from kireji.data.folders.masks.meanings import MaskClasses
from kireji.data.folders.naming import FileEntry
from kireji.data.folders.readers import Survey, VolumeReader
from kireji.data.folders.readers.images import check_size
from kireji.data.folders.readers.volumes import SOFT_TISSUE
from kireji.data.formats.images import BadFile, Raster, resize_mask
from kireji.data.source import Splits
from kireji.data.targets import Target

_ABOUT_VALUES = """If the values are meant, list them in class order with --data.mask_values; smear then snaps to them.
--data.ignore_values names values with no class, and --data.nonzero_is_foreground=true makes all but 0 one class.
To count and outline objects that each have an id, use --experiment=unetr_instances."""
_ABOUT_MISSING = "If an example without a mask has nothing to mark, give --data.missing_is_empty=true."
_SAMPLED, _SAME_REGION = 50, 0.5
_MANY = 0.2
"""Resizing must not erase a class from more than this share of its masks."""


class _Decoded(NamedTuple):
    training: Examples
    scored: Examples
    sizes: np.ndarray
    """`[examples, classes]`: the positions of each class, at the mask's own resolution."""
    kept: np.ndarray
    """The same after resizing."""


@dataclass(frozen=True)
class MaskFolder(finding.MaskKeys, kind="mask_folder"):
    """Reads your own images or volumes with masks: as files, as COCO or LabelMe shapes, or as run lengths.

    Example:
        >>> kireji.MaskFolder(dir="scans", test_fraction=0.2, classes=("background", "tumour"))
    """

    predict_values: bool = setting(True, role="cosmetic")
    """Predict masks in `mask_values`, as the dataset has them. If not, in class numbers from 0."""
    run_order: Literal["columns", "rows"] | None = None
    """How a table of run lengths numbers the pixels. By default down columns, unless rows give far smoother shapes."""
    tiles: bool | None = None
    """Train on crops and predict by sliding window. By default for volumes, large images, strips and tiny objects."""
    foreground: Fraction = 0.5
    """The share of those crops that are centred on a class other than the first."""
    scale: Annotated[float, Range(0.001, 8)] = 1.0
    """Resize images by this factor before tiles are cut from them."""
    original_masks: bool = False
    """Score against the masks at their own size, one image at a time, where images are resized."""
    regions: bool = True
    """Learn the regions that the dataset declares, or that its overlapping masks form. If not, its classes."""

    target: ClassVar[str | Target] = "mask"

    @property
    def windowed(self) -> bool:
        return bool(self.tiles) or not self.pixels  # Only pixels can be resized.

    @property
    def scored_whole(self) -> bool:
        return self.windowed or self.original_masks

    @property
    def tile_scale(self) -> float:
        return self.scale

    @property
    def class_values(self) -> np.ndarray | None:
        values = codes.table(self.mask_values) if self.predict_values else None
        fits = values is not None and (not self.pixels or np.can_cast(values.dtype, np.uint16))  # As a PNG needs.
        return values if fits else None

    def idle_keys(self) -> dict[str, str]:
        if not self.pixels:
            idle = dict.fromkeys(("tiles", "scale", "original_masks"), "volumes are cut into patches at --data.spacing")
        elif self.tiles:
            idle = {"original_masks": "tiled images are always scored against their own masks"}
        else:
            idle = {"scale": "it applies to tiles only, and these images are resized to --data.size"}
        return super().idle_keys() | idle

    def at_scale_of(self, shape: Sequence[int], spacing: Sequence[float]) -> Self:
        scale = scales.tile_scale(self, shape, spacing) if self.pixels else None
        return self if scale is None else replace(self, tiles=True, scale=scale)

    def stamps(self, entries: Sequence[FileEntry]) -> object:
        lists = dict.fromkeys(opening.list_beside(entry.mask) for entry in entries if entry.mask)
        return super().stamps(entries), stamps(lists), self.masks_as_shown, self.target_type.name

    def load_files(self) -> Splits:
        found = finding.find(self.folder(finding.EXPECTED), self)
        entries, problems = finding.entries_of(found, self.missing_is_empty)
        entries = self.ordered(entries)
        finding.report(found, entries, self)

        measure_masks = functools.partial(opening.measure, self, self.mask_stats)
        surveys, unreadable = self.survey(entries, None if found.drawings else measure_masks)
        meaning = self.meaning(found, self._masks(surveys))
        problems += [*meaning.problems, *_misdrawn(found, surveys)]
        decided, surveys = self.decide(surveys, unreadable, problems, self._hint(found, meaning), found.channel_names)
        decided |= {
            "layout": found.layout.name or self.layout,
            "channel_patterns": self.channel_patterns or found.channel_patterns,
            **self.keys_of(meaning),
            "run_order": self._run_order(found, surveys),
            "tiles": self._tiles(surveys),
        }
        if not self.windowed and any(self.at_scale_of(s.shape, s.spacing).windowed for s in surveys):
            decided |= {"tiles": True, "scale": scales.of_training(self)}
        decoded = replace(self, **decided)._decode(found, meaning, surveys)
        if self.tiles is None and not (decided["tiles"] or self.scored_whole) and _erased(decoded).max() > _MANY:
            log.info("Images:     resizing would erase a class from many of its masks")
            decided["tiles"] = True
            decoded = replace(self, **decided)._decode(found, meaning, surveys)
        source = replace(self, **decided)
        source._report_grid(decoded, meaning.classes, surveys)
        meanings.report(meaning, decoded.sizes.sum(0), sum(math.prod(s.shape) for s in surveys), self)
        return replace(source._split(found, meaning, surveys, decoded), inferred=decided)

    def ordered(self, entries: list[FileEntry]) -> list[FileEntry]:
        """Returns the entries in the order, and under the names, that the examples have."""
        return sorted(entries, key=lambda entry: (entry.key, entry.name))

    def content(self, surveys: Sequence[Survey], sizes: np.ndarray) -> str:
        """Hashes the examples for the run's fingerprint."""
        return digest([survey.hash for survey in surveys], sizes.tolist())

    def keys_of(self, meaning: MaskClasses) -> dict[str, object]:
        return {"mask_values": meaning.mask_values, "ignore_values": meaning.ignore_values}

    def mask_stats(self, mask: Raster) -> stats.MaskStats:
        return stats.measure(mask)

    def meaning(self, found: FoundLayout, masks: Masks) -> MaskClasses:
        if found.drawings:
            return meanings.of_drawings(self, found.annotations.all_labels())
        return named.classes_of(self, masks, found.label_maps(is_settled=bool(self.classes and self.mask_values)))

    def _masks(self, surveys: Sequence[Survey]) -> Masks:
        parts = (part for survey in surveys for part in zip(survey.entry.mask_files, survey.masks, strict=False))
        masks = {path: stats.MaskStats(**found) for path, found in parts}
        if again := [str(path) for path, found in masks.items() if found.overlap > _SAME_REGION]:
            self.doubt(
                "masks",
                f"Some images have several masks of the same region, as from two annotators:{bullets(again, 5)}\n"
                "Choose one of each with --data.masks=PATTERN.",
                "To take their union",
            )
        return masks

    def _hint(self, found: FoundLayout, meaning: MaskClasses) -> str:
        hints = [_ABOUT_MISSING] if found.pairing.unmasked and not self.missing_is_empty else []
        if found.pairing.unmasked and found.pairing.unused:
            hints.append(proposals.advice(found.names, self.suffixes))
        return "\n".join([*hints, *[_ABOUT_VALUES] * bool(meaning.problems)])

    def _run_order(self, found: FoundLayout, surveys: Sequence[Survey]) -> str | None:
        if not found.has_run_lengths:
            return self.run_order
        drawn = [(found.drawings[s.entry.name], (s.shape[0], s.shape[1])) for s in surveys if s.entry.mask]
        sample = [(drawing, size) for drawing, size in drawn if drawing.shapes][:_SAMPLED]
        order = self.run_order or ("rows" if run_lengths.go_along_rows(sample) else "columns")
        log.info("Runs:       they go by %s; check with `show`, since --data.run_order=columns|rows sets it", order)
        return order

    def _tiles(self, surveys: Sequence[Survey]) -> bool | None:
        """Decides whether resizing would lose too much: the images are large, or they are long strips."""
        if self.tiles is not None or self.windowed:
            return self.tiles
        sizes, limit = np.array([survey.shape for survey in surveys]), 3 * max(self.size)
        short, long = np.median(sizes.min(1)), np.median(sizes.max(1))
        return bool(short > limit or long > max(limit, 2 * short))

    def read_mask(self, found: FoundLayout, meaning: MaskClasses, survey: Survey, image: Raster | None) -> np.ndarray:
        """Returns the class of each position. `image` is opened only if it is needed and not given."""
        entry, has_gaps = survey.entry, survey.stats.get("no_data") and not self.score_no_data
        if image is None and (has_gaps or not self.pixels):
            image = self.file_reader.open_all(entry.files)
        if drawing := found.drawings.get(entry.name):
            drawing = run_lengths.along_rows(drawing) if self.run_order == "rows" and found.has_run_lengths else drawing
            mask = self.painted(drawing, survey.shape, meaning)
        else:
            like = image or Raster(np.broadcast_to(np.uint8(0), (*survey.shape, 1)))
            mask = self.joined(entry, like, meaning)
        no_data = image.no_data if image and has_gaps else None
        return mask if no_data is None else np.where(no_data, np.uint8(IGNORE), mask)

    def painted(self, drawing: Drawing, shape: tuple[int, ...], meaning: MaskClasses) -> np.ndarray:
        return drawing.paint(shape, meaning.labels, meaning.background)

    def joined(self, entry: FileEntry, like: Raster, meaning: MaskClasses) -> np.ndarray:
        """Reads an example's mask files into one mask, on the grid of `like`."""
        mask = np.full(like.shape, meaning.background, np.uint8)
        for classes in (named.read(part, meaning) for part in opening.opened(self, entry, like)):
            mask = np.where(classes == meaning.background, mask, classes) if entry.masks else classes
        return mask

    def for_training(self, mask: np.ndarray) -> np.ndarray:
        """Turns a mask on the network's grid into the targets that patches are cut from."""
        return mask

    def _decode(self, found: FoundLayout, meaning: MaskClasses, surveys: Sequence[Survey]) -> _Decoded:
        """Decodes the examples into the cache: resized, or whole for crops to be cut from."""
        entries, reader = [survey.entry for survey in surveys], self.file_reader
        names = [entry.case or entry.name for entry in entries]
        reading = (self.run_order, self.encoding, self.score_no_data, found.annotations.labels)
        only_masks = GLANCING.get() and not self.windowed
        key = (
            self.stamps(entries),
            [*self.input_keys, *["only masks"] * only_masks],
            (meaning.legend, meaning.labels, meaning.background, meaning.by_id, meaning.reuses_ids, reading),
        )

        def example(survey: Survey) -> Batch:
            image = None if only_masks else reader.open_all(survey.entry.files)
            inputs = reader.case(image).inputs[0] if image else np.zeros((*self.size, self.channels), self.pixel_type)
            own = self.read_mask(found, meaning, survey, image)
            mask = self.for_training(resize_mask(own, inputs.shape[:-1]))
            original = {"targets": own} if self.windowed and mask is not own else {}
            counts = {"sizes": count_classes(own), "kept": count_classes(mask)}
            return {"inputs": inputs, "mask": mask, "hash": hashed(), **original, **counts}

        geometry = self._geometry(surveys)
        if self.windowed:
            store = Store("patches", key, surveys, example, reader.at_once, self.size)
            sizes, kept = (
                np.array([store.column(i, c).tolist() for i in range(len(names))]) for c in ("sizes", "kept")
            )
            training: Examples = Patches(store, names, self.size, self.foreground)
            scored: Examples = store.whole(names, geometry)
        else:
            arrays, _ = decode_once("folders", key, surveys, example)
            sizes, kept, inputs = np.array(arrays["sizes"]), np.array(arrays["kept"]), arrays["inputs"]
            training = InMemory({"inputs": inputs, "targets": arrays["mask"]}, names)
            scored = InMemory(training.arrays | geometry, names) if geometry else training

            def with_original_mask(index: int, _: object) -> Batch:
                targets = self.read_mask(found, meaning, surveys[index], None)
                return {"inputs": inputs[index], "targets": targets} | {k: v[index] for k, v in geometry.items()}

            scored = Threaded(with_original_mask, names) if self.original_masks else scored
        return _Decoded(training, scored, sizes[:, : len(meaning.classes)], kept[:, : len(meaning.classes)])

    def _geometry(self, surveys: Sequence[Survey]) -> dict[str, np.ndarray]:
        """Returns the physical size of a position of each scored mask, if all files give it, and volumes' spacings."""
        resized = [1 if self.scored_whole else math.prod(s.shape) / math.prod(self.size) for s in surveys]
        units = set.intersection(*(set(survey.position_size) for survey in surveys))
        sizes = {unit: np.multiply([s.position_size[unit] for s in surveys], resized) for unit in units}
        return sizes | ({} if self.pixels else {"spacing": np.array([s.spacing or (1, 1, 1) for s in surveys])})

    def _report_grid(self, decoded: _Decoded, classes: Sequence[str], surveys: Sequence[Survey]) -> None:
        """Says how images reach the network's size, and which classes that erases."""
        if self.pixels and self.tiles:
            at = "their own resolution" if self.scale == 1 else f"{self.scale:g} times their resolution"
            log.info("Images:     cut into %d×%d crops at %s; --data.tiles=false resizes them instead", *self.size, at)
        elif self.pixels:
            log.info("Images:     resized to %d×%d; --data.tiles=true crops them instead", *self.size)
        had = decoded.sizes > 0
        lines = [
            f"{name}: from {lost.sum()} of its {present.sum()} masks, as in {surveys[lost.argmax()].entry.name}"
            for name, lost, present in zip(classes, (had & (decoded.kept == 0)).T, had.T, strict=True)
            if lost.any()
        ]
        remedy = "--data.tiles=true at --data.scale=1 keeps every pixel" if self.pixels else "Lower --data.spacing"
        where = "from training" if self.scored_whole else "from training and from scores"
        message = f"Resizing erases these classes, {where}:{bullets(lines)}\n{remedy}."
        if not self.scored_whole and _erased(decoded).max() > _MANY:
            self.doubt("erased_classes", f"{message} --data.original_masks=true scores them all.", "To lose them")
        elif lines:
            log.warning("%s", message)

    def _split(self, found: FoundLayout, meaning: MaskClasses, surveys: list[Survey], decoded: _Decoded) -> Splits:
        entries, present = [survey.entry for survey in surveys], decoded.sizes > 0
        rarest = np.where(present, present.sum(0), np.inf).argmin(1)
        assignment = self.assign(surveys, rarest, found.folds() if self.given_splits else [])
        train, valid, test = assignment.masks.values()
        if test.any() and not present[test].any() and found.layout.name != "plain":  # As Cityscapes withholds them.
            log.info("The test masks hold no class, so they are not scored. `predict` can label those images.")
            test[:] = False
        self.report_classes(entries, meaning.classes, present, assignment.masks)
        marked = np.asarray(np.delete(present, meaning.background, 1).any(1))
        if train.any() and not marked[train].any():
            self.doubt("empty_split", "No training mask marks anything. Check them with `show`.", "If that is meant")
        for name, held in (("validation", valid), ("test", test)):
            if train.any() and held.any() and not marked[held].any():
                self.doubt(
                    "empty_split",
                    f"No {name} mask marks anything, so a model that finds nothing would score 1 there. "
                    f"{marked.sum()} of the {len(marked)} masks do; one that is alone stays in training. "
                    "Label more, lower --data.folds, or name those for validation in --data.valid_list=FILE.",
                    "To train all the same",
                )
        rest = {"content": self.content(surveys, decoded.sizes), "counts": decoded.sizes[train].sum(0)}
        splits = self.divided(surveys, assignment, decoded.training, decoded.scored, classes=meaning.classes, **rest)
        about = found.description
        regions = {
            "regions": meaning.regions or (about.regions if about else ()),
            "regions_class_order": about.painted if about else (),
        }
        regions = regions if self.regions and not self.nonzero_is_foreground else {}
        return replace(splits, eval_train=decoded.scored.select(train), **regions)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Decathlon(MaskFolder, kind="decathlon"):
    """A `MaskFolder` with the customs of the Medical Segmentation Decathlon (Antonelli et al., arXiv 2106.05735).

    It reads volumes, calls each by its id, and carves 15% for test and 10% for validation.

    Example:
        >>> kireji.Decathlon(dir="Task09_Spleen", spacing=(1.5, 1.5, 2))
    """

    reader: str | None = "volumes"
    size: tuple[Count, ...] = VolumeReader.size
    channels: Count = 1
    window: tuple[float, ...] = SOFT_TISSUE
    folds: Annotated[int, Range(2)] | None = None
    valid_fraction: Annotated[float, Range(0.0001, 0.5)] | None = 0.1
    test_fraction: Annotated[float, Range(0, 0.5)] = 0.15

    def ordered(self, entries: list[FileEntry]) -> list[FileEntry]:
        named = layouts.with_unique_ids(sorted(entries, key=lambda entry: entry.files), self.suffixes)
        return [replace(entry, case=entry.id) for entry in named]

    def content(self, surveys: Sequence[Survey], sizes: np.ndarray) -> str:
        return digest([survey.hash_with_mask or survey.hash for survey in surveys])


def _erased(decoded: _Decoded) -> np.ndarray:
    """Returns, for each class, the share of its masks from which resizing erases it. A single mask does not count."""
    lost = np.sum((decoded.sizes > 0) & (decoded.kept == 0), axis=0)
    return (lost > 1) * lost / np.maximum(np.sum(decoded.sizes > 0, axis=0), 1)


def _misdrawn(found: FoundLayout, surveys: Sequence[Survey]) -> list[str]:
    """Returns a line for each drawing that was made on an image of another size."""
    problems = []
    for survey in surveys:
        if (drawing := found.drawings.get(survey.entry.name)) and drawing.size:
            try:
                check_size(f"{drawing.file}: the mask of {drawing.image}", drawing.size, survey.shape)
            except BadFile as error:
                problems.append(str(error))
    return problems
