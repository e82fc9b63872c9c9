"""Writes predictions, each to a temporary file that is then renamed."""

import contextlib
import csv
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from kireji.common.files import drafted
from kireji.common.text import csv_text
from kireji.data.formats import images
from kireji.data.source import Case, Source

Write = Callable[[Case, np.ndarray, Path, Path], None]
"""Saves a prediction, given the input's relative name and the output's."""
TABLE, OVERLAYS = Path("predictions.csv"), "overlays"


def overlay_name(saved: Path) -> Path:
    return OVERLAYS / saved.with_suffix(".png")


def array_name(saved: Path) -> Path:
    return saved.with_suffix(".predicted.npy")


@contextlib.contextmanager
def table(output: Path) -> Iterator[Callable[[Iterable[object]], None]]:
    """Gives the function that adds a row to the table of predictions. Text stays text in a spreadsheet."""
    with drafted(output / TABLE) as draft, draft.open("w", 1, "utf-8", "surrogateescape", newline="") as file:
        writer = csv.writer(file)
        yield lambda row: writer.writerow([csv_text(cell) if isinstance(cell, str) else cell for cell in row])


@contextlib.contextmanager
def values_table(output: Path) -> Iterator[Write]:
    """Yields a writer of one row of numbers for each input."""
    with table(output) as add_row:
        rows = itertools.count()

        def write(case: Case, prediction: np.ndarray, name: Path, saved: Path) -> None:
            values = np.ravel(prediction)
            if next(rows) == 0:
                add_row(
                    ["file", "value"] if len(values) == 1 else ["file", *(f"value_{i}" for i in range(len(values)))]
                )
            add_row([name.as_posix(), *values])

        yield write


def files(output: Path, source: Source) -> Write:
    """Returns a writer of one file for each input, as its case saves it, or in NumPy's format if that takes masks."""

    def write(case: Case, prediction: np.ndarray, name: Path, saved: Path) -> None:
        if source.has_classes or case.save is not images.save_mask:
            with drafted(output / saved) as draft:
                case.save(source.in_own_values(prediction), draft)
        else:
            with drafted(output / array_name(saved)) as draft:
                np.save(draft, prediction)

    return write
