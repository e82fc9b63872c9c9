"""Reads the dataset.json of nnU-Net v2 and of the Medical Segmentation Decathlon, and splits_final.json."""

import json
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.folders.naming import ALIASES

_OWN_KEYS = {"channel_names", "modality", "file_ending", "numTraining"}
_FORMS = """It takes one of these forms:
  nnU-Net v2  "channel_names": {"0": "CT"}, "labels": {"background": 0, ...}, "file_ending": ".nii.gz"
  Decathlon   "modality": {"0": "CT"}, "labels": {"0": "background", ...}, "training": [{"image": ..., "label": ...}]"""


@dataclass(frozen=True)
class Fold:
    """One of the divisions into training and validation that come with a dataset. It names entries by `id`."""

    train: frozenset[str]
    valid: frozenset[str]


@dataclass(frozen=True)
class Listed:
    """A case that dataset.json lists, by paths from its folder."""

    images: tuple[str, ...]
    label: str
    """Empty where a validation list only names the case."""
    split: str | None
    """None for training."""
    id: str = ""
    fold: int | None = None
    """The fold that validates on it, as MONAI's lists give it."""


@dataclass(frozen=True)
class Description:
    """What a dataset.json says."""

    channels: tuple[str, ...]
    """Each channel's name, which is its modality. Empty if the file gives none."""
    labels: dict[int, str]
    """Each class's name by its value in the masks, in rising order, without the ignored one."""
    ignore: tuple[int, ...]
    """The value of the label called `ignore`, if there is one."""
    cases: tuple[Listed, ...]
    """Empty where the folders give the cases, as is usual for nnU-Net."""
    count: int | None
    """The number of training cases that the file claims."""
    regions: tuple[str, ...] = ()
    """Its labels in the form of `task.regions`, if any is a list of values."""
    painted: tuple[int, ...] = ()
    """Its `regions_class_order`."""


def describe(root: Path) -> Description | None:
    """Reads the dataset.json in `root`, if there is one. Whatever could be read in two ways is refused."""
    if not (path := files.child(root, "dataset.json")):
        return None
    try:
        fields = _read_json(path)
        if not (isinstance(fields, dict) and (isinstance(fields.get("labels"), dict) or fields.keys() & _OWN_KEYS)):
            return None  # It is some other file of that name, such as COCO's.
        given, regions = _without_regions(_typed(fields.get("labels"), dict, '"labels"'))
        labels, ignore = _labels(given)
        painted = tuple(map(_value, _typed(fields.get("regions_class_order") or [], list, '"regions_class_order"')))
        if regions and painted and (len(painted) != len(regions) or not set(painted) <= labels.keys()):
            raise ValueError(
                f'"regions_class_order" must give one of the labels\' values for each of {len(regions)} regions'
            )
        return Description(
            channels=_channels(fields),
            labels=labels,
            ignore=ignore,
            cases=_cases(fields),
            count=_whole(fields.get("numTraining")),
            regions=regions,
            painted=painted if regions else (),
        )
    except ValueError as error:
        raise UserError(f"{path} cannot be used: {error}. {_FORMS}") from error


def folds(root: Path) -> list[Fold]:
    """Reads the folds of a splits_final.json in `root`, or else where nnU-Net keeps it. Without one, there are none."""
    whole = root.resolve()
    places = [
        root / "splits_final.json",
        whole.parent.parent / "nnUNet_preprocessed" / whole.name / "splits_final.json",
    ]
    if not (path := next((place for place in places if place.is_file()), None)):
        return []
    try:
        found = [_fold(_typed(fold, dict, "a fold")) for fold in _typed(_read_json(path), list, "the whole file")]
        if not found:
            raise ValueError("it has no folds")
    except ValueError as error:
        raise UserError(f'{path} cannot be used: {error}. It must be [{{"train": [...], "val": [...]}}].') from error
    return found


def numbered_folds(numbers: dict[str, int | None]) -> list[Fold]:
    """Makes folds from each case's own `fold`. A case without one is always trained on."""
    used = sorted({number for number in numbers.values() if number is not None and number >= 0})
    held = [frozenset(name for name in numbers if numbers[name] == number) for number in used]
    return [Fold(frozenset(numbers) - valid, valid) for valid in held if len(valid) < len(numbers)]


def _fold(fields: dict[str, Any]) -> Fold:
    train, valid = (
        frozenset(_typed(name, str, "a case") for name in _typed(fields.get(key), list, f'"{key}"'))
        for key in ("train", "val")
    )
    if both := sorted(train & valid):
        raise ValueError(f"{both[0]} is in both train and val")
    if not (train and valid):
        raise ValueError("a fold has an empty list")
    return Fold(train, valid)


def _read_json(path: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"the key {repeated[0]!r} is there twice")
        return dict(pairs)

    return json.loads(files.read_text(path), object_pairs_hook=without_repeats)


def _typed(value: Any, kind: type, what: str) -> Any:
    if not isinstance(value, kind):
        wanted = {"dict": "an object", "list": "a list", "str": "text"}[kind.__name__]
        raise ValueError(f"{what} is missing" if value is None else f"{what} must be {wanted}, not {value!r:.60}")
    return value


def _whole(value: Any) -> int | None:
    """Parses a whole number, whether or not it is in quotes."""
    found = re.fullmatch(r"\s*([+-]?\d+)(\.0*)?\s*", str(value), re.ASCII)
    return int(found[1]) if found else None


def _word(text: str) -> str:
    """Tidies a name that has a meaning, such as CT, however it was typed."""
    return unicodedata.normalize("NFKC", text).strip().rstrip(".")


def _channels(fields: dict[str, Any]) -> tuple[str, ...]:
    key = "modality" if fields.get("modality") else "channel_names"
    named = fields.get(key) or {}
    if isinstance(named, str | list):
        named = dict(enumerate([named] if isinstance(named, str) else named))
    numbers = [_whole(number) for number in _typed(named, dict, f'"{key}"')]
    if None in numbers or len(set(numbers)) < len(numbers):
        raise ValueError(f'the keys of "{key}" must be the channels\' numbers, each once')
    in_order = sorted(zip(numbers, named.values(), strict=True))
    return tuple(_word(_typed(name, str, "a channel's name")) or "unknown" for _, name in in_order)


def _value(given: Any) -> int:
    if (number := _whole(given)) is None:
        raise ValueError(f"the value {given!r} is no whole number")
    return number


def _without_regions(given: dict[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Returns a label for each value, and the regions. Where one label is a list of values, all are regions."""
    if not any(isinstance(item, list) and len(item) > 1 for item in given.values()):
        return given, ()
    values = {name: [*map(_value, item if isinstance(item, list) else [item])] for name, item in given.items()}
    own = {found[0]: name for name, found in values.items() if len(found) == 1}
    labels = {own.get(value, f"label_{value}"): value for found in values.values() for value in found}
    regions = {name: found for name, found in values.items() if found != [0] and _word(name).lower() != "ignore"}
    return labels, tuple(f"{name}={'+'.join(map(str, found))}" for name, found in regions.items())


def _labels(given: dict[str, Any]) -> tuple[dict[int, str], tuple[int, ...]]:
    """Takes the Decathlon's value-to-name, or nnU-Net's name-to-value."""
    by_value = any(_whole(key) is not None and isinstance(name, str) for key, name in given.items())
    names: dict[int, str] = {}
    for key, item in given.items():
        value, name = (key, item) if by_value else (item[0] if isinstance(item, list) and item else item, key)
        if (number := _whole(value)) is None:
            raise ValueError(f"the label {name!r} has the value {value!r}, which is no whole number")
        if number in names:
            raise ValueError(f"the labels {names[number]!r} and {name!r} both have the value {number}")
        names[number] = "" if name is None else str(name)
    ignore = () if by_value else tuple(number for number, name in names.items() if _word(name).lower() == "ignore")
    labels = {number: names[number] for number in sorted(names) if number not in ignore}
    if not labels.keys() - {0}:
        raise ValueError('"labels" has no class but the background')
    return labels, ignore


def _cases(fields: dict[str, Any]) -> tuple[Listed, ...]:
    cases = []
    for name, case in _typed(fields.get("dataset", {}), dict, '"dataset"').items():
        cases.append(_case(_typed(case, dict, f"the case {name!r}"), None, name))
    for key, split in ALIASES.items():
        listed = fields.get(key) or []
        if split == "test":  # It is usually a list of images without labels, which are not cases.
            listed = listed if isinstance(listed, list) else []
            listed = [case for case in listed if isinstance(case, dict) and case.get("label")]
        for case in _typed(listed, list, f'"{key}"'):
            if split == "valid" and isinstance(case, str):
                cases.append(Listed((case.replace("\\", "/"),), "", split))
            else:
                cases.append(_case(_typed(case, dict, f'each case of "{key}"'), None if split == "train" else split))
    return tuple(cases)


def _case(fields: dict[str, Any], split: str | None, name: str = "") -> Listed:
    def path(given: Any, key: str) -> str:
        return _typed(given, str, f'a case\'s "{key}"').strip().replace("\\", "/")

    given = fields.get("image", fields.get("images"))
    images = tuple(path(image, "image") for image in (given if isinstance(given, list) and given else [given]))
    label = path(fields.get("label", "" if split else None), "label")
    return Listed(images, label, split, name, _whole(fields.get("fold")))
