"""A folder for each class, or a CSV of files and labels."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np

from common.config import Range
from common.console import log
from common.errors import UserError, suggest
from data import files, images
from data.decoded import decode_once, hashed, stamps
from data.examples import InMemory
from data.folders.splitting import ALIASES, Entry, Folder, report, split_folders
from data.folders.table import read_table
from data.source import Splits

_LAYOUT = """It must be laid out in one of these ways:
  DIR/cat/1.jpg          DIR/train/cat/1.jpg       DIR/labels.csv, with the columns
  DIR/dog/2.jpg          DIR/val/cat/2.jpg           file,label (and optionally split)
                         DIR/test/cat/3.jpg        DIR/images/1.jpg"""


@dataclass(frozen=True)
class LabelFolder(Folder, kind="label_folder"):
    """Your own labelled images."""

    num_classes: Annotated[int, Range(2)] | None = None
    """Keep only this many classes, the first ones."""
    csv: str | None = None
    """The table of labels, relative to `dir`. By default the CSV files in `dir`, if it has no class folders."""
    file_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    """Rows with one value in this column, such as a patient, stay in one split."""

    def default_classes(self) -> tuple[str, ...]:
        return self.classes or tuple(f"class_{i}" for i in range(self.num_classes or 3))

    def load(self) -> Splits:
        entries, problems = self._entries(self.folder(_LAYOUT))
        entries.sort(key=lambda entry: (entry.key, entry.name))
        spelled = {
            files.folded(entry.label): entry.label
            for entry in sorted(entries, key=lambda e: e.split in (None, "train"))
        }
        classes = (self.classes or tuple(spelled[name] for name in sorted(spelled, key=_natural)))[: self.num_classes]
        if not problems and (unknown := [name for name in classes if files.folded(name) not in spelled]):
            raise UserError(
                f"--data.classes: no image has the class {unknown[0]!r}. {suggest(unknown[0], spelled.values())}"
            )
        numbers = {files.folded(name): number for number, name in enumerate(classes)}
        if left_out := [spelled[name] for name in spelled if name not in numbers]:
            log.info("Leaving out the classes %s.", ", ".join(left_out))
        entries = [entry for entry in entries if files.folded(entry.label) in numbers]
        if not entries:
            self.usable(problems, [])
        key = (stamps(entry.image for entry in entries), self.size, self.channels)
        decoded, content = decode_once("folders", key, entries, self._decode)
        self.usable(problems, [problem.decode(errors="replace") for problem in decoded["problem"] if problem])

        labels = np.array([numbers[files.folded(entry.label)] for entry in entries], np.int32)
        good = np.flatnonzero(decoded["problem"] == b"")
        examples = InMemory({"inputs": decoded["inputs"], "targets": labels}, [entry.name for entry in entries]).select(
            good
        )
        entries = [entries[i] for i in good]
        splits = self.assign(entries, labels[good], decoded["hash"][good].tolist())
        report(entries, classes, labels[good, None] == np.arange(len(classes)), splits)
        train, valid, test = (examples.select(mask) for mask in splits.values())
        return Splits(train, valid, test, classes, content)

    def _decode(self, entry: Entry) -> dict[str, np.ndarray]:
        try:
            inputs, identity, problem = (
                self.prepare(images.read_image(entry.image, self.channels)),
                hashed(entry.image),
                "",
            )
        except images.BadFile as error:  # It is cached too, so that skipping it needs no second pass.
            inputs, identity, problem = np.zeros((*self.size, self.channels), np.uint8), hashed(), str(error)
        return {"inputs": inputs, "hash": identity, "problem": np.array(problem.encode(errors="replace"), "S400")}

    def _entries(self, root: Path) -> tuple[list[Entry], list[str]]:
        """The labelled images, and what is wrong with the others."""
        tables = [path for path in files.visible(root) if path.suffix.lower() in (".csv", ".tsv") and path.is_file()]
        if self.csv or self.file_column or self.label_column or self.group_column:
            return self._from_tables(root, [root / self.csv] if self.csv else tables)
        entries, problems = _from_folders(root)
        names = {files.folded(entry.label) for entry in entries}
        if tables:
            try:
                return self._from_tables(root, tables)
            except UserError:
                if len(names) < 2:  # Otherwise it is some other table, lying beside class folders.
                    raise
        if {"images", "masks"} <= names:
            raise UserError(
                f"{root} has images/ and masks/, which is the layout for --experiment=unetr_folder. {_LAYOUT}"
            )
        if len(names) < 2:
            found = ", ".join(path.name for path in files.visible(root)[:6]) or "nothing"
            raise UserError(f"--data.dir: {root} does not have two classes of images. It holds: {found}. {_LAYOUT}")
        return entries, problems

    def _from_tables(self, root: Path, tables: list[Path]) -> tuple[list[Entry], list[str]]:
        named = {
            path: ALIASES[word] for path in tables for word in re.split(r"[\W_]", path.stem.lower()) if word in ALIASES
        }
        if len(tables) > 1 and len(set(named.values())) > 1:
            tables = list(named)
        elif len(tables) != 1 or not tables[0].is_file():
            found = ", ".join(path.name for path in tables if path.is_file()) or "none"
            raise UserError(f"Name the table of labels with --data.csv. In {root} there are: {found}.")
        else:
            named = {}
        finder, entries, problems = _Finder(root), {}, []
        for table in tables:
            for row in read_table(table, self.file_column, self.label_column, self.group_column):
                cells, place = row.cells, f"{table.name}, line {row.line}"
                found_files, split = finder.find(cells["file"]), cells.get("split", "").lower()
                if len(found_files) != 1:
                    problems.append(f"{place}: {len(found_files) or 'no'} files match {cells['file']!r}")
                elif empty := [role for role in ("label", "group") if cells.get(role) == ""]:
                    problems.append(f"{place}: {cells['file']} has no {empty[0]}")
                elif split and split not in ALIASES:
                    problems.append(f"{place}: the split {split!r} is none of train, valid and test")
                else:
                    image, label = found_files[0], re.sub(r"^(\d+)[.,]0$", r"\1", cells["label"])
                    name = image.relative_to(root).as_posix() if image.is_relative_to(root) else str(image)
                    by_folder = ALIASES.get(files.folded(name.split("/")[0]))
                    entry = Entry(
                        image,
                        name,
                        ALIASES.get(split) or named.get(table) or by_folder,
                        label,
                        group=cells.get("group"),
                    )
                    first = entries.setdefault((image, entry.split), entry)
                    if files.folded(first.label) != files.folded(label):
                        problems.append(f"{place}: {name} is labelled both {first.label!r} and {label!r}")
        if not (entries or problems):
            raise UserError(f"{tables[0]} has no rows below its header.")
        log.info("Labels:     %s", ", ".join(table.name for table in tables))
        return list(entries.values()), problems


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)


def _from_folders(root: Path) -> tuple[list[Entry], list[str]]:
    entries, problems = [], []
    splits = split_folders(root)
    if splits and (others := [p.name for p in files.visible(root) if p.is_dir() and p not in splits]):
        if "train" in splits.values():
            log.warning("Only the split folders are read, not: %s.", ", ".join(others))
        else:
            splits = {}  # A class that happens to be called `test`.
    places: dict[Path, str | None] = dict(splits) or {root: None}
    for folder, split in places.items():
        inside = [(path, path.relative_to(folder).parts) for path in files.walk(folder, images.SUFFIXES)]
        labelled = [
            Entry(path, path.relative_to(root).as_posix(), split, parts[0]) for path, parts in inside if len(parts) > 1
        ]
        if split == "test" and not labelled:
            log.info("%s has no class folders, so it is not scored. `predict` can label it.", folder)
        elif split:
            problems += [f"{path}: it is in no class folder" for path, parts in inside if len(parts) == 1]
        elif labelled and len(labelled) < len(inside):
            log.warning("Leaving out %d images in %s that are in no class folder.", len(inside) - len(labelled), root)
        entries += labelled
    return entries, problems


class _Finder:
    """Finds the file that a table means: by any ending of its path, in any case, with or without extension."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.by_ending: dict[str, list[Path]] = defaultdict(list)
        for path in files.walk(root, images.SUFFIXES):
            *folders, name = map(files.folded, path.relative_to(root).parts)
            for start in range(len(folders) + 1):
                for ending in (name, files.folded(path.stem)):
                    self.by_ending["/".join([*folders[start:], ending])].append(path)

    def find(self, cell: str) -> list[Path]:
        cell = cell.replace("\\", "/").removeprefix("./")
        try:
            if (self.root / cell).is_file():
                return [self.root / cell]
        except (OSError, ValueError):  # Not even a possible name.
            return []
        return self.by_ending.get(files.folded(cell), [])
