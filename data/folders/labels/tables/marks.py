"""Reads labels from a column of yes and no for each class."""

import numpy as np

from kireji.data.folders.labels.tables import spelling
from kireji.data.folders.labels.tables.records import Records
from kireji.data.folders.table import Table


def columns_of_marks(table: Table, spare: list[int]) -> list[int]:
    return [column for column in spare if spelling.are_marks(table.cells(column))]


def read_marks(found: Records) -> np.ndarray:
    """`[rows, columns]` of YES, NO and MISSING. A cell that is none of them is a fault."""
    marks = spelling.marks([record.cells for record in found.rows], len(found.headings))
    for row, column in np.argwhere(marks == spelling.WRONG).tolist():
        record = found.rows[row]
        found.complain(record, f"has {record.cells[column]!r} under {found.headings[column]}, which is not 0 or 1")
    return np.where(marks == spelling.WRONG, spelling.NO, marks)
