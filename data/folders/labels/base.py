"""What the sources of labelled examples share: the way from entries to splits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data.cache import decode_once, hashed
from kireji.data.examples import Batch, Computed, InMemory
from kireji.data.folders.folder import GLANCING
from kireji.data.folders.labels import choosing
from kireji.data.folders.labels.records import Record, Records
from kireji.data.folders.naming import FileEntry
from kireji.data.folders.readers import Survey
from kireji.data.folders.table import Table
from kireji.data.shapes import draw, in_splits
from kireji.data.source import Splits

_UNLABELLED = "has no label"


@dataclass(frozen=True)
class LabelledFolder(choosing.TableKeys, abstract=True):
    """A folder whose examples each have a label, or a row of numbers."""

    missing_labels: Literal["refuse", "skip"] = "refuse"
    """What to do with a row whose label is blank or NA."""

    missing_hint: ClassVar[str] = ""
    """The source's other remedies for a missing label."""

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Returns a number for each example. A carved split takes its share of those with each number."""
        raise NotImplementedError

    def report(
        self, entries: list[FileEntry], classes: tuple[str, ...], targets: np.ndarray, splits: dict[str, np.ndarray]
    ) -> None:
        """Prints what each split holds."""
        raise NotImplementedError

    def rows_with_labels(self, found: Records, missing: Sequence[str | None]) -> list[Record]:
        """Returns the rows that have their labels. For each other row, `missing` is the text in place of one."""
        lacking = [(record, text) for record, text in zip(found.rows, missing, strict=True) if text is not None]
        if self.missing_labels == "refuse":
            for record, text in lacking:
                found.complain(record, f"{_UNLABELLED} ({text})" if text else _UNLABELLED)
        elif lacking:
            log.warning("Leaving out %d rows that have no label, such as %s.", len(lacking), lacking[0][0].place)
        return [record for record, text in zip(found.rows, missing, strict=True) if text is None]

    def split(
        self,
        entries: list[FileEntry],
        problems: list[str],
        classes: tuple[str, ...],
        targets: np.ndarray,
        **decided: object,
    ) -> Splits:
        """Decodes the listed examples and divides them. `decided` are settings to store with the run."""
        by_entry = dict(zip(entries, targets, strict=True))
        hint = f"--data.missing_labels=skip leaves out rows that have no label. {self.missing_hint}"
        hint *= any(_UNLABELLED in problem for problem in problems)
        surveyed = self.survey(sorted(by_entry, key=lambda entry: (entry.key, entry.name)))
        inferred, surveys = self.decide(*surveyed, problems, hint)
        source, entries = replace(self, **inferred), [survey.entry for survey in surveys]
        targets = np.array([by_entry[entry] for entry in entries])

        def decode(survey: Survey) -> Batch:
            case = source.file_reader.case(source.file_reader.open_all(survey.entry.files))
            return {"inputs": case.inputs[0], "hash": np.bytes_(survey.hash)}

        key = (self.stamps(entries), source.input_keys)
        if GLANCING.get():
            columns, content = _at_a_glance(surveys), ""
        else:
            arrays, content = decode_once("folders", key, surveys, decode, self.file_reader.at_once)
            columns = {"inputs": arrays["inputs"]}
        examples = InMemory(columns | {"targets": targets}, [entry.name for entry in entries])
        if examples.labels is None:  # The fingerprint covers labels, but no other targets.
            content += hashed(targets.tobytes()).item().decode()
        assignment = self.assign(surveys, self.strata(targets))
        self.report(entries, classes, targets, assignment.masks)
        rest = {"classes": classes, "content": content, "inferred": inferred | decided}
        return self.divided(surveys, assignment, examples, examples, **rest)


def _at_a_glance(surveys: Sequence[Survey]) -> dict[str, np.ndarray]:
    """Returns what the survey knows of each example: a grey thumbnail, and its shape, spacing and colour."""
    rank = len(surveys[0].shape)
    side = round(len(surveys[0].signature) ** (1 / rank))
    return {
        "inputs": np.reshape([survey.signature for survey in surveys], (-1, *[side] * rank, 1)),
        "shape": np.array([survey.shape for survey in surveys]),
        "spacing": np.array([rank == 3 and survey.spacing or (1.0,) * rank for survey in surveys]),
        "colour": np.array([survey.stats.get("colour", 0) > 0.01 for survey in surveys]),
    }


@dataclass(frozen=True)
class TableFolder(LabelledFolder, abstract=True):
    """A source whose target is a row of numbers, which only a table can give."""

    target: ClassVar = "values"
    expected: ClassVar[str]
    """What belongs in the folder, for messages."""

    def head_rows(self, names: tuple[str, ...]) -> None:
        """Takes no pretrained head: one with the same names may be for a softmax, or for numbers of another scale."""
        return None

    def class_columns(self, table: Table) -> list[int]:
        """Returns the columns that `classes` names, if the table has them all, as a trained run needs in a new one."""
        columns = [column for name in self.classes if (column := table.column(name)) is not None]
        return columns if len(columns) == len(self.classes) else []

    def generated(self, colours: Callable[..., np.ndarray], targets: Callable[[np.ndarray], np.ndarray]) -> Splits:
        """Generates shapes, with a colour for each class.

        Args:
            colours: From a random generator and the number of classes, which of them an example may have.
            targets: From the share of the example that each colour covers, its targets.
        """
        classes = self.default_classes()

        def example(rng: np.random.Generator, *_: object) -> Batch:
            allowed = colours(rng, len(classes))
            drawn = draw(rng, self.size, self.channels, ("background", *map(str, range(len(classes)))))
            inputs, mask = drawn["inputs"], drawn["targets"]
            erased = np.append(False, ~allowed)[mask]
            inputs[erased] = inputs[mask == 0].mean(0)
            areas = np.bincount(mask[~erased], minlength=len(classes) + 1)[1:] / mask.size
            return {"inputs": self.file_reader.imitate(inputs), "targets": targets(areas)}

        return Splits(*in_splits(example, kind=Computed), classes)

    def records(self) -> Records:
        root = self.folder(self.expected)
        if found := self.read_records(root, self.list_files(root)):
            return found
        raise UserError(f"{root} has no table. {self.expected}\nA folder for each class is for --experiment=vit_auto.")
