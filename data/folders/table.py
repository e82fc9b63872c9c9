"""Reads a table of files and labels as spreadsheets save it."""

import codecs
import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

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


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]
    """By role: file, label, and where the table has them, split and group."""


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _text(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:  # Excel on Windows.
        return data.decode("cp1252", "replace")


def read_table(path: Path, file: str | None, label: str | None, group: str | None) -> list[Row]:
    """The rows below the header, which is the first line with a file column and a label column."""
    wanted = {
        "file": [file] if file else FILE,
        "label": [label] if label else LABEL,
        "split": ["split"],
        "group": [group or "\0"],
    }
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
                Row(line, {role: cells[i] if i < len(cells) else "" for role, i in columns.items()})
                for line, cells in body
            ]
    raise UserError(
        f"{path} has no header with a file column and a label column. It starts: {text[:80]!r}. "
        "Call them `file` and `label`, or name them with --data.file_column and --data.label_column."
    )
