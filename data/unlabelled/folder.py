"""Reads a folder of inputs without targets, each file as `predict` would read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.config import to_dict
from common.console import log
from common.errors import UserError, bullets
from data import files
from data.cache.decoded import attempt_all, hashed, refuse, stamps
from data.cache.patches import Store
from data.examples import Batch, Examples, Threaded
from data.formats.images import BadFile
from data.source import Source
from data.unlabelled.likeness import signature

_OF_MASKS = ("mask", "label", "annot", "trimap", "groundtruth", "ground_truth")
_NOT_SHAPING = ("dir", "unlabelled", "labelled", "fold", "mean", "std")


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
    """The inputs below `folder`, but for those in a folder whose name says that it holds masks."""
    if not folder.is_dir():
        raise UserError(f"--{key}: there is no folder {folder}.")
    by_folder = {path: _mask_folder(path.relative_to(folder)) for path, _ in source.list_inputs(folder)}
    if skipped := sorted(set(filter(None, by_folder.values()))):
        log.info("Leaving out %s, which by name hold masks.", ", ".join(f"{name}/" for name in skipped))
    if not (paths := [path for path, mask_folder in by_folder.items() if not mask_folder]):
        raise UserError(f"--{key}: {folder} holds no file that ends in {', '.join(source.suffixes)}.")
    return paths


def _mask_folder(name: Path) -> str | None:
    def holds_masks(part: str) -> bool:
        return any(word in part for word in _OF_MASKS) and "labell" not in part and "labeled" not in part

    return next((part for part in name.parts[:-1] if holds_masks(files.folded(part))), None)


def decode(source: Source, folder: Path, paths: Sequence[Path]) -> Decoded:
    """`source` must hold what its own files decided, such as the window and the spacing."""
    if getattr(source, "skip_unreadable", False):
        paths = _readable(source, paths)

    def case(path: Path) -> Batch:
        inputs = source.read_case(path).inputs[0]
        return {"inputs": inputs, "signature": signature(inputs), "hash": hashed(inputs.tobytes())}

    settings = {key: value for key, value in to_dict(source).items() if key not in _NOT_SHAPING}
    key = (list(map(str, paths)), stamps(files.walk(folder, ("",))), settings)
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
