"""`images/` and `masks/`, paired by stem."""

import json
import re
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from common.cache import cached, digest
from common.config import Count, Fraction
from common.console import log
from common.errors import UserError
from data import files
from data.cache.decoded import VERSION, attempt_all, decode_once, hashed, stamps
from data.cache.patches import Store
from data.examples import Batch, Examples, InMemory
from data.folders import mask_values
from data.folders.mask_values import Legend, Survey
from data.folders.pixels import PictureFolder
from data.folders.splitting import Entry, pictures_in, report, split_folders
from data.formats import images
from data.source import Splits

_LAYOUT = """It must be laid out in one of these ways:
  DIR/images/1.jpg       DIR/train/images/1.jpg      DIR/images/train/1.jpg
  DIR/masks/1.png        DIR/train/masks/1.png       DIR/masks/train/1.png
                         DIR/val/..., DIR/test/...   DIR/images/val/..."""
_IMAGES, _MASKS = ("images", "image", "imgs", "img"), ("masks", "mask", "labels", "label", "annotations")
_MASK_SUFFIX = re.compile(r"[ ._-](masks?|seg|segmentation|labels?|gt|anno|annotation|trimap)$")


@dataclass(frozen=True)
class MaskFolder(PictureFolder, kind="mask_folder"):
    """Your own images with masks."""

    size: tuple[Count, ...] = (256, 256)
    mask_values: tuple[str, ...] = ()
    """Each class's number or #rrggbb colour in the masks; by default inferred. If 255 is not one, it is ignored."""
    tiles: bool | None = None
    """Train on crops at native resolution and predict by sliding window. By default if images are over 3 × size."""
    foreground: Fraction = 0.5
    """The share of those crops that are centred on a class other than the first."""

    target: ClassVar = "mask"

    @property
    def windowed(self) -> bool:
        return bool(self.tiles)

    def load(self) -> Splits:
        entries, problems = _pair(self.folder(_LAYOUT))
        key = stamps(path for entry in entries for path in (entry.image, entry.mask))
        looks = _look_once(key, entries)
        problems += [look["problem"] for look in looks if "problem" in look]
        surveyed = {
            entry: Survey(**look["survey"]) for entry, look in zip(entries, looks, strict=True) if "survey" in look
        }
        entries, hashes = list(surveyed), [look["hash"] for look in looks if "survey" in look]
        by_file = {str(entry.mask): survey for entry, survey in surveyed.items()}
        legend, misfits = mask_values.infer(by_file, self.mask_values, len(self.classes))
        unreadable = [look["unreadable"] for look in looks if "unreadable" in look]
        self.usable(problems + misfits, unreadable, mask_values.HINT if misfits else "")

        shapes = np.array([survey.shape for survey in surveyed.values()])
        pixels = np.array([legend.counts(survey) for survey in surveyed.values()])
        classes, values = self._classes(legend, pixels, shapes), tuple(map(mask_values.spell, legend.values))
        tiles = bool(np.median(shapes.min(1)) > 3 * max(self.size)) if self.tiles is None else self.tiles
        how = "cut into %d×%d crops at their own resolution; --data.tiles=false resizes them instead"
        log.info(
            "Images:     " + (how if tiles else "resized to %d×%d; --data.tiles=true crops them instead"), *self.size
        )
        present = pixels > 0
        rarest = np.where(present, present.sum(0), np.inf).argmin(1)
        splits = self.assign(entries, rarest, hashes)
        report(entries, classes, present, splits)
        key = [key, legend, self.channels, self.white]
        training, whole = replace(self, tiles=tiles)._examples(key, entries, legend)
        train, valid, test = splits.values()
        return Splits(
            training.select(train),
            whole.select(valid),
            whole.select(test),
            classes,
            content=digest(hashes, pixels.tolist()),
            eval_train=whole.select(train),
            counts=pixels[train].sum(0),
            inferred={"mask_values": values, "tiles": tiles},
        )

    def _classes(self, legend: Legend, pixels: np.ndarray, shapes: np.ndarray) -> tuple[str, ...]:
        """Names the classes, and says how the masks are read."""
        classes = self.classes or tuple(f"class_{label}" for label in range(len(legend.values)))
        if np.count_nonzero(pixels.sum(0) if len(pixels) else 0) < 2 and not self.mask_values:
            raise UserError("No mask marks anything: together they hold at most one value.")
        if len(classes) != len(legend.values) or len(classes) > 255:
            counts = f"The masks have {len(legend.values)} classes, and --data.classes names {len(self.classes)}"
            raise UserError(f"{counts}. At most 255 work.")
        meanings = [f"{mask_values.spell(value)} is {name}" for value, name in zip(legend.values, classes, strict=True)]
        if ignored := 1 - pixels.sum() / shapes.prod(1).sum():
            meanings.append(f"255 is ignored ({ignored:.1%} of the pixels)")
        log.info("Masks:      %s", ", ".join(meanings))
        return classes

    def _examples(self, key: object, entries: list[Entry], legend: Legend) -> tuple[Examples, Examples]:
        """The entries in their form for training, and for evaluation."""
        names = [entry.name for entry in entries]

        def decode(entry: Entry) -> Batch:
            assert entry.mask
            inputs = self.prepare(self.read_image(entry.image))
            return {
                "inputs": inputs,
                "mask": images.resize_mask(legend.read(entry.mask), inputs.shape[:2]),
                "hash": hashed(),
            }

        if self.tiles:
            store = Store("tiles", key, entries, decode)
            return store.patches(names, self.size, self.foreground), store.whole(names)
        arrays, _ = decode_once("folders", (key, self.size), entries, decode)
        examples = InMemory({"inputs": arrays["inputs"], "targets": arrays["mask"]}, names)
        return examples, examples


def _look_once(key: object, entries: list[Entry]) -> list[dict[str, Any]]:
    """For each pair its survey and hash, or what is wrong with it."""

    def look(entry: Entry) -> dict[str, Any]:
        assert entry.mask
        try:
            with images.opened(entry.image) as image:
                height, width, _ = images.to_array(image, 1).shape
            survey = mask_values.survey(entry.mask)
        except images.BadFile as error:
            return {"unreadable": str(error)}
        if survey.shape != [height, width]:
            turned = "; one of them may carry an EXIF rotation" if survey.shape == [width, height] else ""
            return {
                "problem": f"{entry.mask}: it is {survey.shape[1]}×{survey.shape[0]}, "
                f"but its image is {width}×{height}{turned}"
            }
        return {"survey": asdict(survey), "hash": hashed(entry.image).item().decode()}

    def build(folder: Path) -> None:
        (folder / "looks.json").write_text(json.dumps(list(attempt_all(look, entries, "Checking files"))))

    return json.loads((cached("surveys", (VERSION, key), build) / "looks.json").read_text())


def _pair(root: Path) -> tuple[list[Entry], list[str]]:
    """The images that have one mask, and a line for each that has not."""
    entries, problems = [], []
    places: dict[Path, str | None] = {root: None} if files.child(root, *_IMAGES) else dict(split_folders(root))
    for place, split in places.items():
        pictures, masks = files.child(place, *_IMAGES), files.child(place, *_MASKS)
        if split == "test" and not masks:
            log.info("%s has no masks, so it is not scored. `predict` can label it.", place)
            continue
        if not (pictures and masks and pictures.is_dir() and masks.is_dir()):
            raise UserError(f"--data.dir: {place} does not have both images/ and masks/. {_LAYOUT}")
        exact, suffixed = defaultdict(list), defaultdict(list)
        for mask in files.walk(masks, images.SUFFIXES):
            exact[stem := _stem(mask, masks)].append(mask)
            suffixed[_MASK_SUFFIX.sub("", stem)].append(mask)
        inner = split_folders(pictures)
        unlabelled = [
            path for path, name in inner.items() if name == "test" and name not in split_folders(masks).values()
        ]
        for path in unlabelled:
            log.info("%s has no masks, so it is not scored. `predict` can label it.", path)
        for image in pictures_in(pictures):
            if any(map(image.is_relative_to, unlabelled)):
                continue
            stem = _stem(image, pictures)
            found = exact.get(stem) or suffixed.get(stem) or exact.get(f"{stem}{image.suffix.lower()}", [])
            if len(found) == 1:
                top = pictures / image.relative_to(pictures).parts[0]
                entries.append(Entry(image, image.relative_to(root).as_posix(), split or inner.get(top), mask=found[0]))
            else:
                problems.append(
                    f"{image}: it has " + (f"several masks: {', '.join(m.name for m in found)}" if found else "no mask")
                )
        if unused := {mask for found in exact.values() for mask in found} - {entry.mask for entry in entries}:
            rule = "A mask has its image's name, optionally with an ending such as _mask"
            log.warning("%d masks have no image and are left out, such as %s. %s.", len(unused), min(unused), rule)
    if not (entries or problems):
        found_names = ", ".join(path.name for path in files.visible(root)[:6]) or "nothing"
        raise UserError(f"--data.dir: {root} has no images with masks. It holds: {found_names}. {_LAYOUT}")
    return sorted(entries, key=lambda entry: (entry.key, entry.name)), problems


def _stem(path: Path, folder: Path) -> str:
    return files.folded(path.relative_to(folder).with_suffix("").as_posix())
