"""Reads a table of files and labels as spreadsheets save it."""

import codecs
import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from common.errors import UserError

FILE = (
    "file",
    "filename",
    "filepath",
    "path",
    "image",
    "imagepath",
    "imagename",
    "imagefile",
    "imageid",
    "img",
    "id",
    "name",
)
LABEL = ("label", "class", "classname", "category", "target")


class Columns(NamedTuple):
    """The headings that the user has named."""

    file: str | None
    label: str | None
    group: str | None


class NoHeader(UserError):
    """The file is not a table of labels, as far as its headings show."""


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _text(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:  # Excel on Windows.
        return data.decode("cp1252", "replace")


def read_table(path: Path, named: Columns) -> list[tuple[int, dict[str, str]]]:
    """Each row's line number, and its file, label and, where the table has them, split and group.

    The header is the first line with a file column and a label column.
    """
    wanted = {"file": FILE, "label": LABEL, "split": ("split", "set", "subset"), "group": ()}
    wanted |= {role: (heading,) for role, heading in named._asdict().items() if heading}
    group = named.group
    text = _text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error:
            continue
        for at, (_, header) in enumerate(lines[:20]):
            headings = [_plain(heading) or None for heading in header]
            found = {
                role: [headings.index(n) for n in map(_plain, names) if n in headings] for role, names in wanted.items()
            }
            if not (found["file"] and found["label"]):
                continue
            if group and not found["group"]:
                raise UserError(f"--data.group_column: {path} has no column {group!r}. It has: {', '.join(header)}.")
            columns = {role: places[0] for role, places in found.items() if places}
            body = [(line, cells) for line, cells in lines[at + 1 :] if any(cells) and cells != header]
            return [
                (line, {role: cells[i] if i < len(cells) else "" for role, i in columns.items()})
                for line, cells in body
            ]
    raise NoHeader(
        f"{path} has no header with a file column and a label column. It starts: {text[:80]!r}. "
        "Call them `file` and `label`, or name them with --data.file_column and --data.label_column."
    )
