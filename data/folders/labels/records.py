"""Joins the rows of tables to the images that they name."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import numpy as np

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.folders.labels import spelling
from kireji.data.folders.naming import ALIASES, FileEntry, split_in
from kireji.data.folders.readers import FileKeys
from kireji.data.folders.table import Row, Table


class Finder:
    """Finds files by any ending of their path, in any case, with or without extension, also after foreign folders."""

    def __init__(self, root: Path, pictures: Sequence[Path], suffixes: tuple[str, ...]) -> None:
        self.root, self._suffixes, self._known = root, suffixes, set(pictures)
        self._by_ending: dict[str, list[Path]] = defaultdict(list)
        self._by_number: dict[int, list[Path]] = defaultdict(list)
        self._folders: set[str] = set()
        for path in pictures:
            *folders, name = map(files.folded, path.relative_to(root).parts)
            stem = files.folded(files.stem(path, suffixes))
            self._folders.update(folders)
            for start in range(len(folders) + 1):
                for ending in (name, stem):
                    self._by_ending["/".join([*folders[start:], ending])].append(path)
            if stem.isdecimal():
                self._by_number[int(stem)].append(path)

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else str(path)

    def split_of(self, path: Path) -> str | None:
        """Returns the split that the file's top folder is named for."""
        return ALIASES.get(files.folded(self.name_of(path).partition("/")[0]))

    def find(self, cell: str, split: str | None) -> list[Path]:
        """Returns the files that a cell means. Of several, those in the folder of the row's own split."""
        parts = path_parts(cell)
        try:
            if (exact := self.root / cell.replace("\\", "/")).is_file() or exact in self._known:
                return [exact]
        except (OSError, ValueError):  # Not even a possible name.
            return []
        matches = next(filter(None, self._candidates(parts)), [])
        return [path for path in matches if split and self.split_of(path) == split] or matches

    def _candidates(self, parts: list[str]) -> Iterator[list[Path]]:
        """Yields the files with each ending of the path, the longest first, and then those with its number."""
        for start in range(len(parts)):
            matches = self._by_ending.get("/".join(parts[start:]), [])
            if start and parts[start - 1] in self._folders:
                # That folder is here too and lacks the file, so a namesake from another folder will not do.
                matches = [path for path in matches if self.name_of(path).count("/") == len(parts) - start - 1]
            yield matches
        if len(parts) == 1:  # A spreadsheet turns the id 007 into 7.
            name = files.without_suffix(parts[0], self._suffixes)
            if (number := spelling.whole(name)) is not None:
                yield self._by_number.get(number, [])


def path_parts(cell: str) -> list[str]:
    """Splits a path of any system, or a URL, into its folded folders and name."""
    if cell.lower().startswith(("file://", "http://", "https://")):
        cell = unquote(urlsplit(cell.replace("[", "%5B").replace("]", "%5D")).path)
    return [part for part in files.folded(cell).replace("\\", "/").split("/") if part not in ("", ".")]


class Columns(NamedTuple):
    """A table, and where it holds what."""

    table: Table
    file: int
    labels: list[int]
    split: int | None
    group: int | None
    side: str | None
    """The split that the whole table is, as `val.csv` beside `train.csv`."""
    other_files: tuple[int, ...] = ()
    """Where `file` is headed only `id` or `name`, the columns whose headings more surely mean the file."""


class Record(NamedTuple):
    """A row whose image was found."""

    entry: FileEntry
    place: str
    cells: list[str]
    """Those of the label columns."""


@dataclass
class Records:
    """What the tables say. Each step of reading the labels adds its faults."""

    tables: list[Table]
    headings: list[str]
    """Those of the label columns."""
    rows: list[Record]
    problems: list[str]

    def complain(self, record: Record, fault: str) -> None:
        self.problems.append(f"{record.place}: {record.entry.name} {fault}")

    def unique(self, rows: Sequence[Record], labels: Sequence[Hashable]) -> list[int]:
        """Returns the places in `rows` where an image comes first. Its later rows must have the same label."""
        firsts: dict[tuple[Path, str | None], int] = {}
        for place, record in enumerate(rows):
            first = firsts.setdefault((record.entry.image, record.entry.split), place)
            if labels[first] != labels[place]:
                earlier, later = (",".join(row.cells) for row in (rows[first], record))
                self.complain(record, f"is labelled both {earlier!r} and {later!r}")
        return list(firsts.values())

    def marks(self) -> np.ndarray:
        """Returns `[rows, columns]` of YES, NO and MISSING. A cell that is none of them is a fault."""
        marks = spelling.marks([record.cells for record in self.rows], len(self.headings))
        for row, column in np.argwhere(marks == spelling.WRONG).tolist():
            record = self.rows[row]
            self.complain(record, f"has {record.cells[column]!r} under {self.headings[column]}, which is not 0 or 1")
        return np.where(marks == spelling.WRONG, spelling.NO, marks)

    def unify_groups(self, source: FileKeys) -> None:
        """Gives each group one spelling, so that a patient who is 7 in one row and 7.0 in another is one."""
        usual = spelling.usual(record.entry.group for record in self.rows if record.entry.group)
        if unknown := [text for text in usual if spelling.is_missing(text)]:
            what = f"Some rows have the group {unknown[0]}, so their true groups may be split. Fill them in."
            source.doubt("labels", what, "To count those rows as one group")
        usual = {text: spelling.tidy(name) for text, name in usual.items()}
        self.rows = [
            record._replace(entry=replace(record.entry, group=usual.get(record.entry.group or "")))
            for record in self.rows
        ]


class _Fault(Exception):
    """What is wrong with one row."""


def join(root: Path, pictures: list[Path], tables: list[Columns], source: FileKeys) -> Records:
    """Finds the image of each row of the tables."""
    first = tables[0]
    records = Records([each.table for each in tables], [first.table.headings[i] for i in first.labels], [], [])
    finder = Finder(root, pictures, source.suffixes)
    spelled: dict[Path, list[str]] = {}
    for columns in (_with_surest_file(each, finder) for each in tables):
        table = columns.table
        folder = f"{table.path.parent.name}/" if table.path.parent != root else ""
        for row in table.rows:
            place = folder + table.place(row)
            try:
                entry = _entry(row, columns, finder)
                _refuse_namesake(path_parts(row.cells[columns.file])[:-1], entry, spelled)
            except _Fault as fault:
                records.problems.append(f"{place}: {fault}")
            else:
                records.rows.append(Record(entry, place, [row.cells[column] for column in columns.labels]))
    if not (records.rows or records.problems):
        raise UserError(f"{first.table.path} has no rows below its header.")
    _report(records, pictures)
    records.unify_groups(source)
    return records


def _with_surest_file(columns: Columns, finder: Finder) -> Columns:
    """Prefers a surer column of files: an `id` may only number the rows, and still fit files named by number."""
    table = columns.table
    for column in columns.other_files:
        if sum(bool(finder.find(cell, None)) for cell in table.cells(column)) > spelling.MOST * len(table.rows):
            log.info("Files:      named by the column %s; --data.file_column picks another", table.headings[column])
            return columns._replace(file=column)
    return columns


def _entry(row: Row, columns: Columns, finder: Finder) -> FileEntry:
    cell = row.cells[columns.file]
    word = "" if columns.split is None else row.cells[columns.split]
    split = ALIASES.get(spelling.identity(word)) or columns.side
    matches = finder.find(cell, split or split_in(columns.table.path.stem))
    if len(matches) != 1:
        raise _Fault(f"{len(matches) or 'no'} files match {cell!r}")
    if word and spelling.identity(word) not in ALIASES:
        raise _Fault(f"the split {word!r} is none of train, valid and test")
    group = None if columns.group is None else row.cells[columns.group]
    if group == "":
        raise _Fault(f"{cell} has no group; without --data.group_column, --data.find_subjects=false needs none")
    image = matches[0]
    return FileEntry(image, finder.name_of(image), split or finder.split_of(image), group=group)


def _refuse_namesake(folders: list[str], entry: FileEntry, spelled: dict[Path, list[str]]) -> None:
    """Refuses `site1/a.png` beside `site2/a.png` where only one `a.png` is here."""
    earlier = spelled.setdefault(entry.image, folders)
    if folders and earlier and folders[-1] != earlier[-1]:
        raise _Fault(f"only {entry.name} matches it, and an earlier row names that in the folder {earlier[-1]!r}")


def _report(records: Records, pictures: list[Path]) -> None:
    names = "; ".join(dict.fromkeys(table.name for table in records.tables))
    headings = ", ".join(records.headings[:20]) + (", ..." if len(records.headings) > 20 else "")
    columns = f"column {headings}" if len(records.headings) == 1 else f"columns {headings}"
    log.info("Labels:     %s: the %s; --data.label_columns picks others", names, columns)
    if unlisted := set(pictures) - {record.entry.image for record in records.rows}:
        log.info("            %d images have no row and are left out", len(unlisted))
    unassigned = sum(record.entry.split is None for record in records.rows)
    if 0 < unassigned < len(records.rows):
        log.warning("%d rows name no split, so they count as train.", unassigned)
