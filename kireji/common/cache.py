"""The cache. An entry is a folder that appears whole or not at all, and is built again if it is found damaged.

NAME/        the content
NAME.seal    its sizes and checksums
NAME.lock    held while it is built or removed
NAME.use     held, shared, by each process that reads it; its date is the last use
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from humanize import naturalsize

from kireji.common.console import command, log, progress
from kireji.common.errors import UserError
from kireji.common.files import Busy, exclusively, write_atomically

ALWAYS_READ = 64_000_000
"""A folder of up to this many bytes is read whole at each check. Of a larger one, only the files written to since."""


@dataclass(frozen=True)
class Mark:
    """The size, checksum and change time of one file."""

    size: int
    checksum: int
    changed: int
    """The file's `ctime`. Every write moves it, and no tool can set it back."""


@dataclass(frozen=True)
class Seal:
    """The sizes and checksums of a folder's files as they were built."""

    marks: dict[str, Mark]
    origin: str = ""
    """The data that the folder was made from, for people to read."""

    @classmethod
    def of(cls, folder: Path, origin: str) -> "Seal":
        files = [path for path in folder.rglob("*") if path.is_file()]
        marks = {str(path.relative_to(folder)): _mark(path) for path in progress(files, "Sealing", len(files))}
        seal = cls(marks, origin)
        if seal.large:  # A power cut could leave zeros in a file that looks unchanged.
            for path in files:
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        return seal

    @classmethod
    def read(cls, path: Path) -> "Seal | None":
        """Reads a seal, or returns None if it is missing or damaged."""
        try:
            fields = json.loads(path.read_bytes())
            return cls({name: Mark(**mark) for name, mark in fields["marks"].items()}, fields["origin"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write(self, path: Path) -> None:
        write_atomically(path, json.dumps(asdict(self)))

    @property
    def large(self) -> bool:
        return sum(mark.size for mark in self.marks.values()) > ALWAYS_READ

    def damage(self, folder: Path, path: Path, thorough: bool = False) -> str | None:
        """What is wrong with `folder`, if anything. The seal at `path` notes files that were only touched or copied."""
        read_all = thorough or not self.large
        marks = {}
        for name, sealed in progress(self.marks.items(), "Checking the cache", len(self.marks)):
            try:
                status = os.stat(folder / name)
                if status.st_size != sealed.size:
                    return f"{name} has {status.st_size:,} of {sealed.size:,} bytes"
                marks[name] = _mark(folder / name) if read_all or status.st_ctime_ns != sealed.changed else sealed
            except OSError as error:
                return f"{name} cannot be read: {error.strerror}"
            if marks[name].checksum != sealed.checksum:
                return f"{name} has changed"
        if self.large and marks != self.marks:
            with contextlib.suppress(OSError):  # A read-only cache still serves.
                Seal(marks, self.origin).write(path)
        return None


def _mark(path: Path) -> Mark:
    import google_crc32c

    checksum = 0
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        while chunk := file.read(1 << 20):
            checksum = google_crc32c.extend(checksum, chunk)
    return Mark(status.st_size, checksum, status.st_ctime_ns)


_MOST_HELD = 64
_held: deque[int] = deque()
"""The open `.use` files of the entries that this process used last. A run needs fewer than ten."""


@dataclass(frozen=True)
class Entry:
    """One folder of the cache, and the small files beside it."""

    folder: Path

    def beside(self, suffix: str) -> Path:
        return self.folder.with_suffix(suffix)

    def seal(self) -> Seal | None:
        return Seal.read(self.beside(".seal"))

    def damage(self, thorough: bool = False) -> str | None:
        """Why the content cannot be trusted, or None if it can."""
        seal = self.seal()
        if not (seal and self.folder.is_dir()):
            return "it has no checksums"
        return seal.damage(self.folder, self.beside(".seal"), thorough)

    def fill(self, build: Callable[[Path], None], origin: str) -> None:
        """Has `build` fill a draft, which then takes the folder's place. The caller holds the lock."""
        self._remove_drafts()
        draft = self._new_draft()
        try:
            draft.mkdir()
            build(draft)
            Seal.of(draft, origin).write(self.beside(".seal"))
            self._set_aside()
            draft.rename(self.folder)
        finally:
            self._remove_drafts()

    def hold(self) -> None:
        """Marks the entry as in use until this process ends, where the file system allows it."""
        use = self.beside(".use")
        with contextlib.suppress(OSError):
            use.parent.mkdir(parents=True, exist_ok=True)
            use.touch()
        with contextlib.suppress(OSError):
            _held.append(os.open(use, os.O_RDONLY))
            fcntl.flock(_held[-1], fcntl.LOCK_SH)  # `filelock` has no shared `flock`.
        if len(_held) > _MOST_HELD:
            os.close(_held.popleft())

    def in_use(self) -> bool:
        """Whether a live process reads or builds it. Without `flock` that cannot be told, and counts as no."""
        for suffix in (".use", ".lock"):
            try:
                with self.beside(suffix).open("r+") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            except OSError:
                continue
        return False

    def remove(self) -> None:
        """Deletes the entry, or raises `Busy` if a live process reads or builds it."""
        with exclusively(self.beside(".lock"), wait=False), self.beside(".use").open("a") as use:
            try:
                fcntl.flock(use, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Busy(self.folder) from None
            except OSError:
                log.warning("This file system cannot tell whether a run is using %s.", self.folder)
            self._set_aside()
            self._remove_drafts()
            for suffix in (".seal", ".use", ".lock"):
                self.beside(suffix).unlink(missing_ok=True)

    def size(self) -> int:
        """Returns the entry's bytes, with the drafts that a killed process left."""
        total = 0
        for folder in (self.folder, *self._drafts()):
            for path in folder.rglob("*"):
                with contextlib.suppress(FileNotFoundError):  # It may be being built.
                    total += path.lstat().st_size if path.is_file() else 0
        return total

    def last_used(self) -> float:
        paths = (self.folder, self.beside(".use"), self.beside(".lock"))
        return max((path.stat().st_mtime for path in paths if path.exists()), default=0)

    def _new_draft(self) -> Path:
        return self.beside(f".draft-{uuid.uuid4().hex}")

    def _drafts(self) -> list[Path]:
        return list(self.folder.parent.glob(f"{self.folder.name}.draft-*"))

    def _set_aside(self) -> None:
        """Makes the folder a draft, so that it is never seen half deleted."""
        if self.folder.exists():
            self.folder.rename(self._new_draft())

    def _remove_drafts(self) -> None:
        for draft in self._drafts():
            shutil.rmtree(draft, ignore_errors=True)


PROGRAMS, DOWNLOADS = "xla", "tfds"
"""The two folders that libraries fill. They have no seal, since each file in them has checksums of its own."""


def cache_root() -> Path:
    """`$KIREJI_CACHE`, else `kireji` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "kireji"
    return Path(os.environ.get("KIREJI_CACHE") or default).expanduser().absolute()


def digest(*parts: object) -> str:
    """A short hash that is the same in every process and release."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:20]


def cached(name: str, key: object, build: Callable[[Path], None]) -> Path:
    """The cache folder for `key`. If it is missing or damaged, `build` fills a draft that takes its place."""
    entry = Entry(cache_root() / name / digest(key))
    if entry.folder.exists():
        entry.hold()
        if not entry.damage():
            return entry.folder
    try:
        entry.folder.parent.mkdir(parents=True, exist_ok=True)
        with exclusively(entry.beside(".lock")):
            if damage := entry.damage():  # Another process may have built it while this one waited.
                if entry.folder.exists():
                    log.warning("The cache entry %s is built again: %s.", entry.folder, damage)
                entry.fill(build, _origin(key))
            entry.hold()
    except OSError as error:
        raise UserError(f"Could not fill the cache in {entry.folder.parent}: {error}. {_remedy()}") from error
    return entry.folder


def cached_json(name: str, key: object, compute: Callable[[], object]) -> Any:
    """Returns the JSON value that `compute` gives, such as a survey of files. It runs once for each `key`."""

    def build(folder: Path) -> None:
        (folder / "result.json").write_text(json.dumps(compute()))

    return json.loads((cached(name, ("json", key), build) / "result.json").read_bytes())


def announce(draft: Path, size: int, exact: bool = True) -> None:
    """Says how many bytes `build` is about to write. Refuses what is certain not to fit."""
    amount = naturalsize(size) if exact else f"about {naturalsize(size)}"
    log.info("Caching %s in %s. This happens once.", amount, draft.parent)
    disk = shutil.disk_usage(draft)
    if disk.total and size > disk.free:  # Some mounts report no size at all.
        problem = f"The cache needs {amount}, and {draft.parent} has {naturalsize(disk.free)} free. {_remedy()}"
        if exact:
            raise UserError(problem)
        log.warning("%s", problem)


def entries() -> dict[str, Entry]:
    """Lists our entries by name. The cache root may hold other people's files too."""
    root = cache_root()
    found = [path.with_suffix("") for path in (*root.glob("*/*.lock"), *root.glob(f"{PROGRAMS}/*"))]
    folders = {path for path in found if re.fullmatch("[0-9a-f]{20}", path.name)}
    if (root / DOWNLOADS).is_dir():
        folders.add(root / DOWNLOADS)
    return {str(folder.relative_to(root)): Entry(folder) for folder in sorted(folders)}


def _remedy() -> str:
    return f"Free some space (`{command('cache')}` lists the cache), or set KIREJI_CACHE to a writable folder."


def _origin(key: object) -> str:
    """The folder that holds all the files that `key` names."""
    paths = [text for text in _texts(key) if os.path.isabs(text)]
    return os.path.commonpath(paths) if paths else ""


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str | Path):
        yield str(value)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
