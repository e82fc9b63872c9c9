"""Decides which split each of a user's files is in, and says what was decided."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from tabulate import tabulate

from common.config import Natural, Range
from common.console import log
from common.errors import UserError, bullets
from data import files
from data.cache.decoded import refuse
from data.formats import images
from data.source import Source
from data.splitting import deal, held_out

_UNREAD = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".svs", ".psd", ".dng", ".cr2", ".nef", ".ppm", ".pgm")
SPLITS = ("train", "valid", "test")
ALIASES = {
    "train": "train",
    "training": "train",
    "val": "valid",
    "valid": "valid",
    "validation": "valid",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True)
class Entry:
    image: Path
    name: str
    """The image's path below the data folder."""
    split: str | None
    """None where the folder does not say."""
    label: str = ""
    mask: Path | None = None
    group: str | None = None

    @property
    def key(self) -> str:
        """Orders and carves the entries alike, whatever their names' case and extension."""
        return files.folded(str(Path(self.name).with_name(files.stem(self.image, images.SUFFIXES))))


@dataclass(frozen=True)
class Folder(Source, abstract=True):
    folds: Annotated[int, Range(2)] = 5
    """Where there is no validation split, one part in this many is carved from training, stratified by class."""
    fold: Natural | None = None
    """Which part, from 0, for cross-validation. A given validation split then joins the pool."""
    test_fraction: Annotated[float, Range(0, 0.5)] = 0.0
    """Where there is no test split, carve one of this size first."""
    group_pattern: str | None = None
    """A regular expression. Files whose paths give one match (or first group) stay in one split: patient_\\d+."""
    skip_unreadable: bool = False
    """Leave out images that cannot be read, and count them."""

    def __post_init__(self) -> None:
        if (self.fold or 0) >= self.folds:
            raise UserError(f"--data.fold runs from 0 to {self.folds - 1}.")
        try:
            re.compile(self.group_pattern or "")
        except re.error as error:
            raise UserError(f"--data.group_pattern is not a regular expression: {error}.") from error

    def usable(self, problems: Sequence[str], unreadable: Sequence[str], hint: str = "") -> None:
        """Refuses the folder with one message for all that is wrong, or reports what it skips."""
        if self.skip_unreadable and not problems:
            if unreadable:
                log.warning("Skipping %d unreadable images:%s", len(unreadable), bullets(unreadable))
        else:
            skip = " --data.skip_unreadable=true leaves unreadable images out." if unreadable else ""
            refuse(
                [*problems, *([] if self.skip_unreadable else unreadable)], f"Mend or remove them.{skip} {hint}".strip()
            )

    def assign(self, entries: Sequence[Entry], strata: np.ndarray, hashes: Sequence[object]) -> dict[str, np.ndarray]:
        """A mask of the entries for each split."""
        grouped = self.group_pattern or any(entry.group for entry in entries)
        groups = self._groups(entries)
        if not grouped:  # Copies of one file stay together.
            first: dict[object, str] = {}
            groups = [first.setdefault(content, group) for content, group in zip(hashes, groups, strict=True)]
        split = np.array([entry.split or "train" for entry in entries], object)
        if self.fold is not None:
            split[split == "valid"] = "train"
        if self.test_fraction and "test" not in split:
            pool = np.flatnonzero(split == "train")
            split[pool[held_out([groups[i] for i in pool], self.test_fraction, strata[pool].tolist())]] = "test"
        if "train" in split and "valid" not in split:
            pool = np.flatnonzero(split == "train")
            folds = deal([groups[i] for i in pool], self.folds, strata[pool].tolist())
            split[pool[folds == (self.fold or 0)]] = "valid"
            if "valid" not in split:
                raise UserError(
                    f"There are too few images or groups to hold some out: {len(set(groups))}, such as {groups[0]!r}. "
                    "Add more, or lower --data.folds."
                )
        _warn_of_leaks("These files are identical but lie in different splits", hashes, entries, split)
        if grouped:
            _warn_of_leaks("These files are of one group but lie in different splits", groups, entries, split)
        return {name: split == name for name in SPLITS}

    def _groups(self, entries: Sequence[Entry]) -> list[str]:
        if not self.group_pattern:
            return [entry.group or entry.key for entry in entries]
        matches = [re.search(self.group_pattern, entry.name, re.IGNORECASE) for entry in entries]
        if unmatched := [entry.name for entry, match in zip(entries, matches, strict=True) if not match]:
            raise UserError(f"--data.group_pattern does not match these files:{bullets(unmatched)}")
        return [files.folded(match[min(match.re.groups, 1)] or "") for match in matches if match]


def _warn_of_leaks(what: str, keys: Sequence[object], entries: Sequence[Entry], split: np.ndarray) -> None:
    places: dict[object, dict[str, str]] = defaultdict(dict)
    for key, entry, name in zip(keys, entries, split, strict=True):
        places[key].setdefault(name, entry.name)
    if leaks := [
        ", ".join(f"{file} ({name})" for name, file in found.items()) for found in places.values() if len(found) > 1
    ]:
        log.warning("%s, which makes the scores look better than they are:%s", what, bullets(leaks))


def report(
    entries: Sequence[Entry], classes: Sequence[str], present: np.ndarray, splits: dict[str, np.ndarray]
) -> None:
    """Prints the number of images by class, where `present[image, class]`. A class needs training images."""
    counts = {name: present[mask].sum(0) for name, mask in splits.items() if mask.any()}
    rows = [[name, *column] for name, *column in zip(classes, *counts.values(), strict=True)]
    log.info("%s\n", tabulate(rows, ["images with class", *counts], disable_numparse=[0]))
    if "train" in counts and (untrained := np.flatnonzero(present.any(0) & (counts["train"] == 0)).tolist()):
        lines = [f"{entries[i].name}: {classes[c]}" for c in untrained for i in np.flatnonzero(present[:, c]).tolist()]
        names = ", ".join(classes[c] for c in untrained)
        raise UserError(
            f"These classes are only in validation or test: {names}.{bullets(lines)}\n"
            "Add training images of them, or remove these."
        )
    for name in counts.keys() & {"train", "valid"}:
        if missing := [label for label, count in zip(classes, counts[name], strict=True) if not count]:
            log.warning("No %s image has these classes: %s.", name, ", ".join(missing))


def pictures_in(folder: Path) -> list[Path]:
    """The images below `folder`, with a warning of those in formats that are not read."""
    found = list(files.walk(folder, images.SUFFIXES + _UNREAD))
    if unread := Counter(suffix for path in found if (suffix := path.suffix.lower()) in _UNREAD):
        counts = ", ".join(f"{count} {suffix}" for suffix, count in unread.items())
        log.warning("Leaving out files in formats that are not read: %s. Convert them to JPEG or PNG.", counts)
    return [path for path in found if path.suffix.lower() not in _UNREAD]


def split_folders(root: Path) -> dict[Path, str]:
    """The folders of `root` that are named like splits."""
    return {
        path: ALIASES[name]
        for path in files.visible(root)
        if (name := files.folded(path.name)) in ALIASES and path.is_dir()
    }
