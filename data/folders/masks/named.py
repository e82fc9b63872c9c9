"""Decides the classes of masks whose own files name their values, as 3D Slicer's and DICOM's do."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kireji.data import files
from kireji.data.examples import IGNORE
from kireji.data.folders.annotations.drawing import UNKNOWN
from kireji.data.folders.masks import codes, label_maps, meanings, overlapping
from kireji.data.folders.masks.finding import MaskKeys
from kireji.data.folders.masks.legend import Masks
from kireji.data.folders.masks.meanings import MaskClasses
from kireji.data.formats.images import Raster
from kireji.data.formats.segments import OVER


def classes_of(keys: MaskKeys, masks: Masks, maps: Sequence[label_maps.LabelMap]) -> MaskClasses:
    """Goes by the names. Where all files number them alike, those numbers also serve masks without names."""
    named = [(value, name) for found in masks.values() for value, name in found.names or () if OVER not in name]
    overlaps = any(OVER in name for found in masks.values() for _, name in found.names or ())
    spelled = {files.folded(name): name for name in (*(name for _, name in reversed(named)), *keys.classes)}
    pairs = sorted({(value, spelled[files.folded(name)]) for value, name in named})
    values = {name: value for value, name in pairs}
    is_steady = len(pairs) == len(values) == len(dict(pairs)) and not any(map(meanings.is_background, values))
    has_numbers = bool(keys.mask_values) and all(value.isdecimal() for value in keys.mask_values)
    unnamed = [path for path, found in masks.items() if found.names is None and found.codes != [0]]
    if not values or has_numbers and not values.keys() & {*keys.classes, *keys.mask_values}:
        return meanings.of_files(keys, masks, maps)
    if is_steady and not overlaps and (maps or unnamed or any(value.isdecimal() for value in keys.ignore_values)):
        stored = dict(zip(keys.classes, keys.mask_values, strict=False))
        if all(stored.get(name, str(value)) == str(value) for name, value in values.items()):
            meaning = meanings.of_files(keys, masks, maps)
            if not meaning.is_guessed or keys.classes:
                return meaning
            names = {str(value): name for name, value in values.items()} | {"0": "background"}
            return replace(meaning, classes=tuple(map(names.get, meaning.mask_values, meaning.classes)))

    labels = [name for name in (values if is_steady else sorted(values, key=files.natural)) if name != UNKNOWN]
    is_stored = has_numbers and bool(values.keys() & set(keys.classes))
    meaning = meanings.of_drawings(replace(keys, mask_values=keys.classes) if is_stored else keys, labels)
    count, folded = len(meaning.classes), {files.folded(name): label for name, label in meaning.labels.items()}
    meaning = replace(meaning, labels=folded | {UNKNOWN: IGNORE})
    if overlaps and not keys.mask_values:
        meaning = overlapping.with_regions(meaning, masks)
    if is_stored:
        meaning = replace(meaning, mask_values=keys.mask_values)
    elif is_steady and meaning.classes == meaning.mask_values and len(meaning.classes) == count:
        meaning = replace(meaning, mask_values=tuple(str(values.get(name, 0)) for name in meaning.classes))
    problems = [f"{path}: it does not name its values, as the other masks do" for path in unnamed]
    for path, found in masks.items():
        if found.names is not None and (strays := set(found.codes) - {0, codes.WHITE, *dict(found.names)}):
            problems.append(f"{path}: it has the value {codes.spell(min(strays))}, which it does not name")
    return replace(meaning, problems=problems)


def read(raster: Raster, meaning: MaskClasses) -> np.ndarray:
    """Returns the class of each position of a flattened mask, by its names or else by the legend."""
    if not meaning.labels:
        return meaning.legend.read(raster)
    values = raster.values[..., 0].astype(np.int32)
    table = np.full(max(int(values.max()), codes.WHITE) + 1, meaning.background, np.uint8)
    table[codes.WHITE] = IGNORE
    for name, _, value in (segment for segment in raster.segments or () if segment.value < len(table)):
        table[value] = overlapping.class_of(files.folded(name).split(OVER), meaning)
    return table[values]
