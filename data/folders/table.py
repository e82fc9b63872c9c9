"""Reads the rows of a table as people and spreadsheets save it: separated text, or a workbook.

table = read_table(path, source.encoding, needed=[("file", "image"), ("patient",)])
file, patient = table.column("file", "image"), table.column("patient")
patients = {row.cells[file]: row.cells[patient] for row in table.rows}
"""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kireji.common.errors import UserError, bullets
from kireji.data.formats import workbooks

ENCODING = "utf-8-sig"
"""The default of `data.encoding`: UTF-8, with or without a byte-order mark."""
TEXT, WORKBOOKS, UNREAD = (".csv", ".tsv"), (".xlsx", ".xlsm"), (".xls", ".xlsb", ".ods", ".numbers")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50
_PADDING = re.compile(r"\A[\s\0\ufeff\u200b]+|[\s\0\ufeff\u200b]+\Z")

Names = Sequence[str]
"""The headings that one column may have, the likeliest first."""


class NoHeader(UserError):
    """The file is not the table that is wanted, as far as its headings show."""


class StoredNumber(str):
    """A cell that a workbook holds as a number, so that its point is surely a decimal point."""


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    path: Path
    headings: list[str]
    rows: list[Row]
    """Those below the header that are not blank. Each has one cell a heading, without surrounding spaces."""
    sheet: str | None = None
    separator: str | None = None

    @property
    def name(self) -> str:
        return self.path.name if self.sheet is None else f"{self.path.name}, sheet {self.sheet}"

    def place(self, row: Row) -> str:
        """Says where a person finds the row."""
        return f"{self.name}, {'line' if self.sheet is None else 'row'} {row.line}"

    def column(self, *names: str) -> int | None:
        """Finds the column of the first of `names` that is a heading, whatever its case, spaces and punctuation."""
        found = next(filter(None, (_columns_called(name, self.headings) for name in names)), [])
        if any(
            self.headings[c] == self.headings[found[0]] and self.cells(c) != self.cells(found[0]) for c in found[1:]
        ):
            raise UserError(f"{self.path} has several columns called {self.headings[found[0]]}. Rename all but one.")
        return found[0] if found else None

    def cells(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows]


def read_table(path: Path, encoding: str, needed: Sequence[Names]) -> Table:
    """Reads the one table in the file whose header has each of the `needed` columns."""
    first, *others = tables = read_tables(path, encoding, needed)
    if others:
        sheets = ", ".join(str(table.sheet) for table in tables)
        raise UserError(f"{path} has several sheets with these columns: {sheets}. Save the right one on its own.")
    return first


def read_tables(path: Path, encoding: str, needed: Sequence[Names], likely: Sequence[Names] = ()) -> list[Table]:
    """Reads the table of a text file, or those of a workbook's sheets. Titles and notes above a header are passed over.

    A header has all the `needed` columns. Of several such lines, it is the widest with the most `likely` ones.
    """
    suffix = path.suffix.lower()
    if suffix in UNREAD:
        raise NoHeader(f"{path} is in a format that is not read. Save it as .xlsx or as CSV.")
    content, header = _content(path), _Header(needed, likely)
    if suffix in WORKBOOKS:
        return _from_workbook(path, content, header)
    return [_from_text(path, _decoded(path, content, encoding), header)]


def read_list(path: Path, encoding: str, is_file: Callable[[str], bool], label: str) -> Table | None:
    """Reads rows of a file and its labels that have no header, parted by any separator or by spaces.

    Returns None unless the first row starts with a file. Several further columns are `column_2`, `column_3` and so on.
    """
    if path.suffix.lower() in UNREAD:
        return None
    content = _content(path)
    if path.suffix.lower() in WORKBOOKS:
        sheets = [rows for rows in map(_filled, workbooks.read_sheets(path, content).values()) if rows]
        readings: dict[str | None, list[Row]] = {None: sheets[0]} if len(sheets) == 1 else {}
    else:
        text = _decoded(path, content, encoding)
        readings = {mark: list(_split(text, mark)) for mark in _SEPARATORS if mark in text[:1000]}
        lines = enumerate(text.splitlines(), 1)
        readings[" "] = [Row(line, _at_spaces(row, is_file)) for line, row in lines if _PADDING.sub("", row)]
    for separator, rows in readings.items():
        if rows and any(rows[0].cells[1:]) and is_file(rows[0].cells[0]):
            width = max(at + 1 for row in rows for at, cell in enumerate(row.cells) if cell)
            labels = [label] if width == 2 else [f"column_{number}" for number in range(2, width + 1)]
            return _table(path, rows, Row(0, ["file", *labels]), separator=separator)
    return None


def _at_spaces(line: str, is_file: Callable[[str], bool]) -> list[str]:
    """Splits a line after the shortest start that is a file. A label may hold spaces too, unless it is numbers."""
    line = _PADDING.sub("", line)
    gaps = list(re.finditer(r"\s+", line))
    gap = next((gap for gap in gaps if is_file(line[: gap.start()].strip('"'))), gaps[-1] if gaps else None)
    if not gap:
        return [line]
    rest = line[gap.end() :].strip('"')
    return [line[: gap.start()].strip('"'), *(rest.split() if re.fullmatch(r"[\d\s.+-]+", rest) else [rest])]


def plain(heading: str) -> str:
    """Reduces `Image ID` and `image_id` to `imageid`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading).casefold())


def _columns_called(name: str, headings: Sequence[str]) -> list[int]:
    """Finds the columns of a name. An exact heading wins, since `A+` and `A-` are alike without punctuation."""
    exact = [column for column, heading in enumerate(headings) if heading == name]
    return exact or [column for column, heading in enumerate(headings) if plain(heading) == plain(name) != ""]


class _Header(NamedTuple):
    """What tells a header from the other lines."""

    needed: Sequence[Names]
    likely: Sequence[Names]

    def among(self, rows: Sequence[Row]) -> Row | None:
        candidates = [row for row in rows[:_HEADER_WITHIN] if _count(self.needed, row) == len(self.needed)]
        return max(candidates, key=self.rank, default=None)

    def rank(self, row: Row) -> tuple[int, int]:
        return _count(self.likely, row), sum(map(bool, row.cells))

    def not_in(self, path: Path, rows: Sequence[Row]) -> NoHeader:
        wanted = " and ".join(f"a column `{names[0]}`" for names in self.needed)
        start = f"It starts: {','.join(rows[0].cells)[:80]!r}." if rows else "It is empty."
        return NoHeader(f"{path} has no header with {wanted}. {start}")


def _count(columns: Sequence[Names], row: Row) -> int:
    headings = {plain(cell) for cell in row.cells} - {""}
    return sum(any(plain(name) in headings for name in names) for names in columns)


def _table(path: Path, rows: list[Row], header: Row, sheet: str | None = None, separator: str | None = None) -> Table:
    """Makes the table below a header, which comes again where files were joined."""
    width = len(header.cells)
    body = [row for row in rows if row.line > header.line and row.cells != header.cells]
    body = [Row(line, (cells + [""] * width)[:width]) for line, cells in body]
    return Table(path, header.cells, body, sheet, separator)


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error


def _decoded(path: Path, content: bytes, encoding: str) -> str:
    try:
        return content.decode(encoding)
    except LookupError:
        raise UserError(f"--data.encoding: Python knows no text encoding called {encoding!r}.") from None
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding.removesuffix('-sig')} text ({error}). Save it as UTF-8, or name its encoding: "
            "--data.encoding=cp1252 (Excel in western languages), utf-16, cp932 (Shift-JIS), gbk, cp949, cp1251, ..."
        ) from error


def _from_text(path: Path, text: str, header: _Header) -> Table:
    """Splits text at the separator that gives the best header."""
    starts = {mark: list(itertools.islice(_split(text, mark), _HEADER_WITHIN)) for mark in _SEPARATORS}
    headers = {mark: found for mark, rows in starts.items() if (found := header.among(rows))}
    if not headers:
        raise header.not_in(path, starts[","])
    separator = max(headers, key=lambda mark: header.rank(headers[mark]))
    # A last row of our own is swallowed by a quotation that never ends.
    *rows, last = _split(f"{text}\nend", separator)
    if last.cells != ["end"]:
        raise UserError(f'{path}, line {last.line}: a quotation mark (") is never closed. Close or remove it.')
    _refuse_long_rows(path, rows, headers[separator], separator)
    return _table(path, rows, headers[separator], separator=separator)


def _split(text: str, separator: str) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # A cell may hold a whole mask.
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    line = 1
    for cells in reader:
        if any(cells := [_PADDING.sub("", cell) for cell in cells]):
            yield Row(line, cells)
        line = reader.line_num + 1


def _refuse_long_rows(path: Path, rows: list[Row], header: Row, separator: str) -> None:
    """Refuses a separator inside a value, as in `crack, deep` or `12,5`, which would shift the other cells."""
    last_named = max(column for column, heading in enumerate(header.cells) if heading)
    long = [
        f"line {line}: {separator.join(cells)[:100]}"
        for line, cells in rows
        if line > header.line and len(cells) > len(header.cells) and any(cells[last_named + 1 :])
    ]
    if long:
        raise UserError(
            f"{path} has rows with more cells than its header has:{bullets(long)}\n"
            f'Put "quotation marks" around a value that holds {separator!r}, or give every column a heading.'
        )


def _from_workbook(path: Path, content: bytes, header: _Header) -> list[Table]:
    sheets = {name: _filled(cells) for name, cells in workbooks.read_sheets(path, content).items()}
    headers = {name: found for name, rows in sheets.items() if (found := header.among(rows))}
    if not headers:
        raise header.not_in(path, next(iter(sheets.values()), []))
    most = max(_count(header.likely, found) for found in headers.values())
    return [
        _table(path, sheets[name], found, sheet=name)
        for name, found in headers.items()
        if _count(header.likely, found) == most
    ]


def _filled(sheet: workbooks.Sheet) -> list[Row]:
    rows = (Row(line, list(map(_text_of, values))) for line, values in enumerate(sheet, 1))
    return [row for row in rows if any(row.cells)]


def _text_of(value: object) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return StoredNumber(repr(value).removesuffix(".0"))
    return "" if value is None else _PADDING.sub("", str(value))
