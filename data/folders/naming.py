"""Says what the names of a user's files and folders mean: which example, which split, and whether it is a mask."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from kireji.data import files

SPLITS = ("train", "valid", "test")
ALIASES = {
    "train": "train", "training": "train", "val": "valid", "valid": "valid", "validation": "valid",
    "test": "test", "testing": "test",
}  # fmt: skip
MASK_ENDING = re.compile(r"[ ._-](masks?|seg|segmentation|labels?|gt|anno|annotation|trimap)([ _-]?\d+)?$")
"""What a mask adds to its image's folded stem. The second group numbers one of several masks."""
_MASK_FOLDER = re.compile(
    r"(masks?|labels?(tr|ts|va)?|annot(ations?)?|trimaps?|ground[ _-]?truths?|_manual)(?![a-z])"
    r"|^(gt|gtfine|gtcoarse|segs?|segmentation(s|class|object)?|ann(s|_dir)?)$"
)
_NEGATED = re.compile(r"(?<![a-z])(no|non|with|without)[ _-]|^(un|no)(mask|label|annot)")


@dataclass(frozen=True)
class FileEntry:
    """One example's files, and what the folder says about it."""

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
    """A name that takes the place of the path, in scores and as `key`."""
    masks: tuple[Path, ...] = ()
    """Where it has several masks, all of them. `mask` is then the first."""
    mask_classes: tuple[str, ...] = ()
    """Where each class has a file, the class of each of `mask_files`."""

    @property
    def mask_files(self) -> tuple[Path, ...]:
        return self.masks or ((self.mask,) if self.mask else ())

    @property
    def key(self) -> str:
        """The name by which entries are ordered and carved, which ignores case and extension."""
        return self.case or files.folded(str(PurePosixPath(self.name).with_name(self.image.stem)))

    @property
    def files(self) -> tuple[Path, ...]:
        """The files that together are the input."""
        return self.channels or (self.image,)


class Index:
    """Finds entries by their id, or by any ending of their path, with or without its extension."""

    def __init__(self, entries: Sequence[FileEntry], suffixes: tuple[str, ...]) -> None:
        self._suffixes = suffixes
        self._places: dict[str, set[int]] = defaultdict(set)
        for place, entry in enumerate(entries):
            for name in filter(None, (*self._endings(entry.name), files.folded(entry.id), files.folded(entry.case))):
                self._places[name].add(place)

    def find(self, name: str) -> list[int]:
        """Returns the places of the entries that share the longest ending with `name`."""
        known = (ending for ending in self._endings(name.strip().replace("\\", "/")) if ending in self._places)
        return sorted(self._places.get(next(known, ""), ()))

    def _endings(self, name: str) -> list[str]:
        parts = files.folded(files.without_suffix(name, self._suffixes)).split("/")
        return ["/".join(parts[start:]) for start in range(len(parts))]


def split_in(name: str) -> str | None:
    """Returns the split that `instances_val2017` or `train_labels` names. `train_val` names none."""
    named = {ALIASES[word] for word in re.findall("[a-z]+", name.lower()) if word in ALIASES}
    return named.pop() if len(named) == 1 else None


def split_by_folder(name: str) -> str | None:
    """Returns the split of `train/images/1.jpg` or `images/train/1.jpg`."""
    folders = files.folded(name).split("/")[:-1]
    return next((ALIASES[folder] for folder in folders[:2] if folder in ALIASES), None)


def split_folders(root: Path) -> dict[Path, str]:
    """Returns the folders of `root` that are named like splits, each with its split."""
    named = {path: ALIASES.get(files.folded(path.name)) for path in files.visible(root)}
    return {path: split for path, split in named.items() if split and path.is_dir()}


def is_mask_folder(name: str) -> bool:
    return bool(_MASK_FOLDER.search(files.folded(name)) and not _NEGATED.search(files.folded(name)))


def is_named_like_a_mask(name: Path, suffixes: tuple[str, ...]) -> bool:
    """Tells whether a relative path lies in a folder of masks, or ends as a mask's name does."""
    ending = MASK_ENDING.search(files.folded(files.stem(name, suffixes)))
    return any(map(is_mask_folder, name.parent.parts)) or bool(ending and not ending[2])
