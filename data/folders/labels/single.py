"""A folder for each class, or a CSV of files and labels."""

import re
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from common.config import Range
from common.console import log
from common.errors import UserError, suggest
from data import files
from data.cache.decoded import decode_once, hashed, stamps
from data.examples import InMemory
from data.folders.labels.first_release import Columns
from data.folders.labels.listing import LAYOUT, list_entries
from data.folders.pixels import PictureFolder
from data.folders.splitting import Entry, report
from data.formats import images
from data.source import Splits


@dataclass(frozen=True)
class LabelFolder(PictureFolder, kind="label_folder"):
    """Your own labelled images."""

    num_classes: Annotated[int, Range(2)] | None = None
    """Keep only this many classes, the first ones."""
    csv: str | None = None
    """The table of labels, relative to `dir`. By default one that lies there, which wins over class folders."""
    file_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    """Rows with one value in this column, such as a patient, stay in one split."""

    def default_classes(self) -> tuple[str, ...]:
        return self.classes or tuple(f"class_{i}" for i in range(self.num_classes or 3))

    def load(self) -> Splits:
        columns = Columns(self.file_column, self.label_column, self.group_column)
        entries, problems = list_entries(self.folder(LAYOUT), self.csv, columns)
        entries.sort(key=lambda entry: (entry.key, entry.name))
        spelled = {
            files.folded(entry.label): entry.label
            for entry in sorted(entries, key=lambda e: e.split in (None, "train"))
        }
        classes = (self.classes or tuple(spelled[name] for name in sorted(spelled, key=_natural)))[: self.num_classes]
        for_training = any(entry.split in (None, "train") for entry in entries)  # A test folder may lack a class.
        if for_training and not problems and (unknown := [c for c in classes if files.folded(c) not in spelled]):
            raise UserError(
                f"--data.classes: no image has the class {unknown[0]!r}. {suggest(unknown[0], spelled.values())}"
            )
        numbers = {files.folded(name): number for number, name in enumerate(classes)}
        if left_out := [spelled[name] for name in spelled if name not in numbers]:
            log.info("Leaving out the classes %s.", ", ".join(left_out))
        entries = [entry for entry in entries if files.folded(entry.label) in numbers]
        if not entries:
            self.usable(problems, [])
        key = (stamps(entry.image for entry in entries), self.size, self.channels, self.white)
        decoded, content = decode_once("folders", key, entries, self._decode)
        self.usable(problems, [problem.decode(errors="replace") for problem in decoded["problem"] if problem])

        labels = np.array([numbers[files.folded(entry.label)] for entry in entries], np.int32)
        good = np.flatnonzero(decoded["problem"] == b"")
        names = [entry.name for entry in entries]
        examples = InMemory({"inputs": decoded["inputs"], "targets": labels}, names).select(good)
        entries = [entries[i] for i in good]
        splits = self.assign(entries, labels[good], decoded["hash"][good].tolist())
        report(entries, classes, labels[good, None] == np.arange(len(classes)), splits)
        train, valid, test = (examples.select(mask) for mask in splits.values())
        return Splits(train, valid, test, classes, content)

    def _decode(self, entry: Entry) -> dict[str, np.ndarray]:
        try:
            example, problem = {"inputs": self.prepare(self.read_image(entry.image)), "hash": hashed(entry.image)}, ""
        except images.BadFile as error:  # It is cached too, so that skipping it needs no second pass.
            example, problem = {"inputs": np.zeros((*self.size, self.channels), np.uint8), "hash": hashed()}, str(error)
        return example | {"problem": np.array(problem.encode(errors="replace"), "S400")}


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)
