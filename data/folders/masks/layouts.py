"""The layouts that are found without a flag, as patterns. The first that pairs any files is used."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kireji.common.errors import UserError, suggest
from kireji.data import files
from kireji.data.folders import nnunet, patterns
from kireji.data.folders.masks.label_maps import CITYSCAPES_IDS, CITYSCAPES_TRAIN_IDS, LabelMap
from kireji.data.folders.naming import ALIASES, MASK_ENDING, FileEntry, Index, split_by_folder, split_folders, split_in
from kireji.data.folders.patterns import Pairing, Pattern
from kireji.data.formats import volumes
from kireji.data.formats.images import BadFile
from kireji.data.formats.volumes import dicom, dicom_labels


@dataclass(frozen=True)
class Layout:
    """Where a dataset keeps its images and its masks."""

    name: str | None
    """None for the user's own patterns."""
    images: str
    """Empty where dataset.json lists the files."""
    masks: str
    """Mask files, or annotation files that say which images they are of."""
    label_map: LabelMap | None = None


ANY_IMAGE = "**/{id}.*"
_STREETS = "leftImg8bit/{split}/**/{id}_leftImg8bit.*"
_FINE = "gtFine/{split}/**/{id}_gtFine_"
LAYOUTS = (
    Layout("decathlon", "", ""),
    Layout("plain", "images/**/{id}.*", "masks/**/{id}.*"),  # ADE20K too.
    Layout("plain", "{split}/images/**/{id}.*", "{split}/masks/**/{id}.*"),
    Layout("voc", "JPEGImages/**/{id}.*", "SegmentationClass/**/{id}.*"),  # CVAT too.
    Layout("cityscapes", _STREETS, _FINE + "labelTrainIds.*", CITYSCAPES_TRAIN_IDS),
    Layout("cityscapes", _STREETS, _FINE + "labelIds.*", CITYSCAPES_IDS),
    # Each of its two archives unpacked into a folder of its own.
    Layout("cityscapes", f"*/{_STREETS}", f"*/{_FINE}labelTrainIds.*", CITYSCAPES_TRAIN_IDS),
    Layout("cityscapes", f"*/{_STREETS}", f"*/{_FINE}labelIds.*", CITYSCAPES_IDS),
    Layout("nnunet", "images{split}/{id}_{channel}.*", "labels{split}/{id}.*"),
    Layout("nnunet", "images{split}/{id}.*", "labels{split}/{id}.*"),
    Layout("nnunet", "images{split}/{id}.*", "masks{split}/{id}.*"),
    Layout("mmsegmentation", "img_dir/{split}/**/{id}.*", "ann_dir/{split}/**/{id}.*"),
    Layout("side_by_side", "{split}/**/{id}.*", "{split}/**/{id}_mask.*"),  # Roboflow.
    Layout("side_by_side", ANY_IMAGE, "**/{id}_mask.*"),
    *(
        Layout(name, top + images, top + masks)
        for top in ("{split}/", "")
        for name, images, masks in (
            ("file_per_class", "{id}/*.*", "{id}/segmentations/{class}.*"),  # TotalSegmentator.
            ("file_per_object", "{id}/images/{id}.*", "{id}/masks/*.*"),  # The Data Science Bowl.
            ("labelme", "{id}/img.*", "{id}/label.*"),
        )
    ),
    Layout("dicom", ANY_IMAGE, "**/{id}.dcm"),
    Layout("json", ANY_IMAGE, "**/instances_*.json"),  # COCO, which keeps captions and keypoints beside these.
    Layout("json", ANY_IMAGE, "**/*.json"),  # COCO by any name, LabelMe and Label Studio.
    Layout("yolo", ANY_IMAGE, "**/*.txt"),
    Layout("run_lengths", ANY_IMAGE, "*.csv"),
)

# The other spellings of the plain layout's words, in order of preference.
IMAGE_FOLDERS = ("images", "image", "imgs", "img", "volumes", "scans")
MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "segmentations")


def check_name(name: str | None) -> None:
    known = {layout.name for layout in LAYOUTS if layout.name}
    if name and name not in known:
        raise UserError(f"--data.layout: there is no layout {name!r}. {suggest(name, known)}")


def pair(root: Path, names: Sequence[str], layout: Layout, suffixes: tuple[str, ...]) -> Pairing:
    """Pairs the files that a layout's patterns fit."""
    if layout.name == "plain":
        return _pair_plain(root, names, layout.images.startswith("{split}"), suffixes)
    if layout.name == "dicom":
        return _pair_by_reference(root, names)
    pairing = patterns.pair(root, names, Pattern(layout.images, suffixes), Pattern(layout.masks, suffixes))
    if layout.name == "side_by_side":
        pairing = _with_further_masks(pairing, suffixes)
    lists = root / "ImageSets" / "Segmentation"
    if lists.is_dir() and pairing.entries and "{split}" not in layout.images:
        return _as_listed(pairing, lists, suffixes)
    return pairing


def _with_further_masks(pairing: Pairing, suffixes: tuple[str, ...]) -> Pairing:
    """Gives `x_mask_1.png`, which was taken for an image, to the image of `x_mask.png`."""
    further, unmasked = defaultdict[str, list[FileEntry]](list), list[FileEntry]()
    first = {files.folded(files.without_suffix(str(entry.mask), suffixes)) for entry in pairing.entries}
    for entry in pairing.unmasked:
        stem = re.sub(r"[ _-]?\d+$", "", files.folded(files.without_suffix(str(entry.image), suffixes)))
        (further[stem] if stem in first else unmasked).append(entry)

    def completed(entry: FileEntry) -> FileEntry:
        others = further[files.folded(files.without_suffix(str(entry.mask), suffixes))]
        return patterns.with_masks(entry, [*entry.mask_files, *(other.image for other in others)])

    return replace(pairing, entries=list(map(completed, pairing.entries)), unmasked=unmasked)


def _pair_by_reference(root: Path, names: Sequence[str]) -> Pairing:
    """Pairs each DICOM series with the SEG and RTSTRUCT files that refer to it, wherever those lie."""
    pairing, labels = Pairing(), defaultdict(list)
    for path in (root / name for name in names if volumes.holds_dicom_labels(root / name)):
        try:
            for series in dicom_labels.series_of(path):
                labels[series].append(path)
        except BadFile as error:
            pairing.problems.append(str(error))
    for name in names if labels else ():
        if (root / name).is_dir() and (slices := dicom.sampled(dicom.files_in(root / name), 4)):
            entry = FileEntry(root / name, name, split_by_folder(name), id=name)
            found = [path for series in sorted({each.series for each in slices}) for path in labels.pop(series, [])]
            pairing.entries += [patterns.with_masks(entry, found)] if found else []
            pairing.unmasked += [] if found else [entry]
    pairing.unused = [path for found in labels.values() for path in found]
    return pairing


def _pair_plain(root: Path, names: Sequence[str], in_splits: bool, suffixes: tuple[str, ...]) -> Pairing:
    """Pairs the plain layout, in whichever spelling each split's folder has it."""
    pairing, incomplete = Pairing(), []
    for place in split_folders(root) if in_splits else [root]:
        pictures, masks = files.child(place, *IMAGE_FOLDERS), files.child(place, *MASK_FOLDERS)
        if pictures:
            _add_folders(root, names, pictures, masks or place / MASK_FOLDERS[0], pairing, suffixes)
        elif masks or (in_splits and ALIASES[files.folded(place.name)] != "test"):
            incomplete.append(f"{place}: it does not have both images/ and masks/")
    if pairing.entries:  # Otherwise this is some other layout.
        pairing.problems += incomplete
    return pairing


def _add_folders(
    root: Path, names: Sequence[str], pictures: Path, masks: Path, pairing: Pairing, suffixes: tuple[str, ...]
) -> None:
    """Pairs `a.jpg` with `a.png`, or failing that `a_mask.png`, or failing that `a.jpg.png`."""
    image_pattern, mask_pattern = (
        Pattern(f"{folder.relative_to(root).as_posix()}/**/{{id}}.*", suffixes) for folder in (pictures, masks)
    )
    exact: dict[str, list[Path]] = defaultdict(list)
    ended: dict[str, list[Path]] = defaultdict(list)
    for name, fields in mask_pattern.matches(names).items():
        exact[_path_in(fields)].append(root / name)
        ended[MASK_ENDING.sub("", _path_in(fields))].append(root / name)

    used = set()
    for name, fields in image_pattern.matches(names).items():
        entry = FileEntry(root / name, name, split_by_folder(name), id=fields["id"])
        stem = _path_in(fields)
        found = exact.get(stem) or ended.get(stem) or exact.get(stem + entry.image.suffix.lower(), [])
        used.update(found)
        if patterns.are_versions(found):
            pairing.problems.append(f"{entry.image}: it has several masks: {', '.join(m.name for m in found)}")
        elif found:
            pairing.entries.append(patterns.with_masks(entry, found))
        else:
            pairing.unmasked.append(entry)
    pairing.unused += [mask for found in exact.values() for mask in found if mask not in used]


def _path_in(fields: patterns.Fields) -> str:
    """Returns what `**/{id}` matched."""
    return files.folded("".join(fields.values()))


def _as_listed(pairing: Pairing, folder: Path, suffixes: tuple[str, ...]) -> Pairing:
    """Keeps the images that Pascal VOC's lists name, each in the split that its list is named after."""
    everything: list[FileEntry] = [*pairing.entries, *pairing.unmasked]
    index = Index(everything, suffixes)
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


def from_lists(
    root: Path, description: nnunet.Description | None, suffixes: tuple[str, ...], given_splits: bool
) -> Pairing:
    """Pairs the cases that dataset.json lists. Without `given_splits`, only those under `training`."""
    listed = [case for case in description.cases if given_splits or not case.split] if description else []
    cases, pairing = {}, Pairing()
    for case in (case for case in listed if case.label and not Path(case.images[0]).name.startswith(".")):
        paths, stem = [root / image for image in case.images], files.stem(Path(case.images[0]), suffixes)
        # The first nnU-Net lists `a.nii.gz` for the files `a_0000.nii.gz`, `a_0001.nii.gz` and so on.
        count, ending = len(description.channels if description else ()) or 1, paths[0].name[len(stem) :]
        numbered = [paths[0].parent / f"{stem}_{n:04d}{ending}" for n in range(count)]
        paths = numbered if not os.path.exists(paths[0]) and os.path.exists(numbered[0]) else paths
        name = (paths[0].relative_to(root) if paths[0].is_relative_to(root) else paths[0]).as_posix()
        entry = FileEntry(paths[0], name, case.split, mask=root / case.label, channels=tuple(paths), id=case.id or stem)
        cases[entry.files, entry.mask] = entry, case.fold  # Of two splits, validation or test comes last and wins.

    entries = with_unique_ids([entry for entry, _ in cases.values()], suffixes)
    index = Index(entries, suffixes)
    for name in (case.images[0] for case in listed if not case.label):  # A validation list may only name cases.
        if len(places := index.find(name)) == 1:
            entries[places[0]] = replace(entries[places[0]], split="valid")
        else:
            pairing.problems.append(f"{name}: dataset.json lists it for validation, but with no label")
    if not any(entry.split == "valid" for entry in entries):
        numbers = {entry.id: fold for entry, (_, fold) in zip(entries, cases.values(), strict=True) if not entry.split}
        pairing.folds = nnunet.numbered_folds(numbers)
    pairing.entries = [entry for entry in entries if os.path.exists(entry.mask or "")]
    pairing.unmasked = [replace(entry, mask=None) for entry in entries if not os.path.exists(entry.mask or "")]
    return pairing


def with_unique_ids(entries: Sequence[FileEntry], suffixes: tuple[str, ...]) -> list[FileEntry]:
    """Gives entries that share an id, as `case_1/image.nii` and `case_2/image.nii` do, their paths in its place."""
    counts = Counter(entry.id for entry in entries)
    return [replace(e, id=files.without_suffix(e.name, suffixes)) if counts[e.id] > 1 else e for e in entries]
