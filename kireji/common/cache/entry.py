"""One folder of the cache, and the small files beside it.

NAME/        the content
NAME.seal    its sizes and checksums
NAME.lock    held while it is built or removed
NAME.use     held, shared, by each process that reads it; its date is the last use
"""

import contextlib
import fcntl
import os
import shutil
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kireji.common.cache.seal import Seal
from kireji.common.console import log
from kireji.common.locks import Busy, exclusively

_MOST_HELD = 64
_held: deque[int] = deque()
"""The open `.use` files of the entries that this process used last. A run needs fewer than ten."""


@dataclass(frozen=True)
class Entry:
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
        """Raises `Busy` if a live process reads or builds it."""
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
        """In bytes, with the drafts that a killed process left."""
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
