"""Decodes a list of examples once, into cached arrays that are read by memory map."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from kireji.common.cache import announce, cached
from kireji.common.console import progress
from kireji.common.errors import UserError, bullets
from kireji.data.formats import buckets
from kireji.data.formats.images import BadFile

T = TypeVar("T")
R = TypeVar("R")
VERSION = 1
"""Part of every cache key. Raise it when decoding changes."""


def stamps(files: Iterable[Any]) -> list[object]:
    """What a cache key holds of its files: replacing, editing or moving one changes it."""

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
    digest = hashlib.sha256()
    for file in files:
        digest.update(file if isinstance(file, bytes) else file.read_bytes())
    return np.array(digest.hexdigest()[:24], "S24")


def attempt_all(
    work: Callable[[T], R], items: Sequence[T], label: str, at_once: int | None = None
) -> Iterator[R | BadFile]:
    """`work` on each item in threads, in order, with few results in memory at a time."""

    def attempt(item: T) -> R | BadFile:
        try:
            return work(item)
        except BadFile as error:
            return error

    workers = at_once or min(os.cpu_count() or 1, 16)
    with ThreadPoolExecutor(workers) as pool:
        chunks = (items[start : start + 4 * workers] for start in range(0, len(items), 4 * workers))
        results = itertools.chain.from_iterable(pool.map(attempt, chunk) for chunk in chunks)
        yield from progress(results, label, len(items))


def refuse(problems: Sequence[object], remedy: str = "Mend or remove them.") -> None:
    """One message for all the bad files, if there are any."""
    if problems:
        listed = bullets([str(problem) for problem in problems], 50)
        raise UserError(f"These files cannot be used ({len(problems)}):{listed}\n{remedy}")


def decode_once(
    name: str, key: object, items: Sequence[T], decode: Callable[[T], dict[str, np.ndarray]]
) -> tuple[dict[str, np.ndarray], str]:
    """`decode` of every item, stacked, and one hash of its `hash` column. `key` must cover all that shapes it."""

    def build(folder: Path) -> None:
        problems, digest = [], hashlib.sha256()
        for number, example in enumerate(attempt_all(decode, items, f"Decoding {name}")):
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
            digest.update(example["hash"].tobytes())
        refuse(problems)
        (folder / "content").write_text(digest.hexdigest())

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
