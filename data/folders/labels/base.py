"""What the sources of labelled images share: the keys of a table, and the way from entries to splits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data.cache.decoded import decode_once, hashed, stamps
from kireji.data.examples import InMemory
from kireji.data.folders.entries import Entry
from kireji.data.folders.labels.listing import Listing
from kireji.data.folders.labels.tables import choosing, records, spelling
from kireji.data.folders.labels.tables.records import Record, Records
from kireji.data.folders.pixels import PictureFolder
from kireji.data.folders.splitting import pictures_in
from kireji.data.folders.table import NoHeader, Table
from kireji.data.formats import images
from kireji.data.source import Splits

_UNLABELLED = "has no label"


@dataclass(frozen=True)
class LabelledFolder(PictureFolder, abstract=True):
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
    missing_labels: Literal["refuse", "skip"] = "refuse"
    """What to do with a row whose label is blank or NA."""

    usual_headings: ClassVar[tuple[str, ...]]
    """What the column of labels is called, the likeliest first."""
    missing_hint: ClassVar[str] = ""
    """The source's other remedies for a missing label."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_column and self.label_columns:
            raise UserError("Give --data.label_column or --data.label_columns, not both.")

    def idle_keys(self) -> dict[str, str]:
        overruled = self.group_pattern or self.group_table
        return super().idle_keys() | ({"group_column": "another key gives the groups"} if overruled else {})

    def find_labels(self, table: Table, spare: list[int]) -> list[int]:
        """The label columns among the `spare` ones, where no key names them. It raises `NoHeader` if there are none."""
        raise NotImplementedError

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """A number for each example. A carved split takes its share of those with each number."""
        raise NotImplementedError

    def report(
        self, entries: list[Entry], classes: tuple[str, ...], targets: np.ndarray, splits: dict[str, np.ndarray]
    ) -> None:
        """Prints what each split holds."""
        raise NotImplementedError

    def named_table(self, root: Path) -> Path | None:
        if not self.csv:
            return None
        if not (path := root / Path(self.csv).expanduser()).is_file():
            raise UserError(f"--data.csv: there is no file {path}.")
        return path

    def read_records(self, root: Path, pictures: list[Path]) -> Records | None:
        """The rows of the table that is named, or else of one that lies in `root`. None if none does."""
        named = self.named_table(root)
        labels = (self.label_column,) if self.label_column else self.label_columns
        reader = choosing.Reader(
            self.encoding,
            self.sheet,
            self.file_column,
            labels,
            self.group_column,
            self.usual_headings,
            self.find_labels,
        )
        of_groups = self._beside(self.group_table) if self.group_table else None
        reasons = []
        for paths in [[named]] if named else choosing.candidates(root, pictures, of_groups):
            try:
                found = records.join(root, pictures, reader.read(paths))
            except NoHeader as error:
                reasons.append(str(error))
            else:
                found.unify_groups()
                return found
        if reasons:
            raise NoHeader("\n".join(reasons))
        return None

    def rows_with_labels(self, found: Records, missing: Sequence[str | None]) -> list[Record]:
        """The rows that have their labels. For each other row, `missing` is the text in place of one."""
        lacking = [(record, text) for record, text in zip(found.rows, missing, strict=True) if text is not None]
        if self.missing_labels == "refuse":
            for record, text in lacking:
                found.complain(record, f"{_UNLABELLED} ({text})" if text else _UNLABELLED)
        elif lacking:
            log.warning("Leaving out %d rows that have no label, such as %s.", len(lacking), lacking[0][0].place)
        return [record for record, text in zip(found.rows, missing, strict=True) if text is None]

    def split(self, listing: Listing, classes: tuple[str, ...], targets: np.ndarray, **decided: object) -> Splits:
        """Decodes the listed images and divides them. `decided` are settings to store with the run."""
        order = sorted(range(len(targets)), key=lambda i: (listing.entries[i].key, listing.entries[i].name))
        entries, targets = [listing.entries[i] for i in order], targets[order]
        if not entries:
            self._refuse_faults(listing.problems, [])
            raise UserError(f"No image in {self.dir} has a label.")
        paths = [entry.image for entry in entries]
        source, inferred = self.decide_pixels(paths)
        decoded, content = decode_once("folders", (stamps(paths), self.size, source.pixel_key), paths, source._decode)
        self._refuse_faults(listing.problems, [text.decode(errors="replace") for text in decoded["problem"] if text])

        good = np.flatnonzero(decoded["problem"] == b"")
        examples = InMemory({"inputs": decoded["inputs"], "targets": targets}, [entry.name for entry in entries])
        if examples.labels is None:  # The fingerprint covers labels, but no other targets.
            content += hashed(targets.tobytes()).item().decode()
        entries, targets = [entries[i] for i in good], targets[good]
        splits = self.assign(entries, self.strata(targets), decoded["hash"][good].tolist())
        self.report(entries, classes, targets, splits)
        train, valid, test = (examples.select(good[mask]) for mask in splits.values())
        groups = self.groups_by_name(entries, [entry.name for entry in entries])
        return Splits(train, valid, test, classes, content, inferred=inferred | decided, groups=groups)

    def _refuse_faults(self, problems: list[str], unreadable: list[str]) -> None:
        hint = ""
        if any(_UNLABELLED in problem for problem in problems):
            hint = f"--data.missing_labels=skip leaves out rows that have no label. {self.missing_hint}"
        self.usable(sorted(problems, key=spelling.natural), unreadable, hint)

    def _decode(self, path: Path) -> dict[str, np.ndarray]:
        try:
            inputs, content, problem = self.prepare(self.read_image(path)), hashed(path), ""
        except images.BadFile as error:  # It is cached too, so that skipping it needs no second pass.
            inputs, content, problem = np.zeros((*self.size, self.channels), self.pixel_type), hashed(), str(error)
        return {"inputs": inputs, "hash": content, "problem": np.array(problem.encode(errors="replace"), "S400")}


@dataclass(frozen=True)
class TableFolder(LabelledFolder, abstract=True):
    """A source whose target is a row of numbers, which only a table can give."""

    target: ClassVar = "values"
    layout: ClassVar[str]
    """What belongs in the folder, for messages."""

    def head_rows(self, names: tuple[str, ...]) -> None:
        """A head with the same names may have been trained for a softmax, or for numbers of another scale."""
        return None

    def class_columns(self, table: Table) -> list[int]:
        """The columns that `classes` names, if it has them all. A trained run finds its own in a new table so."""
        columns = [column for name in self.classes if (column := table.column(name)) is not None]
        return columns if len(columns) == len(self.classes) else []

    def records(self) -> Records:
        root = self.folder(self.layout)
        if found := self.read_records(root, pictures_in(root)):
            return found
        raise UserError(f"{root} has no table. {self.layout}\nA folder for each class is for --experiment=vit_folder.")
