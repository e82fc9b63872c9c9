"""The split policy of a folder: given splits, lists, folds, subjects, copies, and the split that a run has stored."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np

from kireji.common.config import Count, Natural, Range, setting
from kireji.common.console import log
from kireji.common.errors import UserError, bullets
from kireji.data import files, identity
from kireji.data.folders import subjects
from kireji.data.folders.naming import SPLITS, FileEntry, Index
from kireji.data.folders.nnunet import Fold
from kireji.data.folders.readers import FileKeys, Survey
from kireji.data.folders.table import ENCODING, read_table
from kireji.data.splitting import STORED_SPLIT, deal, held_out

_FOLDS = 5
_FILE = ("file", "filename", "filepath", "path", "image", "case", "name", "id")
_GROUP = ("group", "patient", "patientid", "subject", "subjectid", "person", "slide")


class Assignment(NamedTuple):
    masks: dict[str, np.ndarray]
    """For each split, which examples are in it."""
    groups: list[str] | None
    """Each example's subject, where there are any."""


@dataclass(frozen=True)
class SplitKeys(FileKeys, abstract=True):
    """The keys that divide a folder. The splits that it comes with hold, and those that it lacks are carved."""

    folds: Annotated[int, Range(2)] | None = _FOLDS
    """Where there is no validation split, one part in this many is carved from training."""
    fold: Natural | None = None
    """Which part, from 0, for cross-validation. A given validation split then joins the pool."""
    valid_fraction: Annotated[float, Range(0.0001, 0.5)] | None = None
    """Carve this share of all examples for validation, unless `fold` or `folds` is given."""
    test_fraction: Annotated[float, Range(0, 0.5)] = 0.0
    """Where there is no test split, carve one of this size first."""
    stratify: bool = True
    """Carve the same share of each class. A mask counts as its rarest class."""
    valid_list: str | None = None
    """A text file, relative to `dir`, that names the validation examples, one a line."""
    group_pattern: str | None = None
    """A regular expression. Files whose paths give one match (or first group) stay in one split: patient_\\d+."""
    group_table: str | None = None
    """A table, relative to `dir`, with the columns `file` and `group`. A group's files stay in one split."""
    group_numbers: Count | None = None
    """Files are numbered from 1, and each run of this many is one group: with 2, 1 and 2, then 3 and 4."""
    find_subjects: bool = True
    """Where no key gives groups, take them from headers and from names such as patient007_frame01."""
    find_copies: bool = True
    """Keep copies of a picture in one split, also rescaled and JPEG ones. If not, only equal files without groups."""
    encoding: str = setting(ENCODING, role="cosmetic")
    """The text encoding of tables, such as cp1252 or shift_jis."""

    def __post_init__(self) -> None:
        super().__post_init__()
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
        return self.folds or _FOLDS

    def assign(self, surveys: Sequence[Survey], strata: np.ndarray, folds: Sequence[Fold] = ()) -> Assignment:
        """Puts each example in one split, or in none. `folds` are the dataset's own, of which `fold` picks one."""
        entries = [survey.entry for survey in surveys]
        split = np.array([entry.split or "train" for entry in entries], object)
        if self.valid_list or self.fold is not None:
            split[split == "valid"] = "train"
        if self.valid_list:
            split[self._listed(self.beside(self.valid_list), entries)] = "valid"
        elif folds:
            self._follow(folds, entries, split)
        stored, ids = STORED_SPLIT.get(), [survey.id for survey in surveys]
        known = stored.apply(split, entries, ids) if stored else np.zeros(len(split), bool)
        may_carve = "train" in split and not known.any()
        carves_test = may_carve and self.test_fraction and "test" not in split and not (folds and not self.valid_list)
        carves_valid = may_carve and "valid" not in split
        groups = self._groups(entries)
        if not groups and self.find_subjects:
            groups = subjects.find(surveys, will_carve=bool(carves_test or carves_valid))
        if groups:
            log.info("Groups:     %d, for %d examples", len(set(groups)), len(groups))
        clusters = _joined(groups or [entry.key for entry in entries], self._copies(surveys, bool(groups)))
        self._stop_leaks(clusters, entries, split, known)

        def carve(name: str, choose: Callable[[list[str], list[int]], np.ndarray], flags: str) -> None:
            pool = np.flatnonzero(split == "train")
            chosen = pool[choose([clusters[i] for i in pool.tolist()], (strata[pool] * self.stratify).tolist())]
            split[chosen] = name
            log.info("%-12s%d carved from training by name (%s)", f"{name.title()}:", len(chosen), flags)

        if carves_test:
            carve("test", lambda names, classes: held_out(names, self.test_fraction, classes), "--data.test_fraction")
        if carves_valid:
            carve("valid", self._for_validation, "--data.fold, --data.valid_list")
            if "valid" not in split:
                raise UserError(
                    f"There are too few examples or groups to hold some out: {len(set(clusters))}, such as "
                    f"{clusters[0]!r}. One that is alone with its class stays in training, and copies count as one. "
                    "Add more, lower --data.folds, or name those for validation in --data.valid_list=FILE."
                )
        return Assignment({name: split == name for name in SPLITS}, groups)

    def _for_validation(self, groups: Sequence[str], strata: Sequence[int]) -> np.ndarray:
        if self.valid_fraction and self.fold is None and self.folds == type(self).folds:
            return held_out(groups, self.valid_fraction / (1 - self.test_fraction), strata)
        return deal(groups, self.fold_count, strata) == (self.fold or 0)

    def _follow(self, folds: Sequence[Fold], entries: Sequence[FileEntry], split: np.ndarray) -> None:
        """Divides the training entries as one of the dataset's own folds does."""
        number = self.fold or 0
        if number >= len(folds):
            raise UserError(f"The dataset comes with {len(folds)} folds, so --data.fold runs to {len(folds) - 1}.")
        fold, pool = folds[number], np.flatnonzero(split != "test").tolist()
        if unknown := sorted((fold.train | fold.valid) - {entries[i].id for i in pool}):
            raise UserError(f"Fold {number} of the dataset names cases that it does not have:{bullets(unknown)}")
        for i in pool:
            split[i] = "valid" if entries[i].id in fold.valid else "train" if entries[i].id in fold.train else ""
        log.info("Splits:     fold %d of the dataset's own %d; --data.fold picks another", number, len(folds))
        if self.test_fraction and "test" not in split:
            log.info("            it is kept whole, so no test split is carved; --data.given_splits=false carves one")
        if left_out := [entries[i].id for i in pool if not split[i]]:
            log.warning("%d cases are not in that fold and are left out, such as %s.", len(left_out), left_out[0])

    def _copies(self, surveys: Sequence[Survey], has_groups: bool) -> list[tuple[int, int]]:
        """Returns the pairs of examples that are copies, or that share a mask file."""
        if not self.find_copies:
            return [] if has_groups else _equal(survey.hash if self.pixels else survey.id for survey in surveys)
        ids = np.array([survey.id for survey in surveys], np.uint64)
        if pairs := identity.copies(ids, np.stack([survey.signature for survey in surveys])):
            count, names = len(np.unique(pairs)), " and ".join(surveys[i].entry.name for i in pairs[0])
            log.info("Copies:     %d files, such as %s, stay together; see --data.find_copies", count, names)
        return pairs + _equal(survey.entry.mask if survey.masks else place for place, survey in enumerate(surveys))

    def _stop_leaks(
        self, clusters: list[str], entries: Sequence[FileEntry], split: np.ndarray, known: np.ndarray
    ) -> None:
        """Leaves out examples until each cluster lies in one split. Test wins over valid, and that over training."""
        members = defaultdict(list)
        for place in np.flatnonzero(split != "").tolist():
            members[clusters[place]].append(place)
        leaks: dict[int, int] = {}
        for places in members.values():
            winner = max(places, key=lambda place: (known[place], SPLITS.index(split[place])))
            leaks |= {place: winner for place in places if split[place] != split[winner] and not known[place]}
        if not leaks:
            return
        lines = [f"{entries[a].name} ({split[a]}), like {entries[b].name} ({split[b]})" for a, b in leaks.items()]
        what = f"{len(leaks)} examples are copies, or of the subject, of one in another split:{bullets(lines, 5)}\n"
        lost = split[list(leaks)]
        if "leaks" in self.allow or any(2 * np.sum(lost == name) > np.sum(split == name) for name in SPLITS[:2]):
            remedy = "If the names only repeat, add --data.find_subjects=false; if the pictures only look alike, "
            self.doubt("leaks", f"{what}That makes the scores too good. {remedy}--data.find_copies=false.", "To go on")
        else:
            log.info("Left out:   %s            --data.allow=leaks keeps them", what)
            split[list(leaks)] = ""

    def _groups(self, entries: Sequence[FileEntry]) -> list[str] | None:
        """Returns each entry's group, or None if no key and no pattern names any."""
        if self.group_table:
            found = self._groups_in_table(entries)
            counts = [(entry.name, len(named)) for entry, named in zip(entries, found, strict=True)]
            if wrong := [f"{name}: {count or 'no'} groups" for name, count in counts if count != 1]:
                raise UserError(f"--data.group_table must give each example one group.{bullets(wrong)}")
            return [named.pop() for named in found]
        if self.group_pattern or self.group_numbers:
            groups = [self._group_in(entry.name) for entry in entries]
            if unmatched := [entry.name for entry, group in zip(entries, groups, strict=True) if group is None]:
                key = "group_pattern" if self.group_pattern else "group_numbers"
                raise UserError(f"--data.{key} does not match these files:{bullets(unmatched)}")
            return [group or "" for group in groups]
        return [entry.group or entry.key for entry in entries] if any(entry.group for entry in entries) else None

    def _group_in(self, name: str) -> str | None:
        if self.group_pattern:
            return subjects.matched(self.group_pattern, name)
        number = subjects.matched(r"(\d+)[^/]*$", name)
        return number and str((int(number) - 1) // (self.group_numbers or 1) + 1)

    def _groups_in_table(self, entries: Sequence[FileEntry]) -> list[set[str]]:
        """Returns, for each entry, the groups of the rows that name it. The table may have other rows too."""
        table = read_table(self.beside(self.group_table or ""), self.encoding, needed=[_FILE, _GROUP])
        names, labels = (table.cells(table.column(*headings) or 0) for headings in (_FILE, _GROUP))
        index, found = Index(entries, self.suffixes), [set[str]() for _ in entries]
        for name, group in zip(names, labels, strict=True):
            for place in index.find(name) if group else []:
                found[place].add(files.folded(group))
        return found

    def _listed(self, path: Path, entries: Sequence[FileEntry]) -> list[int]:
        """Returns the places of the entries that the lines of a text file name."""
        index = Index(entries, self.suffixes)
        found = {line: index.find(line) for line in files.read_text(path).splitlines() if line.strip()}
        if wrong := [f"{line}: {len(at) or 'no'} files match" for line, at in found.items() if len(at) != 1]:
            raise UserError(f"--data.valid_list: each line of {path} must name one example.{bullets(wrong)}")
        if not found:
            raise UserError(f"--data.valid_list: {path} is empty.")
        return [places[0] for places in found.values()]

    def are_in_groups(self, names: Sequence[str], groups: Collection[str]) -> np.ndarray:
        by_name = super().are_in_groups(names, groups)
        if self.group_table:
            known = self._groups_in_table([FileEntry(Path(name), name, None) for name in names])
        elif self.group_pattern or self.group_numbers:
            known = [{group} if (group := self._group_in(name)) else set() for name in names]
        else:
            return by_name
        if unknown := [name for name, its in zip(names, known, strict=True) if not its]:
            message = "The keys give no group for %d unlabelled files, such as %s. They count as of any that they name."
            log.warning(message, len(unknown), unknown[0])
        return np.array([not its.isdisjoint(groups) if its else at for its, at in zip(known, by_name, strict=True)])

    def beside(self, name: str) -> Path:
        """Returns the path of a file that a key names relative to `dir`."""
        return Path(self.dir or "").expanduser() / Path(name).expanduser()


def _equal(values: Iterable[object]) -> list[tuple[int, int]]:
    """Pairs each place with the first that has the same value."""
    first: dict[object, int] = {}
    return [(at, place) for place, value in enumerate(values) if (at := first.setdefault(value, place)) != place]


def _joined(groups: list[str], pairs: list[tuple[int, int]]) -> list[str]:
    """Merges the groups that a pair of examples connects. A merged group has the name of its first example's."""
    from scipy.sparse import coo_array, csgraph

    edges = np.array([*pairs, *_equal(groups)], int).reshape(-1, 2).T
    _, labels = csgraph.connected_components(coo_array((np.ones(edges.shape[1]), edges), (len(groups),) * 2))
    names: dict[int, str] = {}
    return [names.setdefault(label, group) for label, group in zip(labels.tolist(), groups, strict=True)]
