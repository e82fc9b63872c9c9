"""Notices data that is not one class an image, and points to the experiment that is for it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.folders.labels.tables import numbers, spelling
from kireji.data.folders.splitting import split_folders
from kireji.data.formats import images

REGRESSION = "To predict a number, use --experiment=vit_regression."
MULTI_LABEL = "For several labels an image, use --experiment=vit_multilabel."
_IMAGE_FOLDER = re.compile(r"image|img")
_MASK_FOLDER = re.compile(r"mask|segment|annot|label|ground.?truth|manual|trimap|^(gt|seg|ann)(s?$|[\W_]|fine|coarse)")
_MASK_FILE = re.compile(r"(.+?)[-_ .](?:mask|seg|segmentation|label|gt)(?:[-_]?\d+)?")
_FEW_CLASSES = 10


def without_masks(root: Path, pictures: list[Path]) -> list[Path]:
    """Leaves out masks inside class folders, and refuses a folder whose classes would be images and masks."""
    folders = _mask_folders(root, pictures)
    class_level = {root, *split_folders(root)}
    for masks, beside in folders.items():
        if masks.parent in class_level:
            raise UserError(
                f"{masks.parent} has {beside.name}/ and {masks.name}/, which look like images and their masks. "
                "To segment, use --experiment=unetr_folder. If they are classes, add --data.keep_masks=true."
            )
    stems = {path: files.folded(files.stem(path, images.SUFFIXES)) for path in pictures}
    present = {(path.parent, stem) for path, stem in stems.items()}

    def is_mask(path: Path) -> bool:
        named = _MASK_FILE.fullmatch(stems[path])
        return path.parent in folders or (named is not None and (path.parent, named[1]) in present)

    if found := [path for path in pictures if is_mask(path)]:
        log.warning(
            "Leaving out %d files that look like the masks of other images, such as %s. "
            "To segment, use --experiment=unetr_folder. To keep them, add --data.keep_masks=true.",
            len(found),
            found[0].relative_to(root),
        )
    return [path for path in pictures if not is_mask(path)]


def _mask_folders(root: Path, pictures: list[Path]) -> dict[Path, Path]:
    """Each folder that is named for masks, with a neighbour that is named for images."""
    parents = {path.parent for path in pictures}
    folders = sorted({folder for parent in parents for folder in (parent, *parent.parents) if root in folder.parents})
    for_masks = [folder for folder in folders if _MASK_FOLDER.search(folder.name.lower())]
    others = set(folders) - set(for_masks)
    for_images = {folder.parent: folder for folder in sorted(others) if _IMAGE_FOLDER.search(folder.name.lower())}
    return {folder: for_images[folder.parent] for folder in for_masks if folder.parent in for_images}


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
    """A label such as `2?` or `(1)`."""
    others = [label for label in labels if not re.fullmatch(r"[+-]?\d*[.,]?\d+", label)]
    odd = (label for label in others if re.search(r"\d|^-?inf", label))
    return next(odd, None) if len(others) < len(labels) / 2 else None


def _a_list_among(labels: Sequence[str]) -> str | None:
    """A label whose parts are labels too, or come again in another order. `crack, deep` is neither."""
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
