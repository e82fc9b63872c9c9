"""Reads a folder of inputs without targets, each file as `predict` would read it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kireji.common.config import to_dict
from kireji.common.console import log
from kireji.common.errors import UserError, bullets
from kireji.data import files
from kireji.data.cache.decoded import attempt_all, hashed, refuse, stamps
from kireji.data.cache.patches import Store
from kireji.data.examples import Batch, Examples, Threaded
from kireji.data.formats import volumes
from kireji.data.formats.images import BadFile
from kireji.data.source import Source
from kireji.data.unlabelled.likeness import signature

_FOLDER_OF_MASKS = re.compile(
    r"(masks?|labels?(tr|ts|va)?|annot(ations?)?|trimaps?|ground[ _-]?truths?|_manual)(?![a-z])"
    r"|^(gt|gtfine|gtcoarse|segs?|segmentation(s|class|object))$"
)
_NEGATED = re.compile(r"(?<![a-z])(no|non|with|without)[ _-]|^(un|no)(mask|label|annot)")
_FILE_OF_A_MASK = re.compile(r"[_-](mask|seg|segmentation|gt|label)\.[a-z.]+$")
_NOT_SHAPING = (
    *("dir", "unlabelled", "labelled", "mean", "std", "classes", "foreground", "workers"),
    *("fold", "folds", "test_fraction", "group_pattern", "group_table", "valid_list"),
)


@dataclass(frozen=True)
class Decoded:
    names: list[str]
    """Each file's path below the folder."""
    store: Store

    def for_training(self, source: Source) -> Examples:
        if source.windowed:
            return self.store.patches(self.names, source.size, foreground=0).without_targets()
        return Threaded(lambda index, _: {"inputs": self.store.column(index, "inputs")}, self.names)

    def signatures(self) -> np.ndarray:
        return np.stack([np.array(self.store.column(index, "signature")) for index in range(len(self.names))])


def list_inputs(source: Source, folder: Path, key: str) -> list[Path]:
    """The inputs below `folder`, but for those that are named like masks."""
    if not folder.is_dir():
        raise UserError(f"--{key}: there is no folder {folder}.")
    found = [path for path, _ in source.list_inputs(folder, _workdirs_in(folder))]
    if not found:
        raise UserError(f"--{key}: {folder} holds no file that ends in {', '.join(source.suffixes)}.")
    paths = [path for path in found if not is_named_like_a_mask(path.relative_to(folder))]
    if not paths:
        raise UserError(f"--{key}: every file in {folder} is named like a mask, such as {found[0]}. Rename them.")
    if masks := sorted(set(found) - set(paths)):
        log.info(
            "Leaving out %d files named like masks, such as %s. If they are not, rename them.", len(masks), masks[0]
        )
    return paths


def is_named_like_a_mask(name: Path) -> bool:
    *folders, file = files.folded(name.as_posix()).split("/")
    in_a_folder_of_masks = any(_FOLDER_OF_MASKS.search(part) and not _NEGATED.search(part) for part in folders)
    return in_a_folder_of_masks or bool(_FILE_OF_A_MASK.search(file))


def _workdirs_in(folder: Path) -> tuple[str, ...]:
    """A run's own pictures are no inputs."""
    logs = (path for path in files.walk(folder, ("log.txt",)) if path.with_name("config.json").exists())
    return tuple(os.path.realpath(path.parent) for path in logs if path.parent != folder)


def decode(source: Source, folder: Path, paths: Sequence[Path]) -> Decoded:
    """`source` must hold what its own files decided, such as the window and the spacing."""
    if getattr(source, "skip_unreadable", False):
        paths = _readable(source, paths)

    def case(path: Path) -> Batch:
        inputs = source.read_case(path).inputs[0]
        content = hashed(*(volumes.files_of(path) if source.rank == 3 else [path]))
        return {"inputs": inputs, "signature": signature(inputs), "hash": content}

    settings = {key: value for key, value in to_dict(source).items() if key not in _NOT_SHAPING}
    key = (list(map(str, paths)), stamps(files.walk(folder, ("",), _workdirs_in(folder))), settings)
    store = Store("unlabelled", key, paths, case, at_once=2 if source.rank == 3 else None)
    return Decoded([path.relative_to(folder).as_posix() for path in paths], store)


def _readable(source: Source, paths: Sequence[Path]) -> list[Path]:
    results = list(attempt_all(lambda path: source.read_case(path) and path, paths, "Checking files"))
    problems = [str(result) for result in results if isinstance(result, BadFile)]
    if len(problems) == len(paths):
        refuse(problems)
    if problems:
        log.warning("Skipping %d unreadable files:%s", len(problems), bullets(problems))
    return [result for result in results if isinstance(result, Path)]
