"""Decides, from all the label files, which value is which class."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.examples import IGNORE

HINT = (
    "If such labels are meant, list the classes' values with --data.mask_values, leave some out with "
    "--data.ignore_values, or make them all one class with --data.nonzero_is_foreground=true."
)
_TYPE_MAXIMA = (2**8 - 1, 2**15 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)
_SMALL = 24
"""Beside values under this, 255 marks a void. Beside spread ones, such as 0, 85 and 170, it is a class."""


@dataclass(frozen=True)
class Legend:
    """How to read the label files of one folder."""

    values: tuple[int, ...]
    """The value of each class."""
    ignored: tuple[int, ...] = ()
    void: int | None = None
    """A type's maximum that is ignored too, though nobody said so."""
    nonzero: bool = False

    @property
    def all_ignored(self) -> tuple[int, ...]:
        return self.ignored if self.void is None else (*self.ignored, self.void)

    def strays(self, found: Sequence[float]) -> list[float]:
        """The values of one file that have no meaning. A file of only 0 and `void` more likely marks a class."""
        if self.nonzero:
            return []
        unknown = [value for value in found if value not in self.values and value not in self.ignored]
        marks_a_class = any(value in self.values[1:] for value in found)
        return [value for value in unknown if value != self.void or not marks_a_class]

    def encode(self, labels: np.ndarray) -> np.ndarray:
        """Class numbers in uint8. `labels` must have no strays."""
        meanings = {value: number for number, value in enumerate(self.values)} | dict.fromkeys(self.all_ignored, IGNORE)
        known = np.array(sorted(meanings))
        numbers = np.array([meanings[value] for value in known.tolist()], np.uint8)
        mask = np.empty(labels.shape, np.uint8)
        for at, plane in enumerate(labels):  # A plane at a time, since the search gives 64-bit indices.
            if self.nonzero:
                mask[at] = np.where(np.isin(plane, self.all_ignored), IGNORE, np.abs(plane) > 1e-3)
            else:
                mask[at] = numbers[np.searchsorted(known, plane.astype(np.float64) - 0.5)]
        return mask

    def names(self, described: Mapping[int, str]) -> tuple[str, ...]:
        """Distinct names: one that dataset.json repeats is followed by its value."""
        if self.nonzero:
            return ("background", "foreground")
        names = [described.get(v, "").strip() or (f"label_{v}" if v else "background") for v in self.values]
        counts = Counter(names)
        return tuple(f"{name}_{v}" if counts[name] > 1 else name for name, v in zip(names, self.values, strict=True))


def infer(
    found: set[float], given: Sequence[int], described: Sequence[int], ignored: Sequence[int], classes: int
) -> Legend:
    """The legend for the values `found` in all files.

    The classes are those `given` by the user, or else those `described` in dataset.json, or else those found.
    `classes` is their number, or 0 if it is not known.
    """
    present = {int(value) for value in found if value == int(value)} - set(ignored)
    listed = set(given or described) - set(ignored)
    void = _void(present, listed, classes)
    present.discard(void)
    if given:
        return Legend(tuple(given), tuple(ignored), void)
    values = sorted((listed | (present & {0})) if listed else present, key=lambda value: (value != 0, value))
    counted_from_0 = min(values, default=0) >= 0 and max(values, default=0) < classes
    if counted_from_0 and len(values) < classes and (not listed or max(values) == classes - 1):
        values = list(range(classes))  # Some of the named classes do not occur.
    if len(values) > IGNORE:
        raise UserError(f"The labels have over {IGNORE} values, too many for classes. {HINT}")
    return Legend(tuple(values), tuple(ignored), void)


def value_of(word: str, described: Mapping[int, str]) -> int:
    """One of `data.ignore_values`: a number, or a name in dataset.json."""
    if re.fullmatch(r"-?\d+", word):
        return int(word)
    values = [value for value, name in described.items() if files.folded(name) == files.folded(word)]
    if len(values) != 1:
        raise UserError(f"--data.ignore_values takes numbers, and names that dataset.json has once, not {word!r}.")
    return values[0]


def _void(present: set[int], listed: set[int], classes: int) -> int | None:
    highest = max(present, default=0)
    others = present - {0, highest}
    if highest not in _TYPE_MAXIMA or highest in listed or not others:
        return None
    if listed:
        return highest
    are_indices = max(others) < max(2 * len(others), _SMALL)
    return highest if (are_indices or highest > IGNORE) and classes != len(present) else None


def decoder(values: Sequence[int]) -> np.ndarray:
    """Each class's value, in the smallest type that holds them all."""
    return np.array(values, np.promote_types(np.min_scalar_type(min(values)), np.min_scalar_type(max(values))))
