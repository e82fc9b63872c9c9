"""The one path from a user's files to examples: list them, survey them, decide, decode, and split.

A subclass brings the layout and the targets. The reader brings the file format, and `SplitKeys` the split policy.
"""

import contextlib
import contextvars
import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from tabulate import tabulate

from kireji.common.cache import cached_json
from kireji.common.console import log
from kireji.common.errors import UserError, bullets
from kireji.common.parsing import member
from kireji.data import files, identity
from kireji.data.cache import VERSION, attempt_all, hashed, refuse, stamps
from kireji.data.examples import Examples
from kireji.data.folders.naming import FileEntry
from kireji.data.folders.readers import ImageReader, Reader, Survey, VolumeReader
from kireji.data.folders.readers.channels import ChannelFiles
from kireji.data.folders.splitting import Assignment, SplitKeys
from kireji.data.formats import unread
from kireji.data.formats.images import BadFile, Raster
from kireji.data.formats.volumes.spool import decoding_once
from kireji.data.preparation import Preparation
from kireji.data.shapes import SIZES
from kireji.data.source import Case, Splits

MeasureMasks = Callable[[FileEntry, Raster], tuple[list[dict[str, Any]], Raster]]
"""From an example and its input, to the statistics of each of its masks, and the first of them."""


GLANCING = contextvars.ContextVar("glancing", default=False)


@contextlib.contextmanager
def glancing() -> Iterator[None]:
    """Lets folders load only what a planner measures. They then skip decoding their images a second time."""
    token = GLANCING.set(True)
    try:
        yield
    finally:
        GLANCING.reset(token)


@dataclass(frozen=True)
class Folder(SplitKeys, abstract=True):
    """A user's own images or volumes."""

    skip_unreadable: bool = False
    """Leave out the examples that cannot be read, and count them."""

    @functools.cached_property
    def file_reader(self) -> Reader:
        """The reader, which follows this source's keys."""
        return member(Reader, self.reader or "images", "data.reader")(self)

    rank = property(lambda self: self.file_reader.rank)  # type: ignore[assignment]
    pixels = property(lambda self: self.file_reader.pixels)  # type: ignore[assignment]
    suffixes = property(lambda self: self.file_reader.suffixes)  # type: ignore[assignment]
    output_suffix = property(lambda self: self.file_reader.output_suffix)  # type: ignore[assignment]

    @property
    def pixel_type(self) -> type[np.unsignedinteger]:
        return np.uint16 if self.bits == 16 else np.uint8

    def detected(self) -> Self:
        """Returns this source with the reader for most of its files, and with a default size of that reader's rank."""
        source = self
        if not (self.reader or self.fake) and self.dir and self.beside("").is_dir():
            source = replace(self, reader=self._likeliest_reader())
        if len(source.size) != source.rank and source.size == type(self).size:
            source = replace(source, size=source.file_reader.size)
        return source

    def _likeliest_reader(self) -> str:
        readers = {kind: cls(self) for kind, cls in reversed(Reader.family.items())}  # A user's own wins a tie.
        root, patterns = self.beside(""), [getattr(self, key, None) or "" for key in ("images", "masks")]
        for pattern in filter(None, patterns):
            if len(fitting := [kind for kind, r in readers.items() if pattern.lower().endswith(r.suffixes)]) == 1:
                return fitting[0]
        by_suffix, counts = defaultdict(list), dict.fromkeys(readers, 0)
        for path in files.walk(root, tuple(suffix for reader in readers.values() for suffix in reader.suffixes)):
            by_suffix[path.suffix.lower()].append(path)
        for paths, (kind, reader) in itertools.product(by_suffix.values(), readers.items()):
            counts[kind] += len(paths) * (paths[0].name.lower().endswith(reader.suffixes) and reader.takes(paths))
        if any(counts.values()):
            return max(counts, key=counts.__getitem__)
        return next((kind for kind, reader in readers.items() if next(reader.walk(root), None)), "images")

    def idle_keys(self) -> dict[str, str]:
        others = {*ImageReader.uses, *VolumeReader.uses} - set(self.file_reader.uses)
        return super().idle_keys() | dict.fromkeys(others, f"it does not apply to {self.file_reader.noun}s")

    def preparation(self) -> Preparation:
        return self.file_reader.preparation(super().preparation())

    def read_image(self, file: Path) -> np.ndarray:
        """Returns an image file as `[height, width, channels]` pixels of `pixel_type`, at its own size."""
        return self._image_reader.to_pixels(self.file_reader.open_all([file]))

    def to_pixels(self, values: np.ndarray) -> np.ndarray:
        """Does what `read_image` does, for a file's `[height, width, bands]` values that are in memory already."""
        return self._image_reader.to_pixels(Raster(np.atleast_3d(values)))

    @property
    def _image_reader(self) -> ImageReader:
        if not isinstance(self.file_reader, ImageReader):
            raise UserError(f"This data holds {self.file_reader.noun}s, which have no pixels. Use `read_case`.")
        return self.file_reader

    @functools.cached_property
    def channel_files(self) -> ChannelFiles:
        return ChannelFiles(self.channel_patterns, self.suffixes)

    def read_case(self, path: Path) -> Case:
        """Reads a file for `predict`. Where each channel is a file, any one of them stands for all."""
        reader = self.file_reader
        raster = reader.open_all(self.channel_files.beside(path))
        if cause := reader.unlike(raster.shape, raster.spacing, reader.measure(raster, None)):
            raise BadFile(f"{path}: {cause}")
        return reader.case(raster)

    def files_of_input(self, path: Path) -> list[Path]:
        try:
            channels = self.channel_files.beside(path)
        except BadFile:  # Reading the case reports it.
            channels = [path]
        return [file for channel in channels for file in self.file_reader.files_of(channel, headers=True)]

    def list_inputs(self, given: Path, skip: tuple[str, ...] = ()) -> Iterator[tuple[Path, Path]]:
        root = Path(os.path.abspath(given if given.is_dir() else given.parent))
        paths = filter(self.file_reader.is_input, self.file_reader.walk(given, skip)) if given.is_dir() else [given]
        for path, case in self.channel_files.cases(paths):
            folder = case.parent.relative_to(root) if case.parent.is_relative_to(root) else Path()
            yield path, folder / (case.name + self.file_reader.output_suffix_of(path))

    def load(self) -> Splits:
        source = self.detected()
        with decoding_once():
            splits = source.load_files()
        return replace(splits, inferred={"reader": source.reader} | (splits.inferred or {}))

    def generate(self) -> Splits:
        few_whole_volumes = {"train": 256, "valid": 2, "test": 2}
        sizes = few_whole_volumes if self.scored_whole and not self.pixels else SIZES
        return self._generated(self.default_classes(), self.file_reader.imitate, sizes)

    def load_files(self) -> Splits:
        """Does `load` for a source that knows its reader."""
        raise NotImplementedError

    def list_files(self, root: Path) -> list[Path]:
        found = list(self.file_reader.walk(root))
        if others := self.unread_in(root):
            if not found:
                raise UserError(
                    f"--data.dir: {root} holds only {unread.spelled(others)}, which is not read. {unread.REMEDY}"
                )
            log.warning("Leaving out files in formats that are not read: %s. %s", unread.spelled(others), unread.REMEDY)
        return found

    def unread_in(self, root: Path) -> Counter[str]:
        return unread.among(files.walk(root, tuple(unread.FORMATS)), self.suffixes)

    def stamps(self, entries: Sequence[FileEntry]) -> object:
        """Returns a cache key that changes when a file does, when files are paired anew, or when they are read anew."""
        paths = dict.fromkeys(path for entry in entries for path in (*entry.files, *entry.mask_files))
        found = stamps(file for path in paths for file in self.file_reader.files_of(path, headers=True))
        pairs = [(*entry.files, *entry.mask_files, *entry.mask_classes) for entry in entries]
        reading = self.file_reader.code, self.exif, self.ignore_affines, self.paper, sorted({2, 4} & set(self.bands))
        return VERSION, found, pairs, reading

    @property
    def input_keys(self) -> list[object]:
        """The settings that shape the network's inputs, for a cache key."""
        of_reader = [getattr(self, key) for key in self.file_reader.uses]
        return [self.channels, self.tile_scale, self.windowed or self.size, self.usual_spacings, *of_reader]

    def survey(
        self, entries: Sequence[FileEntry], measure_masks: MeasureMasks | None = None
    ) -> tuple[list[Survey], list[str]]:
        """Opens every example once. Returns the surveys, and a line for each example that cannot be read."""
        reader = self.file_reader

        def measure(entry: FileEntry) -> dict[str, Any]:
            raster = reader.open_all(entry.files)
            of_masks, mask = measure_masks(entry, raster) if entry.mask and measure_masks else ([], None)
            shown = raster.shown()
            values = shown.values[..., : shown.layout.bands]
            stored = [file for path in entry.files for file in reader.files_of(path)]
            masks = [file for path in entry.mask_files if mask for file in reader.files_of(path)]
            return {
                "shape": raster.shape,
                "spacing": [float(side) for side in raster.spacing],
                "position_size": raster.position_size,
                "subject": raster.subject,
                "stats": reader.measure(raster, mask),
                "masks": of_masks,
                "hash": hashed(*stored).item().decode(),
                "hash_with_mask": hashed(*stored, *masks).item().decode() if masks else "",
                "id": identity.content_id(values),
                "signature": identity.signature(values).astype("<f2").tobytes().hex(),
            }

        def measure_all() -> list[object]:
            rows = attempt_all(measure, entries, "Checking files", reader.at_once)
            return [str(row) if isinstance(row, BadFile) else row for row in rows]

        rows, surveys = cached_json("surveys", (self.stamps(entries), bool(measure_masks)), measure_all), []
        for entry, row in zip(entries, rows, strict=True):
            if isinstance(row, dict):
                row["signature"] = np.frombuffer(bytes.fromhex(row["signature"]), "<f2")
                surveys.append(Survey(entry, tuple(row.pop("shape")), tuple(row.pop("spacing")), **row))
        return surveys, [row for row in rows if isinstance(row, str)]

    def decide(
        self,
        surveys: Sequence[Survey],
        unreadable: Sequence[str],
        problems: Sequence[str] = (),
        hint: str = "",
        channel_names: tuple[str, ...] = (),
    ) -> tuple[dict[str, Any], list[Survey]]:
        """Decides how the files become inputs. Returns those keys, and the examples that fit them.

        One message refuses all `problems`, and all examples that cannot be read unless those are to be skipped.
        """
        unlike = {s.entry: cause for s in surveys if (cause := self.file_reader.unlike(s.shape, s.spacing, s.stats))}
        unreadable = [*unreadable, *(f"{entry.image}: {cause}" for entry, cause in unlike.items())]
        surveys = [survey for survey in surveys if survey.entry not in unlike]
        # A doubt about the rest must not hide the files that are plainly broken.
        self._refuse(problems, unreadable, hint, len(surveys))
        decided = self.file_reader.decide(surveys, channel_names)
        return decided, replace(self, **decided).usable(surveys, unreadable)

    def usable(self, surveys: Sequence[Survey], unreadable: Sequence[str]) -> list[Survey]:
        """Returns the examples that fit the keys. The others and the `unreadable` are refused, or skipped if asked."""
        misfits = {survey.entry: cause for survey in surveys if (cause := self.file_reader.misfit(survey))}
        skipped = [*unreadable, *(f"{entry.image}: {cause}" for entry, cause in misfits.items())]
        self._refuse([], skipped, "", len(surveys) - len(misfits))
        if skipped:
            log.warning("Skipping %d unreadable %ss:%s", len(skipped), self.file_reader.noun, bullets(skipped))
        return [survey for survey in surveys if survey.entry not in misfits]

    def _refuse(self, problems: Sequence[str], unreadable: Sequence[str], hint: str, usable: int) -> None:
        unreadable = [] if self.skip_unreadable and usable else unreadable
        skip = f" --data.skip_unreadable=true leaves unreadable {self.file_reader.noun}s out."
        faults = sorted([*problems, *unreadable], key=lambda line: files.natural(Path(line.split(": ")[0]).name))
        refuse(faults, f"Mend or remove them.{skip if unreadable and usable else ''} {hint}".strip())
        if not usable:
            raise UserError(f"--data.dir: {self.dir} has no {self.file_reader.noun} with a label.")

    def divided(
        self, surveys: Sequence[Survey], assignment: Assignment, training: Examples, scored: Examples, **rest: Any
    ) -> Splits:
        """Makes the splits from all the examples, in their forms for training and for scoring."""
        train, valid, test = assignment.masks.values()
        training.ids = scored.ids = np.array([survey.id for survey in surveys], np.uint64)
        groups = assignment.groups and dict(zip(scored.names.tolist(), assignment.groups, strict=True))
        eval_train = None if training is scored else scored.select(train)
        parts = training.select(train), scored.select(valid), scored.select(test)
        return Splits(*parts, eval_train=eval_train, groups=groups or None, can_be_divided=True, **rest)

    def report_classes(
        self, entries: Sequence[FileEntry], classes: Sequence[str], present: np.ndarray, splits: dict[str, np.ndarray]
    ) -> None:
        """Prints the number of examples by class and split, where `present[example, class]`."""
        noun = self.file_reader.noun
        counts = {name: present[mask].sum(0) for name, mask in splits.items() if mask.any()}
        log.info("%s\n", tabulate({f"{noun}s with class": classes, **counts}, "keys", disable_numparse=[0]))
        if "train" not in counts:
            return
        if untrained := np.flatnonzero(sum(counts.values()) * (counts["train"] == 0)).tolist():
            lines = [
                f"{entries[i].name}: {classes[c]}" for c in untrained for i in np.flatnonzero(present[:, c]).tolist()
            ]
            self.doubt(
                "untrained_classes",
                f"These classes are only in validation or test: {', '.join(classes[c] for c in untrained)}."
                f"{bullets(lines)}\nAdd training {noun}s of them, or remove these.",
                "To score them all the same",
            )
        for name in sorted(counts.keys() & {"train", "valid"}):
            if missing := [label for label, count in zip(classes, counts[name], strict=True) if not count]:
                log.warning("No %s %s has these classes: %s.", name, noun, ", ".join(missing))
