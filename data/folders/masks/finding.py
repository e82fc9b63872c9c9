"""Finds a folder's examples and their masks, by the user's patterns or a known layout, and says what it found."""

import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kireji.common.config import Count, setting
from kireji.common.console import log
from kireji.common.errors import UserError, bullets
from kireji.data import files
from kireji.data.folders import nnunet, patterns, proposals, table
from kireji.data.folders.annotations import matching, yolo
from kireji.data.folders.annotations.drawing import Drawing
from kireji.data.folders.folder import Folder
from kireji.data.folders.masks import label_maps, layouts, stats
from kireji.data.folders.masks.layouts import ANY_IMAGE, LAYOUTS, Layout
from kireji.data.folders.naming import FileEntry
from kireji.data.folders.patterns import Pairing, Pattern, folders_of
from kireji.data.folders.readers import channels
from kireji.data.formats import unread
from kireji.data.formats.images import BadFile

EXPECTED = """Without patterns, it must be laid out in one of these ways, with images or with volumes:
  DIR/images/1.jpg       DIR/train/images/1.jpg      DIR/images/train/1.jpg     DIR/imagesTr/a.nii.gz
  DIR/masks/1.png        DIR/train/masks/1.png       DIR/masks/train/1.png      DIR/labelsTr/a.nii.gz
                         DIR/val/..., DIR/test/...   DIR/images/val/...         DIR/dataset.json
or as Pascal VOC, CVAT, Roboflow, Cityscapes, ADE20K, nnU-Net, TotalSegmentator, DICOM SEG or RTSTRUCT, COCO, LabelMe,
Label Studio, YOLO or a CSV of run lengths has it.
A folder for each class is for --experiment=vit_auto."""
_SLICES = re.compile(r"/\*\.(dcm|dicom|ima)$", re.IGNORECASE)
"""A DICOM series is listed as its folder, so a pattern for its slices means that folder."""


@dataclass(frozen=True)
class MaskKeys(Folder, abstract=True):
    """The keys that say where a folder's masks are, and what their values mean."""

    size: tuple[Count, ...] = (256, 256)
    layout: str | None = setting(None, role="cosmetic")
    """The known layout to read where there are no patterns, such as voc. By default the first that fits."""
    images: str | None = None
    """A path pattern below `dir`, such as {split}/images/{id}_*.tif. By default that of a known layout."""
    masks: str | None = None
    """The masks' pattern. {id} pairs the files, {group} names the patient, and {class} a file's class."""
    given_splits: bool = True
    """Follow the splits in dataset.json and splits_final.json. If not, carve by name."""
    mask_values: tuple[str, ...] = ()
    """Each class's number, #rrggbb colour or shape label; by default inferred. If 255 is not one, it is ignored."""
    ignore_values: tuple[str, ...] = ()
    """Mask values that count for neither loss nor score: numbers, colours, or the names that the dataset gives them."""
    nonzero_is_foreground: bool = False
    """Make one class of every value but 0, as for instance ids."""
    masks_as_shown: bool = False
    """Apply ImageJ's inverting table to masks. By default their stored values count."""
    score_no_data: bool = False
    """Count the pixels at which an image has no data for loss and score, as black ones."""
    missing_is_empty: bool = False
    """Take an example that has no mask as all background."""

    def __post_init__(self) -> None:
        super().__post_init__()
        layouts.check_name(self.layout)
        for key, text in (("images", self.images), ("masks", self.masks)):
            try:
                Pattern(text if text and not matching.is_annotation(text) else "{id}")
            except UserError as error:
                raise UserError(f"--data.{key}: {error}") from None
        if self.nonzero_is_foreground and self.mask_values:
            raise UserError("Give --data.mask_values or --data.nonzero_is_foreground, not both.")
        if len(set(self.mask_values)) < len(self.mask_values):
            raise UserError("--data.mask_values names a value twice.")


@dataclass(frozen=True)
class FoundLayout:
    """A layout, and the files that it pairs."""

    root: Path
    names: Sequence[str]
    """Every file below `root` that the reader takes, whether or not it is used."""
    layout: Layout
    pairing: Pairing
    description: nnunet.Description | None
    channel_patterns: tuple[str, ...] = ()
    annotations: matching.Annotations = field(default_factory=matching.Annotations)
    drawings: dict[str, Drawing] = field(default_factory=dict)
    """By the image's name. It is empty where the masks are files."""

    @property
    def has_run_lengths(self) -> bool:
        return self.layout.masks.lower().endswith(table.TEXT)

    @property
    def channel_names(self) -> tuple[str, ...]:
        """The names of the channels, in the order in which their files are stacked."""
        described, in_names = self.description.channels if self.description else (), self.pairing.channels
        is_reordered = sorted(map(files.folded, described)) == sorted(map(files.folded, in_names))
        return in_names if is_reordered or not described else described

    def label_maps(self, is_settled: bool) -> list[label_maps.LabelMap]:
        """Returns the ways to read the dataset's own list of classes. Settled classes need only what it ignores."""
        if self.description:
            labels, ignored = self.description.labels.items(), self.description.ignore
            return [label_maps.listed(self.root / "dataset.json", labels, ignored)]
        if is_settled or self.layout.label_map:
            return [self.layout.label_map] if self.layout.label_map and not is_settled else []
        is_pascal = self.layout.name == "voc" and re.fullmatch(r"VOC20\d\d", self.root.resolve().name)
        return label_maps.in_files(self.root) or (list(label_maps.PASCAL_VOC) if is_pascal else [])

    def folds(self) -> list[nnunet.Fold]:
        return nnunet.folds(self.root) or self.pairing.folds


def find(root: Path, source: MaskKeys) -> FoundLayout:
    """Returns the first layout that pairs any files, in `root` or in the one folder that wraps everything in it."""
    names, damaged = ["/".join(path.parts[len(root.parts) :]) for path in source.list_files(root)], []
    images, masks = (text and _SLICES.sub("", text) for text in (source.images, source.masks))
    attempts = itertools.product(_unwrapped(root, names), _candidates(images, masks, source.layout))
    # Layouts that take images from anywhere fit a wrapper too, but would miss the split folders in it. They go last.
    for (place, below), layout in sorted(attempts, key=lambda attempt: attempt[1].images == ANY_IMAGE):
        found = _attempt(place, below, layout, source)
        if found.pairing.entries:
            return found
        damaged += found.pairing.problems
    raise _refusal(root, names, images, masks, list(dict.fromkeys(damaged)), source)


def entries_of(found: FoundLayout, missing_is_empty: bool) -> tuple[list[FileEntry], list[str]]:
    """Returns the examples, and a line for each file that cannot be one."""
    entries, unmasked = found.pairing.entries, found.pairing.unmasked
    unscored = [entry.image for entry in unmasked if entry.split == "test"]
    if unscored and not any(entry.split == "test" for entry in entries):
        log.info("%s has no masks, so it is not scored. `predict` can label it.", folders_of(found.root, unscored))
        unmasked = [entry for entry in unmasked if entry.split != "test"]

    problems = list(found.pairing.problems)
    if missing_is_empty:
        log.info("Empty:      %d examples have no mask, and count as all background", len(unmasked))
        entries = entries + unmasked
    elif unmasked and found.annotations.exhaustive:
        message = "%d images are left out because no annotation file lists them, such as %s. %s"
        log.warning(message, len(unmasked), unmasked[0].image, "--data.missing_is_empty=true makes them background.")
    else:
        problems += [f"{entry.image}: it has no mask" for entry in unmasked]
    claimed = found.description and found.description.count
    training = [entry for entry in entries if entry.split in (None, "train")]
    if claimed and claimed not in (len(entries), len(training)) and not problems:
        log.warning("dataset.json says that there are %d training cases, but there are %d.", claimed, len(training))
    return entries, problems


def report(found: FoundLayout, entries: Sequence[FileEntry], source: MaskKeys) -> None:
    """Says which folders became images and masks. Unless a key names the layout, refuses a second reading."""
    root, layout = found.root, found.layout
    images = [file for entry in entries for file in entry.files]
    masks = {mask for entry in entries for mask in entry.mask_files}
    few_files = found.drawings and len(masks) <= 4
    where = ", ".join(sorted(str(mask.relative_to(root)) for mask in masks)) if few_files else folders_of(root, masks)
    chosen = f" (the {layout.name} layout); --data.images and --data.masks choose others" if layout.name else ""
    log.info("Files:      images from %s and masks from %s%s", folders_of(root, images), where, chosen)
    if len(found.pairing.channels) > 1:
        log.info("Channels:   a file each for %s", ", ".join(found.pairing.channels))
    if not found.drawings:
        found.pairing.warn()

    unmasked = [file for entry in found.pairing.unmasked for file in entry.files]
    accounted_for = {*images, *masks, *unmasked, *found.pairing.unused}
    if others := [name for name in found.names if root / name not in accounted_for]:
        log.info("Not used:   %d files in %s", len(others), folders_of(root, (root / name for name in others)))
    if others and layout.name in ("plain", "side_by_side") and not source.layout:
        _refuse_rivals(found, [entry.name for entry in entries], others, where, source)


def _refuse_rivals(found: FoundLayout, images: list[str], others: list[str], taken: str, source: MaskKeys) -> None:
    """Refuses unused files that pair with the images as well as the masks do, and that hold masks too."""
    readings, suffixes = [], source.suffixes
    for image_pattern, mask_pattern in proposals.propose(images + others, suffixes):
        rivals = [found.root / name for name in Pattern(mask_pattern, suffixes).matches(others)]
        same_images = len(Pattern(image_pattern, suffixes).matches(images)) >= len(images) / 4
        if same_images and any(_could_be_a_mask(path, source) for path in rivals[:3]):
            flags = f"--data.images={shlex.quote(image_pattern)} --data.masks={shlex.quote(mask_pattern)}"
            readings.append(f"for {folders_of(found.root, rivals)}: {flags}")
    if readings:
        lines = bullets([*readings, f"for {taken}: --data.layout={found.layout.name}"])
        source.doubt("masks", f"Several folders could be the masks. Look at them, and add the flags{lines}")


def _could_be_a_mask(path: Path, source: MaskKeys) -> bool:
    """Tells whether a few values fill most of a file that `predict` did not write."""
    try:
        held = stats.measure(source.file_reader.open(path))
    except BadFile:
        return False
    return sum(sorted(held.counts)[-32:]) > 0.8 * held.size and not source.is_prediction(path)


def _unwrapped(root: Path, names: list[str]) -> Iterator[tuple[Path, list[str]]]:
    """Yields `root`, and then each folder that holds all its files, as `VOCdevkit/VOC2012` does."""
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
    others = [layout for layout in LAYOUTS if layout.images and (images or layout.images != ANY_IMAGE)]
    others = [layout for layout in others if layout.name not in ("dicom", "file_per_class")]
    spellings = itertools.product(layouts.IMAGE_FOLDERS, layouts.MASK_FOLDERS)
    others += [Layout(None, f"{first}/**/{{id}}.*", f"{second}/**/{{id}}.*") for first, second in spellings]
    return list(dict.fromkeys(Layout(None, images or other.images, masks or other.masks) for other in others))


def _attempt(root: Path, names: list[str], layout: Layout, source: MaskKeys) -> FoundLayout:
    description, suffixes = nnunet.describe(root), source.suffixes
    if not layout.images:
        pairing = layouts.from_lists(root, description, suffixes, source.given_splits)
        several = pairing.entries[0].channels if pairing.entries else ()
        return FoundLayout(root, names, layout, pairing, description, channels.patterns_like(several, suffixes))
    if not matching.is_annotation(layout.masks):
        found = FoundLayout(root, names, layout, layouts.pair(root, names, layout, suffixes), description)
    else:
        is_users = all(layout.masks != known.masks for known in LAYOUTS)
        pictures = patterns.pair(root, names, Pattern(layout.images, suffixes), None)
        if layout.masks.lower().endswith(yolo.SUFFIX):
            pairing, annotations, drawings = yolo.pair(root, pictures.unmasked, matching.files_of(root, layout.masks))
        else:
            annotations = matching.read(root, layout.masks, source.encoding, strict=is_users)
            pairing, drawings = matching.pair(root, pictures.unmasked, annotations, suffixes)
        pairing = replace(pairing, problems=pairing.problems + pictures.problems, channels=pictures.channels)
        found = FoundLayout(root, names, layout, pairing, None, (), annotations, drawings)
    return replace(found, channel_patterns=channels.patterns_from(layout.images, found.pairing.channels, suffixes))


def _refusal(
    root: Path, names: list[str], images: str | None, masks: str | None, damaged: list[str], source: MaskKeys
) -> UserError:
    reader, layout = source.file_reader, source.layout
    advice, nouns = proposals.advice(names, reader.suffixes, channels=True), f"{reader.noun}s"
    holds = ", ".join(path.name for path in files.visible(root)[:6]) or "nothing"
    if not names:
        other = "--data.reader=none, or --experiment=unetr_auto, takes the reader that fits the files."
        return UserError(f"--data.dir: {root} has no {nouns}. It holds: {holds}. {other} {EXPECTED}")
    if damaged:
        return UserError(f"--data.dir: {root} has no {nouns} with masks that can be used:{bullets(damaged)}\n{advice}")
    if (others := source.unread_in(root)).total() >= len(names) / 2:
        return UserError(f"The masks in {root} seem to be {unread.spelled(others)}, which is not read. {unread.REMEDY}")
    if images or masks:
        listed = names + patterns.names_below(root, matching.SUFFIXES)
        fits = [
            f"--data.{key}='{text}' fits {sum(map(matching.fitting(text, reader.suffixes), listed))} files"
            for key, text in (("images", images), ("masks", masks))
            if text
        ]
        return UserError(f"In {root}, {' and '.join(fits)}, and no {reader.noun} pairs with a mask. {advice}")
    if layout:
        return UserError(f"{root} is not in the {layout} layout. --data.layout=none looks for any other. {advice}")
    return UserError(f"--data.dir: {root} has no {nouns} with masks. It holds: {holds}. {EXPECTED}\n{advice}")
