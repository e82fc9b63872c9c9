"""Reads the text of a cell: as a label, as missing, as yes or no, or as a number.

Numbers may be spelled as 1,234.5 and 1.234,5, −3 and (3), 1.2E+03, or 12 kg.
"""

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from kireji.data.folders.table import StoredNumber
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
    """Returns a form that the spellings of one label share: `Cat` and `cat.`, or `1`, `01` and `1.0`."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    text = text.rstrip(".,;") or text
    number = whole(text)
    return text if number is None else str(number)


def usual(texts: Iterable[str], preferred: Sequence[str] = ()) -> dict[str, str]:
    """Maps each text to the spelling that stands for its identity: a `preferred` one, or the most common."""
    counts = Counter(texts)
    chosen = {identity(text): text for text in sorted(counts, key=lambda text: (counts[text], text))}
    chosen |= {identity(text): text for text in preferred}
    return {text: chosen[identity(text)] for text in counts}


def tidy(label: str) -> str:
    """Tidies a label: `2.0` and `2E+00` are called 2, while `02` keeps its name."""
    number = whole(label)
    if number is None or re.fullmatch(r"[+-]?[0-9]+", label):
        return " ".join(label.split())
    return str(number)


def merged(spellings: dict[str, str]) -> list[str]:
    """Returns a line for each label that `usual` found in several spellings."""
    groups = defaultdict(list)
    for text, chosen in spellings.items():
        groups[chosen].append(repr(text))
    return [" = ".join(sorted(texts)) for texts in groups.values() if len(texts) > 1]


def are_marks(cells: Sequence[str]) -> bool:
    """Tells whether a column says yes or no."""
    filled = [identity(cell) for cell in cells if not is_missing(cell)]
    return sum(word in _YES or word in _NO or word in ("-1", "x") for word in filled) > MOST * len(filled)


def marks(rows: Sequence[Sequence[str]], columns: int) -> np.ndarray:
    """Reads each cell as YES, NO, MISSING or WRONG.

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
    """Splits a cell that lists several labels, as in `a|b` or `['a', 'b']`."""
    if re.fullmatch(r"\[.*\]|\{.*\}", cell, re.DOTALL):
        found = [part.strip().strip("'\"") for part in cell[1:-1].split(separator.strip() or None)]
    else:
        found = [part.strip() for part in cell.split(separator.strip() or None)]
    return [part for part in found if part]


MARKS = (".", ",")
"""The decimal marks. Whichever is not the decimal mark may group digits."""
# NFKC would do this too, but it also turns 10² into 102.
_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | str.maketrans("−–‐‑’ʼ", "----''")
_PARTS = re.compile(
    r"(?P<sign>[+-]?)\s*(?P<currency>[$€£¥₹₩]?)\s*(?P<inner_sign>[+-]?)"
    r"(?P<digits>\d(?:[\d.,'_\s]*\d)?[.,]?|[.,]\d+)(?P<exponent>[eE][+-]?\d{1,3})?(?P<last_sign>-?)"
    r"\s*(?P<unit>(?:[^\W\d_]|[%‰°℃℉$€£¥₹₩])\S*)?"
)
_WHOLE = re.compile(r"[+-]?\d{1,30}(?:[.,]00?|[.,]0{4,}|[.,]\d+e[+-]?\d\d?|e[+-]\d\d?)?")


class Number(NamedTuple):
    readings: dict[str, float]
    """Its value for each decimal mark that it can have."""
    unit: str

    @property
    def ambiguous(self) -> bool:
        return len(set(self.readings.values())) > 1

    def value(self, mark: str | None) -> float:
        """Returns the value. `mark` settles an ambiguous number, and has no effect on any other."""
        return self.readings[mark] if mark and self.ambiguous else next(iter(self.readings.values()))


def parse_number(text: str) -> Number | None:
    """Parses a number. Returns None for what is not one number, such as `<5`, `1/2` or `about 3`."""
    if isinstance(text, StoredNumber):
        return Number(dict.fromkeys(MARKS, float(text)), "")
    text = text.translate(_ASCII)
    if text.startswith("(") and text.endswith(")"):  # As accountants write it.
        text = f"-{text[1:-1]}"
    parts = _PARTS.fullmatch(text) if len(text) < 100 else None
    if not parts or len(sign := parts["sign"] + parts["inner_sign"] + parts["last_sign"]) > 1:
        return None
    digits = {mark: _with_point(parts["digits"], mark) for mark in MARKS}
    readings = {mark: float(sign + found + (parts["exponent"] or "")) for mark, found in digits.items() if found}
    return Number(readings, parts["currency"] + (parts["unit"] or "")) if readings else None


def _with_point(digits: str, mark: str) -> str | None:
    """Rewrites `digits` as Python does, if `mark` can be their decimal mark. India groups by twos: 1,23,456."""
    before, _, after = digits.partition(mark)
    grouped = re.fullmatch(r"(?!0)\d{1,3}(\D)(?:\d{2,3}\1)*\d{3}", before)
    if re.fullmatch(r"\d*", after) and (grouped or re.fullmatch(r"\d*", before)):
        return re.sub(r"\D", "", before) + "." + after
    return None


def shown_mark(numbers: Iterable[Number]) -> str | None:
    """Returns the decimal mark, where some numbers can have only that one and none has the other."""
    shown = {mark for number in numbers if len(number.readings) == 1 for mark in number.readings}
    return shown.pop() if len(shown) == 1 else None


def whole(text: str) -> int | None:
    """Returns the whole number that a label or an id is: 7 for 007, 7.0 and 7E+00. Codes such as 1E5 are none."""
    text = text.translate(_ASCII).lower()
    if not _WHOLE.fullmatch(text):
        return None
    number = Decimal(text.replace(",", "."))
    return int(number) if number == int(number) else None
