"""The layouts that are found without a flag, as patterns. The first that pairs any files is used."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kireji.data import files
from kireji.data.folders import patterns
from kireji.data.folders.annotations.matching import split_in
from kireji.data.folders.entries import ALIASES, Entry, split_by_folder
from kireji.data.folders.lists import Index
from kireji.data.folders.patterns import Pairing, Pattern
from kireji.data.folders.segmentation.label_maps import CITYSCAPES_IDS, CITYSCAPES_TRAIN_IDS, LabelMap
from kireji.data.folders.splitting import split_folders
from kireji.data.formats.images import SUFFIXES


@dataclass(frozen=True)
class Layout:
    name: str | None
    """None for the user's own patterns."""
    images: str
    masks: str
    """Mask files, or annotation files that say which images they are of."""
    label_map: LabelMap | None = None


ANY_IMAGE = "**/{id}.*"
NNUNET_IMAGES = "images{split}/{id}_{channel}.*"
_STREETS = "leftImg8bit/{split}/**/{id}_leftImg8bit.*"
_FINE = "gtFine/{split}/**/{id}_gtFine_"
LAYOUTS = (
    Layout("plain", "images/**/{id}.*", "masks/**/{id}.*"),  # ADE20K too.
    Layout("plain", "{split}/images/**/{id}.*", "{split}/masks/**/{id}.*"),
    Layout("voc", "JPEGImages/**/{id}.*", "SegmentationClass/**/{id}.*"),  # CVAT too.
    Layout("cityscapes", _STREETS, _FINE + "labelTrainIds.*", CITYSCAPES_TRAIN_IDS),
    Layout("cityscapes", _STREETS, _FINE + "labelIds.*", CITYSCAPES_IDS),
    # Each of its two archives unpacked into a folder of its own.
    Layout("cityscapes", f"*/{_STREETS}", f"*/{_FINE}labelTrainIds.*", CITYSCAPES_TRAIN_IDS),
    Layout("cityscapes", f"*/{_STREETS}", f"*/{_FINE}labelIds.*", CITYSCAPES_IDS),
    Layout("nnunet", NNUNET_IMAGES, "labels{split}/{id}.*"),
    Layout("nnunet", "images{split}/{id}.*", "labels{split}/{id}.*"),
    Layout("mmsegmentation", "img_dir/{split}/**/{id}.*", "ann_dir/{split}/**/{id}.*"),
    Layout("side_by_side", "{split}/**/{id}.*", "{split}/**/{id}_mask.*"),  # Roboflow.
    Layout("side_by_side", ANY_IMAGE, "**/{id}_mask.*"),
    Layout("json", ANY_IMAGE, "**/instances_*.json"),  # COCO, which keeps captions and keypoints beside these.
    Layout("json", ANY_IMAGE, "**/*.json"),  # COCO by any name, and LabelMe.
    Layout("run_lengths", ANY_IMAGE, "*.csv"),
)

# The other spellings of the plain layout's words, in order of preference.
_IMAGES = ("images", "image", "imgs", "img")
_MASKS = ("masks", "mask", "labels", "label", "annotations")
_ENDING = re.compile(r"[ ._-](masks?|seg|segmentation|labels?|gt|anno|annotation|trimap)$")


def pair(root: Path, names: Sequence[str], layout: Layout) -> Pairing:
    if layout.name == "plain":
        return _pair_plain(root, names, in_splits=layout.images.startswith("{split}"))
    pairing = patterns.pair(root, names, Pattern(layout.images, SUFFIXES), Pattern(layout.masks, SUFFIXES))
    lists = root / "ImageSets" / "Segmentation"
    if lists.is_dir() and pairing.entries and "{split}" not in layout.images:
        return _as_listed(pairing, lists)
    return pairing


def _pair_plain(root: Path, names: Sequence[str], in_splits: bool) -> Pairing:
    """The plain layout, in whichever spelling each split's folder has it."""
    pairing, incomplete = Pairing(), []
    for place in split_folders(root) if in_splits else [root]:
        pictures, masks = files.child(place, *_IMAGES), files.child(place, *_MASKS)
        if pictures:
            _add_folders(root, names, pictures, masks or place / _MASKS[0], pairing)
        elif masks or (in_splits and ALIASES[files.folded(place.name)] != "test"):
            incomplete.append(f"{place}: it does not have both images/ and masks/")
    if pairing.entries:  # Otherwise this is some other layout.
        pairing.problems += incomplete
    return pairing


def _add_folders(root: Path, names: Sequence[str], pictures: Path, masks: Path, pairing: Pairing) -> None:
    """An image's mask is `a.png`, or failing that `a_mask.png`, or failing that `a.jpg.png`."""
    image_pattern, mask_pattern = (
        Pattern(f"{folder.relative_to(root).as_posix()}/**/{{id}}.*", SUFFIXES) for folder in (pictures, masks)
    )
    exact: dict[str, list[Path]] = defaultdict(list)
    ended: dict[str, list[Path]] = defaultdict(list)
    for name, fields in mask_pattern.matches(names).items():
        exact[_path_in(fields)].append(root / name)
        ended[_ENDING.sub("", _path_in(fields))].append(root / name)

    used = set()
    for name, fields in image_pattern.matches(names).items():
        entry = Entry(root / name, name, split_by_folder(name), id=fields["id"])
        stem = _path_in(fields)
        found = exact.get(stem) or ended.get(stem) or exact.get(stem + entry.image.suffix.lower(), [])
        used.update(found)
        if len(found) > 1:
            pairing.problems.append(f"{entry.image}: it has several masks: {', '.join(m.name for m in found)}")
        elif found:
            pairing.entries.append(replace(entry, mask=found[0]))
        else:
            pairing.unmasked.append(entry)
    pairing.unused += [mask for found in exact.values() for mask in found if mask not in used]


def _path_in(fields: patterns.Fields) -> str:
    """What `**/{id}` matched."""
    return files.folded("".join(fields.values()))


def _as_listed(pairing: Pairing, folder: Path) -> Pairing:
    """Only the images that Pascal VOC's lists name, each in the split that its list is named after."""
    everything: list[Entry] = [*pairing.entries, *pairing.unmasked]
    index = Index(everything, SUFFIXES)
    splits: dict[int, set[str | None]] = defaultdict(set)
    problems = list(pairing.problems)
    for path in files.walk(folder, (".txt",)):
        split = split_in(path.stem)
        for line in filter(str.strip, files.read_text(path).splitlines()):
            if len(places := index.find(line)) == 1:
                splits[places[0]].add(split)
            elif places or split != "test":  # VOC's test images are a download of their own.
                problems.append(f"{path}: {len(places) or 'no'} images are called {line.strip()}")
    if not splits:
        return replace(pairing, problems=problems)

    listed = []
    for place, named in splits.items():
        if len(named := named - {None}) > 1:
            problems.append(f"{everything[place].image}: the lists put it in {' and '.join(sorted(map(str, named)))}")
        listed.append(replace(everything[place], split=named.pop() if named else None))
    entries, unmasked = [e for e in listed if e.mask], [e for e in listed if not e.mask]
    return replace(pairing, entries=entries, unmasked=unmasked, problems=problems)
