"""Large images and volumes: cached whole, trained on in patches, and evaluated whole."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from common.cache import announce, cached, digest
from data.cache.decoded import VERSION, attempt_all, refuse
from data.examples import IGNORE, Batch, Threaded
from data.formats.images import BadFile

T = TypeVar("T")
_SPOTS = 2000


class Store:
    """Cases in the cache, read by memory map, so that a patch costs only its own bytes."""

    def __init__(
        self, name: str, key: object, items: Sequence[T], decode: Callable[[T], Batch], at_once: int | None = None
    ) -> None:
        """`decode` gives `inputs`, their `mask`, the `targets` to score against if those differ, and a `hash`."""

        def build(folder: Path) -> None:
            def save(index: int) -> dict[str, Any]:
                case = decode(items[index])
                entry = {"hash": case.pop("hash").item().decode()}
                case |= _spots(case["mask"])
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

    def patches(self, names: Sequence[str], size: tuple[int, ...], foreground: float) -> Threaded:
        """One random patch a case. With the chance `foreground`, it is centred on a random class other than 0."""

        def make(index: int, rng: np.random.Generator | None) -> Batch:
            assert rng is not None
            mask, spots = self.column(index, "mask"), self.column(index, "spots")
            room = np.subtract(mask.shape, size)
            corner = rng.integers(np.maximum(room, 0) + 1)
            if len(spots) and rng.random() < foreground:
                centre = spots[rng.integers(len(spots)), rng.integers(_SPOTS)]
                corner = np.clip(centre - np.array(size) // 2, 0, np.maximum(room, 0))
            box = tuple(slice(at, at + n) for at, n in zip(corner, size, strict=True))
            margins = [(n // 2, (n + 1) // 2) for n in np.maximum(-room, 0)]
            inputs = np.pad(self.column(index, "inputs")[box], [*margins, (0, 0)])
            return {"inputs": inputs, "targets": np.pad(mask[box], margins, constant_values=IGNORE)}

        return Threaded(make, names)


def _spots(mask: np.ndarray) -> dict[str, np.ndarray]:
    """Each class's size, and evenly spread positions of each foreground class."""
    counts = np.sum([np.bincount(row.ravel(), minlength=256) for row in mask], axis=0)
    spots = []
    for label in np.flatnonzero(counts[1:IGNORE]) + 1:
        places = np.flatnonzero(mask == label)[np.linspace(0, counts[label] - 1, _SPOTS).astype(int)]
        spots.append(np.stack(np.unravel_index(places, mask.shape), axis=-1))
    return {"counts": counts, "spots": np.array(spots, np.int32).reshape(-1, _SPOTS, mask.ndim)}
