"""Reads a dataset's annotation files, and finds the image that each drawing is of."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.folders.annotations import coco, label_studio, labelme, run_lengths
from kireji.data.folders.annotations.drawing import UNKNOWN, Drawing, read_json
from kireji.data.folders.naming import FileEntry, Index, split_in
from kireji.data.folders.patterns import Pairing, Pattern, names_below
from kireji.data.folders.table import TEXT, NoHeader

SUFFIXES = (".json", ".txt", *TEXT)


@dataclass
class Annotations:
    """What annotation files hold. Nothing is refused yet, so that layouts can be tried in turn."""

    drawings: list[Drawing] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    """The classes that the files declare, in their order."""
    problems: list[str] = field(default_factory=list)
    one_image_each: set[Path] = field(default_factory=set)
    """The files that are named after their one image."""
    exhaustive: bool = False
    """Whether the files list the images that have no object too, so that any others are not of the dataset."""

    def all_labels(self) -> list[str]:
        """Lists the declared classes, and then the others by name."""
        drawn = {shape.label for drawing in self.drawings for shape in drawing.shapes}
        ordered = dict.fromkeys([*self.labels, *sorted(drawn, key=files.natural)])
        return [label for label in ordered if label != UNKNOWN]


def is_annotation(pattern: str | None) -> bool:
    return (pattern or "").lower().endswith(SUFFIXES)


def fitting(pattern: str, suffixes: tuple[str, ...]) -> Callable[[str], bool]:
    """Returns a test of paths for a pattern that needs no {id}: drawings name their images, so no field pairs them."""
    wildcards = re.sub(r"\{\w+\}", "*", pattern).removeprefix("./")
    anywhere = Pattern("{id}/" + wildcards, suffixes)
    return lambda name: anywhere.match(f"any/{name}") is not None


def files_of(root: Path, pattern: str) -> list[Path]:
    return [root / name for name in filter(fitting(pattern, SUFFIXES), names_below(root, SUFFIXES))]


def read(root: Path, pattern: str, encoding: str, strict: bool) -> Annotations:
    """Reads the files that fit `pattern`. Unless `strict`, those that hold something else are passed over."""
    found = Annotations()
    for file in files_of(root, pattern):
        if "submission" in str(file.relative_to(root)).lower() and not strict:
            continue
        try:
            _add(file, encoding, found)
        except NoHeader as error:
            if strict:
                found.problems.append(str(error))
        except UserError as error:
            found.problems.append(str(error))
    return found


def _add(file: Path, encoding: str, found: Annotations) -> None:
    if file.suffix.lower() in TEXT:
        found.drawings += run_lengths.read(file, encoding)
    elif labelme.is_labelme(content := read_json(file)):
        found.drawings.append(labelme.read(file, content))
        found.one_image_each.add(file)
    elif coco.is_coco(content):
        drawings, categories = coco.read(file, content)
        found.drawings += drawings
        found.labels += categories
        found.exhaustive = True
    elif label_studio.is_label_studio(content):
        found.drawings += label_studio.read(file, content)
        found.exhaustive = True
    else:
        raise NoHeader(f"{file}: it is neither a COCO nor a LabelMe file, nor Label Studio's")


def pair(
    root: Path, pictures: Sequence[FileEntry], found: Annotations, suffixes: tuple[str, ...]
) -> tuple[Pairing, dict[str, Drawing]]:
    """Returns the images, each with its annotation file as its mask, and their drawings by the image's name."""
    finder = _ImageFinder(root, pictures, suffixes)
    pairing = Pairing(problems=list(found.problems))
    drawn: dict[str, Drawing] = {}
    lost = []
    for drawing in found.drawings:
        own_file = drawing.file in found.one_image_each
        match finder.images_of(drawing, own_file):
            case []:
                lost.append(drawing)
            case [entry] if entry.name in drawn:
                both = f"{drawn[entry.name].file} and {drawing.file}"
                pairing.problems.append(f"{entry.image}: it is annotated twice, in {both}; --data.masks picks files")
            case [entry]:
                drawn[entry.name] = drawing
                split = entry.split or (None if own_file else split_in(drawing.file.stem))
                split = split or _split_of(root, drawing.file) or _split_of(root, entry.image)
                pairing.entries.append(replace(entry, split=split, mask=drawing.file))
            case several:
                names = ", ".join(entry.name for entry in several[:4])
                pairing.problems.append(f"{drawing.file}: {drawing.image} could be {names}; --data.images picks files")

    used = {drawing.file for drawing in drawn.values()}
    pairing.problems += [f"{d.file}: there is no image {d.image}" for d in lost if d.file in used]
    if without_images := sorted({drawing.file for drawing in lost} - used):
        message = "%d annotation files are left out because their images are not here, such as %s."
        log.warning(message, len(without_images), without_images[0])

    folders = {entry.image.parent for entry in pairing.entries}
    others = (entry for entry in pictures if entry.name not in drawn and entry.image.parent in folders)
    pairing.unmasked = [replace(entry, split=entry.split or _split_of(root, entry.image)) for entry in others]
    return pairing, drawn


def _split_of(root: Path, file: Path) -> str | None:
    return next(filter(None, map(split_in, file.parent.parts[len(root.parts) :])), None)


class _ImageFinder:
    def __init__(self, root: Path, pictures: Sequence[FileEntry], suffixes: tuple[str, ...]) -> None:
        self._root, self._pictures = root, pictures
        self._index = Index(pictures, suffixes)

    def images_of(self, drawing: Drawing, own_file: bool) -> list[FileEntry]:
        """Finds the images that fit a drawing best. Files get renamed in pairs, so a file's own name comes first."""
        own_name = drawing.file.relative_to(self._root).with_suffix("").as_posix()
        places = (own_file and self._index.find(own_name)) or self._index.find(drawing.image)
        places = places or self._index.find(label_studio.before_upload(drawing.image))
        candidates = [self._pictures[place] for place in places]
        if len(candidates) < 2:
            return candidates
        scores = [self._closeness(entry, drawing) for entry in candidates]
        best = max(scores)
        return [entry for entry, score in zip(candidates, scores, strict=True) if score == best]

    def _closeness(self, entry: FileEntry, drawing: Drawing) -> tuple[bool, bool, int]:
        same_suffix = drawing.image.lower().endswith(entry.image.suffix.lower())
        split = split_in(drawing.file.stem) or _split_of(self._root, drawing.file)
        same_split = split == _split_of(self._root, entry.image)
        shared_folders = len(os.path.commonprefix([entry.image.parent.parts, drawing.file.parent.parts]))
        return same_suffix, same_split, shared_folders
