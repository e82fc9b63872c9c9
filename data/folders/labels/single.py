"""One class an image: a folder for each class, or a table of files and labels."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np

from kireji.common.config import Range
from kireji.common.console import log, quiet
from kireji.common.errors import UserError, bullets, suggest, worded
from kireji.data import files
from kireji.data.folders.labels import choosing, spelling
from kireji.data.folders.labels.base import LabelledFolder
from kireji.data.folders.labels.listing import LAYOUT, from_folders, has_class_folders, without_masks
from kireji.data.folders.labels.records import Records
from kireji.data.folders.labels.values import numeric_columns
from kireji.data.folders.naming import FileEntry
from kireji.data.folders.table import NoHeader, Table
from kireji.data.source import Splits


@dataclass(frozen=True)
class LabelFolder(LabelledFolder, kind="label_folder"):
    """Reads your own images or volumes, with a folder for each class or a table of labels.

    Example:
        >>> kireji.LabelFolder(dir="photos", test_fraction=0.2)
    """

    num_classes: Annotated[int, Range(2)] | None = None
    """Keep only this many classes, the first ones."""
    use_table: bool = True
    """A table of labels wins over class folders. With false, tables are not looked at."""
    keep_masks: bool = False
    """Take what looks like masks for examples too: x_mask.png beside x.png, or masks/ beside images/."""

    usual_headings: ClassVar = choosing.LABEL
    missing_hint: ClassVar = "If a word such as NA is a class, name all the classes with --data.classes."

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._wants_table and not self.use_table:
            raise UserError("--data.use_table=false cannot go with a key that names a table, a sheet or a column.")

    @property
    def _wants_table(self) -> bool:
        return any((self.csv, self.sheet, self.file_column, self.label_column, self.label_columns, self.group_column))

    def default_classes(self) -> tuple[str, ...]:
        return self.classes or tuple(f"class_{i}" for i in range(self.num_classes or 3))

    def load_files(self) -> Splits:
        entries, problems = self._listing(self.folder(LAYOUT))
        entries.sort(key=lambda entry: (entry.key, entry.name))
        training_last = sorted(entries, key=_may_train)
        spelled = {files.folded(entry.label): entry.label for entry in training_last}
        classes = self.classes or tuple(spelled[name] for name in sorted(spelled, key=files.natural))
        classes = classes[: self.num_classes]
        unknown = [name for name in classes if files.folded(name) not in spelled]
        if unknown and not problems and any(map(_may_train, entries)):  # A folder of test images may lack a class.
            hint = suggest(unknown[0], spelled.values())
            raise UserError(f"--data.classes: no image has the class {unknown[0]!r}. {hint}")
        numbers = {files.folded(name): number for number, name in enumerate(classes)}
        if left_out := [spelled[name] for name in spelled if name not in numbers]:
            log.info("Leaving out the classes %s.", ", ".join(left_out))
        entries = [entry for entry in entries if files.folded(entry.label) in numbers]
        labels = np.array([numbers[files.folded(entry.label)] for entry in entries], np.int32)
        return self.split(entries, problems, classes, labels)

    def other_target(self) -> str | None:
        """Reads the table, and returns `numbers` or `labels` if it holds those and not one class for each example."""
        try:
            with quiet():
                self._listing(self.folder(LAYOUT))
        except UserError as refusal:  # Each refusal that knows better ends in one of these two remedies.
            remedies = {"labels": MULTI_LABEL, "numbers": REGRESSION}
            return next((target for target, text in remedies.items() if worded(text) in str(refusal)), None)
        return None

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def report(
        self, entries: list[FileEntry], classes: tuple[str, ...], targets: np.ndarray, splits: dict[str, np.ndarray]
    ) -> None:
        self.report_classes(entries, classes, targets[:, None] == np.arange(len(classes)), splits)

    def find_labels(self, table: Table, spare: list[int]) -> list[int]:
        if (column := table.column(*self.usual_headings)) is not None:
            return [column]
        hint = REGRESSION if numeric_columns(table, spare) else ""
        listed = table.column(*choosing.LABELS)
        if listed is not None and listed not in numeric_columns(table, spare):
            hint = MULTI_LABEL if any(re.search(r"\w[|;, ]+\w", cell) for cell in table.cells(listed)) else ""
        if len(columns := choosing.columns_of_marks(table, spare)) > 1:
            marks = spelling.marks([[row.cells[column] for column in columns] for row in table.rows], len(columns))
            if np.mean((marks == spelling.YES).sum(1) == 1) > spelling.MOST:
                return columns
            hint = f"Its columns of 0 and 1 do not give each image one class. {MULTI_LABEL}"
        raise NoHeader(
            f"{table.path} has no header `label`, only: {choosing.headings_of(table)}. Name the column of classes with "
            f"--data.label_column, or one-hot columns with --data.label_columns. {hint}".strip()
        )

    def _listing(self, root: Path) -> tuple[list[FileEntry], list[str]]:
        pictures = self.list_files(root)
        try:
            found = (
                self.read_records(root, pictures, lists=not has_class_folders(root, pictures))
                if self.use_table
                else None
            )
        except NoHeader as error:  # It may be some other table, lying beside class folders.
            if self._wants_table:
                raise
            return self._from_folders(root, pictures, error)
        except UserError as error:
            if self._wants_table or len({path.parent for path in pictures}) < 2:
                raise
            raise UserError(f"{error}\nIf the folders give the classes, add --data.use_table=false.") from error
        if found:
            return self._from_records(found)
        if self._wants_table:
            raise UserError(f"{root} has no table of labels. Name it with --data.csv.")
        return self._from_folders(root, pictures)

    def _from_folders(
        self, root: Path, pictures: list[Path], no_table: NoHeader | None = None
    ) -> tuple[list[FileEntry], list[str]]:
        if not self.keep_masks:
            pictures = without_masks(root, pictures, self.suffixes)
        try:
            listing = from_folders(root, pictures)
        except UserError:
            if no_table:
                raise UserError(f"{no_table}\nThe folders of {root} give no classes either. {LAYOUT}") from None
            raise
        if no_table:
            log.warning("The folders give the classes, because %s", no_table)
        return listing

    def _from_records(self, found: Records) -> tuple[list[FileEntry], list[str]]:
        one_hot = len(found.headings) > 1
        if one_hot:
            _name_one_hot(found)
        known = {*self.classes, *(found.headings if one_hot else ())}
        cells = (record.cells[0] for record in found.rows)
        rows = self.rows_with_labels(
            found, [cell if spelling.is_missing(cell) and cell not in known else None for cell in cells]
        )
        usual = spelling.usual((record.cells[0] for record in rows), self.classes)
        if merged := spelling.merged(usual):
            log.info("Each line here is one class:%s", bullets(merged))
        names = {text: name if name in self.classes else spelling.tidy(name) for text, name in usual.items()}
        labels = [names[record.cells[0]] for record in rows]
        entries = [replace(rows[i].entry, label=labels[i]) for i in found.unique(rows, labels)]
        if any("labelled both" in problem for problem in found.problems):
            log.warning("Some images have more than one label. %s", MULTI_LABEL)
        if not (one_hot or self.classes or self.num_classes):
            _check_labels([entry.label for entry in entries], found.headings[0], self)
        return entries, found.problems


def _may_train(entry: FileEntry) -> bool:
    return entry.split in (None, "train")


def _name_one_hot(found: Records) -> None:
    """Gives each row one cell in place of its marks: the heading that it marks, or a blank."""
    rows = []
    for record, marks in zip(found.rows, found.marks(), strict=True):
        marked = [found.headings[column] for column in np.flatnonzero(marks == spelling.YES)]
        if len(marked) > 1:
            found.complain(record, f"is labelled both {marked[0]!r} and {marked[1]!r}")
        rows.append(record._replace(cells=marked[:1] or [""]))
    found.rows = rows


REGRESSION = "To predict a number, use --experiment=vit_regression."
MULTI_LABEL = "For several labels an image, use --experiment=vit_multilabel."
_FEW_CLASSES = 10


def _check_labels(labels: Sequence[str], heading: str, source: LabelFolder) -> None:
    """Refuses labels that seem to be measurements, mistyped numbers or lists."""
    distinct = list(dict.fromkeys(labels))
    if len(distinct) > 4 and all(map(spelling.parse_number, distinct)):
        found = f"The column {heading} holds {len(distinct)} different numbers, such as {'; '.join(distinct[:3])}."
        remedy = f"{REGRESSION} If they are classes, add --data.num_classes={len(distinct)}."
        fractions = any(spelling.whole(label) is None for label in distinct)
        if len(distinct) > len(labels) / 2 or (fractions and len(distinct) > _FEW_CLASSES):
            raise UserError(f"{found} {remedy}")
        if len(distinct) > _FEW_CLASSES:
            log.warning("%s Each becomes a class. %s", found, remedy)
    elif odd := _odd_among_numbers(labels):
        what = f"Most labels in {heading} are numbers, but {odd!r} is not plainly one. Mend it."
        source.doubt("labels", what, "If it is a class")
    elif several := _a_list_among(distinct):
        source.doubt("labels", f"{several!r} looks like several labels. {MULTI_LABEL}", "If it is one class")


def _odd_among_numbers(labels: Sequence[str]) -> str | None:
    """Finds a label such as `2?` or `(1)`."""
    others = [label for label in labels if not re.fullmatch(r"[+-]?\d*[.,]?\d+", label)]
    odd = (label for label in others if re.search(r"\d|^-?inf", label))
    return next(odd, None) if len(others) < len(labels) / 2 else None


def _a_list_among(labels: Sequence[str]) -> str | None:
    """Finds a label whose parts are labels too, or come again in another order. `crack, deep` is neither."""
    for separator in "|;,+/ ":
        parts = {label: frozenset(spelling.parts(label, separator)) for label in labels}
        orders = defaultdict(list)
        for label, found in parts.items():
            orders[found].append(label)
        for label, found in parts.items():
            each_alone = all(frozenset([part]) in orders for part in found)
            if len(found) > 1 and (separator == "|" or each_alone or len(orders[found]) > 1):
                return label
    return None
