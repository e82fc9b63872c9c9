"""Finds a folder's tables of labels, and the columns in them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.folders.folder import Folder
from kireji.data.folders.labels import records, spelling
from kireji.data.folders.labels.records import Columns
from kireji.data.folders.naming import split_folders, split_in
from kireji.data.folders.table import TEXT, UNREAD, WORKBOOKS, NoHeader, Table, read_list, read_tables

FILE = (
    "file", "filename", "filepath", "path", "image", "imagepath", "imagename", "imagefile", "imageid", "img", "id",
    "name", "fname", "imagefilename", "imageindex", "imageurl", "imgpath", "imgname", "imgid", "idcode", "photo",
)  # fmt: skip
_VAGUE = ("id", "name")
LABEL = ("label", "class", "classname", "category", "target")
LABELS = ("labels", "tags", "findings", "findinglabels", "classes", "categories", "targets")
_SUBJECTS = ("patient", "subject", "participant", "person", "donor", "case", "lesion", "study", "slide")
SPLIT = ("split", "set", "subset")


@dataclass(frozen=True)
class TableKeys(Folder, abstract=True):
    """The keys that pick a folder's table of labels, and the columns in it."""

    csv: str | None = None
    """The table of labels, a CSV, TSV or .xlsx file, relative to `dir`. By default one that lies there."""
    sheet: str | None = None
    """The workbook's sheet. By default the one with a column of files, or one for each split."""
    file_column: str | None = None
    label_column: str | None = None
    label_columns: tuple[str, ...] = ()
    """For labels that take several columns, such as one of 0 and 1 for each class."""
    group_column: str | None = None
    """Rows with one value in this column, such as a patient, stay in one split."""

    usual_headings: ClassVar[tuple[str, ...]]
    """What the column of labels is called, the likeliest first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_column and self.label_columns:
            raise UserError("Give --data.label_column or --data.label_columns, not both.")

    def idle_keys(self) -> dict[str, str]:
        overruled = self.group_pattern or self.group_table
        return super().idle_keys() | ({"group_column": "another key gives the groups"} if overruled else {})

    def find_labels(self, table: Table, spare: list[int]) -> list[int]:
        """Finds the label columns among the `spare` ones, where no key names them, or raises `NoHeader`."""
        raise NotImplementedError

    def read_records(self, root: Path, pictures: list[Path], lists: bool = True) -> records.Records | None:
        """Reads the table that is named, or else one in `root`, or with `lists` a .txt file of files and labels."""
        if self.csv and not self.beside(self.csv).is_file():
            raise UserError(f"--data.csv: there is no file {self.beside(self.csv)}.")
        of_groups = self.beside(self.group_table) if self.group_table else None
        reasons = []
        finder = functools.cache(lambda: records.Finder(root, pictures, self.suffixes))

        def is_file(cell: str) -> bool:
            return bool(cell and finder().find(cell, None))

        found = [[self.beside(self.csv)]] if self.csv else list(candidates(root, pictures, of_groups))
        if lists and not found:
            texts = [path for path in tables_in(root, (".txt",)) if self._list(path, is_file, strict=False)]
            found = [texts] if texts else []
        for paths in found:
            try:
                return records.join(root, pictures, self._tables(paths, is_file), self)
            except NoHeader as error:
                reasons.append(str(error))
        if reasons:
            raise NoHeader("\n".join(reasons))
        return None

    def _list(self, path: Path, is_file: Callable[[str], bool], strict: bool = True) -> Table | None:
        try:
            is_plain = not (self.file_column or self.sheet)
            return read_list(path, self.encoding, is_file, self.usual_headings[0]) if is_plain else None
        except UserError:
            if strict or split_in(path.stem) or "label" in path.stem.lower():
                raise
            return None  # It is some other text.

    def _tables(self, paths: Sequence[Path], is_file: Callable[[str], bool]) -> list[Columns]:
        """Reads the one table, or one for each split with that for training first."""
        found = []
        for path, side in sides(paths).items():
            try:
                found += [(listed, side)] if (listed := self._list(path, is_file)) else self._sheets(path, side)
            except NoHeader:
                if side != "test":
                    raise
        if not found:
            raise NoHeader(f"{paths[0]} has no header with a column of files.")
        found.sort(key=lambda pair: pair[1] != "train")
        first = self._first_columns(*found[0])
        headings = [first.table.headings[column] for column in first.labels]
        return [first, *filter(None, (self._later_columns(table, side, headings) for table, side in found[1:]))]

    def _sheets(self, path: Path, side: str | None) -> list[tuple[Table, str | None]]:
        if self.sheet and path.suffix.lower() not in WORKBOOKS:
            raise NoHeader(f"--data.sheet: {path} is no .xlsx workbook, so it has no sheets.")
        likely: list[tuple[str, ...]] = [(name,) for name in self._label_names] or [self.usual_headings]
        try:
            sheets = read_tables(path, self.encoding, [self._file_names], () if self.sheet else likely)
        except NoHeader as error:
            hint = "" if path.suffix.lower() in UNREAD else " --data.file_column names the column of files."
            raise NoHeader(f"{error}{hint}") from None
        names = ", ".join(str(table.sheet) for table in sheets)
        if self.sheet:
            sheets = [table for table in sheets if files.folded(str(table.sheet)) == files.folded(self.sheet)]
            if not sheets:
                raise UserError(f"--data.sheet: {path} has no table in a sheet {self.sheet!r}. It has: {names}.")
        if len(sheets) == 1:
            return [(sheets[0], side)]
        named = [(table, split_in(str(table.sheet))) for table in sheets]
        if side or not all(split for _, split in named):
            raise UserError(f"{path} has several sheets of images: {names}. Name one with --data.sheet.")
        return named

    @property
    def _file_names(self) -> tuple[str, ...]:
        return (self.file_column,) if self.file_column else FILE

    @property
    def _label_names(self) -> tuple[str, ...]:
        return (self.label_column,) if self.label_column else self.label_columns

    def _first_columns(self, table: Table, side: str | None) -> Columns:
        labels = [_named(table, name, "label_columns") for name in self._label_names]
        if not labels:
            if not table.rows and table.column(*self.usual_headings) is None:
                raise NoHeader(f"{table.path} has no header `{self.usual_headings[0]}`, and no rows.")
            used = {table.column(*self._file_names), table.column(*SPLIT), table.column(self.group_column or "")}
            spare = [column for column, heading in enumerate(table.headings) if heading and column not in used]
            labels = self.find_labels(table, spare)
        return self._columns(table, side, labels)

    def _later_columns(self, table: Table, side: str | None, headings: list[str]) -> Columns | None:
        """Finds the first table's columns in a further one, or returns None for a test table without labels."""
        if len(headings) == 1 and headings[0].casefold() in LABEL:
            found = [table.column(*headings, *LABEL)]
        else:
            found = [table.column(heading) for heading in headings]
        labels = [column for column in found if column is not None]
        if side == "test" and not any(any(table.cells(column)) for column in labels):
            return None
        if None in found:
            raise NoHeader(f"{table.path} has no column {headings[found.index(None)]!r}, as the first table has.")
        return self._columns(table, side, labels)

    def _columns(self, table: Table, side: str | None, labels: list[int]) -> Columns:
        file = table.column(*self._file_names)
        assert file is not None, "the header was chosen by this column"
        group = (
            _named(table, self.group_column, "group_column")
            if self.group_column
            else self._subjects(table, file, labels)
        )
        is_vague = not self.file_column and file == table.column(*_VAGUE)
        surer = [table.column(name) for name in FILE if is_vague and name not in _VAGUE]
        other_files = tuple(column for column in surer if column is not None and column not in labels)
        return Columns(table, file, labels, table.column(*SPLIT), group, side, other_files)

    def _subjects(self, table: Table, file: int, labels: list[int]) -> int | None:
        """Finds a column that is headed like a subject, and that names one for several rows."""
        if not self.find_subjects or self.group_pattern or self.group_table or self.group_numbers:
            return None
        for column in (table.column(name + end) for name in _SUBJECTS for end in ("id", "", "no", "number")):
            if column is None or column in (file, *labels):
                continue
            # A column of 0 and 1, as `person` is among tags, names nobody.
            if 2 < len(set(table.cells(column))) < len(table.rows):
                heading = table.headings[column]
                log.info("Subjects:   by the column %s; --data.find_subjects=false takes each file alone", heading)
                return column
        return None


def candidates(root: Path, pictures: Sequence[Path], other: Path | None) -> Iterator[list[Path]]:
    """Yields the sets of files that may hold the labels, the likeliest first. `other` is a table for another use."""
    for suffixes in (TEXT, WORKBOOKS, UNREAD):
        if found := [path for path in tables_in(root, suffixes) if path != other]:
            yield found
    # As Roboflow and Hugging Face lay them out: in each split's folder, beside its images.
    inside = {folder: tables_in(folder, TEXT) for folder in split_folders(root)}
    labelled = [folder for folder, found in inside.items() if found]
    if labelled and set(inside) <= {path.parent for path in pictures}:
        yield [path for folder in labelled for path in inside[folder]]


def tables_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Lists the tables, without what `predict` wrote and the lock that Excel keeps beside an open workbook."""
    found = [path for path in files.visible(folder) if path.suffix.lower() in suffixes and path.is_file()]
    return [path for path in found if path.name != "predictions.csv" and not path.name.startswith("~$")]


def sides(paths: Sequence[Path]) -> dict[Path, str | None]:
    """Returns the tables to read, each with its split. Several must be named for theirs, or lie in its folder."""
    if len(paths) == 1:
        return {paths[0]: None}
    apart = len({path.parent for path in paths}) > 1
    named = {path: split_in(path.parent.name if apart else path.stem) for path in paths}
    if list(named.values()).count("train") != 1:
        found = ", ".join(path.name for path in paths)
        raise NoHeader(f"{paths[0].parent} needs one table of labels. Name it with --data.csv; it has: {found}.")
    return {path: side for path, side in named.items() if side}


def columns_of_marks(table: Table, spare: list[int]) -> list[int]:
    return [column for column in spare if spelling.are_marks(table.cells(column))]


def headings_of(table: Table, columns: Sequence[int] | None = None) -> str:
    chosen = table.headings if columns is None else [table.headings[column] for column in columns]
    return ", ".join(filter(None, chosen[:30])) + (", ..." if len(chosen) > 30 else "")


def _named(table: Table, name: str, key: str) -> int:
    if (column := table.column(name)) is None:
        raise UserError(f"--data.{key}: {table.path} has no column {name!r}. It has: {headings_of(table)}.")
    return column
