"""Notices data that is not one class an image, and points to the experiment that is for it."""

import re
from collections import defaultdict
from collections.abc import Sequence

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data.folders.labels import numbers, spelling

REGRESSION = "To predict a number, use --experiment=vit_regression."
MULTI_LABEL = "For several labels an image, use --experiment=vit_multilabel."
_FEW_CLASSES = 10


def check_labels(labels: Sequence[str], heading: str) -> None:
    """Refuses measurements, and warns of labels that may be numbers or lists."""
    distinct = list(dict.fromkeys(labels))
    if len(distinct) > 4 and all(map(numbers.parse, distinct)):
        found = f"The column {heading} holds {len(distinct)} different numbers, such as {'; '.join(distinct[:3])}."
        remedy = f"{REGRESSION} If they are classes, add --data.num_classes={len(distinct)}."
        fractions = any(numbers.whole(label) is None for label in distinct)
        if len(distinct) > len(labels) / 2 or (fractions and len(distinct) > _FEW_CLASSES):
            raise UserError(f"{found} {remedy}")
        if len(distinct) > _FEW_CLASSES:
            log.warning("%s Each becomes a class. %s", found, remedy)
    elif odd := _odd_among_numbers(labels):
        log.warning("Most labels in %s are numbers, but %r is not plainly one. It becomes a class.", heading, odd)
    elif several := _a_list_among(distinct):
        log.warning("%r looks like several labels, but becomes one class. %s", several, MULTI_LABEL)


def _odd_among_numbers(labels: Sequence[str]) -> str | None:
    """Finds a label such as `2?` or `(1)`."""
    others = [label for label in labels if not re.fullmatch(r"[+-]?\d*[.,]?\d+", label)]
    odd = (label for label in others if re.search(r"\d|^-?inf", label))
    return next(odd, None) if len(others) < len(labels) / 2 else None


def _a_list_among(labels: Sequence[str]) -> str | None:
    """Finds a label whose parts are labels too, or come again in another order. `crack, deep` is neither."""
    for separator in "|;,+/ ":
        parts = {label: frozenset(spelling.parts(label, separator)) for label in labels}
        orders = defaultdict(list)
        for label, found in parts.items():
            orders[found].append(label)
        for label, found in parts.items():
            each_alone = all(frozenset([part]) in orders for part in found)
            if len(found) > 1 and (separator == "|" or each_alone or len(orders[found]) > 1):
                return label
    return None
