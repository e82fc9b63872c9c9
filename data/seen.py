"""The record of the examples that shaped some weights, by content, which keeps them out of every score."""

import io
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from kireji.common.errors import UserError, brief
from kireji.data import identity
from kireji.data.examples import Examples, InMemory
from kireji.data.source import Splits
from kireji.data.splitting import StoredSplit

_MOST_HASHED = 2**30
"""Arrays of more bytes than this are known by their names, since hashing them would hold up every start."""


def _no_ids() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True, eq=False)
class Seen:
    """Content ids, at eight bytes an example."""

    trained: np.ndarray = field(default_factory=_no_ids)
    """Those that were trained on, with or without labels."""
    picked: np.ndarray = field(default_factory=_no_ids)
    """Those that picked a checkpoint."""
    split: StoredSplit | None = None
    """How the run's own folder was divided. It has file names, so exports leave it out."""

    @classmethod
    def of(cls, splits: Splits, unlabelled: Examples | None) -> "Seen":
        """Records a run's own examples."""
        parts = (splits.with_all_labels or splits).present()
        split = None
        if splits.can_be_divided:
            names = [part.name(index) for part in parts.values() for index in range(len(part))]
            sides = [side for side, part in parts.items() for _ in range(len(part))]
            split = StoredSplit(np.concatenate([ids_of(part) for part in parts.values()]).tolist(), names, sides)
        return cls(np.union1d(ids_of(splits.train), ids_of(unlabelled)), np.unique(ids_of(splits.valid)), split)

    def __or__(self, other: "Seen") -> "Seen":
        trained, picked = np.union1d(self.trained, other.trained), np.union1d(self.picked, other.picked)
        return Seen(trained, picked, self.split)

    def to_bytes(self) -> bytes:
        columns = self.split._asdict() if self.split else {}
        split = {name: np.array(column, np.uint64 if name == "ids" else str) for name, column in columns.items()}
        np.savez_compressed(buffer := io.BytesIO(), trained=self.trained, picked=self.picked, **split)  # type: ignore[arg-type]
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Seen":
        with np.load(io.BytesIO(content)) as stored:
            split = StoredSplit(*(stored[name].tolist() for name in StoredSplit._fields)) if "ids" in stored else None
            return cls(stored["trained"], stored["picked"], split)

    @classmethod
    def read(cls, path: Path) -> "Seen | None":
        """Reads a record, or returns None if there is none."""
        try:
            return cls.from_bytes(path.read_bytes()) if path.is_file() else None
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            remedy = "Restore it, or delete it to go on with no record of the examples that these weights have seen."
            raise UserError(f"{path} is damaged ({brief(error)}). {remedy}") from error

    def held_out(self, splits: Splits) -> tuple[Splits, dict[str, int]]:
        """Returns the splits without what would flatter their scores, and how many examples each has lost."""
        trained = np.union1d(self.trained, ids_of(splits.train))
        kept: dict = {}
        for name, seen in (("valid", trained), ("test", np.union1d(trained, self.picked))):
            ids = ids_of(examples := getattr(splits, name))
            if (is_seen := np.isin(ids, seen) & (ids != identity.BLANK)).any():
                kept[name] = examples.select(~is_seen)
        whole = splits.with_all_labels and replace(splits.with_all_labels, **kept)
        lost = {name: len(getattr(splits, name)) - len(examples) for name, examples in kept.items()}
        return replace(splits, with_all_labels=whole, **kept), lost


def ids_of(examples: Examples | None) -> np.ndarray:
    return _no_ids() if examples is None or examples.ids is None else examples.ids[examples.stored]


def identify(splits: Splits) -> None:
    """Gives ids to the examples whose source gave none: by content for images in memory, and otherwise by name.

    A name counts only within a dataset of the same names and content hash, so `0.png` of one is not that of another.
    """
    unknown = [part for part in splits.present().values() if part.ids is None]
    by_name = []
    for part in unknown:
        inputs = part.arrays.get("inputs") if isinstance(part, InMemory) and isinstance(part.arrays, dict) else None
        if isinstance(inputs, np.ndarray) and inputs.ndim > 3 and inputs.nbytes <= _MOST_HASHED:
            part.ids = np.zeros(len(inputs), np.uint64)
            part.ids[part.stored] = [identity.content_id(inputs[row]) for row in part.stored]
        else:
            names = part.names[part.stored].tolist()
            part.ids = np.zeros(len(part.names), np.uint64)
            part.ids[part.stored] = [identity.id_of([ascii(name).encode()]) for name in names]
            by_name.append(part)
    each = [np.unique(ids_of(part)) for part in by_name]
    everything = np.unique(np.concatenate([_no_ids(), *each]))
    dataset = identity.id_of([everything.tobytes(), splits.content.encode()])
    repeats = len(everything) < sum(map(len, each))  # As where each split is numbered from 0.
    for number, part in enumerate(by_name):
        part.ids = np.asarray(part.ids) ^ np.uint64(dataset ^ number * repeats)
