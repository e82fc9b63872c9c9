"""Atomic writes, and locks between processes."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the same suffix, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft{os.getpid()}{''.join(path.suffixes[-2:])[-32:]}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Writes to a temporary file, syncs it, then renames it."""
    with drafted(path) as draft, draft.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


LEASE_SECONDS = 15.0


class Busy(Exception):
    """A live process holds the lock."""


@contextlib.contextmanager
def exclusively(path: Path, wait: bool = True) -> Iterator[None]:
    """Holds the lock at `path`. Without `wait`, a live holder raises `Busy`.

    The kernel drops a `flock` when its process dies. Some NFS and Lustre mounts have no `flock`. There the holder
    renews a lease instead, and telling a dead holder from a live one takes `LEASE_SECONDS`.
    """
    import filelock

    # Its own fallback is a plain marker, which a holder that died on another node would keep for ever.
    flock = filelock.FileLock(path, fallback_to_soft=False)
    with contextlib.ExitStack() as held:
        try:
            try:
                held.enter_context(flock.acquire(blocking=wait))
            except (filelock.Timeout, PermissionError):
                raise
            except OSError:
                lease = filelock.SoftFileLease(path.with_suffix(".lease"), lease_duration=LEASE_SECONDS)
                held.enter_context(lease.acquire(timeout=-1 if wait else 1.5 * LEASE_SECONDS))
        except filelock.Timeout:
            raise Busy(path) from None
        yield
