"""Decodes examples once into the cache, and reads them back by memory map: stacked, or one array a case."""

import copy
import hashlib
import io
import itertools
import json
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from kireji.common import stopwatch
from kireji.common.cache import announce, cached, digest
from kireji.common.console import progress
from kireji.common.errors import UserError, bullets
from kireji.data.examples import IGNORE, Batch, Computed, Threaded
from kireji.data.formats import buckets
from kireji.data.formats.images import BadFile

T = TypeVar("T")
R = TypeVar("R")
VERSION = 3
"""Part of every cache key. Raise it when decoding changes."""
_SPOTS, _ALIGNMENT = 2000, 64
_WORTH_THREADS = 2**17
"""The positions of a patch. Cutting a smaller one is mostly Python, over which threads would only fight."""
_MEND = "Mend or remove them."


def stamps(files: Iterable[Any]) -> list[object]:
    """Returns a cache key for files. Replacing, editing or moving one changes it."""

    def stamp(file: Any) -> object:
        if "://" in str(file):
            return buckets.stamp(str(file))
        try:
            status = os.stat(file)
        except OSError:  # Reading the file reports it, along with the other bad ones.
            return str(file), None
        # Archives and `cp -p` set the mtime, but every write moves the ctime.
        return os.path.abspath(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return [stamp(file) for file in files]


def hashed(*files: Path | bytes) -> np.ndarray:
    """Identifies an example by the bytes of its files, wherever they are and however they get decoded."""
    hasher = hashlib.sha256()
    for file in files:
        with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: hasher)
    return np.array(hasher.hexdigest()[:24], "S24")


def attempt_all(
    work: Callable[[T], R], items: Sequence[T], label: str, at_once: int | None = None
) -> Iterator[R | BadFile]:
    """Runs `work` on each item in threads, in order, with few results in memory at a time."""

    def attempt(item: T) -> R | BadFile:
        try:
            return work(item)
        except BadFile as error:
            return error

    workers = at_once or min(os.cpu_count() or 1, 16)
    with ThreadPoolExecutor(workers) as pool, threadpool_limits(1, "blas"):  # Its threads would fight with ours.
        chunks = (items[start : start + 4 * workers] for start in range(0, len(items), 4 * workers))
        results = itertools.chain.from_iterable(pool.map(attempt, chunk) for chunk in chunks)
        began = stopwatch.seconds()
        for done, result in enumerate(progress(results, label, len(items)), 1):
            if done >= 4 * workers:  # Before that, one file's delay says little of the rate.
                stopwatch.check_rate(label, began, done, len(items))
            yield result


def run_all(
    work: Callable[[T], R], items: Sequence[T], label: str, remedy: str = _MEND, at_once: int | None = None
) -> list[R]:
    """Does `attempt_all`, and then refuses all the bad files at once."""
    results = list(attempt_all(work, items, label, at_once))
    refuse([result for result in results if isinstance(result, BadFile)], remedy)
    return cast(list[R], results)


def refuse(problems: Sequence[object], remedy: str = _MEND) -> None:
    """Raises one error for all the bad files, if there are any."""
    if problems:
        listed = bullets([str(problem) for problem in problems], 50)
        raise UserError(f"These files cannot be used ({len(problems)}):{listed}\n{remedy}")


def decode_once(
    name: str, key: object, items: Sequence[T], decode: Callable[[T], Batch], at_once: int | None = None
) -> tuple[dict[str, np.ndarray], str]:
    """Returns `decode` of every item, stacked, and a hash of its `hash` column. `key` must cover all its inputs."""

    def build(folder: Path) -> None:
        problems, hasher = [], hashlib.sha256()
        for number, example in enumerate(attempt_all(decode, items, f"Decoding {name}", at_once)):
            if isinstance(example, BadFile):
                problems.append(example)
                continue
            if problems:  # The rest are decoded only to list every bad file.
                continue
            columns = {column: np.asarray(value) for column, value in example.items()}
            if number == 0:
                announce(folder, len(items) * sum(value.nbytes for value in columns.values()))
            for column, value in columns.items():
                _append(folder / f"{column}.npy", value, len(items))
            hasher.update(example["hash"].tobytes())
        refuse(problems)
        (folder / "content").write_text(hasher.hexdigest())

    folder = cached(name, (VERSION, key), build)
    arrays = {path.stem: np.load(path, mmap_mode="r") for path in folder.glob("*.npy")}
    return arrays, (folder / "content").read_text()


def _append(path: Path, row: np.ndarray, rows: int) -> None:
    """Adds a row to a `.npy` file. Plain writes report a full disk; writing through a memory map would crash."""
    with path.open("ab") as file:
        if not file.tell():
            header = {"descr": row.dtype.str, "fortran_order": False, "shape": (rows, *row.shape)}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(row.tobytes())


class Store:
    """Cases in one file of the cache, read by memory map, so that a patch costs only its own bytes."""

    def __init__(
        self,
        name: str,
        key: object,
        items: Sequence[T],
        decode: Callable[[T], Batch],
        at_once: int | None = None,
        patch: tuple[int, ...] = (),
    ) -> None:
        """Fills the cache. `decode` gives `inputs` and a `hash`; with labels, a `mask` and any other `targets`.

        If a `patch` is one slice, the cases are laid out by slices, so that it is one run of bytes.
        """
        outer = patch.index(1) if 1 in patch else 0

        def build(folder: Path) -> None:
            def save(index: int) -> dict[str, Any]:
                case = decode(items[index])
                entry = {"hash": case.pop("hash").item().decode()}
                case |= _spots(case["mask"].astype(np.uint8, copy=False)) if "mask" in case else {}
                if index == 0:
                    announce(folder, len(items) * sum(value.nbytes for value in case.values()), exact=False)
                for column, value in case.items():
                    axis = outer if column in ("inputs", "mask") else 0
                    value = np.ascontiguousarray(np.moveaxis(value, axis, 0))
                    view = np.moveaxis(value, 0, axis)
                    with lock:
                        entry[column] = (view.dtype.str, view.shape, file.tell(), view.strides)
                        file.write(value.data if value.size else b"")
                        file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
                return entry

            lock = threading.Lock()
            with (folder / "cases").open("wb") as file:
                entries = run_all(save, range(len(items)), f"Decoding {name}", at_once=at_once)
            (folder / "index.json").write_text(json.dumps(entries))

        self.folder = cached(name, (key, VERSION, outer), build)
        self.index = json.loads((self.folder / "index.json").read_text())
        self.content = digest([entry["hash"] for entry in self.index])
        self._bytes = np.memmap(self.folder / "cases", mode="r") if self.index else b""

    def column(self, index: int, name: str) -> np.ndarray:
        dtype, shape, offset, strides = self.index[index][name]
        return np.ndarray(shape, dtype, self._bytes, offset, strides)

    def whole(self, names: Sequence[str], columns: dict[str, np.ndarray] | None = None) -> Threaded:
        """Returns the whole cases, for scoring, each with its row of any further `columns`."""

        def make(index: int, _: object) -> Batch:
            targets = "targets" if "targets" in self.index[index] else "mask"
            example = {"inputs": self.column(index, "inputs"), "targets": self.column(index, targets)}
            return example | {name: column[index] for name, column in (columns or {}).items()}

        return Threaded(make, names)


class Patches(Computed):
    """One random patch a case. With the chance `foreground`, it is centred on a random class other than 0."""

    def __init__(self, store: Store, names: Sequence[str], size: tuple[int, ...], foreground: float) -> None:
        super().__init__(self._labelled, names)
        self._store, self._size, self._foreground = store, size, foreground
        self.reads_in_threads = math.prod(size) >= _WORTH_THREADS

    def without_targets(self) -> Computed:
        examples = copy.copy(self)
        examples.make = self._unlabelled
        return examples

    def _labelled(self, index: int, rng: np.random.Generator | None) -> Batch:
        assert rng is not None
        inputs, mask, spots = (self._store.column(index, name) for name in ("inputs", "mask", "spots"))
        room = np.maximum(np.subtract(mask.shape, self._size), 0)
        corner = rng.integers(room + 1)
        if len(spots) and rng.random() < self._foreground:
            centre = spots[rng.integers(len(spots)), rng.integers(_SPOTS)]
            corner = np.minimum(np.maximum(centre - np.array(self._size) // 2, 0), room)
        return {"inputs": _cut(inputs, corner, self._size, 0), "targets": _cut(mask, corner, self._size, IGNORE)}

    def _unlabelled(self, index: int, rng: np.random.Generator | None) -> Batch:
        """Cuts a patch anywhere. `outside` marks the padding of a case that is smaller than the patch."""
        assert rng is not None
        inputs = self._store.column(index, "inputs")
        shape = inputs.shape[:-1]
        corner = rng.integers(np.maximum(np.subtract(shape, self._size), 0) + 1)
        outside = _cut(np.broadcast_to(False, shape), corner, self._size, True)
        return {"inputs": _cut(inputs, corner, self._size, 0), "outside": outside}


def centre_of(inputs: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return _cut(inputs, np.maximum(np.subtract(inputs.shape[:-1], size), 0) // 2, size, 0)


def _cut(array: np.ndarray, corner: np.ndarray, size: tuple[int, ...], fill: int) -> np.ndarray:
    """Cuts out a patch. An array that is smaller is padded on both sides, and any other is not copied."""
    patch = array[tuple(slice(at, at + side) for at, side in zip(corner.tolist(), size, strict=True))]
    if patch.shape[: len(size)] == size:
        return patch
    padded = np.full(size + patch.shape[len(size) :], fill, patch.dtype)
    padded[tuple(slice((side - n) // 2, (side + n) // 2) for side, n in zip(size, patch.shape, strict=False))] = patch
    return padded


def count_classes(mask: np.ndarray) -> np.ndarray:
    """Counts each of the 256 values of a mask's low byte, which is its class."""
    chunks = np.array_split(mask.ravel("K"), 1 + mask.size // 2**22)
    # Pillow counts bytes as they are, where `bincount` would widen them to 64 bits.
    return np.sum([Image.fromarray(chunk.astype(np.uint8)[None]).histogram() for chunk in chunks], axis=0)


def _spots(mask: np.ndarray) -> dict[str, np.ndarray]:
    """Returns evenly spread positions of each foreground class."""
    counts = count_classes(mask)
    spots = []
    for label in np.flatnonzero(counts[1:IGNORE]) + 1:
        places = np.flatnonzero(mask == label)[np.linspace(0, counts[label] - 1, _SPOTS).astype(int)]
        spots.append(np.stack(np.unravel_index(places, mask.shape), axis=-1))
    return {"spots": np.array(spots, np.int32).reshape(-1, _SPOTS, mask.ndim)}
