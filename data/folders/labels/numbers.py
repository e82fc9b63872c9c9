"""Reads numbers however a table spells them: 1,234.5 and 1.234,5, −3 and (3), 1.2E+03, 12 kg."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from kireji.data.folders.table import StoredNumber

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
        """`mark` settles an ambiguous number. Any other has one value, whatever the rest of its table does."""
        return self.readings[mark] if mark and self.ambiguous else next(iter(self.readings.values()))


def parse(text: str) -> Number | None:
    """None for what is not one number, such as `<5`, `1/2` or `about 3`."""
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
    """`digits` as Python writes them, if `mark` can be their decimal mark. India groups by twos: 1,23,456."""
    before, _, after = digits.partition(mark)
    grouped = re.fullmatch(r"(?!0)\d{1,3}(\D)(?:\d{2,3}\1)*\d{3}", before)
    if re.fullmatch(r"\d*", after) and (grouped or re.fullmatch(r"\d*", before)):
        return re.sub(r"\D", "", before) + "." + after
    return None


def shown_mark(numbers: Iterable[Number]) -> str | None:
    """The decimal mark, where some numbers can have only that one and none has the other."""
    shown = {mark for number in numbers if len(number.readings) == 1 for mark in number.readings}
    return shown.pop() if len(shown) == 1 else None


def whole(text: str) -> int | None:
    """The whole number that a label or an id is: 7 for 007, 7.0 and 7E+00. Codes such as 1E5 are none."""
    text = text.translate(_ASCII).lower()
    if not _WHOLE.fullmatch(text):
        return None
    number = Decimal(text.replace(",", "."))
    return int(number) if number == int(number) else None
