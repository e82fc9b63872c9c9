"""Reads folders of inputs without targets: as a source for pretraining, or as `data.unlabelled`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar, NamedTuple

import numpy as np

from kireji.common.config import Count, Range, to_dict
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.cache import Patches, Store, centre_of, hashed, stamps
from kireji.data.examples import Batch, Examples, Threaded
from kireji.data.folders import nnunet
from kireji.data.folders.folder import Folder
from kireji.data.folders.naming import FileEntry, is_named_like_a_mask, split_by_folder
from kireji.data.folders.readers.volumes import VolumeReader
from kireji.data.identity import content_id, signature
from kireji.data.source import Source, Splits


class Unlabelled(NamedTuple):
    """A folder's inputs, decoded."""

    names: list[str]
    """Each file's path below the folder."""
    ids: np.ndarray
    subjects: list[str]
    """As the headers name them, or blank."""
    store: Store

    def for_training(self, source: Source) -> Examples:
        if source.windowed:
            examples: Examples = Patches(self.store, self.names, source.size, foreground=0).without_targets()
        else:
            examples = Threaded(lambda index, _: {"inputs": self.store.column(index, "inputs")}, self.names)
        examples.ids = self.ids
        return examples

    def signatures(self) -> np.ndarray:
        return np.stack([np.array(self.store.column(index, "signature")) for index in range(len(self.names))])


def list_inputs(source: Source, folder: Path, key: str) -> list[Path]:
    """Lists the inputs below `folder`, but for those that are named like masks."""
    if not folder.is_dir():
        raise UserError(f"--{key}: there is no folder {folder}.")
    found = [path for path, _ in source.list_inputs(folder, _workdirs_in(folder))]
    if not found:
        raise UserError(f"--{key}: {folder} holds no file that ends in {', '.join(source.suffixes)}.")
    paths = [path for path in found if not is_named_like_a_mask(path.relative_to(folder), source.suffixes)]
    if not paths:
        raise UserError(f"--{key}: every file in {folder} is named like a mask, such as {found[0]}. Rename them.")
    if masks := sorted(set(found) - set(paths)):
        log.info(
            "Leaving out %d files named like masks, such as %s. If they are not, rename them.", len(masks), masks[0]
        )
    return paths


def _workdirs_in(folder: Path) -> tuple[str, ...]:
    """Finds the runs below `folder`, whose pictures are no inputs."""
    logs = (path for path in files.walk(folder, ("log.txt",)) if path.with_name("config.json").exists())
    return tuple(os.path.realpath(path.parent) for path in logs if path.parent != folder)


def entries_of(source: Folder, folder: Path, paths: Sequence[Path]) -> list[FileEntry]:
    names = {path: path.relative_to(folder).as_posix() for path in paths}
    return [
        FileEntry(path, name, split_by_folder(name), channels=tuple(source.channel_files.beside(path)))
        for path, name in names.items()
    ]


def decode(source: Source, folder: Path, paths: Sequence[Path]) -> Unlabelled:
    """Decodes files into the cache. `source` must hold what its own files decided, such as the window."""
    if isinstance(source, Folder) and not source.windowed:  # They must all be resized alike, whatever their size.
        source = replace(source, allow=(*source.allow, "size"), usual_spacings=())
    usable, reader = {}, source.file_reader if isinstance(source, Folder) else None
    if isinstance(source, Folder):
        surveys, unreadable = source.survey(entries_of(source, folder, paths))
        usable = {survey.entry.image: survey for survey in source.usable(surveys, unreadable)}
        paths, key = list(usable), (source.stamps([survey.entry for survey in surveys]), source.input_keys)
    else:
        key = stamps(paths), list(to_dict(source).values())

    def case(path: Path) -> Batch:
        case = source.read_case(path)
        inputs, survey = case.inputs[0], usable.get(path)
        known = survey.id if survey else content_id(inputs if case.picture is None else case.picture)
        content = hashed(*(reader.files_of(path) if reader else [path]))
        return {"inputs": inputs, "signature": signature(inputs), "id": np.array([known], "u8"), "hash": content}

    store = Store("unlabelled", key, paths, case, reader.at_once if reader else None)
    found = np.array([store.column(index, "id")[0] for index in range(len(paths))], np.uint64)
    subjects = [files.folded(usable[path].subject) if usable else "" for path in paths]
    return Unlabelled([path.relative_to(folder).as_posix() for path in paths], found, subjects, store)


_NO_TARGET = np.float32(0)


@dataclass(frozen=True)
class UnlabelledImages(Folder, kind="unlabelled_images"):
    """Reads every image or volume below `dir`. Folders named like splits are taken as those.

    Images are resized. Of a volume, training takes random patches of `size`, and scoring the central one.

    Example:
        >>> kireji.UnlabelledImages(dir="photos")
    """

    folds: Annotated[int, Range(2)] | None = 20

    target: ClassVar = "none"
    scored_whole: ClassVar = False

    @property
    def windowed(self) -> bool:
        return not self.pixels

    def load_files(self) -> Splits:
        if self.unlabelled or self.labelled:
            raise UserError("This data has no labels at all. Give one folder, as --data.dir, and no --data.labelled.")
        root = self.folder("It may hold either images or volumes, at any depth.")
        surveys, unreadable = self.survey(entries_of(self, root, list_inputs(self, root, "data.dir")))
        described = description.channels if (description := nnunet.describe(root)) else ()
        fits = surveys and len(described) == len(surveys[0].stats.get("modalities", ()))
        inferred, surveys = self.decide(surveys, unreadable, channel_names=described if fits else ())
        names, _, _, store = decode(replace(self, **inferred), root, [survey.entry.image for survey in surveys])
        patches = Patches(store, names, self.size, foreground=0).without_targets()

        def make(index: int, rng: np.random.Generator | None) -> Batch:
            inputs = patches.make(index, rng)["inputs"] if rng else centre_of(store.column(index, "inputs"), self.size)
            return {"inputs": inputs, "targets": _NO_TARGET}

        examples, assignment = Threaded(make, names), self.assign(surveys, np.zeros(len(names), int))
        return self.divided(surveys, assignment, examples, examples, content=store.content, inferred=inferred)

    def generate(self) -> Splits:
        return replace(super().generate(), classes=())


@dataclass(frozen=True)
class UnlabelledVolumes(UnlabelledImages, kind="unlabelled_volumes"):
    """Reads every volume below `dir` as `UnlabelledImages` does, whatever else the folder holds.

    Example:
        >>> kireji.UnlabelledVolumes(dir="scans", size=(64, 64, 64))
    """

    reader: str | None = "volumes"
    size: tuple[Count, ...] = VolumeReader.size
    channels: Count = 1
