"""One or more numbers an image, from a table."""

import re
import shlex
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from tabulate import tabulate

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data.folders.labels import choosing, spelling
from kireji.data.folders.labels.base import TableFolder
from kireji.data.folders.labels.records import Record, Records
from kireji.data.folders.labels.spelling import Number
from kireji.data.folders.naming import FileEntry
from kireji.data.folders.table import NoHeader, Table, plain
from kireji.data.source import Splits

_LARGEST = float(np.finfo(np.float32).max)
_IDENTIFIER = re.compile(r"[a-z](ID|Id)$|(?i:[\W_]id$|^(patient|subject|index|fold|kfold)$)")
_STRATUM, _STRATA = 25, 10


@dataclass(frozen=True)
class ValueFolder(TableFolder, kind="value_folder"):
    """Reads your own images or volumes, each with one or more numbers. `classes` are the headings of their columns.

    Example:
        >>> kireji.ValueFolder(dir="hearts", label_column="millilitres")
    """

    decimal: Literal["point", "comma"] | None = None
    """The decimal mark of numbers such as 1,234 that could have either. By default as the other numbers show it."""

    usual_headings: ClassVar = ("target", "value", "score", "label")
    expected: ClassVar = """It must hold images and a table, CSV or .xlsx, with a column of numbers:
  file,target
  1.jpg,31.5"""

    def default_classes(self) -> tuple[str, ...]:
        return self.classes or self.label_columns or (self.label_column or "target",)

    def generate(self) -> Splits:
        return self.generated(lambda _, count: np.ones(count, bool), lambda areas: (100 * areas).astype(np.float32))

    def load_files(self) -> Splits:
        found = self.records()
        classes = self.classes or tuple(found.headings)
        if len(classes) != len(found.headings):
            raise UserError(f"--data.classes needs one name for each of the columns {', '.join(found.headings)}.")
        rows = self.rows_with_labels(
            found, [next(filter(spelling.is_missing, record.cells), None) for record in found.rows]
        )
        targets = self._values(found, rows)
        kept = found.unique(rows, [row.tobytes() for row in targets])
        return self.split([rows[i].entry for i in kept], found.problems, classes, targets[kept])

    def find_labels(self, table: Table, spare: list[int]) -> list[int]:
        if named := self.class_columns(table):
            return named
        numeric = numeric_columns(table, spare)
        usual = table.column(*self.usual_headings)
        holds_classes = usual == table.column("label") and usual not in numeric
        found = numeric if usual is None or holds_classes else [usual]
        if len(found) != 1:
            what = "several columns of numbers" if numeric else "no column of numbers among"
            other = "" if numeric else " Classes are for --experiment=vit_auto."
            raise NoHeader(
                f"{table.path} has {what}: {choosing.headings_of(table, numeric or None)}. "
                f"Name the one to predict with --data.label_column, or several with --data.label_columns.{other}"
            )
        if self.classes and plain(self.classes[0]) != plain(table.headings[found[0]]):
            theirs = table.headings[found[0]]
            raise UserError(
                f"{table.path} has no column {self.classes[0]}. If {theirs} holds the same quantity, "
                f"add --data.label_column={shlex.quote(theirs)}."
            )
        return found

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Returns the first value's decile, or a wider band where there are few images."""
        count = min(max(len(targets) // _STRATUM, 1), _STRATA)
        return np.searchsorted(np.quantile(targets[:, 0], np.arange(1, count) / count), targets[:, 0])

    def report(
        self, entries: list[FileEntry], classes: tuple[str, ...], targets: np.ndarray, splits: dict[str, np.ndarray]
    ) -> None:
        lines = [
            [name, split, len(values), values.min(), np.median(values), values.max(), values.std()]
            for name, column in zip(classes, targets.T.astype(np.float64), strict=True)
            for split, mask in splits.items()
            if len(values := column[mask])
        ]
        headings = ["value", "split", "images", "least", "median", "most", "std"]
        log.info("%s\n", tabulate(lines, headings, disable_numparse=[0]))

    def _values(self, found: Records, rows: list[Record]) -> np.ndarray:
        """Parses `[rows, columns]`. A cell that is no number, or not surely one number, is a fault."""
        parsed = [[spelling.parse_number(cell) for cell in record.cells] for record in rows]
        mark = self._decimal_mark(found, rows, parsed)
        values = np.zeros((len(rows), len(found.headings)), np.float32)
        for column, heading in enumerate(found.headings):
            units = Counter(number.unit for row in parsed if (number := row[column]))
            unit = max(units, key=units.__getitem__, default="")
            if unit:
                log.info("            %s is in %s", heading, unit)
            for row, record in enumerate(rows):
                number, has = parsed[row][column], f"has {record.cells[column]!r} under {heading}"
                if number is None or abs(number.value(mark)) > _LARGEST:
                    found.complain(record, f"{has}, which is not a number")
                elif number.unit != unit:
                    found.complain(record, f"{has}, where the others have {f'the unit {unit}' if unit else 'no unit'}")
                else:
                    values[row, column] = number.value(mark)
        return values

    def _decimal_mark(self, found: Records, rows: list[Record], parsed: list[list[Number | None]]) -> str | None:
        """Decides the mark that settles numbers such as 1,234. Unless a key gives it, the choice is said."""
        if self.decimal:
            return {"point": ".", "comma": ","}[self.decimal]
        doubtful = [
            (record.place, cell, number)
            for record, row in zip(rows, parsed, strict=True)
            for cell, number in zip(record.cells, row, strict=True)
            if number and number.ambiguous
        ]
        if not doubtful:
            return None
        place, cell, number = doubtful[0]
        if mark := spelling.shown_mark(number for row in parsed for number in row if number):
            reason = "as the other numbers show"
        elif all(table.separator == "," for table in found.tables) and not any("," in text for _, text, _ in doubtful):
            mark, reason = ".", "since commas separate the cells"
        else:
            raise UserError(
                f"{place}: {cell!r} may be {number.value('.'):g} or {number.value(','):g}, and the other numbers do "
                "not show which. Add --data.decimal=point for the first, or --data.decimal=comma for the second."
            )
        log.info("            %s is read as %g, %s; --data.decimal sets the mark", cell, number.value(mark), reason)
        return mark


def numeric_columns(table: Table, spare: list[int]) -> list[int]:
    """Finds the columns that hold numbers, other than those that identify something."""

    def is_numeric(column: int) -> bool:
        filled = [cell for cell in table.cells(column) if not spelling.is_missing(cell)]
        return sum(spelling.parse_number(cell) is not None for cell in filled) > spelling.MOST * len(filled)

    def identifies(heading: str) -> bool:
        return plain(heading) in choosing.FILE or bool(_IDENTIFIER.search(heading))

    return [column for column in spare if not identifies(table.headings[column]) and is_numeric(column)]
