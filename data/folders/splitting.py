"""Decides which split each of a user's files is in, and says what was decided."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from tabulate import tabulate

from kireji.common.config import Fraction, Natural, Range
from kireji.common.console import log
from kireji.common.errors import UserError, bullets
from kireji.data import files
from kireji.data.cache.decoded import refuse
from kireji.data.folders import lists
from kireji.data.folders.entries import ALIASES, SPLITS, Entry, Fold
from kireji.data.folders.patterns import Pattern
from kireji.data.folders.table import ENCODING
from kireji.data.formats import images
from kireji.data.source import Source
from kireji.data.splitting import deal, held_out

_UNREAD = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".svs", ".psd", ".dng", ".cr2", ".nef", ".ppm", ".pgm")


@dataclass(frozen=True)
class Folder(Source, abstract=True):
    """A user's own files, images and volumes alike: the keys that divide them into splits."""

    folds: Annotated[int, Range(2)] = 5
    """Where there is no validation split, one part in this many is carved from training, stratified by class."""
    fold: Natural | None = None
    """Which part, from 0, for cross-validation. A given validation split then joins the pool."""
    test_fraction: Annotated[float, Range(0, 0.5)] = 0.0
    """Where there is no test split, carve one of this size first."""
    group_pattern: str | None = None
    """A regular expression. Files whose paths give one match (or first group) stay in one split: patient_\\d+."""
    group_table: str | None = None
    """A table, relative to `dir`, with the columns `file` and `group`. A group's files stay in one split."""
    valid_list: str | None = None
    """A text file, relative to `dir`, that names the validation examples, one a line."""
    encoding: str = ENCODING
    """The text encoding of tables, such as cp1252 or shift_jis."""
    skip_unreadable: bool = False
    """Leave out images that cannot be read, and count them."""

    noun: ClassVar[str] = "image"
    """What messages call an example."""

    def __post_init__(self) -> None:
        if (self.fold or 0) >= self.fold_count:
            raise UserError(f"--data.fold runs from 0 to {self.fold_count - 1}. --data.folds sets their number.")
        if self.group_pattern and self.group_table:
            raise UserError("Give --data.group_pattern or --data.group_table, not both.")
        if self.valid_list and self.fold is not None:
            raise UserError("--data.valid_list and --data.fold each choose the validation split. Give one of them.")
        try:
            re.compile(self.group_pattern or "")
        except re.error as error:
            raise UserError(f"--data.group_pattern is not a regular expression: {error}.") from error

    @property
    def fold_count(self) -> int:
        return self.folds

    def usable(self, problems: Sequence[str], unreadable: Sequence[str], hint: str = "") -> None:
        """Refuses the folder with one message for all that is wrong, or reports what it skips."""
        if self.skip_unreadable and not problems:
            if unreadable:
                log.warning("Skipping %d unreadable %ss:%s", len(unreadable), self.noun, bullets(unreadable))
        else:
            skip = f" --data.skip_unreadable=true leaves unreadable {self.noun}s out." if unreadable else ""
            faults = [*problems, *([] if self.skip_unreadable else unreadable)]
            refuse(faults, f"Mend or remove them.{skip} {hint}".strip())

    def assign(
        self, entries: Sequence[Entry], strata: np.ndarray, hashes: Sequence[object], given: Sequence[Fold] = ()
    ) -> dict[str, np.ndarray]:
        """A mask of the entries for each split.

        An entry's own `split` holds, and what is lacking is carved from training. Entries with equal `hashes` are
        copies. `given` are the folds that come with the dataset, if any, of which `fold` picks one.
        """
        groups = self._groups(entries)
        split = np.array([entry.split or "train" for entry in entries], object)
        if self.valid_list:
            split[split == "valid"] = "train"
            split[lists.listed(self._beside(self.valid_list), entries, self.suffixes)] = "valid"
        elif self.fold is not None:
            split[split == "valid"] = "train"
        if given and not self.valid_list:
            self._follow(given, entries, split)
        else:
            self._carve(split, groups or _copies_together(entries, hashes), strata)
        _warn_of_leaks("These files are identical but lie in different splits", hashes, entries, split)
        if groups:
            log.info("Groups:     %d, for %d examples", len(set(groups)), len(groups))
            _warn_of_leaks("These files are of one group but lie in different splits", groups, entries, split)
        return {name: split == name for name in SPLITS}

    def held_for_validation(self, groups: Sequence[str], strata: Sequence[int]) -> np.ndarray:
        """A mask of the training examples that become the validation split, where there is none."""
        return deal(groups, self.fold_count, strata) == (self.fold or 0)

    def _carve(self, split: np.ndarray, groups: Sequence[str], strata: np.ndarray) -> None:
        """Moves whole groups from training to the splits that `split` lacks."""

        def carve(name: str, choose: Callable[[list[str], list[int]], np.ndarray], flags: str) -> None:
            pool = np.flatnonzero(split == "train")
            chosen = pool[choose([groups[i] for i in pool.tolist()], strata[pool].tolist())]
            split[chosen] = name
            log.info("%-12s%d carved from training by name (%s)", f"{name.title()}:", len(chosen), flags)

        if self.test_fraction and "test" not in split:
            carve("test", lambda names, classes: held_out(names, self.test_fraction, classes), "--data.test_fraction")
        if "train" in split and "valid" not in split:
            carve("valid", self.held_for_validation, "--data.fold, --data.valid_list")
            if "valid" not in split:
                raise UserError(
                    f"There are too few {self.noun}s or groups to hold some out: {len(set(groups))}, "
                    f"such as {groups[0]!r}. One that is alone with its class stays in training. "
                    "Add more, lower --data.folds, or name those for validation in --data.valid_list=FILE."
                )

    def _follow(self, given: Sequence[Fold], entries: Sequence[Entry], split: np.ndarray) -> None:
        """Divides the training entries exactly as one of the dataset's own folds does."""
        number = self.fold or 0
        if number >= len(given):
            raise UserError(f"The dataset comes with {len(given)} folds, so --data.fold runs to {len(given) - 1}.")
        fold = given[number]
        pool = np.flatnonzero(split != "test").tolist()
        if unknown := sorted((fold.train | fold.valid) - {entries[i].id for i in pool}):
            raise UserError(f"Fold {number} of the dataset names cases that it does not have:{bullets(unknown)}")
        for i in pool:
            split[i] = "valid" if entries[i].id in fold.valid else "train" if entries[i].id in fold.train else ""
        log.info("Splits:     fold %d of the dataset's own %d; --data.fold picks another", number, len(given))
        if self.test_fraction and "test" not in split:
            log.info(
                "The fold is kept whole, so --data.test_fraction carves no test split; --data.given_splits=false does."
            )
        if left_out := [entries[i].id for i in pool if not split[i]]:
            log.warning("%d cases are not in that fold and are left out, such as %s.", len(left_out), left_out[0])

    def groups_by_name(self, entries: Sequence[Entry], names: Sequence[str]) -> dict[str, str] | None:
        """For `Splits.groups`. `names` are what the examples are called."""
        groups = self._groups(entries)
        return dict(zip(names, groups, strict=True)) if groups else None

    def _groups(self, entries: Sequence[Entry]) -> list[str] | None:
        """Each entry's group, or None if the user names no groups."""
        if self.group_table:
            return lists.groups(self._beside(self.group_table), self.encoding, entries, self.suffixes)
        if self.group_pattern:
            groups = [self._matched_group(entry.name) for entry in entries]
            if unmatched := [entry.name for entry, group in zip(entries, groups, strict=True) if group is None]:
                raise UserError(f"--data.group_pattern does not match these files:{bullets(unmatched)}")
            return [group or "" for group in groups]
        if any(entry.group for entry in entries):
            return [entry.group or entry.key for entry in entries]
        return None

    def _matched_group(self, name: str) -> str | None:
        match = re.search(self.group_pattern or "", name, re.IGNORECASE)
        return files.folded(match[min(match.re.groups, 1)] or "") if match else None

    def are_in_groups(self, names: Sequence[str], groups: Collection[str]) -> np.ndarray:
        if self.group_table:
            entries = [Entry(Path(name), name, None) for name in names]
            known = lists.all_groups(self._beside(self.group_table), self.encoding, entries, self.suffixes)
        elif self.group_pattern:
            known = [{group} if (group := self._matched_group(name)) else set() for name in names]
        else:
            return super().are_in_groups(names, groups)
        if unknown := [name for name, its_groups in zip(names, known, strict=True) if not its_groups]:
            log.warning(
                "--data.%s gives no group for %d unlabelled files, such as %s. They count as of any that they name.",
                *("group_table" if self.group_table else "group_pattern", len(unknown), unknown[0]),
            )
        by_name = super().are_in_groups(names, groups)
        return np.array(
            [not its.isdisjoint(groups) if its else named for its, named in zip(known, by_name, strict=True)]
        )

    def _beside(self, name: str) -> Path:
        return Path(self.dir or "").expanduser() / Path(name).expanduser()


@dataclass(frozen=True)
class Paired(Folder, abstract=True):
    """A folder whose images or volumes have masks. data/folders/patterns.py pairs them."""

    images: str | None = None
    """A path pattern below `dir`, such as {split}/images/{id}_*.tif. By default that of a known layout."""
    masks: str | None = None
    """The masks' pattern. {id} pairs the files, {group} names the patient, and {channel} orders a case's files."""
    ignore_values: tuple[str, ...] = ()
    """Mask values that count for neither loss nor score: numbers, colours, or the names that the dataset gives them."""
    nonzero_is_foreground: bool = False
    """Make one class of every value but 0, as for instance ids."""
    missing_is_empty: bool = False
    """Take an image or volume that has no mask as all background."""
    foreground: Fraction = 0.5
    """The share of training patches or tiles that are centred on a class other than the first."""
    given_splits: bool = field(default=True, kw_only=True)
    """Follow the splits in dataset.json and splits_final.json. If not, carve by name."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, text in (("images", self.images), ("masks", self.masks)):
            try:
                Pattern(text or "{id}")
            except UserError as error:
                raise UserError(f"--data.{key}: {error}") from None


def _copies_together(entries: Sequence[Entry], hashes: Sequence[object]) -> list[str]:
    """A group for each entry, which only its copies share."""
    first: dict[object, str] = {}
    return [first.setdefault(content, entry.key) for content, entry in zip(hashes, entries, strict=True)]


def _warn_of_leaks(what: str, keys: Sequence[object], entries: Sequence[Entry], split: np.ndarray) -> None:
    places: dict[object, dict[str, str]] = defaultdict(dict)
    for key, entry, name in zip(keys, entries, split, strict=True):
        if name:
            places[key].setdefault(name, entry.name)
    if leaks := [
        ", ".join(f"{file} ({name})" for name, file in found.items()) for found in places.values() if len(found) > 1
    ]:
        log.warning("%s, which makes the scores look better than they are:%s", what, bullets(leaks))


def report(
    entries: Sequence[Entry],
    classes: Sequence[str],
    present: np.ndarray,
    splits: dict[str, np.ndarray],
    areas: np.ndarray | None = None,
    noun: str = "image",
    refuse_untrained: bool = True,
) -> None:
    """Prints the number of examples by class, where `present[example, class]`, and each class's share of `areas`.

    A class needs training examples.
    """
    counts = {name: present[mask].sum(0) for name, mask in splits.items() if mask.any()}
    columns = {f"{noun}s with class": classes, **counts}
    if areas is not None:
        columns["share of all"] = [f"{100 * area / max(areas.sum(), 1):.3g}%" for area in areas]
    log.info("%s\n", tabulate(columns, "keys", disable_numparse=[0]))

    untrained = np.flatnonzero(present.any(0) & (counts["train"] == 0)).tolist() if "train" in counts else []
    if untrained and refuse_untrained:
        lines = [f"{entries[i].name}: {classes[c]}" for c in untrained for i in np.flatnonzero(present[:, c]).tolist()]
        names = ", ".join(classes[c] for c in untrained)
        raise UserError(
            f"These classes are only in validation or test: {names}.{bullets(lines)}\n"
            f"Add training {noun}s of them, or remove these."
        )
    for name in sorted(counts.keys() & {"train", "valid"}):
        if missing := [label for label, count in zip(classes, counts[name], strict=True) if not count]:
            log.warning("No %s %s has these classes: %s.", name, noun, ", ".join(missing))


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
