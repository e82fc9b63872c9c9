"""Lists labelled images from class folders or from tables. Each way also gives a line for each fault."""

import re
from collections import defaultdict
from pathlib import Path

from common.console import log
from common.errors import UserError
from data import files
from data.folders.labels.first_release import Columns, NoHeader, read_table
from data.folders.splitting import ALIASES, Entry, pictures_in, split_folders
from data.formats import images

LAYOUT = """It must be laid out in one of these ways:
  DIR/cat/1.jpg          DIR/train/cat/1.jpg       DIR/labels.csv, with the columns
  DIR/dog/2.jpg          DIR/val/cat/2.jpg           file,label (and optionally split)
                         DIR/test/cat/3.jpg        DIR/images/1.jpg"""
Listing = tuple[list[Entry], list[str]]


def list_entries(root: Path, csv: str | None, columns: Columns) -> Listing:
    """From the table that is named or that lies in `root`, or else from the folders."""
    pictures = pictures_in(root)
    if csv and not (root / csv).is_file():
        raise UserError(f"--data.csv: there is no file {root / csv}.")
    found = [path for path in files.visible(root) if path.suffix.lower() in (".csv", ".tsv") and path.is_file()]
    tables = [root / csv] if csv else [path for path in found if path.name != "predictions.csv"]
    if csv or any(columns):
        return _from_tables(root, pictures, tables, columns)
    try:
        return _from_tables(root, pictures, tables, columns) if tables else _from_folders(root, pictures)
    except NoHeader as error:  # It may be some other table, lying beside class folders.
        try:
            listing = _from_folders(root, pictures)
        except UserError:
            raise error from None
        log.warning("The folders give the classes, because %s", error)
        return listing


def _split_in(name: str) -> str | None:
    return next((ALIASES[word] for word in re.split(r"[\W_]", name.lower()) if word in ALIASES), None)


def _from_folders(root: Path, pictures: list[Path]) -> Listing:
    splits = split_folders(root)
    others = sorted({p.relative_to(root).parts[0] for p in pictures if p.parent != root} - {s.name for s in splits})
    if others and "train" not in splits.values():
        splits = {}  # A class that happens to be called `test`.
    places: dict[Path, str | None] = dict(splits) or {root: None}
    entries, problems, notes = (
        [],
        [],
        [f"Only the split folders are read, not: {', '.join(others)}."] * bool(splits and others),
    )
    for folder, split in places.items():
        inside = [(path, path.relative_to(folder).parts) for path in pictures if path.is_relative_to(folder)]
        loose = [path for path, parts in inside if len(parts) == 1]
        entries += [Entry(p, p.relative_to(root).as_posix(), split, parts[0]) for p, parts in inside if len(parts) > 1]
        if split and not (split == "test" and len(loose) == len(inside)):
            problems += [f"{path}: it is in no class folder" for path in loose]
        elif loose:
            notes.append(f"Leaving out {len(loose)} images in {folder} that are in no class folder.")
    names = {files.folded(entry.label) for entry in entries}
    if {"images", "masks"} <= names:
        raise UserError(f"{root} has images/ and masks/, which is the layout for --experiment=unetr_folder. {LAYOUT}")
    # As in seg_train/cat, train/train/cat and cat/train, where the names of splits would pass for classes.
    misplaced = {_split_in(part) for entry in entries for part in entry.name.split("/")[bool(splits) : -1]}
    if len(names) < 2 or ("train" in misplaced and len(misplaced - {None}) > 1):
        found = ", ".join(path.name for path in files.visible(root)[:6]) or "nothing"
        raise UserError(f"--data.dir: {root} does not have a folder for each class. It holds: {found}. {LAYOUT}")
    for note in notes:
        log.warning("%s", note)
    return entries, problems


def _from_tables(root: Path, pictures: list[Path], tables: list[Path], columns: Columns) -> Listing:
    splits = {table: _split_in(table.stem) if len(tables) > 1 else None for table in tables}
    if len(tables) != 1:
        found, splits = ", ".join(table.name for table in tables) or "none", {t: s for t, s in splits.items() if s}
        if list(splits.values()).count("train") != 1:
            raise NoHeader(f"{root} needs one table of labels. Name it with --data.csv; it has: {found}.")
    finder, problems = _Finder(root, pictures), []
    entries: dict[tuple[Path, str | None], Entry] = {}
    for table, table_split in list(splits.items()):
        try:
            rows = read_table(table, columns)
        except NoHeader:
            if table_split != "test":  # A competition's test table has no labels.
                raise
            del splits[table]
            continue
        for line, cells in rows:
            place, split = f"{table.name}, line {line}", cells.get("split", "").lower()
            matches = finder.find(cells["file"], ALIASES.get(split) or table_split or _split_in(table.stem))
            if len(matches) != 1:
                problems.append(f"{place}: {len(matches) or 'no'} files match {cells['file']!r}")
            elif empty := [role for role in ("label", "group") if cells.get(role) == ""]:
                problems.append(f"{place}: {cells['file']} has no {empty[0]}")
            elif split and split not in ALIASES:
                problems.append(f"{place}: the split {split!r} is none of train, valid and test")
            else:
                image, label = matches[0], re.sub(r"^(\d+)[.,]0$", r"\1", cells["label"])
                name = image.relative_to(root).as_posix() if image.is_relative_to(root) else str(image)
                side = ALIASES.get(split) or table_split or finder.split_of(image)
                first = entries.setdefault((image, side), Entry(image, name, side, label, group=cells.get("group")))
                if files.folded(first.label) != files.folded(label):
                    problems.append(f"{place}: {name} is labelled both {first.label!r} and {label!r}")
    if not (entries or problems):
        raise UserError(f"{tables[0]} has no rows below its header.")
    unlisted = set(pictures) - {image for image, _ in entries}
    rest = f"; {len(unlisted)} images have no row and are left out" if unlisted else ""
    log.info("Labels:     %s%s", ", ".join(table.name for table in splits), rest)
    return list(entries.values()), problems


class _Finder:
    """Finds the file that a table means: by any ending of its path, in any case, with or without extension."""

    def __init__(self, root: Path, pictures: list[Path]) -> None:
        self.root = root
        self.by_ending: dict[str, list[Path]] = defaultdict(list)
        for path in pictures:
            *folders, name = map(files.folded, path.relative_to(root).parts)
            for start in range(len(folders) + 1):
                for ending in (name, files.folded(files.stem(path, images.SUFFIXES))):
                    self.by_ending["/".join([*folders[start:], ending])].append(path)

    def split_of(self, path: Path) -> str | None:
        inside = path.is_relative_to(self.root)
        return ALIASES.get(files.folded(path.relative_to(self.root).parts[0])) if inside else None

    def find(self, cell: str, split: str | None) -> list[Path]:
        """Of several matches, those in the folder of the row's own split."""
        cell = cell.replace("\\", "/").removeprefix("./")
        try:
            if (self.root / cell).is_file():
                return [self.root / cell]
        except (OSError, ValueError):  # Not even a possible name.
            return []
        matches = self.by_ending.get(files.folded(cell), [])
        return [path for path in matches if split and self.split_of(path) == split] or matches
