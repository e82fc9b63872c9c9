"""ImageNet (Russakovsky et al., IJCV 2015), from TFDS or from raw folders."""

import importlib.util
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

from kireji.common.config import setting
from kireji.common.errors import UserError, bullets
from kireji.data import files
from kireji.data.cache import stamps
from kireji.data.formats import images, tfds_store
from kireji.data.source import Splits
from kireji.data.sources.streamed import Encoded, Streamed

LAYOUT = (
    "ImageNet needs a manual download, from image-net.org. The folder must hold train/<wnid>/ and val/, or be a "
    "TFDS directory with imagenet2012. "
    "To prepare one, put the ILSVRC2012 tars in a folder and name it with --data.manual_dir."
)
_V2 = ("imagenetv2-matched-frequency-format-val", "imagenetv2-matched-frequency")


def _packaged(name: str) -> list[str]:
    """Returns one of the lists that come with TFDS, read without importing it."""
    spec = importlib.util.find_spec("tensorflow_datasets")
    assert spec and spec.origin
    return (Path(spec.origin).parent / "datasets/imagenet2012" / name).read_text().split()


def synsets() -> tuple[str, ...]:
    """Lists all 1,000 synsets in label order, however few of them a folder holds."""
    return tuple(_packaged("labels.txt"))


@dataclass(frozen=True)
class ImageNet(Streamed, kind="imagenet"):
    """Reads ImageNet. `valid` is the official validation set, and `test` is ImageNet-v2, where that is present.

    Example:
        >>> kireji.ImageNet(dir="imagenet", random_crop=0.08, centre_crop=0.875)
    """

    manual_dir: str | None = setting(None, role="path")
    """The folder of the ILSVRC2012 tars, for TFDS to prepare."""
    words: tuple[str, ...] = ()
    """A name for each of the 1,000 synsets. By default from synset_words.txt, or from a pretrained head."""

    known_classes: ClassVar = 1000
    published: ClassVar = True

    def class_names(self) -> tuple[str, ...]:
        words = dict(zip(synsets(), self.words, strict=False)) if self.words else {}
        return tuple(words.get(name, name) for name in self.classes)

    def named_by(self, names: tuple[str, ...]) -> Self:
        return replace(self, words=names) if len(names) == 1000 and not self.words else self

    def head_rows(self, names: tuple[str, ...]) -> list[int] | None:
        """Takes a head of 1,000 classes to be in synset order. Names would not do: two are cranes."""
        numbers = _numbers()
        if len(names) == 1000 and all(wnid in numbers for wnid in self.classes):
            return [numbers[wnid] for wnid in self.classes]
        return super().head_rows(names)

    def load(self) -> Splits:
        root = Path(self.dir) if self.dir and os.path.isdir(self.dir) else None
        file = root and files.child(root, "synset_words.txt", "loc_synset_mapping.txt")
        lines = file.read_text("utf-8-sig").splitlines() if file else []
        found = {line[:9]: line[9:].split(",")[0].strip() for line in lines}
        words = self.words or (tuple(found.get(wnid) or wnid for wnid in synsets()) if found else ())
        return replace(super().load(), inferred={"words": words})

    def read_splits(self) -> Splits:
        if self.dir and "://" not in self.dir and not self.manual_dir:
            root = self.folder(LAYOUT)
            root = root / "ILSVRC/Data/CLS-LOC" if (root / "ILSVRC/Data/CLS-LOC").is_dir() else root
            folders = files.child(root, "train"), files.child(root, "val", "validation"), files.child(root, *_V2)
            if any(folders):
                train, valid, test = (self._raw(folder) if folder else None for folder in folders)
                return Splits(train, valid, test, synsets())
        folder = self.dir or tfds_store.default_folder()
        if not (self.manual_dir or tfds_store.find("imagenet2012", folder)):
            raise UserError(
                f"There is no ImageNet in {folder}. "
                f"Pass --data.dir=FOLDER, or --data.fake=true to try without it. {LAYOUT}"
            )
        builder = tfds_store.find_or_download("imagenet2012", self.dir, self.manual_dir)
        train, valid = (
            self.from_tfds(builder, s) if s in builder.info.splits else None for s in ("train", "validation")
        )
        v2 = tfds_store.find("imagenet_v2/matched-frequency", folder)
        return Splits(train, valid, v2 and self.from_tfds(v2, "test"), synsets())

    def _raw(self, folder: Path) -> Encoded:
        with os.scandir(folder) as entries:
            by_class = sorted(entry.path for entry in entries if entry.is_dir() and entry.name[0] not in "._@")
        places = (folder, folder.parent, Path(str(self.dir)))
        lists = [
            found for place in places if (found := files.child(place, "val_map.txt", "val.txt", "loc_val_solution.csv"))
        ]
        # A folder's time changes when a file in it comes or goes, so 1,000 stamps stand for 1.28M files.
        key = stamps([folder, *by_class, *lists])
        return self.from_files(folder, key, lambda: _by_class(by_class) if by_class else _flat(folder, lists))


def _pictures(folder: str | Path) -> list[str]:
    return sorted(name for name in os.listdir(folder) if name.lower().endswith(images.SUFFIXES) and name[0] != ".")


def _numbers() -> dict[str, int]:
    """Maps synsets to labels, and also the labels' own numbers, as ImageNet-v2 and label lists give them."""
    return {name: number for number, wnid in enumerate(synsets()) for name in (wnid, str(number))}


def _by_class(folders: list[str]) -> Iterator[tuple[str, int]]:
    numbers = _numbers()
    if unknown := [folder for folder in folders if os.path.basename(folder) not in numbers]:
        raise UserError(
            f"These folders are not ImageNet synsets:{bullets(unknown, 5)}\nFor your own classes, use vit_auto."
        )
    for folder in folders:
        wnid = os.path.basename(folder)
        yield from ((f"{wnid}/{name}", numbers[wnid]) for name in _pictures(folder))


def _flat(folder: Path, lists: list[Path]) -> Iterator[tuple[str, int]]:
    """Labels a flat folder from a list of `file label` lines, or else from the official one."""
    if lists:
        rows = (re.split(r"[\s,]+", line.strip()) for line in lists[0].read_text("utf-8-sig").splitlines())
        labels = {Path(row[0]).stem: row[1] for row in rows if len(row) > 1}
    else:
        labels = {f"ILSVRC2012_val_{i:08d}": wnid for i, wnid in enumerate(_packaged("validation_labels.txt"), 1)}
    numbers, names = _numbers(), _pictures(folder)
    if not names:
        raise UserError(f"{folder} holds no images. If it holds tar files, unpack each into a folder of its name.")
    if unknown := [name for name in names if labels.get(Path(name).stem) not in numbers]:
        raise UserError(
            f"These files in {folder} have no label:{bullets(unknown, 5)}\n"
            "List each in val_map.txt, with a synset or 0 to 999."
        )
    return ((name, numbers[labels[Path(name).stem]]) for name in names)
