"""Finds a folder's images and their masks, by the user's patterns or a known layout, and says what it found."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kireji.common.console import log
from kireji.common.errors import UserError, bullets, suggest
from kireji.data import files
from kireji.data.folders import nnunet, patterns, proposals, table
from kireji.data.folders.annotations import matching
from kireji.data.folders.annotations.drawing import Drawing
from kireji.data.folders.entries import Entry, Fold
from kireji.data.folders.patterns import Pairing, Pattern, folders_of
from kireji.data.folders.segmentation import label_maps, layouts
from kireji.data.folders.segmentation.layouts import ANY_IMAGE, LAYOUTS, Layout
from kireji.data.folders.segmentation.survey import survey
from kireji.data.folders.splitting import pictures_in
from kireji.data.formats.images import SUFFIXES, BadFile

EXPECTED = """Without patterns, it must be laid out in one of these ways:
  DIR/images/1.jpg       DIR/train/images/1.jpg      DIR/images/train/1.jpg
  DIR/masks/1.png        DIR/train/masks/1.png       DIR/masks/train/1.png
                         DIR/val/..., DIR/test/...   DIR/images/val/...
or as Pascal VOC, CVAT, Roboflow, Cityscapes, ADE20K, nnU-Net, COCO, LabelMe or a CSV of run lengths has it."""
_FURTHER_MASK = re.compile(r"_mask[ _-]?\d+$", re.IGNORECASE)
_VOLUMES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".mgz", ".dcm")


@dataclass(frozen=True)
class Found:
    root: Path
    names: Sequence[str]
    """Every picture below `root`, whether or not it is used."""
    layout: Layout
    pairing: Pairing
    annotations: matching.Annotations
    drawings: dict[str, Drawing]
    """By the image's name. It is empty where the masks are files."""

    @property
    def channel_files(self) -> tuple[str, ...]:
        """The values of {channel}, if there are several."""
        return self.pairing.channels if len(self.pairing.channels) > 1 else ()

    @property
    def has_run_lengths(self) -> bool:
        return self.layout.masks.lower().endswith(table.TEXT)

    def label_maps(self) -> list[label_maps.LabelMap]:
        if self.layout.label_map:
            return [self.layout.label_map]
        if self._is_nnunet:
            return label_maps.of_nnunet(self.root)
        is_pascal = self.layout.name == "voc" and re.fullmatch(r"VOC20\d\d", self.root.resolve().name)
        return label_maps.in_files(self.root) or (list(label_maps.PASCAL_VOC) if is_pascal else [])

    def folds(self) -> list[Fold]:
        return nnunet.folds(self.root) if self._is_nnunet else []

    @property
    def _is_nnunet(self) -> bool:
        return self.layout.name != "plain" and bool(files.child(self.root, "labelstr"))


def check_layout(name: str | None) -> None:
    known = {layout.name for layout in LAYOUTS if layout.name}
    if name and name not in known:
        raise UserError(f"--data.layout: there is no layout {name!r}. {suggest(name, known)}")


def find(root: Path, images: str | None, masks: str | None, layout: str | None, encoding: str) -> Found:
    """The first layout that pairs any files, in `root` or in the one folder that wraps everything in it."""
    names = ["/".join(path.parts[len(root.parts) :]) for path in pictures_in(root)]
    damaged = []
    attempts = itertools.product(_unwrapped(root, names), _candidates(images, masks, layout))
    # Layouts that take images from anywhere fit a wrapper too, but would miss the split folders in it. They go last.
    for (place, below), candidate in sorted(attempts, key=lambda attempt: attempt[1].images == ANY_IMAGE):
        found = _attempt(place, below, candidate, encoding)
        if found.pairing.entries:
            return found
        damaged += found.pairing.problems
    raise _refusal(root, names, images, masks, layout, list(dict.fromkeys(damaged)))


def entries_of(found: Found, missing_is_empty: bool) -> tuple[list[Entry], list[str]]:
    """The examples in a fixed order, and a line for each image that cannot be one."""
    entries, unmasked = found.pairing.entries, found.pairing.unmasked
    unscored = [entry.image for entry in unmasked if entry.split == "test"]
    if unscored and not any(entry.split == "test" for entry in entries):
        log.info("%s has no masks, so it is not scored. `predict` can label it.", folders_of(found.root, unscored))
        unmasked = [entry for entry in unmasked if entry.split != "test"]

    problems = list(found.pairing.problems)
    if found.layout.name == "side_by_side":
        further = {entry.image for entry in unmasked if _FURTHER_MASK.search(entry.id)}
        problems += [f"{path}: it is a further mask of its image; merge them into one" for path in sorted(further)]
        unmasked = [entry for entry in unmasked if entry.image not in further]
    if missing_is_empty:
        log.info("Empty:      %d images have no mask, and count as all background", len(unmasked))
        entries = entries + unmasked
    elif unmasked and found.annotations.exhaustive:
        message = "%d images are left out because no annotation file lists them, such as %s. %s"
        log.warning(message, len(unmasked), unmasked[0].image, "--data.missing_is_empty=true makes them background.")
    else:
        problems += [f"{entry.image}: it has no mask" for entry in unmasked]
    return sorted(entries, key=lambda entry: (entry.key, entry.name)), problems


def report(found: Found, entries: Sequence[Entry]) -> None:
    """Says which folders became images and masks, and which did not."""
    root, layout = found.root, found.layout
    images = [file for entry in entries for file in entry.files]
    masks = {entry.mask for entry in entries if entry.mask}
    few_files = found.drawings and len(masks) <= 4
    where = ", ".join(sorted(str(mask.relative_to(root)) for mask in masks)) if few_files else folders_of(root, masks)
    chosen = f" (the {layout.name} layout); --data.images and --data.masks choose others" if layout.name else ""
    log.info("Files:      images from %s and masks from %s%s", folders_of(root, images), where, chosen)
    if found.channel_files:
        log.info("Channels:   a file each for %s", ", ".join(found.channel_files))
    if not found.drawings:
        found.pairing.warn()

    unmasked = [file for entry in found.pairing.unmasked for file in entry.files]
    accounted_for = {*images, *masks, *unmasked, *found.pairing.unused}
    others = [name for name in found.names if root / name not in accounted_for]
    if others:
        log.info("Not used:   %d pictures in %s", len(others), folders_of(root, (root / name for name in others)))
    if others and layout.name in ("plain", "side_by_side"):
        _warn_of_rivals(found, [entry.name for entry in entries], others, where)


def _warn_of_rivals(found: Found, images: list[str], others: list[str], taken: str) -> None:
    """Names the unused folders that pair with the images as well as the masks do, and that hold masks too."""
    for image_pattern, mask_pattern in proposals.propose(images + others, SUFFIXES):
        rivals = [found.root / name for name in Pattern(mask_pattern, SUFFIXES).matches(others)]
        same_images = len(Pattern(image_pattern, SUFFIXES).matches(images)) >= len(images) / 4
        if same_images and rivals and any(map(_could_be_a_mask, rivals[:3])):
            log.warning(
                "CHECK THE MASKS. They are taken from %s, but %s could be the masks too. To use those, add:\n"
                "  --data.images='%s' --data.masks='%s'",
                *(taken, folders_of(found.root, rivals), image_pattern, mask_pattern),
            )


def _could_be_a_mask(path: Path) -> bool:
    """Whether a few values fill most of it."""
    try:
        held = survey(path)
    except BadFile:
        return False
    return sum(sorted(held.counts)[-32:]) > 0.8 * held.shape[0] * held.shape[1]


def _unwrapped(root: Path, names: list[str]) -> Iterator[tuple[Path, list[str]]]:
    """`root`, and then each folder that holds all its pictures, as `VOCdevkit/VOC2012` does."""
    yield root, names
    while len(tops := {name.partition("/")[0] for name in names}) == 1 and "/" in names[0]:
        root, names = root / tops.pop(), [name.partition("/")[2] for name in names]
        yield root, names


def _candidates(images: str | None, masks: str | None, name: str | None) -> list[Layout]:
    if not (images or masks):
        return [layout for layout in LAYOUTS if name in (None, layout.name)]
    if masks and matching.is_annotation(masks):
        return [Layout(None, images or ANY_IMAGE, masks)]
    # One pattern alone takes the other from a known layout.
    others = [layout for layout in LAYOUTS if images or layout.images != ANY_IMAGE]
    return list(dict.fromkeys(Layout(None, images or other.images, masks or other.masks) for other in others))


def _attempt(root: Path, names: list[str], layout: Layout, encoding: str) -> Found:
    if not matching.is_annotation(layout.masks):
        return Found(root, names, layout, layouts.pair(root, names, layout), matching.Annotations(), {})
    is_users = all(layout.masks != known.masks for known in LAYOUTS)
    annotations = matching.read(root, layout.masks, encoding, strict=is_users)
    pictures = patterns.pair(root, names, Pattern(layout.images, SUFFIXES), None)
    pairing, drawings = matching.pair(root, pictures.unmasked, annotations)
    pairing = replace(pairing, problems=pairing.problems + pictures.problems, channels=pictures.channels)
    return Found(root, names, layout, pairing, annotations, drawings)


def _refusal(
    root: Path, names: list[str], images: str | None, masks: str | None, layout: str | None, damaged: list[str]
) -> UserError:
    advice = proposals.advice(names, SUFFIXES, channels=True)
    if damaged:
        return UserError(f"--data.dir: {root} has no images with masks that can be used:{bullets(damaged)}\n{advice}")
    if images or masks:
        listed = names + patterns.names_below(root, matching.SUFFIXES)
        fits = [
            f"--data.{key}='{text}' fits {sum(map(matching.fitting(text, SUFFIXES), listed))} files"
            for key, text in (("images", images), ("masks", masks))
            if text
        ]
        return UserError(f"In {root}, {' and '.join(fits)}, and no image pairs with a mask. {advice}")
    if layout:
        return UserError(f"{root} is not in the {layout} layout. --data.layout=none looks for any other. {advice}")
    if volume := next(files.walk(root, _VOLUMES), None):
        return UserError(f"--data.dir: {root} holds volumes, such as {volume}. Use --experiment=unetr_msd for them.")
    holds = ", ".join(path.name for path in files.visible(root)[:6]) or "nothing"
    return UserError(f"--data.dir: {root} has no images with masks. It holds: {holds}. {EXPECTED}\n{advice}")
