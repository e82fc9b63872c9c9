"""Large images and volumes: cached whole, trained on in patches, and evaluated whole."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from kireji.common.cache import announce, cached, digest
from kireji.data.cache.decoded import VERSION, attempt_all, refuse
from kireji.data.examples import IGNORE, Batch, Threaded
from kireji.data.formats.images import BadFile

T = TypeVar("T")
_SPOTS = 2000


class Store:
    """Cases in the cache, read by memory map, so that a patch costs only its own bytes."""

    def __init__(
        self, name: str, key: object, items: Sequence[T], decode: Callable[[T], Batch], at_once: int | None = None
    ) -> None:
        """`decode` gives `inputs` and a `hash`. With labels: their `mask`, and `targets` to score if those differ."""

        def build(folder: Path) -> None:
            def save(index: int) -> dict[str, Any]:
                case = decode(items[index])
                entry = {"hash": case.pop("hash").item().decode()}
                case |= _spots(case["mask"]) if "mask" in case else {}
                if index == 0:
                    announce(folder, len(items) * sum(value.nbytes for value in case.values()), exact=False)
                for column, value in case.items():
                    (folder / f"{index}.{column}").write_bytes(np.ascontiguousarray(value).data if value.size else b"")
                    entry[column] = (value.dtype.str, value.shape)
                return entry

            entries = list(attempt_all(save, range(len(items)), f"Decoding {name}", at_once))
            refuse([entry for entry in entries if isinstance(entry, BadFile)])
            (folder / "index.json").write_text(json.dumps(entries))

        self.folder = cached(name, (key, VERSION), build)
        self.index = json.loads((self.folder / "index.json").read_text())
        self.content = digest([entry["hash"] for entry in self.index])

    def column(self, index: int, name: str) -> np.ndarray:
        # Not `np.load`: it parses its header with `ast`, which some Python releases break when threads share it.
        dtype, shape = self.index[index][name]
        return (
            np.memmap(self.folder / f"{index}.{name}", dtype, "r", 0, tuple(shape)) if all(shape) else np.zeros(shape)
        )

    def counts(self, indices: np.ndarray, classes: int) -> np.ndarray:
        return np.sum([self.column(index, "counts")[:classes] for index in indices], axis=0)

    def whole(self, names: Sequence[str], spacings: Sequence[Sequence[float]] = ()) -> Threaded:
        """`spacings` are those of each case's targets."""

        def make(index: int, _: object) -> Batch:
            targets = "targets" if "targets" in self.index[index] else "mask"
            example = {"inputs": self.column(index, "inputs"), "targets": self.column(index, targets)}
            return example | ({"spacing": np.array(spacings[index])} if spacings else {})

        return Threaded(make, names)

    def patches(self, names: Sequence[str], size: tuple[int, ...], foreground: float) -> "Patches":
        return Patches(self, names, size, foreground)


class Patches(Threaded):
    """One random patch a case. With the chance `foreground`, it is centred on a random class other than 0."""

    def __init__(self, store: Store, names: Sequence[str], size: tuple[int, ...], foreground: float) -> None:
        super().__init__(self._labelled, names)
        self._store, self._size, self._foreground = store, size, foreground

    def without_targets(self) -> Threaded:
        return Threaded(self._unlabelled, self.names).select(self.stored)

    def _labelled(self, index: int, rng: np.random.Generator | None) -> Batch:
        assert rng is not None
        inputs, mask, spots = (self._store.column(index, name) for name in ("inputs", "mask", "spots"))
        room = np.maximum(np.subtract(mask.shape, self._size), 0)
        corner = rng.integers(room + 1)
        if len(spots) and rng.random() < self._foreground:
            centre = spots[rng.integers(len(spots)), rng.integers(_SPOTS)]
            corner = np.clip(centre - np.array(self._size) // 2, 0, room)
        return {"inputs": _cut(inputs, corner, self._size, 0), "targets": _cut(mask, corner, self._size, IGNORE)}

    def _unlabelled(self, index: int, rng: np.random.Generator | None) -> Batch:
        """`outside` marks the padding of a case that is smaller than the patch."""
        assert rng is not None
        inputs = self._store.column(index, "inputs")
        shape = inputs.shape[:-1]
        corner = rng.integers(np.maximum(np.subtract(shape, self._size), 0) + 1)
        outside = _cut(np.broadcast_to(False, shape), corner, self._size, True)
        return {"inputs": _cut(inputs, corner, self._size, 0), "outside": outside}


def centre_of(inputs: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return _cut(inputs, np.maximum(np.subtract(inputs.shape[:-1], size), 0) // 2, size, 0)


def _cut(array: np.ndarray, corner: np.ndarray, size: tuple[int, ...], fill: int) -> np.ndarray:
    """An array that is smaller than the patch is padded on both sides."""
    patch = array[tuple(slice(at, at + side) for at, side in zip(corner, size, strict=True))]
    missing = [side - length for side, length in zip(size, patch.shape, strict=False)]
    margins = [(n // 2, (n + 1) // 2) for n in missing] + [(0, 0)] * (array.ndim - len(missing))
    return np.pad(patch, margins, constant_values=fill)


def _spots(mask: np.ndarray) -> dict[str, np.ndarray]:
    """Each class's size, and evenly spread positions of each foreground class."""
    counts = np.sum([np.bincount(row.ravel(), minlength=256) for row in mask], axis=0)
    spots = []
    for label in np.flatnonzero(counts[1:IGNORE]) + 1:
        places = np.flatnonzero(mask == label)[np.linspace(0, counts[label] - 1, _SPOTS).astype(int)]
        spots.append(np.stack(np.unravel_index(places, mask.shape), axis=-1))
    return {"counts": counts, "spots": np.array(spots, np.int32).reshape(-1, _SPOTS, mask.ndim)}
