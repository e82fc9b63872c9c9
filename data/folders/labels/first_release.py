"""How the first release read tables, so that its runs resume with the examples that they had. It must not change.

Those runs stored no encoding, took NA for a class and passed over workbooks. No new run comes here.
"""

import codecs
import csv
import io
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.folders.labels.listing import Listing, from_folders
from kireji.data.folders.labels.tables import choosing, records
from kireji.data.folders.table import TEXT, NoHeader, Row, Table

_FILE = choosing.FILE[: choosing.FILE.index("name") + 1]


class Headings(NamedTuple):
    """Those that the user has named."""

    file: str | None
    label: str | None
    group: str | None


def list_entries(root: Path, pictures: list[Path], table: Path | None, named: Headings) -> Listing:
    paths = [table] if table else choosing.tables_in(root, TEXT)
    if paths:
        try:
            return _from_tables(root, pictures, paths, named)
        except NoHeader:
            if table or any(named):
                raise
    return from_folders(root, pictures)


def _from_tables(root: Path, pictures: list[Path], paths: list[Path], named: Headings) -> Listing:
    read = []
    for path, side in choosing.sides(paths).items():
        if columns := _read(path, side, named):
            read.append(columns)
        elif side != "test":
            raise NoHeader(f"{path} has no header with a file column and a label column.")
    found = records.join(root, pictures, read)
    labels = [re.sub(r"^(\d+)[.,]0$", r"\1", record.cells[0]) for record in found.rows]
    kept = found.unique(found.rows, [files.folded(label) for label in labels])
    return Listing([replace(found.rows[i].entry, label=labels[i]) for i in kept], found.problems)


def _read(path: Path, side: str | None, named: Headings) -> records.Columns | None:
    """The header is the first line with a file column and a label column."""
    text = _text(path.read_bytes())
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        for at, (_, header) in enumerate(rows[:20]):
            file = _column(header, (named.file,) if named.file else _FILE)
            label = _column(header, (named.label,) if named.label else choosing.LABEL)
            if file is None or label is None:
                continue
            group = _column(header, (named.group or "",))
            if named.group and group is None:
                raise UserError(f"--data.group_column: {path} has no column {named.group!r}.")
            body = [row for row in rows[at + 1 :] if any(row.cells) and row.cells != header]
            table = Table(path, header, [Row(line, cells + [""] * len(header)) for line, cells in body])
            return records.Columns(table, file, [label], _column(header, choosing.SPLIT), group, side)
    return None


def _text(content: bytes) -> str:
    try:
        return content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")


def _column(header: list[str], names: tuple[str, ...]) -> int | None:
    headings, wanted = ([re.sub(r"[\W_]", "", text.casefold()) for text in texts] for texts in (header, names))
    return next((headings.index(name) for name in wanted if name and name in headings), None)
