"""Writes folders of images with a table, and reads their targets by file."""

import numpy as np

from tests.helpers import photo, save, source

COUNT = 10


def pictures(root, place="images/p{i}.png", count=COUNT):
    for i in range(count):
        save(photo(i, (8, 8)), root / place.format(i=i))
    return root


def tabled(root, header, cells, place="images/p{i}.png", file="p{i}.png", encoding="utf-8"):
    """Row i has the file and then `cells[i]`, which start again where they run out."""
    separator = next(mark for mark in ",;\t" if mark in header)
    rows = [file.format(i=i) + separator + cells[i % len(cells)] for i in range(COUNT)]
    (pictures(root, place) / "labels.csv").write_text("\n".join([header, *rows]) + "\n", encoding)
    return root


def workbook(path, **sheets):
    import openpyxl

    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def load(experiment, root, **keys):
    return source(experiment, dir=root, size=16, **keys).load()


def names(split):
    return [split.name(i) for i in range(len(split))]


def targets(experiment, root, **keys):
    """The classes, and the targets of all splits in the order of their files' names."""
    splits = load(experiment, root, **keys)
    found = {}
    for split in splits.present().values():
        found |= dict(zip(names(split), np.asarray(split.arrays["targets"])[split.stored].tolist(), strict=True))
    return splits.classes, [found[name] for name in sorted(found, key=lambda name: name.rpartition("/")[2])]


def labels(root, **keys):
    classes, numbers = targets("vit_folder", root, **keys)
    return [classes[number] for number in numbers]
