"""Writes predictions: a row of a table for each input, or a file."""

import contextlib
import csv
import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from kireji.common.text import csv_cell, csv_text
from kireji.data.files import stem
from kireji.data.formats import images
from kireji.data.source import Case, Source

Write = Callable[[Case, np.ndarray, Path, Path], None]
"""Saves a prediction, given the input's relative name and the output's."""
TABLE, MEASUREMENTS, ALL_PROBABILITIES = Path("predictions.csv"), Path("measurements.csv"), Path("probabilities.csv")
OVERLAYS, PROBABILITIES = "overlays", "probabilities"


def placed(path: Path) -> Path:
    """Makes the folder that a file goes in."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def renamed(saved: Path, suffix: str) -> Path:
    return saved.with_name(stem(saved, (".nii.gz",)) + suffix)


def overlay_name(saved: Path) -> Path:
    return OVERLAYS / renamed(saved, ".png")


def array_name(saved: Path) -> Path:
    return saved.with_suffix(".predicted.npy")


@contextlib.contextmanager
def table(output: Path, header: Sequence[str] | None, cells: Callable[[np.ndarray], Iterable]) -> Iterator[Write]:
    """Yields a writer of one row for each input. Without a `header`, the columns are numbered."""
    with placed(output / TABLE).open("w", 1, "utf-8", "surrogateescape", newline="") as file:

        def add(*row: object) -> None:
            csv.writer(file).writerow(csv_text(cell) if isinstance(cell, str) else cell for cell in row)

        def write(case: Case, prediction: np.ndarray, name: Path, saved: Path) -> None:
            row = list(cells(prediction))
            if not file.tell():
                add("file", *(["value"] if len(row) == 1 else [f"value_{i}" for i in range(len(row))]))
            add(name.as_posix(), *row)

        if header:
            add("file", *header)
        yield write


@contextlib.contextmanager
def rows(path: Path, first: Sequence[str] = ()) -> Iterator[Callable[[Mapping[str, object]], None]]:
    """Yields a writer of named cells. The columns are `first` and all that any row has. With none there is no file."""
    columns = list(first)
    with tempfile.TemporaryFile("w+") as waiting:

        def add(row: Mapping[str, object]) -> None:
            for before, name in itertools.pairwise([None, *row]):
                if name not in columns:
                    columns.insert(columns.index(before) + 1 if before else 0, str(name))
            print(json.dumps(row), file=waiting)

        yield add
        waiting.seek(0)
        if columns:
            with placed(path).open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
                lines = ([row.get(name) for name in columns] for row in map(json.loads, waiting))
                csv.writer(file).writerows(map(csv_cell, line) for line in itertools.chain([columns], lines))


def keep_other_rows(old: Path, new: Path, predicted: Iterable[Path]) -> None:
    """Adds to the `new` table the `old` one's rows for files that were not predicted again."""
    replaced = {csv_text(name.as_posix()) for name in predicted}
    with rows(new) as add:
        for path in (old, new):
            with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
                for row in csv.DictReader(file):
                    if path == new or row["file"] not in replaced:
                        add(row)


def files(output: Path, source: Source) -> Write:
    """Returns a writer of one file for each input, as its case saves it, or in NumPy's format if that takes masks."""

    def write(case: Case, prediction: np.ndarray, name: Path, saved: Path) -> None:
        if source.has_classes or case.save is not images.save_mask:
            case.save(source.in_own_values(prediction), placed(output / saved))
        else:
            np.save(placed(output / array_name(saved)), prediction)

    return write
