"""Writes all that `predict` gives for an input: the task's own output, measurements, probabilities and DICOM SEG."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kireji.common.errors import UserError
from kireji.common.outputs import Output
from kireji.data.formats import dicom_seg, probabilities, volumes
from kireji.data.formats.images import Raster
from kireji.data.source import Case
from kireji.training.inference.trained import Prediction, Trained
from kireji.training.tasks import writing


@dataclass(frozen=True)
class Wanted:
    probabilities: bool = False
    """Also write each class's probabilities: for masks on the input's grid, and for labels as a table."""
    dicom_seg: bool = False
    """Also write a DICOM SEG for each DICOM input."""


class Results:
    def __init__(self, trained: Trained, wanted: Wanted) -> None:
        self._wanted = wanted
        self._task, self._source = trained.experiment.task, trained.experiment.data
        self._has_masks = self._task.served_as in ("mask", "maps")
        self._file_each = self._task.file_each and self._source.target_type.dense
        self._lists_probabilities = wanted.probabilities and self._task.served_as == "label"

    @property
    def tables(self) -> list[Path]:
        """The files that hold a row for each input. Others, from a user's writer, are checked at the end."""
        if self._file_each:
            return [*[writing.MEASUREMENTS] * self._has_masks, *map(Path, self._task.tables)]
        return [writing.TABLE, *[writing.ALL_PROBABILITIES] * self._lists_probabilities]

    def files(self, path: Path, saved: Path) -> list[Path]:
        """Lists the files that one input's prediction may go to."""
        if not self._file_each:
            return []
        if not self._source.has_classes:
            return [saved, writing.array_name(saved)]
        names = [saved, writing.overlay_name(saved), *[self._probabilities_name(saved)] * self._wanted.probabilities]
        names += [writing.renamed(saved, suffix) for suffix in self._task.beside_masks]
        return names + ([_seg_name(saved)] if self._wanted.dicom_seg and volumes.is_dicom(path) else [])

    def check(self, inputs: Sequence[tuple[Path, Path]]) -> None:
        """Refuses what could not be written, before the work."""
        reserved = (writing.OVERLAYS, *[writing.PROBABILITIES] * self._wanted.probabilities) * self._file_each
        for path, saved in inputs:
            if saved.parts[0] in reserved and saved.suffix in (".png", ".tif", ".gz"):
                raise UserError(
                    f"{path} is in a folder called {saved.parts[0]}, a name that the output needs. Rename it."
                )
        if self._wanted.dicom_seg:
            if not (self._has_masks and any(volumes.is_dicom(path) for path, _ in inputs)):
                raise UserError("--dicom_seg needs a segmenter, and DICOM files for its masks to refer to.")
            dicom_seg.library()

    @contextlib.contextmanager
    def writer(self, folder: Path, output: Output) -> Iterator[Callable[[Case, Prediction, Path, Path], None]]:
        """Yields a function that writes a case's prediction, given those two, its name and its output's name.

        `folder` is a draft of `output`. Masks that were predicted into that before keep their rows in its tables.
        """
        names: list[Path] = []
        source, table = self._source, writing.MEASUREMENTS if self._has_masks else writing.ALL_PROBABILITIES
        with self._task.writer(folder, source) as write_own, writing.rows(folder / table) as add_row:

            def write(case: Case, prediction: Prediction, name: Path, saved: Path) -> None:
                (values, certainty, _), like = prediction, case.original
                if self._wanted.dicom_seg and like and like.path and volumes.is_dicom(like.path):
                    labels = dict(enumerate(source.classes))
                    labels.pop(self._task.background_of(source), None)
                    dicom_seg.save(values.astype(np.uint8), labels, writing.placed(folder / _seg_name(saved)), like)
                write_own(case, values, name, saved)
                if certainty and self._wanted.probabilities:
                    path, blocks = folder / self._probabilities_name(saved), certainty.probabilities(case.shape)
                    probabilities.save(blocks, source.classes, writing.placed(path), like or Raster(values[..., None]))
                for row in self._task.measurements(values, case, certainty, source):
                    add_row({"file": name.as_posix()} | row)
                if self._lists_probabilities:
                    columns = (f"probability_{label}" for label in source.class_names())
                    add_row({"file": name.as_posix()} | dict(zip(columns, values.tolist(), strict=True)))
                names.append(name)

            yield write
        for table in self.tables * self._file_each:
            if (folder / table).exists() and output.wrote(output.folder / table):
                writing.keep_other_rows(output.folder / table, folder / table, names)

    def _probabilities_name(self, saved: Path) -> Path:
        return writing.PROBABILITIES / writing.renamed(saved, probabilities.suffix_for(saved, self._source.rank))


def _seg_name(saved: Path) -> Path:
    return writing.renamed(saved, ".seg.dcm")
