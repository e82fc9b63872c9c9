"""Reads the files in which a dataset names its classes, and holds the tables of datasets that come without one."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.folders.annotations.drawing import UNKNOWN, blamed_on
from kireji.data.folders.masks.codes import WHITE, of_colour, spell
from kireji.data.folders.naming import split_folders

VOC_OUTLINE = of_colour((224, 224, 192))


@dataclass(frozen=True)
class LabelMap:
    origin: str
    names: dict[int, str]
    """Each class's name by its code, in class order."""
    ignored: tuple[int, ...] = ()


def listed(origin: object, classes: Iterable[tuple[int, str]], ignored: tuple[int, ...] = ()) -> LabelMap:
    """Makes a label map. A name that is repeated gets its value added, since scores are kept by name."""
    classes = [(code, name.strip() or f"class_{spell(code)}") for code, name in classes]
    if not classes:
        raise ValueError("it names no class")
    if repeated := [code for code, count in Counter(code for code, _ in classes).items() if count > 1]:
        raise ValueError(f"two classes have the value {spell(repeated[0])}")
    uses = Counter(name for _, name in classes)
    names = {code: name if uses[name] == 1 else f"{name}_{spell(code)}" for code, name in classes}
    return LabelMap(str(origin), names, tuple(code for code in ignored if code not in names))


_STREET = (
    "road", "sidewalk", "building", "wall", "fence", "pole", "traffic light", "traffic sign", "vegetation", "terrain",
    "sky", "person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle",
)  # fmt: skip
_STREET_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
_VOC = (
    "background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable",
    "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip
CITYSCAPES_TRAIN_IDS = listed("Cityscapes' table", enumerate(_STREET))
CITYSCAPES_IDS = listed("Cityscapes' table", zip(_STREET_IDS, _STREET, strict=True), ignored=tuple(range(34)))


def _voc_colour(index: int) -> int:
    """Deals the index's bits to red, green and blue in turn, filling each from the top."""
    return of_colour(sum((index >> (3 * place + band) & 1) << (7 - place) for place in range(3)) for band in range(3))


PASCAL_VOC = (
    listed("Pascal VOC's table", enumerate(_VOC), ignored=(WHITE,)),
    listed("Pascal VOC's colours", ((_voc_colour(i), name) for i, name in enumerate(_VOC)), ignored=(VOC_OUTLINE,)),
)


def _lines(path: Path) -> list[str]:
    return [line.strip() for line in files.read_text(path).splitlines() if line.strip() and not line.startswith("#")]


def _colour(parts: Iterable[str]) -> int:
    red, green, blue = bytes(map(int, parts))
    return of_colour((red, green, blue))


def _cvat(path: Path) -> list[LabelMap]:
    """Reads `name:r,g,b::` on each line. The masks hold those colours, or else the lines' numbers."""
    classes = []
    for line in _lines(path):
        if not (found := re.fullmatch(r"(.+?):(\d+\s*,\s*\d+\s*,\s*\d+)(:.*)?", line)):
            raise ValueError(f"{line[:60]!r} is not of the form name:red,green,blue")
        classes.append((_colour(found[2].split(",")), found[1]))
    by_colour = listed(path, classes, ignored=(VOC_OUTLINE,))
    return [by_colour, listed(path, enumerate(by_colour.names.values()))]


def _roboflow(path: Path) -> list[LabelMap]:
    """Reads `Pixel Value, Class`."""
    _, *rows = csv.reader(_lines(path), skipinitialspace=True)
    return [listed(path, ((int(value), name) for value, name in rows))]


def _colour_table(path: Path) -> list[LabelMap]:
    """Reads `name,r,g,b`."""
    _, *rows = csv.reader(_lines(path), skipinitialspace=True)
    return [listed(path, ((_colour(colour), name) for name, *colour in rows))]


def _ade20k(path: Path) -> list[LabelMap]:
    """Reads an index, three statistics, and the class's names. 0 marks all other objects, which are not scored."""
    _, *rows = (line.split(maxsplit=4) for line in _lines(path))
    return [listed(path, ((int(row[0]), row[-1].split(",")[0]) for row in rows), ignored=(0,))]


def _labelme(path: Path) -> list[LabelMap]:
    """Reads a name on each line."""
    return [listed(path, enumerate(line.strip("_") for line in _lines(path) if line != UNKNOWN))]


_READERS: dict[str, Callable[[Path], list[LabelMap]]] = {
    "labelmap.txt": _cvat,
    "_classes.csv": _roboflow,
    "class_dict.csv": _colour_table,
    "objectinfo150.txt": _ade20k,
    "class_names.txt": _labelme,
}


def in_files(root: Path) -> list[LabelMap]:
    """Returns the ways to read the label map in `root` or in its split folders, likeliest first."""
    for name, reader in _READERS.items():
        paths = [path for folder in (root, *split_folders(root)) if (path := files.child(folder, name))]
        maps = []
        for path in paths:
            with blamed_on(path, "it cannot be read as a label map; mend it, or move it away"):
                maps.append(reader(path))
        if any(other[0].names != maps[0][0].names for other in maps):
            raise UserError(f"These files name the classes differently: {', '.join(map(str, paths))}. Make them alike.")
        if maps:
            return maps[0]
    return []
