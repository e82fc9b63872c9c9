"""YOLO's polygons: a text file for each image, with a class and then shares of x and y on each line."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import yaml

from kireji.common.console import log
from kireji.common.errors import UserError, brief
from kireji.data import files
from kireji.data.folders.annotations.drawing import UNKNOWN, Drawing, Relative, Shape, blamed_on, box
from kireji.data.folders.annotations.matching import Annotations
from kireji.data.folders.naming import ALIASES, FileEntry, split_in
from kireji.data.folders.patterns import Pairing
from kireji.data.formats.images import BadFile

SUFFIX = ".txt"


def pair(
    root: Path, pictures: Sequence[FileEntry], texts: Sequence[Path]
) -> tuple[Pairing, Annotations, dict[str, Drawing]]:
    """Pairs each image with the file of its name beside it, or in `labels` for `images`. Without one it is empty."""
    by_name = {files.folded(path.relative_to(root).with_suffix("").as_posix()): path for path in texts}
    found = {entry: by_name.get(_label_name(entry), by_name.get(entry.key)) for entry in pictures}
    if not any(found.values()):
        return Pairing(), Annotations(), {}
    about = _description(root)
    names, splits = _names(root, about), _splits(root, about, pictures)
    pairing, drawings = Pairing(), {}
    labelled = {entry.image.parent for entry, path in found.items() if path}
    for entry, path in found.items():
        entry = replace(entry, split=splits.get(entry), mask=path)
        try:
            if entry.image.parent in labelled:
                drawings[entry.name] = Drawing(path or entry.image, entry.name, _shapes(path, names) if path else [])
                pairing.entries.append(entry)
        except UserError as error:
            pairing.problems.append(str(error))
    labels = [shape.label for drawing in drawings.values() for shape in drawing.shapes]
    if set(labels) <= {UNKNOWN}:
        only_boxes = [f"{root}: its text files have boxes but no outlines; export them for segmentation"]
        return (
            Pairing(problems=pairing.problems if about and not labels else only_boxes * bool(labels)),
            Annotations(),
            {},
        )
    if boxes := labels.count(UNKNOWN):
        log.warning("%d objects have a box but no outline. Their boxes are ignored.", boxes)
    if empty := sum(not entry.mask for entry in pairing.entries):
        log.info("Empty:      %d images have no text file, and count as all background, as in YOLO", empty)
    return pairing, Annotations(list(drawings.values()), list(names.values())), drawings


def _label_name(entry: FileEntry) -> str:
    before, found, after = f"/{entry.key}".rpartition("/images/")
    return f"{before}/labels/{after}"[1:] if found else f"labels/{entry.key}"


def _description(root: Path) -> dict[str, Any]:
    """Reads the YAML file that has `names`."""
    for path in (path for path in files.visible(root) if path.suffix.lower() in (".yaml", ".yml")):
        try:
            about = yaml.load(files.read_text(path), yaml.BaseLoader)  # It leaves `no` and `1.10` as text.
        except yaml.YAMLError as error:
            raise UserError(f"{path} is not valid YAML ({' '.join(str(error).split())[:200]}).") from error
        if isinstance(about, dict) and "names" in about:
            return about
    return {}


def _names(root: Path, about: dict[str, Any]) -> dict[int, str]:
    names = about.get("names", [])
    if not about and (listed := files.child(root, "classes.txt", "obj.names")):
        names = [line for line in files.read_text(listed).splitlines() if line.strip()]
    try:
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        return dict(sorted((int(number), name.strip()) for number, name in pairs))
    except (ValueError, AttributeError) as error:
        raise UserError(
            f"`names` in {root}'s YAML file must list the classes, or number them ({brief(error)})."
        ) from None


def _splits(root: Path, about: dict[str, Any], pictures: Sequence[FileEntry]) -> dict[FileEntry, str | None]:
    """Follows the folders and lists that the YAML file names, or else the folders' names."""
    places: dict[str, set[str]] = {}
    for key in about.keys() & ALIASES.keys():
        for given in filter(None, about[key] if isinstance(about[key], list) else [about[key]]):
            listed = root / PurePosixPath(str(given).replace("\\", "/")).name
            lines = files.read_text(listed).splitlines() if listed.suffix == SUFFIX and listed.is_file() else [given]
            for parts in (files.folded(str(line).strip()).replace("\\", "/").strip("/").split("/") for line in lines):
                for start in range(len(parts)):  # They start from a folder of some other computer.
                    places.setdefault("/".join(parts[start:]), set()).add(ALIASES[key])

    def split_of(entry: FileEntry) -> str | None:
        path = PurePosixPath(files.folded(entry.name))
        named = next((places[str(place)] for place in (path, *path.parents[:-1]) if str(place) in places), set())
        return min(named) if len(named) == 1 else next(filter(None, map(split_in, path.parent.parts)), None)

    return {entry: entry.split or split_of(entry) for entry in pictures}


def _shapes(path: Path, names: dict[int, str]) -> list[Shape]:
    shapes: list[Shape] = []
    for line, text in enumerate(files.read_text(path).splitlines(), 1):
        if not text.strip():
            continue
        with blamed_on(path, f"line {line} is not a class and then pairs of x and y"):
            label, *numbers = map(float, text.split())
            points = np.reshape(numbers, (-1, 2))
            if label != int(label) or len(points) < 2:
                raise ValueError(text[:40])
        if not np.abs(points - 0.5).max() < 1:
            raise BadFile(f"{path}: line {line} has points outside 0 to 1; YOLO takes shares of the image's sides")
        if names and label not in names:
            raise BadFile(f"{path}: line {line} has the class {label:g}, which `names` lacks")
        if len(points) == 2:
            corners = box(*points[0] - points[1] / 2, *points[0] + points[1] / 2).outlines[0]
            shapes.insert(0, Shape(UNKNOWN, Relative(corners)))
        else:
            shapes.append(Shape(names.get(int(label), f"{label:g}"), Relative(points)))
    return shapes
