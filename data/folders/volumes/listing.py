"""Finds a folder's cases: by the user's patterns, by the lists in dataset.json, or by a known layout."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.folders import nnunet, proposals
from kireji.data.folders.entries import Entry, Fold, split_by_folder
from kireji.data.folders.lists import Index
from kireji.data.folders.patterns import Pairing, Pattern, pair
from kireji.data.folders.volumes import channels
from kireji.data.formats import images as pictures
from kireji.data.formats import volumes

LAYOUT = """It must be laid out in one of these ways:
  DIR/dataset.json               DIR/dataset.json                    DIR/images/a.nii.gz
  DIR/imagesTr/a.nii.gz          DIR/imagesTr/a_0000.nii.gz          DIR/masks/a.nii.gz
  DIR/labelsTr/a.nii.gz          DIR/labelsTr/a.nii.gz               (or below train/, val/ and test/)"""
_IMAGES = ("images", "image", "imgs", "img", "volumes", "scans")
_MASKS = ("masks", "mask", "labels", "label", "annotations", "segmentations")
_MASK_ENDINGS = ("", "_mask", "_seg", "_label", "_gt", "_segmentation")
_PLACES = ("{split}/%s/**/{id}", "%s/{split}/**/{id}", "%s{split}/{id}", "%s/**/{id}")
_NNUNET = ("images{split}/{id}_{channel}", "labels{split}/{id}")
_SLICES = re.compile(r"/\*\.(dcm|dicom|ima)$", re.IGNORECASE)


@dataclass
class Listing:
    entries: list[Entry]
    """An entry without a mask has no label file."""
    origin: str
    """What chose the files, in words."""
    problems: list[str] = field(default_factory=list)
    channel_names: tuple[str, ...] = ()
    channel_patterns: tuple[str, ...] = ()
    folds: list[Fold] = field(default_factory=list)


def from_lists(root: Path, description: nnunet.Description, given_splits: bool) -> Listing:
    """The cases that dataset.json lists. Without `given_splits`, only those under `training`."""
    cases: dict[tuple[Path, ...], nnunet.Listed] = {}
    for case in description.cases:
        paths = _channels_of([root / image for image in case.images], len(description.channels))
        if case.label and not paths[0].name.startswith(".") and (given_splits or not case.split):
            key = (*paths, root / case.label)
            if key in cases and cases[key].split != case.split:
                log.warning("dataset.json lists %s in two splits. It is used only as %s.", paths[0], case.split)
            cases[key] = case

    listing, ordered = Listing([], "as dataset.json lists them"), sorted(cases)
    for key in ordered:
        case, image = cases[key], key[0]
        name = (image.relative_to(root) if image.is_relative_to(root) else image).as_posix()
        stem = case.id or files.stem(Path(case.images[0]), volumes.SUFFIXES)
        listing.entries.append(Entry(image, name, case.split, mask=key[-1], channels=key[:-1], id=stem))
    if listing.entries and len(listing.entries[0].files) > 1:
        listing.channel_patterns = channels.patterns_like(listing.entries[0].files)
    if given_splits:
        _name_uniquely(listing)
        _hold_out(listing, [case.images[0] for case in description.cases if not case.label])
        numbered = zip(listing.entries, ordered, strict=True)
        if not any(entry.split == "valid" for entry in listing.entries):
            listing.folds = _folds({entry.id: cases[key].fold for entry, key in numbered if not entry.split})
    return listing


def _hold_out(listing: Listing, names: Sequence[str]) -> None:
    """Moves the cases that a validation list only names."""
    index = Index(listing.entries, volumes.SUFFIXES)
    for name in names:
        if len(places := index.find(name)) == 1:
            listing.entries[places[0]] = replace(listing.entries[places[0]], split="valid")
        else:
            listing.problems.append(f"{name}: dataset.json lists it for validation, but with no label")


def from_patterns(root: Path, images: str | None, masks: str | None, has_channels: bool) -> Listing:
    """The cases that the patterns match. A pattern that is None comes from the known layout that pairs the most."""
    depth = len(root.parts)
    names = ["/".join(path.parts[depth:]) for path in volumes.walk(root)]
    rows = dict.fromkeys((images or row[0], masks or row[1]) for row in _layouts(names, has_channels))
    tried = {row: pair(root, names, *map(_pattern, row)) for row in ([(images, masks)] if images and masks else rows)}
    best = max(tried, key=lambda row: (len(tried[row].entries), len(tried[row].problems)), default=None)
    if best is None or not (tried[best].entries or tried[best].problems):
        raise _nothing_pairs(root, names, images, masks)

    pairing = tried[best]
    if not images:  # `images/**/` takes in `images/train/` and `images/val/` where other folders lie beside them.
        pairing.entries, pairing.unmasked = _in_splits(pairing.entries), _in_splits(pairing.unmasked)
    pairing.warn()
    if not masks:
        _warn_of_other_masks(root, names, pairing)
    origin = f"by --data.images='{best[0]}' --data.masks='{best[1]}'"
    entries = sorted(pairing.entries + _lacking_masks(pairing), key=lambda entry: entry.image)
    by_channel = channels.patterns_from(_pattern(best[0]).text, pairing.channels)
    listing = Listing(entries, origin, pairing.problems, pairing.channels, by_channel)
    _name_uniquely(listing)
    return listing


def _in_splits(entries: Sequence[Entry]) -> list[Entry]:
    return [replace(entry, split=entry.split or split_by_folder(entry.name)) for entry in entries]


def _pattern(text: str) -> Pattern:
    """A DICOM series is listed as its folder, so a pattern for its slices means that folder."""
    return Pattern(_SLICES.sub("", text), volumes.SUFFIXES)


def _layouts(names: Sequence[str], has_channels: bool) -> Iterator[tuple[str, str]]:
    """The known layouts whose folders are there, as patterns."""
    if has_channels or any(re.search(r"_0000\.[^/]*$", name) for name in names):
        yield _NNUNET
    folders = {files.folded(folder) for name in names for folder in name.split("/")[:-1][:2]}
    folders |= {folder.removesuffix("tr") for folder in folders}
    image_folders, mask_folders = ([name for name in known if name in folders] for known in (_IMAGES, _MASKS))
    # With one pattern given, the other's folder may have any name.
    for place, image, mask in itertools.product(_PLACES, image_folders or _IMAGES[:1], mask_folders or _MASKS[:1]):
        for ending in _MASK_ENDINGS:
            yield place % image, place % mask + ending


def _lacking_masks(pairing: Pairing) -> list[Entry]:
    """The images without a mask, other than a test split that has no masks at all."""
    if any(entry.split == "test" for entry in pairing.entries):
        return pairing.unmasked
    if unlabelled := [entry for entry in pairing.unmasked if entry.split == "test"]:
        log.info("%s has no masks, so it is not scored. `predict` can label it.", unlabelled[0].image.parent)
    return [entry for entry in pairing.unmasked if entry.split != "test"]


def _warn_of_other_masks(root: Path, names: Sequence[str], pairing: Pairing) -> None:
    images, masks = ({getattr(entry, side) for entry in pairing.entries} for side in ("image", "mask"))
    for proposal in proposals.propose(names, volumes.SUFFIXES):
        others = pair(root, names, *map(_pattern, proposal)).entries
        if any(entry.image in images and entry.mask not in masks | images for entry in others[:1]):
            log.warning(
                "Other files could be the masks too. To use those: --data.images='%s' --data.masks='%s'", *proposal
            )


def _nothing_pairs(root: Path, names: Sequence[str], images: str | None, masks: str | None) -> UserError:
    held = ", ".join(path.name for path in files.visible(root)[:6]) or "nothing"
    if not names and next(files.walk(root, pictures.SUFFIXES), None):
        return UserError(f"--data.dir: {root} holds 2-D images, not volumes. They are for --experiment=unetr_folder.")
    if not names:
        formats = ", ".join(volumes.SUFFIXES)
        return UserError(f"--data.dir: {root} has no volumes ({formats}). It holds: {held}. {LAYOUT}")
    advice = proposals.advice(names, volumes.SUFFIXES, channels=True)
    given = {key: text for key, text in (("images", images), ("masks", masks)) if text}
    if not given:
        return UserError(f"--data.dir: no known layout pairs the volumes in {root}, which holds: {held}. {advice}")
    counts = " and ".join(f"--data.{key} matches {len(_pattern(t).matches(names))}" for key, t in given.items())
    return UserError(f"Of the {len(names)} volumes in {root}, {counts}, and none pair up. {advice}")


def _channels_of(paths: list[Path], count: int) -> tuple[Path, ...]:
    """The first nnU-Net lists `a.nii.gz` for the files `a_0000.nii.gz`, `a_0001.nii.gz` and so on."""
    stem = files.stem(paths[0], volumes.SUFFIXES)
    numbered = [paths[0].parent / f"{stem}_{n:04d}{paths[0].name[len(stem) :]}" for n in range(max(count, 1))]
    return tuple(numbered if not os.path.exists(paths[0]) and os.path.exists(numbered[0]) else paths)


def _name_uniquely(listing: Listing) -> None:
    """Where several cases share an id, as in `case_1/image.nii` and `case_2/image.nii`, their paths take its place."""
    counts = Counter(entry.id for entry in listing.entries)
    listing.entries = [
        replace(entry, id=files.without_suffix(entry.name, volumes.SUFFIXES)) if counts[entry.id] > 1 else entry
        for entry in listing.entries
    ]


def _folds(numbers: dict[str, int | None]) -> list[Fold]:
    """From each case's own `fold`. A case without one is always trained on."""
    folds = sorted({number for number in numbers.values() if number is not None and number >= 0})
    held = [frozenset(name for name in numbers if numbers[name] == fold) for fold in folds]
    return [Fold(frozenset(numbers) - valid, valid) for valid in held if len(valid) < len(numbers)]
