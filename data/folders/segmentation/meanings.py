"""Decides the classes of a dataset: from the user's keys, from its label map, or from the masks themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kireji.common.console import log
from kireji.common.errors import UserError, suggest
from kireji.data import files
from kireji.data.examples import IGNORE
from kireji.data.folders import mask_values
from kireji.data.folders.class_names import values_in_order
from kireji.data.folders.mask_values import Fit, Legend, Surveys
from kireji.data.folders.segmentation.codes import COLOUR, WHITE, parse, spell
from kireji.data.folders.segmentation.label_maps import VOC_OUTLINE, LabelMap

_BACKGROUND = "background"


class Keys(NamedTuple):
    """What the user, or the stored run, says."""

    classes: tuple[str, ...]
    mask_values: tuple[str, ...]
    ignore_values: tuple[str, ...]
    nonzero_is_foreground: bool


@dataclass(frozen=True)
class Meaning:
    """The classes, and how the dataset spells them. It is stored as the keys of the same names."""

    classes: tuple[str, ...]
    mask_values: tuple[str, ...]
    ignore_values: tuple[str, ...]
    legend: Legend = Legend()
    """For mask files."""
    labels: dict[str, int] = field(default_factory=dict)
    """For drawings: the class of each label."""
    problems: Sequence[str] = ()

    @property
    def background(self) -> int:
        return _background_in(self.classes) or 0


def of_files(keys: Keys, surveys: Surveys, maps: Sequence[LabelMap]) -> Meaning:
    """`maps` are the ways to read the dataset's label map, if it has one."""
    if keys.nonzero_is_foreground:
        ignored = _ignored_beside_foreground(keys, surveys, maps)
        if 0 in ignored:
            raise UserError("--data.nonzero_is_foreground needs 0 as the background, so it cannot be ignored.")
        meaning = _meaning(mask_values.nonzero(surveys, ignored), keys.classes or (_BACKGROUND, "foreground"), ignored)
        return replace(meaning, mask_values=())
    if mapped := _by_label_map(keys, surveys, maps):
        return mapped

    values, ignored = _codes(keys.mask_values, "mask_values"), _codes(keys.ignore_values, "ignore_values")
    if values:
        _warn_of_two_spellings(values, ignored, surveys)
        return _meaning(mask_values.given(surveys, values, ignored), keys.classes, ignored)
    fit = mask_values.inferred(surveys, ignored, len(keys.classes))
    if not fit.problems:
        fit = _with_white_paper(fit, surveys, _background_in(keys.classes) or 0)
        _warn_of_void(fit.legend.values, surveys)
    return _meaning(fit, keys.classes, ignored)


def of_drawings(keys: Keys, labels: Sequence[str]) -> Meaning:
    """`mask_values` and `ignore_values` name labels here. What no shape covers is the background."""
    drawn = [label for label in labels if label not in keys.ignore_values]
    objects = [label for label in drawn if not _is_background(label)]
    if keys.nonzero_is_foreground:
        classes = keys.classes or (_BACKGROUND, "foreground")
        _check_count(classes, 2)
        values: tuple[str, ...] = ()
        numbers = dict.fromkeys(objects, 1)
    else:
        values, classes = _drawn_classes(keys, objects)
        _check_count(classes, len(values))
        numbers = {label: number for number, label in enumerate(values)}

    if unlisted := [label for label in objects if label not in numbers]:
        log.warning("These labels are no class, so their shapes are not drawn: %s.", ", ".join(unlisted))
    if unknown := [label for label in keys.ignore_values if label not in labels]:
        log.warning("--data.ignore_values: no shape is labelled %r. %s", unknown[0], suggest(unknown[0], labels))
    numbers |= {label: _background_in(classes) or 0 for label in drawn if _is_background(label)}
    return Meaning(classes, values, keys.ignore_values, labels=numbers | dict.fromkeys(keys.ignore_values, IGNORE))


def report(meaning: Meaning, pixels: np.ndarray, total: int, chosen_by_user: bool) -> None:
    """Says what each value became, and its share of the `total` pixels."""
    values = meaning.mask_values or ("0", "every other value")
    shares = pixels / total
    parts = [
        f"{name} ({_percent(share)})" if value == name else f"{value} is {name} ({_percent(share)})"
        for value, name, share in zip(values, meaning.classes, shares, strict=True)
    ]
    if ignored := 1 - pixels.sum() / total:
        spelled = [spell(code) for code in meaning.legend.ignored] or meaning.ignore_values or ["what has no class"]
        parts.append(f"{' or '.join(spelled)} is ignored ({_percent(ignored)} of the pixels)")
    log.info("Masks:      %s; --data.mask_values and --data.ignore_values change this", ", ".join(parts))

    largest, background = int(shares.argmax()), meaning.background
    swappable = not (chosen_by_user or meaning.labels) and meaning.mask_values
    if swappable and largest != background and shares[largest] > 0.75:
        swapped = list(values)
        swapped[largest], swapped[background] = values[background], values[largest]
        log.warning(
            "%s is taken for the background, but it is the small class: %s covers %s of the pixels. "
            "If that is the background, give --data.mask_values='%s'.",
            *(values[background], values[largest], _percent(shares[largest]), ",".join(swapped)),
        )


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 or not share else f"{100 * share:.1g}%"


def _is_background(name: str) -> bool:
    return files.folded(name).strip("_") == _BACKGROUND


def _background_in(classes: Sequence[str]) -> int | None:
    return next((label for label, name in enumerate(classes) if _is_background(name)), None)


def _codes(values: Sequence[str], key: str) -> tuple[int, ...]:
    return tuple(parse(value, key) for value in values)


def _check_count(classes: Sequence[str], count: int) -> None:
    if count > IGNORE:
        raise UserError(f"The masks have {count} classes. At most {IGNORE} work; --data.mask_values picks some.")
    if len(classes) != count:
        raise UserError(f"The masks have {count} classes, and --data.classes names {len(classes)}.")


def _meaning(fit: Fit, names: tuple[str, ...], ignored: Sequence[int]) -> Meaning:
    values = fit.legend.values
    classes = names or tuple(f"class_{label}" for label in range(len(values)))
    both = set(values) & set(ignored)
    if both and not fit.legend.nonzero:
        raise UserError(f"{spell(min(both))} is in both --data.mask_values and --data.ignore_values.")
    if not fit.problems:
        _check_count(classes, len(values))
    if fit.snapped and not fit.problems:
        message = "Snapped:    %d masks have JPEG smear or soft edges, so each pixel takes the nearest of %s"
        log.info(message, fit.snapped, ", ".join(map(spell, values)))
    problems = [f"{path}: {problem}" for path, problem in fit.problems.items()]
    return Meaning(classes, tuple(map(spell, values)), tuple(map(spell, ignored)), fit.legend, problems=problems)


def _ignored_beside_foreground(keys: Keys, surveys: Surveys, maps: Sequence[LabelMap]) -> tuple[int, ...]:
    """What a label map ignores does not become foreground. Of its readings, the masks' values pick one."""
    held = {code for found in surveys.values() for code in (*found.codes, *(found.indices or ()))}
    if not maps:
        return _codes(keys.ignore_values, "ignore_values")
    label_map = max(maps, key=lambda reading: len(held & reading.names.keys()))
    own = [code for code in label_map.ignored if code in held and code != 0]
    return tuple(dict.fromkeys((*_ignored_by_user(label_map, keys), *own)))


def _ignored_by_user(label_map: LabelMap, keys: Keys) -> tuple[int, ...]:
    code_of = _codes_by_name(label_map)
    named = [code_of[name] for name in map(files.folded, keys.ignore_values) if name in code_of]
    numbered = [value for value in keys.ignore_values if files.folded(value) not in code_of]
    return (*named, *_codes(numbered, "ignore_values"))


def _codes_by_name(label_map: LabelMap) -> dict[str, int]:
    return {files.folded(name): code for code, name in label_map.names.items() if not name.isdecimal()}


def _by_label_map(keys: Keys, surveys: Surveys, maps: Sequence[LabelMap]) -> Meaning | None:
    """By the reading of the label map that fits the most masks, unless it misfits most of them."""
    asked = [found for label_map in maps if (found := _as_asked(label_map, keys))]
    fits = [(mask_values.given(surveys, tuple(found.names), found.ignored), found) for found in asked]
    if usable := [(fit, found) for fit, found in fits if len(fit.problems) <= len(surveys) / 2]:
        fit, best = min(usable, key=lambda pair: len(pair[0].problems))
        log.info("Classes:    from %s", best.origin)
        return _meaning(fit, tuple(best.names.values()), best.ignored)
    if maps and not keys.mask_values:
        log.warning("%s is not used: it does not fit the masks' values, or --data.classes.", maps[0].origin)
    return None


def _as_asked(label_map: LabelMap, keys: Keys) -> LabelMap | None:
    """The label map with the user's choices, which may name its classes. None if they are not its own."""
    code_of, ignored = _codes_by_name(label_map), _ignored_by_user(label_map, keys)
    codes = [code for code in label_map.names if code not in ignored]
    if keys.mask_values:
        codes = list(_codes(keys.mask_values, "mask_values"))
    elif keys.classes and all(files.folded(name) in code_of for name in keys.classes):
        codes = [code_of[files.folded(name)] for name in keys.classes]
    elif len(keys.classes) == len(codes):
        codes = list(values_in_order(keys.classes, {code: label_map.names[code] for code in codes}))
    if not set(codes) <= label_map.names.keys() or len(keys.classes) not in (0, len(codes)):
        return None
    names = keys.classes or [label_map.names[code] for code in codes]
    all_ignored = tuple(dict.fromkeys((*ignored, *label_map.ignored)))
    return LabelMap(label_map.origin, dict(zip(codes, names, strict=True)), all_ignored)


def _drawn_classes(keys: Keys, objects: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Each class's label and name. Names that are labels pick those labels; other names rename them in order."""
    wanted = [name for name in keys.classes if not _is_background(name)]
    if keys.mask_values:
        values = keys.mask_values
    elif wanted and set(wanted) <= set(objects):
        values = keys.classes
    elif set(wanted) & set(objects) and len(wanted) == len(objects) and (misplaced := _misplaced(wanted, objects)):
        raise UserError(f"--data.classes: the files' labels are {', '.join(objects)}, so {misplaced} would move.")
    else:
        values = tuple(objects)

    if _background_in(values) is None:
        at = _background_in(keys.classes) or 0
        values = (*values[:at], _BACKGROUND, *values[at:])
    if keys.classes and len(keys.classes) == len(values) - 1 and _background_in(keys.classes) is None:
        return values, (_BACKGROUND, *keys.classes)
    return values, keys.classes or values


def _misplaced(names: Sequence[str], labels: Sequence[str]) -> str | None:
    return next((name for name, label in zip(names, labels, strict=True) if name != label and name in labels), None)


def _with_white_paper(fit: Fit, surveys: Surveys, background: int) -> Fit:
    """Where colours are painted on white, white is the background, though it ranks last."""
    values = list(fit.legend.values)
    pixels = mask_values.pixels_by_code(surveys, fit.legend)
    if WHITE not in values or max(values) < COLOUR or 0 in values or pixels[WHITE] < pixels.total() / 2:
        return fit
    values.remove(WHITE)
    values.insert(background, WHITE)
    return replace(fit, legend=replace(fit.legend, values=tuple(values)))


def _warn_of_void(values: Sequence[int], surveys: Surveys) -> None:
    """Names the classes that may well mean "no label": a no-data value, VOC's outlines, or a 255 far above the rest."""
    if len(values) < 3:
        return
    suspects = set(values) & {found.nodata for found in surveys.values()}
    suspects |= {VOC_OUTLINE} & set(values)
    *steps, last_step = (high - low for low, high in pairwise(values))
    tops = {WHITE, *(found.top for found in surveys.values())}
    if values[-1] in tops and last_step > 2 * max(steps):
        suspects.add(values[-1])
    for value in suspects:
        message = "%s is taken for a class. If it marks pixels that have no label, give --data.ignore_values=%s."
        log.warning(message, spell(value), spell(value))


def _warn_of_two_spellings(values: Sequence[int], ignored: Sequence[int], surveys: Surveys) -> None:
    """Where some masks mark their objects with 1 and others with 255, ignoring 255 drops those objects."""
    held = {path: set(found.codes) for path, found in surveys.items() if not found.one_bit and found.indices is None}
    if set(values) == {0, 1} and WHITE not in ignored and (odd := mask_values.with_255_for_1(held)):
        log.warning(
            "%d masks have 255 where the others have 1, such as %s, and it is ignored. "
            "--data.nonzero_is_foreground=true, in place of --data.mask_values, makes both the object.",
            *(len(odd), odd[0]),
        )
