"""Turns segments that overlap into classes, which do not, and into regions that are unions of those."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kireji.data import files
from kireji.data.examples import IGNORE
from kireji.data.folders.masks.legend import Masks
from kireji.data.folders.masks.meanings import MaskClasses
from kireji.data.formats.segments import OVER

_AND = " & "
_NEGLIGIBLE = 0.05
"""An overlap, or a part that sticks out, of less than this share of a segment is an inexact outline."""


def with_regions(meaning: MaskClasses, masks: Masks) -> MaskClasses:
    """Adds a class for each partial overlap. A segment within another keeps its class, and joins that one's region."""
    drawn = {name: label for name, label in meaning.labels.items() if label not in (IGNORE, meaning.background)}
    sizes = Counter[frozenset[int]]()
    for found in masks.values():
        counts = dict(zip(found.codes, found.counts, strict=True))
        for value, name in found.names or ():
            parts = files.folded(name).split(OVER)
            sizes[frozenset(drawn[part] for part in parts if part in drawn)] += counts.get(value, 0)

    def share(inner: int, outer: int) -> float:
        both, all_of_it = (sum(n for key, n in sizes.items() if part <= key) for part in ({inner, outer}, {inner}))
        return both / (all_of_it or 1)

    shares = {pair: share(*pair) for pair in itertools.permutations(drawn.values(), 2)}
    nested = {(a, b) for (a, b), part in shares.items() if part > 1 - _NEGLIGIBLE and (part, a) > (shares[b, a], b)}
    partial = {(a, b) for (a, b), part in shares.items() if max(part, shares[b, a]) > _NEGLIGIBLE}
    innermost = (frozenset(a for a in key if not any((b, a) in nested for b in key)) for key in +sizes)
    shared = sorted({tuple(sorted(key)) for key in innermost if key and partial >= {*itertools.permutations(key, 2)}})
    members = [(label,) for label in range(len(meaning.classes))] + [key for key in shared if len(key) > 1]
    if not nested and len(members) == len(meaning.classes):
        return meaning

    def region(label: int) -> str:
        within = (at for at, key in enumerate(members) if any(a == label or (a, label) in nested for a in key))
        return f"{meaning.classes[label]}={'+'.join(f'#{at}' for at in within)}"

    classes, values = (
        [_AND.join(names[at] for at in key) for key in members] for names in (meaning.classes, meaning.mask_values)
    )
    labels = meaning.labels | {files.folded(value): label for label, value in enumerate(values)}
    regions = tuple(map(region, sorted(drawn.values())))
    return replace(meaning, classes=tuple(classes), mask_values=tuple(values), labels=labels, regions=regions)


def class_of(segments: Sequence[str], meaning: MaskClasses) -> int:
    """Returns the class of a place in these segments, the smallest first: that of their overlap, or of the smallest."""
    overlaps = [name for name in meaning.labels if _AND in name and set(name.split(_AND)) <= set(segments)]
    candidates = [*sorted(overlaps, key=lambda name: -name.count(_AND)), *segments]
    return next((meaning.labels[name] for name in candidates if name in meaning.labels), meaning.background)
