"""Oxford-IIIT Pet (Parkhi et al., *Cats and Dogs*, CVPR 2012), from TFDS or its raw folder."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from kireji.common.cache import digest
from kireji.common.config import Count
from kireji.common.errors import UserError
from kireji.data.cache import decode_once, hashed, stamps
from kireji.data.examples import InMemory
from kireji.data.formats import images, tfds_store
from kireji.data.identity import content_id
from kireji.data.shapes import TRIMAP
from kireji.data.source import Source, Splits
from kireji.data.splitting import carve

SCORED_AT = (256, 256)
_LAYOUT = "It must hold images/ and annotations/, or be a TFDS directory with oxford_iiit_pet."

# Reads one example's name, image and trimap.
Example = Callable[[], tuple[str, Path | bytes, Path | bytes]]


@dataclass(frozen=True)
class Pets(Source, kind="pets"):
    """Reads Oxford-IIIT Pet with its trimaps. Whatever the input size, they are scored at 256×256.

    Example:
        >>> kireji.Pets(size=(128, 128))
    """

    size: tuple[Count, ...] = (256, 256)
    target: ClassVar = "mask"
    published: ClassVar = True

    def default_classes(self) -> tuple[str, ...]:
        return TRIMAP

    def load(self) -> Splits:
        trainval, test = (self._decode(*listed) for listed in self._list())
        content = digest(np.sort(trainval["hash"]).tolist(), np.sort(test["hash"]).tolist())  # TFDS shuffles.
        for_training = {"inputs": trainval["inputs"], "targets": trainval["targets"]}
        train, _ = carve(self._by_name(trainval, for_training), 0.1)
        eval_train, valid = carve(self._by_name(trainval), 0.1)
        return Splits(train, valid, self._by_name(test), TRIMAP, content, eval_train)

    def _by_name(self, decoded: dict[str, np.ndarray], arrays: Any = None) -> InMemory:
        arrays = arrays or {"inputs": decoded["inputs"], "targets": decoded["scored"]}
        examples = InMemory(arrays, decoded["names"])
        examples.ids = np.array(decoded["id"])
        return examples.select(np.argsort(decoded["names"]))

    def _decode(self, key: object, readers: list[Example]) -> dict[str, np.ndarray]:
        def decode(read: Example) -> dict[str, Any]:
            name, photo, trimap = read()
            with images.opened(trimap, "" if isinstance(trimap, Path) else name) as png:
                mask = np.asarray(png).astype(np.uint8) - 1
            if mask.ndim != 2 or mask.max() > 2:
                raise images.BadFile(f"{name}: its trimap has values other than 1, 2 and 3")
            # The trimaps were drawn on the stored pixels, so an EXIF rotation must not be applied.
            with images.opened(photo, "" if isinstance(photo, Path) else name, upright=False) as image:
                inputs = self.prepare(images.to_array(image, self.channels))
                known = content_id(images.to_array(image, 3))
            return {
                "names": np.array(name, "U64"),
                "hash": hashed(photo, trimap),
                "id": np.uint64(known),
                "inputs": inputs,
                "targets": images.resize_mask(mask, self.size),
                "scored": images.resize_mask(mask, SCORED_AT),
            }

        return decode_once("pets", (key, self.size, self.channels, SCORED_AT), readers, decode)[0]

    def _list(self) -> list[tuple[object, list[Example]]]:
        """Returns a cache key and the readers, for trainval and for test."""
        if self.dir and "://" not in self.dir and (self.folder(_LAYOUT) / "annotations").is_dir():
            return [_from_folder(self.folder(_LAYOUT), split) for split in ("trainval", "test")]
        if self.dir and not tfds_store.find("oxford_iiit_pet", self.dir):
            raise UserError(f"--data.dir: {self.dir} is not the Pets data. {_LAYOUT}")
        builder = tfds_store.find_or_download("oxford_iiit_pet:4.0.0" if not self.dir else "oxford_iiit_pet", self.dir)
        return [_from_tfds(builder, split) for split in ("train", "test")]


def _from_folder(root: Path, split: str) -> tuple[object, list[Example]]:
    listing = root / "annotations" / f"{split}.txt"
    lines = listing.read_text("utf-8-sig").splitlines() if listing.exists() else []
    names = sorted({line.split()[0] for line in lines if line.strip() and not line.startswith("#")})
    if not names:
        raise UserError(f"{listing} is missing or empty. Unpack annotations.tar.gz in {root} again.")
    files = [(name, root / "images" / f"{name}.jpg", root / "annotations/trimaps" / f"{name}.png") for name in names]
    return stamps(path for _, *paths in files for path in paths), [lambda row=row: row for row in files]  # type: ignore[misc]


def _from_tfds(builder: Any, split: str) -> tuple[object, list[Example]]:
    records, indices = tfds_store.open_split(builder, split)

    def read(index: int) -> tuple[str, bytes, bytes]:
        example = records.read(index)
        return Path(example["file_name"].decode()).stem, example["image"], example["segmentation_mask"]

    return records.key, [lambda index=index: read(index) for index in indices]  # type: ignore[misc]
