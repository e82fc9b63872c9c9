"""Food-101 (Bossard et al., ECCV 2014), from TFDS or its raw folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from kireji.common.errors import UserError
from kireji.data.cache import stamps
from kireji.data.formats import tfds_store
from kireji.data.source import Splits
from kireji.data.sources.streamed import Encoded, Streamed

_LAYOUT = "It must hold images/ and meta/, or be a TFDS directory with food101."


@dataclass(frozen=True)
class Food101(Streamed, kind="food101"):
    """Reads Food-101. Its official test split, which TFDS calls `validation`, is `test` here. Validation is carved.

    Example:
        >>> kireji.Food101(num_classes=20)
    """

    known_classes: ClassVar = 101
    published: ClassVar = True

    def read_splits(self) -> Splits:
        if self.dir and "://" not in self.dir and ((root := self.folder(_LAYOUT)) / "meta").is_dir():
            classes = tuple(_lines(root / "meta/classes.txt"))
            return Splits(self._listed(root, "train", classes), None, self._listed(root, "test", classes), classes)
        if self.dir and not tfds_store.find("food101", self.dir):
            raise UserError(f"--data.dir: {self.dir} is not Food-101. {_LAYOUT}")
        builder = tfds_store.find_or_download("food101" if self.dir else "food101:2.1.0", self.dir)
        classes = tuple(builder.info.features["label"].names)
        return Splits(self.from_tfds(builder, "train"), None, self.from_tfds(builder, "validation"), classes)

    def _listed(self, root: Path, split: str, classes: tuple[str, ...]) -> Encoded:
        file = root / "meta" / f"{split}.txt"

        def label(name: str) -> int:
            if (folder := name.partition("/")[0]) not in classes:
                raise UserError(f"{file} lists {name}, whose class is not in classes.txt.")
            return classes.index(folder)

        key = (stamps([file]), classes)
        return self.from_files(root / "images", key, lambda: ((name, label(name)) for name in _lines(file)), ".jpg")


def _lines(path: Path) -> list[str]:
    if not path.exists():
        raise UserError(f"{path} is missing. Unpack food-101.tar.gz again.")
    return path.read_text("utf-8-sig").split()
