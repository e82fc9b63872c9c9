"""What the text of a cell means: the same label as another, no label at all, or yes and no."""

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from kireji.data.folders.labels import numbers
from kireji.data.formats.workbooks import UNSAVED

MOST = 0.75
"""A column is of one kind if over this share of its cells are. The rest are then faults, to be reported."""
YES, NO, MISSING, WRONG = 1, 0, -1, -2
_YES = {"1", "true", "yes", "y", "✓", "✔"}
_NO = {"0", "false", "no", "n"}
# As R, pandas, SQL and spreadsheets write it. Case counts, since `Na` and `none` are ordinary labels.
_MISSING = re.compile(r"|NA|N/A|n/a|NaN|nan|NAN|NULL|null|<NA>|\\N|#N/A|#NAME\?|#(?:DIV/0|NULL|NUM|REF|VALUE)!")


def is_missing(text: str) -> bool:
    return text == UNSAVED or bool(_MISSING.fullmatch(text))


@functools.lru_cache(4096)
def identity(text: str) -> str:
    """A form that the spellings of one label share: `Cat` and `cat.`, or `1`, `01` and `1.0`."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    text = text.rstrip(".,;") or text
    number = numbers.whole(text)
    return text if number is None else str(number)


def usual(texts: Iterable[str], preferred: Sequence[str] = ()) -> dict[str, str]:
    """For each text, the spelling that stands for all of its identity: a `preferred` one, or the most common."""
    counts = Counter(texts)
    chosen = {identity(text): text for text in sorted(counts, key=lambda text: (counts[text], text))}
    chosen |= {identity(text): text for text in preferred}
    return {text: chosen[identity(text)] for text in counts}


def tidy(label: str) -> str:
    """`2.0` and `2E+00` are called 2, while `02` keeps its name."""
    number = numbers.whole(label)
    if number is None or re.fullmatch(r"[+-]?[0-9]+", label):
        return " ".join(label.split())
    return str(number)


def merged(spellings: dict[str, str]) -> list[str]:
    """A line for each label that `usual` found in several spellings."""
    groups = defaultdict(list)
    for text, chosen in spellings.items():
        groups[chosen].append(repr(text))
    return [" = ".join(sorted(texts)) for texts in groups.values() if len(texts) > 1]


def are_marks(cells: Sequence[str]) -> bool:
    """Whether a column says yes or no."""
    filled = [identity(cell) for cell in cells if not is_missing(cell)]
    return sum(word in _YES or word in _NO or word in ("-1", "x") for word in filled) > MOST * len(filled)


def marks(rows: Sequence[Sequence[str]], columns: int) -> np.ndarray:
    """Each cell as YES, NO, MISSING or WRONG.

    A table has one way to say no: 0 or a word, else −1, else a blank. Beside it, the later ones mean "not known".
    """
    cells = {cell for row in rows for cell in row}
    words = set(map(identity, cells))
    yes = _YES if words & _YES else {"x"}  # Beside a tick, a cross would mean no.
    no = _NO if words & _NO else {"-1"} if "-1" in words else {""}

    def meaning(cell: str) -> int:
        word = identity(cell)
        if word in yes:
            return YES
        if word in no:
            return NO
        return MISSING if is_missing(cell) or word == "-1" else WRONG

    meanings = {cell: meaning(cell) for cell in cells}
    return np.array([[meanings[cell] for cell in row] for row in rows], np.int8).reshape(len(rows), columns)


def parts(cell: str, separator: str) -> list[str]:
    """The labels of a cell that lists several, as in `a|b` or `['a', 'b']`."""
    if re.fullmatch(r"\[.*\]|\{.*\}", cell, re.DOTALL):
        found = [part.strip().strip("'\"") for part in cell[1:-1].split(separator.strip() or None)]
    else:
        found = [part.strip() for part in cell.split(separator.strip() or None)]
    return [part for part in found if part]
