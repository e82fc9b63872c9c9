"""Lists labelled examples from class folders, without the masks that may lie among them."""

import re
from pathlib import Path

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.folders.naming import MASK_ENDING, FileEntry, is_mask_folder, split_folders, split_in

LAYOUT = """It must be laid out in one of these ways, with images or with volumes:
  DIR/cat/1.jpg          DIR/train/cat/1.jpg       DIR/labels.csv or .xlsx, with the columns
  DIR/dog/2.jpg          DIR/val/cat/2.jpg           file,label (and optionally split)
                         DIR/test/cat/3.jpg        DIR/images/1.jpg
Images with masks are for --experiment=unetr_auto."""


def from_folders(root: Path, pictures: list[Path]) -> tuple[list[FileEntry], list[str]]:
    """Returns the examples in class folders, and a line for each file that lies in none."""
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
        entries += [
            FileEntry(p, p.relative_to(root).as_posix(), split, parts[0]) for p, parts in inside if len(parts) > 1
        ]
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
    return entries, problems


def has_class_folders(root: Path, pictures: list[Path]) -> bool:
    """Tells whether several folders that are not named like splits hold the files."""
    return len({folder.name for folder in {path.parent for path in pictures} - {root} if not split_in(folder.name)}) > 1


def _splits_misplaced(entries: list[FileEntry]) -> bool:
    """Tells whether names of splits would pass for classes, as in seg_train/cat, train/train/cat and cat/train."""
    folders = {folder for entry in entries for folder in entry.name.split("/")[1 if entry.split else 0 : -1]}
    named = {split_in(folder) for folder in folders} - {None}
    return "train" in named and len(named) > 1


def without_masks(root: Path, pictures: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    """Leaves out masks inside class folders, and refuses a folder whose classes would be images and masks."""
    folders = _mask_folders(root, pictures)
    class_level = {root, *split_folders(root)}
    for masks, beside in folders.items():
        if masks.parent in class_level:
            raise UserError(
                f"{masks.parent} has {beside.name}/ and {masks.name}/, which look like images and their masks. "
                "To segment, use --experiment=unetr_auto. If they are classes, add --data.keep_masks=true."
            )
    stems = {path: files.folded(files.stem(path, suffixes)) for path in pictures}
    present = {(path.parent, stem) for path, stem in stems.items()}

    def is_mask(path: Path) -> bool:
        named = MASK_ENDING.search(stems[path])
        return path.parent in folders or (named is not None and (path.parent, stems[path][: named.start()]) in present)

    if found := [path for path in pictures if is_mask(path)]:
        log.warning(
            "Leaving out %d files that look like the masks of other images, such as %s. "
            "To segment, use --experiment=unetr_auto. To keep them, add --data.keep_masks=true.",
            len(found),
            found[0].relative_to(root),
        )
    return [path for path in pictures if not is_mask(path)]


def _mask_folders(root: Path, pictures: list[Path]) -> dict[Path, Path]:
    """Finds each folder that is named for masks, with a neighbour that is named for images."""
    parents = {path.parent for path in pictures}
    folders = sorted({folder for parent in parents for folder in (parent, *parent.parents) if root in folder.parents})
    for_masks = [folder for folder in folders if is_mask_folder(folder.name)]
    others = set(folders) - set(for_masks)
    for_images = {folder.parent: folder for folder in sorted(others) if re.search("image|img", folder.name.lower())}
    return {folder: for_images[folder.parent] for folder in for_masks if folder.parent in for_images}
