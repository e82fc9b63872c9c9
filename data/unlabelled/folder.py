"""Reads a folder of inputs without targets, each file as `predict` would read it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kireji.common.config import to_dict
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.cache import Store, hashed, stamps
from kireji.data.examples import Batch, Examples, Threaded
from kireji.data.folders.folder import Folder
from kireji.data.folders.naming import Entry, is_named_like_a_mask, split_by_folder
from kireji.data.folders.readers.channels import ChannelFiles
from kireji.data.identity import content_id, signature
from kireji.data.source import Source


class Unlabelled(NamedTuple):
    """A folder's inputs, decoded."""

    names: list[str]
    """Each file's path below the folder."""
    ids: np.ndarray
    store: Store

    def for_training(self, source: Source) -> Examples:
        if source.windowed:
            examples: Examples = self.store.patches(self.names, source.size, foreground=0).without_targets()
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


def entries_of(source: Folder, folder: Path, paths: Sequence[Path]) -> list[Entry]:
    channels, names = (
        ChannelFiles(source.channel_patterns, source.suffixes),
        (p.relative_to(folder).as_posix() for p in paths),
    )
    return [
        Entry(path, name, split_by_folder(name), channels=tuple(channels.beside(path)))
        for path, name in zip(paths, names, strict=True)
    ]


def decode(source: Source, folder: Path, paths: Sequence[Path]) -> Unlabelled:
    """Decodes files into the cache. `source` must hold what its own files decided, such as the window."""
    ids, reader = {}, source.file_reader if isinstance(source, Folder) else None
    if isinstance(source, Folder):
        surveys, unreadable = source.survey(entries_of(source, folder, paths))
        ids = {survey.entry.image: survey.id for survey in source.usable(surveys, unreadable)}
        paths, key = list(ids), (source.stamps([survey.entry for survey in surveys]), source.input_keys)
    else:
        key = stamps(paths), list(to_dict(source).values())

    def case(path: Path) -> Batch:
        case = source.read_case(path)
        known = ids.get(path) or content_id(case.inputs[0] if case.picture is None else case.picture)
        content = hashed(*(reader.files_of(path) if reader else [path]))
        return {
            "inputs": case.inputs[0],
            "signature": signature(case.inputs[0]),
            "id": np.array([known], "u8"),
            "hash": content,
        }

    store = Store("unlabelled", key, paths, case, reader.at_once if reader else None)
    found = np.array([store.column(index, "id")[0] for index in range(len(paths))], np.uint64)
    return Unlabelled([path.relative_to(folder).as_posix() for path in paths], found, store)
