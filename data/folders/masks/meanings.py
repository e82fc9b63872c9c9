"""Decides the classes of a dataset: from the user's keys, from its label map, or from the masks themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from kireji.common.console import log
from kireji.common.errors import UserError, suggest
from kireji.data import files
from kireji.data.examples import IGNORE
from kireji.data.folders.masks import legend as legends
from kireji.data.folders.masks.codes import COLOUR, WHITE, parse, spell
from kireji.data.folders.masks.finding import MaskKeys
from kireji.data.folders.masks.label_maps import VOC_OUTLINE, LabelMap
from kireji.data.folders.masks.legend import Legend, LegendFit, Masks

_BACKGROUND = "background"


@dataclass(frozen=True)
class MaskClasses:
    """The classes, and how the dataset spells them. It is stored as the keys of the same names."""

    classes: tuple[str, ...]
    mask_values: tuple[str, ...]
    ignore_values: tuple[str, ...]
    legend: Legend = Legend()
    """For mask files."""
    labels: dict[str, int] = field(default_factory=dict)
    """For drawings, and for masks that name their own values: the class of each label."""
    problems: Sequence[str] = ()
    is_guessed: bool = False
    """Whether nothing but the masks' values gave the order of the classes."""
    by_id: bool = False
    """Whether each value is an object."""
    reuses_ids: bool = False
    """Whether those values only tell neighbours apart, so that each piece of one is an object."""
    regions: tuple[str, ...] = ()
    """Where masks overlap, each label as a union of classes, in the form of `task.regions`."""

    @property
    def background(self) -> int:
        return _background_in(self.classes) or 0


def of_files(keys: MaskKeys, masks: Masks, maps: Sequence[LabelMap]) -> MaskClasses:
    """Decides the classes of mask files. `maps` are the ways to read the dataset's label map, if it has one."""
    if keys.nonzero_is_foreground:
        ignored = _ignored_beside(keys, masks, maps, ())
        if 0 in ignored:
            raise UserError("--data.nonzero_is_foreground needs 0 as the background, so it cannot be ignored.")
        meaning = _meaning(legends.nonzero(masks, ignored), keys.classes or (_BACKGROUND, "foreground"), ignored)
        return replace(meaning, mask_values=())
    if mapped := _by_label_map(keys, masks, maps):
        return mapped

    values = _codes(keys.mask_values, "mask_values")
    ignored = _ignored_beside(keys, masks, maps, values)
    if values:
        _doubt_two_spellings(values, ignored, masks, keys)
        return _meaning(legends.given(masks, values, ignored), keys.classes, ignored)
    fit = legends.inferred(masks, ignored, len(keys.classes))
    if not fit.problems:
        fit = _with_white_paper(fit, masks, _background_in(keys.classes) or 0)
        _doubt_void(fit.legend.values, masks, keys)
    return replace(_meaning(fit, keys.classes, ignored), is_guessed=True)


def of_drawings(keys: MaskKeys, labels: Sequence[str]) -> MaskClasses:
    """Decides the classes of shapes, whose labels the keys name. What no shape covers is the background."""
    drawn = [label for label in labels if label not in keys.ignore_values]
    objects = [label for label in drawn if not is_background(label)]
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
        log.info("These labels are no class, so their shapes are not drawn: %s.", ", ".join(unlisted))
    if not keys.mask_values and (unknown := [label for label in keys.ignore_values if label not in labels]):
        keys.doubt("masks", f"--data.ignore_values: no shape is labelled {unknown[0]!r}. {suggest(unknown[0], labels)}")
    numbers |= {label: _background_in(classes) or 0 for label in drawn if is_background(label)}
    return MaskClasses(classes, values, keys.ignore_values, labels=numbers | dict.fromkeys(keys.ignore_values, IGNORE))


def report(meaning: MaskClasses, pixels: np.ndarray, total: int, source: MaskKeys) -> None:
    """Says what each value became, and its share of the `total` pixels. Refuses masks that seem inverted."""
    if np.count_nonzero(pixels) < 2 and meaning.is_guessed:
        raise UserError("No mask marks anything: together they hold at most one value.")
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
    if meaning.is_guessed and largest != background and shares[largest] > 0.75:
        swapped = list(values)
        swapped[largest], swapped[background] = values[background], values[largest]
        source.doubt(
            "masks",
            f"{values[largest]} covers {_percent(shares[largest])} of the masks, so the background may be that and "
            f"not {values[background]}. If it is, add --data.mask_values='{','.join(swapped)}', and if not, "
            f"--data.mask_values='{','.join(values)}'.",
        )


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 or not share else f"{100 * share:.1g}%"


def is_background(name: str) -> bool:
    return files.folded(name).strip("_") == _BACKGROUND


def _background_in(classes: Sequence[str]) -> int | None:
    return next((label for label, name in enumerate(classes) if is_background(name)), None)


def _codes(values: Sequence[str], key: str) -> tuple[int, ...]:
    return tuple(parse(value, key) for value in values)


def _check_count(classes: Sequence[str], count: int) -> None:
    if count > IGNORE:
        raise UserError(f"The masks have {count} classes. At most {IGNORE} work; --data.mask_values picks some.")
    if len(classes) != count:
        raise UserError(f"The masks have {count} classes, and --data.classes names {len(classes)}.")


def _meaning(fit: LegendFit, names: tuple[str, ...], ignored: Sequence[int]) -> MaskClasses:
    values = fit.legend.values
    are_numbers = values[:1] == (0,) and list(values) == sorted(values) and values[-1] < legends.SMALL
    classes = names or tuple(f"class_{number}" for number in (values if are_numbers else range(len(values))))
    both = set(values) & set(ignored)
    if both and not fit.legend.nonzero:
        raise UserError(f"{spell(min(both))} is in both --data.mask_values and --data.ignore_values.")
    if not fit.problems:
        _check_count(classes, len(values))
    if fit.snapped and not fit.problems:
        message = "Snapped:    %d masks have JPEG smear or soft edges, so each pixel takes the nearest of %s"
        log.info(message, fit.snapped, ", ".join(map(spell, values)))
    problems = [f"{path}: {problem}" for path, problem in fit.problems.items()]
    return MaskClasses(classes, tuple(map(spell, values)), tuple(map(spell, ignored)), fit.legend, problems=problems)


def _ignored_beside(keys: MaskKeys, masks: Masks, maps: Sequence[LabelMap], values: Sequence[int]) -> tuple[int, ...]:
    """Returns what the user ignores, and what the label map's likeliest reading does, other than `values`."""
    held = {code for found in masks.values() for code in (*found.codes, *(found.indices or ()))}
    if not maps:
        return _codes(keys.ignore_values, "ignore_values")
    label_map = max(maps, key=lambda reading: len(held & reading.names.keys()))
    own = [code for code in label_map.ignored if code in held and code not in (0, *values)]
    return tuple(dict.fromkeys((*_ignored_by_user(label_map, keys), *own)))


def _ignored_by_user(label_map: LabelMap, keys: MaskKeys) -> tuple[int, ...]:
    code_of = _codes_by_name(label_map)
    named = [code_of[name] for name in map(files.folded, keys.ignore_values) if name in code_of]
    numbered = [value for value in keys.ignore_values if files.folded(value) not in code_of]
    return (*named, *_codes(numbered, "ignore_values"))


def _codes_by_name(label_map: LabelMap) -> dict[str, int]:
    return {files.folded(name): code for code, name in label_map.names.items() if not name.isdecimal()}


def _by_label_map(keys: MaskKeys, masks: Masks, maps: Sequence[LabelMap]) -> MaskClasses | None:
    """Decides by the reading of the label map that fits the most masks. None if the keys overrule the map."""
    asked = [found for label_map in maps if (found := _as_asked(label_map, keys, masks))]
    fits = [(legends.given(masks, tuple(found.names), found.ignored), found) for found in asked]
    if usable := [(fit, found) for fit, found in fits if len(fit.problems) <= len(masks) / 2]:
        fit, best = min(usable, key=lambda pair: len(pair[0].problems))
        log.info("Classes:    from %s", best.origin)
        _doubt_two_spellings(tuple(best.names), best.ignored, masks, keys)
        return _meaning(fit, tuple(best.names.values()), best.ignored)
    if maps and not keys.mask_values:
        cause = next((f"{path}: {why}" for fit, _ in fits for path, why in fit.problems.items()), None)
        cause = cause or f"it has {len(maps[0].names)} classes, but --data.classes has {len(keys.classes)}"
        remedy = "Mend it, or list the classes' values in order with --data.mask_values."
        keys.doubt("masks", f"{maps[0].origin} does not fit ({cause}). {remedy}", "To go by the masks alone")
    return None


def _as_asked(label_map: LabelMap, keys: MaskKeys, masks: Masks) -> LabelMap | None:
    """Applies the user's choices to a label map, or returns None if they are not of its classes."""
    if 0 not in (*label_map.names, *label_map.ignored) and any(0 in found.codes for found in masks.values()):
        label_map = replace(label_map, names={0: _BACKGROUND} | label_map.names)  # It lists only the objects.
    code_of, ignored = _codes_by_name(label_map), _ignored_by_user(label_map, keys)
    codes = [code for code in label_map.names if code not in ignored]
    if keys.mask_values:
        codes = list(_codes(keys.mask_values, "mask_values"))
    elif keys.classes and all(files.folded(name) in code_of for name in keys.classes):
        codes = [code_of[files.folded(name)] for name in keys.classes]
    elif len(keys.classes) == len(codes):
        codes = list(_values_in_order(keys.classes, {code: label_map.names[code] for code in codes}))
    if not set(codes) <= label_map.names.keys() or len(keys.classes) not in (0, len(codes)):
        return None
    names = keys.classes or [label_map.names[code] for code in codes]
    all_ignored = tuple(dict.fromkeys((*ignored, *(code for code in label_map.ignored if code not in codes))))
    return LabelMap(label_map.origin, dict(zip(codes, names, strict=True)), all_ignored)


def _values_in_order(classes: Sequence[str], named: Mapping[int, str]) -> tuple[int, ...]:
    """Returns each class's value. A name that the dataset has keeps its own, and the others take the rest in order."""
    if [files.folded(name) for name in classes] == [files.folded(name) for name in named.values()]:
        return tuple(named)
    unclaimed = {files.folded(name): value for value, name in named.items()}
    kept = [unclaimed.pop(files.folded(name), None) for name in classes]
    remaining = (value for value in named if value not in kept)
    return tuple(next(remaining) if value is None else value for value in kept)


def _drawn_classes(keys: MaskKeys, objects: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns each class's label and name. Names that are labels pick those; other names rename them in order."""
    wanted = [name for name in keys.classes if not is_background(name)]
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


def _with_white_paper(fit: LegendFit, masks: Masks, background: int) -> LegendFit:
    """Makes white the background where colours are painted on it, though it ranks last."""
    values = list(fit.legend.values)
    pixels = legends.pixels_by_code(masks, fit.legend)
    if WHITE not in values or max(values) < COLOUR or 0 in values or pixels[WHITE] < pixels.total() / 2:
        return fit
    values.remove(WHITE)
    values.insert(background, WHITE)
    return replace(fit, legend=replace(fit.legend, values=tuple(values)))


def _doubt_void(values: Sequence[int], masks: Masks, keys: MaskKeys) -> None:
    """Refuses a class that may mean "no label": a no-data value, VOC's outlines, or a 255 far above the rest."""
    if len(values) < 3:
        return
    suspects = set(values) & {found.nodata for found in masks.values()}
    suspects |= {VOC_OUTLINE} & set(values)
    *steps, last_step = (high - low for low, high in pairwise(values))
    tops = {WHITE, *(found.top for found in masks.values())}
    if values[-1] in tops and last_step > 2 * max(steps):
        suspects.add(values[-1])
    for value in map(spell, suspects):
        ignoring, listing = ",".join((*keys.ignore_values, value)), ",".join(map(spell, values))
        keys.doubt(
            "masks",
            f"{value} may be a class, or may mark pixels that have no label. If it is a class, add "
            f"--data.mask_values='{listing}', and if not, --data.ignore_values='{ignoring}'.",
        )


def _doubt_two_spellings(values: Sequence[int], ignored: Sequence[int], masks: Masks, keys: MaskKeys) -> None:
    """Refuses masks that mark their objects with 255 where the others use class numbers: it would be ignored."""
    held = {path: set(found.codes) for path, found in masks.items() if not found.one_bit and found.indices is None}
    if WHITE not in (*values, *ignored) and (odd := legends.with_255_for_1(held)):
        keys.doubt(
            "masks",
            f"{len(odd)} masks have only 255 where the others have class numbers, such as {odd[0]}. If it is the "
            "object, give --data.nonzero_is_foreground=true, and if it means no label, --data.ignore_values=255.",
        )
