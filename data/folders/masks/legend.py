"""Works out how a folder's masks spell their classes: as indices, grey levels, a palette or colours."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kireji.data.examples import IGNORE
from kireji.data.folders.masks import codes as coding
from kireji.data.folders.masks import stats
from kireji.data.folders.masks.codes import COLOUR, WHITE, spell
from kireji.data.folders.masks.stats import MaskStats
from kireji.data.formats.images import Raster

Masks = Mapping[Path, MaskStats]
Problems = dict[Path, str]

_MOST_GUESSED = 64
SMALL = 24
"""Numbers below this are indices, even if few of them occur."""


@dataclass(frozen=True)
class Legend:
    """How to read the masks of one folder."""

    values: tuple[int, ...] = ()
    """The code of each class."""
    ignored: tuple[int, ...] = ()
    by_index: bool = False
    """Whether a palette's indices are the codes, and its colours mere decoration."""
    set_bit: int = WHITE
    """The code of white in a 1-bit image."""
    nonzero: bool = False
    """Whether every code but 0 is class 1."""

    @property
    def anchors(self) -> tuple[int, ...]:
        return (*self.values, *self.ignored)

    def seen(self, found: MaskStats) -> MaskStats:
        """Returns the stats with the codes that `read` will see."""
        if found.one_bit:
            return replace(found, codes=[self.set_bit if code else 0 for code in found.codes])
        if self.by_index and found.indices is not None:
            return replace(found, codes=found.indices, fringed=False)
        return found

    def read(self, raster: Raster) -> np.ndarray:
        """Returns the class of each position. Smear takes that of the nearest value."""
        mask = coding.read(raster)
        codes = (mask.indices if self.by_index and mask.indices is not None else mask.codes).reshape(raster.shape)
        if mask.one_bit:
            codes = (codes > 0) * np.uint8(self.set_bit)
        if self.nonzero:
            return np.where(np.isin(codes, self.ignored), np.uint8(IGNORE), codes != 0)

        present = np.arange(256) if codes.dtype == np.uint8 else np.unique(codes)
        places = stats.nearest(present, self.anchors)
        labels = np.where(places < len(self.values), places, IGNORE).astype(np.uint8)
        return labels.take(codes if codes.dtype == np.uint8 else np.searchsorted(present, codes))


@dataclass(frozen=True)
class LegendFit:
    """A legend, and how the masks agree with it."""

    legend: Legend
    problems: Problems
    snapped: int = 0
    """The number of masks with smear."""


def given(masks: Masks, values: tuple[int, ...], ignored: tuple[int, ...]) -> LegendFit:
    """Checks the masks against values that the user, a label map or a stored run names."""
    legend = _reading(masks, (*values, *ignored))
    seen = {path: legend.seen(found) for path, found in masks.items()}
    return _checked(seen, replace(legend, values=values, ignored=ignored), may_snap=True)


def nonzero(masks: Masks, ignored: tuple[int, ...]) -> LegendFit:
    """Makes every value but 0 the foreground, even 255."""
    no_data = _no_data(masks.values()) - {0}
    legend = replace(_reading(masks, ignored), values=(0, 1), ignored=(*ignored, *sorted(no_data)), nonzero=True)
    cause = "its JPEG smear would count as foreground; leave out --data.nonzero_is_foreground"
    return LegendFit(legend, {path: cause for path, found in masks.items() if found.lossy and found.distinct > 2})


def inferred(masks: Masks, ignored: tuple[int, ...], classes: int) -> LegendFit:
    """Decides the values from the masks alone. `classes` is their number, or 0 if it is unknown."""
    legend = replace(_reading(masks, ignored), ignored=ignored)
    seen = {path: legend.seen(found) for path, found in masks.items()}
    smeared = {path for path, found in seen.items() if _looks_smeared(found, classes)}

    may_be_smeared = smeared or any(found.distinct > 8 for found in seen.values())
    if may_be_smeared and classes in (0, 2) and (levels := stats.two_levels(seen.values(), ignored)):
        return _checked(seen, replace(legend, values=_ranked(levels)), may_snap=True)

    cause = "look like JPEG smear or a resize, and not of two levels alone"
    problems = {path: f"its {found.distinct} values {cause}" for path, found in seen.items() if path in smeared}
    no_data = _no_data(seen.values()) - {0}
    held = {path: set(found.codes) - set(ignored) for path, found in seen.items() if path not in smeared}
    if len(set().union(*held.values()) - no_data) > 1:  # Otherwise it is a class, as in masks of -1 and 1.
        held = {path: codes - no_data for path, codes in held.items()}
    problems |= _ambiguous(held, classes)

    clean = {path: seen[path] for path in held if path not in problems}
    codes = set().union(*(held[path] for path in clean))
    void = max((found.top for found in clean.values() if found.top in codes), default=WHITE)
    fit = _checked(clean, replace(legend, values=_values(codes, void, ignored, classes)), may_snap=False)
    return replace(fit, problems=problems | fit.problems)


def pixels_by_code(masks: Masks, legend: Legend) -> Counter[int]:
    pixels: Counter[int] = Counter()
    for found in map(legend.seen, masks.values()):
        for code, count in zip(found.codes, found.counts, strict=True):
            pixels[code] += count
    return pixels


def with_255_for_1(held: Mapping[Path, set[int]]) -> list[Path]:
    """Returns the masks of only 0 and 255, if all the others hold small class numbers and no 255."""
    odd = {path: codes for path, codes in held.items() if WHITE in codes}
    others = set().union(*(codes for path, codes in held.items() if path not in odd))
    return list(odd) if {0, 1} <= others <= set(range(SMALL)) and set().union(*odd.values()) <= {0, WHITE} else []


def _reading(masks: Masks, named: tuple[int, ...]) -> Legend:
    """Decides what the codes of palette and 1-bit images are. `named` are codes that are known to matter."""
    palettes = [found for found in masks.values() if found.indices is not None]
    plain = [found for found in masks.values() if found.indices is None and not found.one_bit]
    others = {code for found in plain for code in found.codes} | set(named)
    entries = {entry for found in palettes for entry in zip(found.indices or (), found.codes, strict=True)}
    colours = {colour for _, colour in entries}

    # Image optimisers number a palette anew in each file, and a grey palette only stores levels.
    steady = len({index for index, _ in entries}) == len(entries)
    grey = max(colours, default=0) < COLOUR and len(colours) == len(entries)
    by_index = steady and not grey and max(others, default=0) < COLOUR
    return Legend(by_index=by_index, set_bit=1 if by_index or 1 in others else WHITE)


def _no_data(masks: Iterable[MaskStats]) -> set[int]:
    """Returns the codes that are negative, or that their files declare to be no data."""
    return {code for found in masks for code in found.codes if code < 0 or code == found.nodata}


def _checked(seen: Masks, legend: Legend, may_snap: bool) -> LegendFit:
    """Adds to the legend the values that mean "ignore" unless they are classes, and finds the masks that misfit."""
    exact = [found for found in seen.values() if not found.lossy or found.distinct <= 2]
    tops = {code for found in exact for code in found.codes if code in (WHITE, found.top)}
    voids = (tops | _no_data(exact)) - set(legend.anchors)
    legend = replace(legend, ignored=(*legend.ignored, *sorted(voids)))

    problems, snapped = {}, sum(found.soft for found in seen.values())
    for path, found in seen.items():
        sizes = {code: size for code, size in zip(found.codes, found.solid, strict=True) if code not in legend.anchors}
        if not sizes:
            continue
        holds_indices = legend.by_index and found.indices is not None
        if may_snap and not holds_indices and stats.is_smear(found, legend.anchors):
            snapped += 1
        else:
            largest = sorted(sizes, key=lambda code: -sizes[code])[:6]
            problems[path] = f"it has the values {', '.join(map(spell, sorted(largest)))}, which belong to no class"
    return LegendFit(legend, problems, snapped)


def _looks_smeared(found: MaskStats, classes: int) -> bool:
    return (found.lossy and found.distinct > 2) or found.fringed or (found.speckled and not classes)


def _ranked(codes: Iterable[int]) -> tuple[int, ...]:
    """Sorts codes by their #rrggbb, so black comes first."""
    return tuple(sorted(codes, key=lambda code: code - COLOUR if code >= COLOUR else code * 0x010101))


def _values(codes: set[int], void: int, ignored: Collection[int], classes: int) -> tuple[int, ...]:
    """Orders the classes' codes. Among small numbers `void` means "ignore", and among levels it is one more."""
    ranked = _ranked(codes)
    if codes <= {0, void}:
        return tuple(code for code in (0, void) if code not in ignored)
    indices = [code for code in ranked if code != void]
    highest = max(indices)
    if min(indices) < 0 or highest >= COLOUR:
        return ranked[: classes or None]

    counted_from_one = len(indices) > 1 and indices == list(range(1, len(indices) + 1))  # As trimaps are.
    if counted_from_one and classes in (0, len(indices)):
        return tuple(indices)

    countable = (index for index in itertools.count() if index not in ignored)
    if classes:
        first = tuple(itertools.islice(countable, classes))
        spread_out = highest > first[-1] and classes in (len(codes), len(indices))
        return ranked[:classes] if spread_out else first
    return tuple(indices) if highest < max(2 * len(indices), SMALL, void // 16) else ranked


def _ambiguous(held: dict[Path, set[int]], classes: int) -> Problems:
    """Finds the masks whose values could be classes, but more likely are not."""
    if odd := with_255_for_1(held):
        return dict.fromkeys(odd, "it has 0 and 255 where others have 0 and 1")

    union = set().union(*held.values())
    sizes = {len(codes) for codes in held.values()}
    each_counts_up = all(codes == set(range(len(codes))) for codes in held.values())
    # An atlas has many classes too, but nearly all of them in every mask.
    too_many = len(union) > IGNORE or (len(union) > _MOST_GUESSED and min(sizes) < 0.8 * len(union))
    like_ids = too_many or (each_counts_up and len(union) > 5 and len(sizes) > 2)
    if classes or not like_ids:
        return {}
    usual = min(max(min(sizes), 2), _MOST_GUESSED)
    suspects = {path: codes for path, codes in held.items() if len(codes) > usual} or held
    return {path: f"its {len(codes)} values look like instance ids, not classes" for path, codes in suspects.items()}
