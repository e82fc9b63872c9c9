"""Lists labelled images from class folders."""

import re
from pathlib import Path
from typing import NamedTuple

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.folders.entries import ALIASES, Entry
from kireji.data.folders.splitting import split_folders

LAYOUT = """It must be laid out in one of these ways:
  DIR/cat/1.jpg          DIR/train/cat/1.jpg       DIR/labels.csv or .xlsx, with the columns
  DIR/dog/2.jpg          DIR/val/cat/2.jpg           file,label (and optionally split)
                         DIR/test/cat/3.jpg        DIR/images/1.jpg
Images with masks are for --experiment=unetr_folder."""


class Listing(NamedTuple):
    entries: list[Entry]
    problems: list[str]
    """A line for each fault. They are reported together, with the unreadable images."""


def split_in(name: str) -> str | None:
    """The split that a word of `name` means, as in `train_labels`."""
    return next((ALIASES[word] for word in re.split(r"[\W_]", name.lower()) if word in ALIASES), None)


def from_folders(root: Path, pictures: list[Path]) -> Listing:
    splits = split_folders(root)
    top_folders = {path.relative_to(root).parts[0] for path in pictures if path.parent != root}
    others = sorted(top_folders - {folder.name for folder in splits})
    if others and "train" not in splits.values():
        splits = {}  # A class that happens to be called `test`.
    places: dict[Path, str | None] = dict(splits) or {root: None}
    entries, problems, notes = [], [], []
    if splits and others:
        notes.append(f"Only the split folders are read, not: {', '.join(others)}.")
    for folder, split in places.items():
        inside = [(path, path.relative_to(folder).parts) for path in pictures if path.is_relative_to(folder)]
        loose = [path for path, parts in inside if len(parts) == 1]
        entries += [Entry(p, p.relative_to(root).as_posix(), split, parts[0]) for p, parts in inside if len(parts) > 1]
        unlabelled_test = split == "test" and len(loose) == len(inside)
        if split and not unlabelled_test:
            problems += [f"{path}: it is in no class folder" for path in loose]
        elif loose:
            notes.append(f"Leaving out {len(loose)} images in {folder} that are in no class folder.")
    if len({files.folded(entry.label) for entry in entries}) < 2 or _splits_misplaced(entries):
        found = ", ".join(path.name for path in files.visible(root)[:6]) or "nothing"
        raise UserError(f"--data.dir: {root} does not have a folder for each class. It holds: {found}. {LAYOUT}")
    for note in notes:
        log.warning("%s", note)
    return Listing(entries, problems)


def _splits_misplaced(entries: list[Entry]) -> bool:
    """As in seg_train/cat, train/train/cat and cat/train, where the names of splits would pass for classes."""
    folders = {folder for entry in entries for folder in entry.name.split("/")[1 if entry.split else 0 : -1]}
    named = {split_in(folder) for folder in folders} - {None}
    return "train" in named and len(named) > 1
