"""One example among a user's files, and the names that splits go by."""

from dataclasses import dataclass
from pathlib import Path

from kireji.data import files
from kireji.data.formats import images

SPLITS = ("train", "valid", "test")
ALIASES = {
    "train": "train",
    "training": "train",
    "val": "valid",
    "valid": "valid",
    "validation": "valid",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True)
class Entry:
    image: Path
    name: str
    """The image's path below the data folder."""
    split: str | None
    """None where the folder does not say."""
    label: str = ""
    mask: Path | None = None
    group: str | None = None
    channels: tuple[Path, ...] = ()
    """Where each channel is a file, all of them in order. `image` is then the first."""
    id: str = ""
    """What a pattern's {id} matched. Lists and tables can name the entry by it."""
    case: str = ""
    """A name that takes the place of the path as `key`."""

    @property
    def key(self) -> str:
        """Orders and carves the entries alike, whatever their names' case and extension."""
        return self.case or files.folded(str(Path(self.name).with_name(files.stem(self.image, images.SUFFIXES))))

    @property
    def files(self) -> tuple[Path, ...]:
        """The files that together are the input."""
        return self.channels or (self.image,)


@dataclass(frozen=True)
class Fold:
    """One of the divisions into training and validation that come with a dataset. It names entries by `id`."""

    train: frozenset[str]
    valid: frozenset[str]


def split_by_folder(name: str) -> str | None:
    """That of `train/images/1.jpg` or `images/train/1.jpg`."""
    folders = files.folded(name).split("/")[:-1]
    return next((ALIASES[folder] for folder in folders[:2] if folder in ALIASES), None)
