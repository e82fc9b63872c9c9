"""Reads the cells of an .xlsx workbook as a spreadsheet program shows them."""

import io
import warnings
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

from kireji.common.console import log
from kireji.common.errors import UserError, brief

Sheet = list[list[object]]
"""Rows of values, each row as long as it needs to be."""

UNSAVED = "a formula with no saved result"
"""Stands in for such a cell, which would otherwise pass for a blank."""


def read_sheets(path: Path, content: bytes) -> dict[str, Sheet]:
    """Reads each visible sheet. A formula gives its saved result, and a merged cell fills all its rows."""
    import openpyxl

    sheets = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles and other things that are not read.
            for sheet in openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # Some programs state too few rows.
                    rows = [list(values) for values in sheet.values]
                    with sheet._get_source() as xml:
                        unsaved, merged = _unsaved_and_merged(xml)
                    _mark_unsaved(rows, unsaved, f"{path}, sheet {sheet.title}")
                    _fill_merged(rows, merged)
                    sheets[sheet.title] = rows
    except Exception as error:  # Damage shows as any error of zipfile, zlib, the XML parser or openpyxl.
        raise UserError(
            f"{path} is damaged, has a password or is no Excel workbook ({brief(error)}). Save it again, or as CSV."
        ) from error
    return sheets


def _unsaved_and_merged(xml: IO[bytes]) -> tuple[list[str], list[str]]:
    """Lists the unsaved formulas, as B2, and the merged ranges, as B2:B9. openpyxl streams both as blanks."""
    unsaved, merged = [], []
    for _, element in ElementTree.iterparse(xml):
        tag = element.tag.rpartition("}")[2]
        if tag == "mergeCell":
            merged.append(element.attrib["ref"])
        elif tag == "row":
            unsaved += [cell.attrib["r"] for cell in element if "r" in cell.attrib and _is_unsaved(cell)]
            element.clear()
    return unsaved, merged


def _is_unsaved(cell: ElementTree.Element) -> bool:
    result = cell.findtext("{*}v")
    is_empty_text = result == "" and cell.get("t") == "str"
    return cell.find("{*}f") is not None and not result and not is_empty_text


def _mark_unsaved(rows: Sheet, cells: list[str], place: str) -> None:
    from openpyxl.utils import coordinate_to_tuple

    for line, column in map(coordinate_to_tuple, cells):
        _put(rows[line - 1], column, UNSAVED)
    if cells:
        log.warning(
            "%s has %d formulas with no saved result, such as %s. To use them, save it from a spreadsheet program.",
            *(place, len(cells), cells[0]),
        )


def _fill_merged(rows: Sheet, ranges: list[str]) -> None:
    """Fills merged cells downwards only, since a title that spans the columns is not their heading."""
    from openpyxl.utils import range_boundaries

    for column, first, _, last in map(range_boundaries, ranges):
        spanned = rows[first - 1 : last]
        if spanned and len(spanned[0]) >= column:
            for row in spanned[1:]:
                if any(value is not None for value in row):
                    _put(row, column, spanned[0][column - 1])


def _put(row: list[object], column: int, value: object) -> None:
    """Sets a cell, whose `column` counts from 1."""
    row += [None] * (column - len(row))
    row[column - 1] = value
