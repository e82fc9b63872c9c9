"""Any number of labels an image: a table that lists them in a cell, in rows, or as a column of 0 and 1 for each."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from tabulate import tabulate

from kireji.common.console import log
from kireji.common.errors import UserError, bullets, suggest
from kireji.data import files
from kireji.data.folders.labels import choosing, spelling
from kireji.data.folders.labels.base import TableFolder
from kireji.data.folders.labels.records import Records
from kireji.data.folders.naming import FileEntry
from kireji.data.folders.table import NoHeader, Table, plain
from kireji.data.source import Splits

_NO_LABEL = ("none", "no finding", "no findings", "-")


@dataclass(frozen=True)
class MultiLabelFolder(TableFolder, kind="multi_label_folder"):
    """Reads your own images or volumes, each with any number of labels. A target has a 0 or 1 for each class.

    Example:
        >>> kireji.MultiLabelFolder(dir="xrays", label_column="findings")
    """

    label_separator: str | None = None
    """What stands between the labels in a cell. By default the first of | ; , that the cells hold, or a space."""
    missing_labels: Literal["refuse", "skip", "absent"] = "refuse"  # type: ignore[assignment]
    """What to do with NA, and with a blank or −1 in columns that also hold 0. `absent` counts it as 0."""

    usual_headings: ClassVar = (*choosing.LABELS, *choosing.LABEL, "tag")
    missing_hint: ClassVar = "--data.missing_labels=absent counts such a cell as 0."
    expected: ClassVar = """It must hold images and a table, CSV or .xlsx, in one of these forms:
  file,labels            file,cat,dog
  1.jpg,cat|dog          1.jpg,1,1
  2.jpg,dog              2.jpg,0,1"""

    def generate(self) -> Splits:
        return self.generated(lambda rng, count: rng.random(count) < 0.5, lambda areas: (areas > 0).astype(np.uint8))

    def load_files(self) -> Splits:
        found = self.records()
        cells = [cell for record in found.rows for cell in record.cells]
        if len(found.headings) > 1 or (spelling.are_marks(cells) and not self._is_usual(found.headings[0])):
            return self._from_marks(found)
        return self._from_lists(found)

    def find_labels(self, table: Table, spare: list[int]) -> list[int]:
        marks = choosing.columns_of_marks(table, spare)
        column = table.column(*self.usual_headings)
        if column is not None and not (column in marks and len(marks) > 1):
            return [column]
        if named := self.class_columns(table):
            return named
        if marks or len(spare) == 1:
            return marks or spare
        raise NoHeader(
            f"{table.path} has no column `labels` and no columns of 0 and 1, only: {choosing.headings_of(table)}. "
            "Name the labels with --data.label_column or --data.label_columns."
        )

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Returns each example's rarest label, or −1 for none."""
        rarest_first = np.argsort(targets.sum(0), kind="stable")
        return np.where(targets.any(1), targets[:, rarest_first].argmax(1), -1)

    def report(
        self, entries: list[FileEntry], classes: tuple[str, ...], targets: np.ndarray, splits: dict[str, np.ndarray]
    ) -> None:
        present = {name: targets[mask] for name, mask in splits.items() if mask.any()}
        counts = {name: [*rows.sum(0), np.sum(~rows.any(1)), len(rows)] for name, rows in present.items()}
        lines = list(zip([*classes, "(no label)", "(all images)"], *counts.values(), strict=True))
        log.info("%s\n", tabulate(lines, ["images with label", *counts], disable_numparse=[0]))
        for name, rows in present.items():
            if lacking := [classes[column] for column in np.flatnonzero(~rows.any(0))]:
                effect = "cannot be learned" if name == "train" else "have no score there"
                log.warning("No %s image has these labels, which %s:%s", name, effect, bullets(lacking, 10))

    def _is_usual(self, heading: str) -> bool:
        return plain(heading) in self.usual_headings

    def _from_marks(self, found: Records) -> Splits:
        marks = found.marks()
        names = [spelling.identity(heading) for heading in found.headings]
        if len(set(names)) < len(names):
            raise UserError(f"Two of the columns {', '.join(found.headings)} have one name. Rename one of them.")
        classes = self.classes or _in_order(found.headings)
        self._refuse_unknown(classes, found.headings)
        columns = [names.index(spelling.identity(name)) for name in classes]
        unknown = marks[:, columns] == spelling.MISSING
        if self.missing_labels == "absent":
            log.info("            %d cells that say neither yes nor no count as no", unknown.sum())
            unknown[:] = False
        first_unknown = [columns[row.argmax()] if row.any() else None for row in unknown]
        missing = [
            None if column is None else f"{record.cells[column] or 'a blank'} under {found.headings[column]}"
            for record, column in zip(found.rows, first_unknown, strict=True)
        ]
        rows = self.rows_with_labels(found, missing)
        targets = (marks[:, columns] == spelling.YES).astype(np.uint8)[~unknown.any(1)]
        kept = found.unique(rows, [row.tobytes() for row in targets])
        return self.split([rows[i].entry for i in kept], found.problems, classes, targets[kept])

    def _from_lists(self, found: Records) -> Splits:
        """Gives an example the labels of all its rows. A blank cell lists none."""

        def is_missing(cell: str) -> bool:
            return bool(cell) and spelling.is_missing(cell) and cell not in self.classes

        cells = [record.cells[0] for record in found.rows]
        refusable = self.missing_labels != "absent"
        rows = self.rows_with_labels(found, [cell if refusable and is_missing(cell) else None for cell in cells])
        separator = self.label_separator or _separator(found)
        listed = [[] if is_missing(record.cells[0]) else spelling.parts(record.cells[0], separator) for record in rows]
        usual = spelling.usual((label for labels in listed for label in labels), self.classes)
        classes = self.classes or _classes(set(usual.values()))
        if not (classes or found.problems):
            raise UserError(f"The column {found.headings[0]} of {found.tables[0].path} holds no labels.")
        if not found.problems and any(record.entry.split in (None, "train") for record in rows):
            self._refuse_unknown(classes, list(usual))
        numbers = {spelling.identity(name): number for number, name in enumerate(classes)}
        log.info("            split at %r; --data.label_separator picks another mark", separator)
        if left_out := sorted({name for name in usual.values() if spelling.identity(name) not in numbers}):
            log.info("            these count as no label: %s", ", ".join(left_out))

        by_image: dict[tuple[Path, str | None], tuple[FileEntry, np.ndarray]] = {}
        for (entry, _, _), labels in zip(rows, listed, strict=True):
            _, target = by_image.setdefault((entry.image, entry.split), (entry, np.zeros(len(classes), np.uint8)))
            target[[numbers[name] for name in map(spelling.identity, labels) if name in numbers]] = 1
        entries = [entry for entry, _ in by_image.values()]
        targets = np.array([target for _, target in by_image.values()])
        return self.split(entries, found.problems, classes, targets, label_separator=separator)

    def _refuse_unknown(self, classes: tuple[str, ...], present: list[str]) -> None:
        known = set(map(spelling.identity, present))
        if unknown := [name for name in classes if spelling.identity(name) not in known]:
            raise UserError(f"--data.classes: the table has no label {unknown[0]!r}. {suggest(unknown[0], present)}")


def _classes(labels: set[str]) -> tuple[str, ...]:
    return _in_order([spelling.tidy(label) for label in labels if spelling.identity(label) not in _NO_LABEL])


def _in_order(names: list[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=lambda name: files.natural(spelling.identity(name))))


def _separator(found: Records) -> str:
    """Picks the separator. Spaces are one only between numbers or words that recur, unlike in `lung opacity`."""
    cells = {record.cells[0] for record in found.rows}
    for mark in "|;,":
        if any(mark in cell for cell in cells):
            return mark
    several_words = any(len(cell.split()) > 1 for cell in cells)
    words = {word for cell in cells for word in spelling.parts(cell, " ")}
    if several_words and all(word.isdecimal() or spelling.is_missing(word) for word in words):
        return " "
    row_a_label = len({record.entry.image for record in found.rows}) < len(found.rows)
    return " " if several_words and len(words) <= len(cells) and not row_a_label else "|"
