"""The one cache root. An entry appears whole or not at all."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from common.errors import UserError


def cache_root() -> Path:
    """`$KIREJI_CACHE`, else `kireji` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "kireji"
    return Path(os.environ.get("KIREJI_CACHE") or default).expanduser().absolute()


def digest(*parts: object) -> str:
    """A short hash that is the same in every process and release."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:20]


def cached(name: str, key: object, build: Callable[[Path], None]) -> Path:
    """The cache folder for `key`. If it is missing, `build` fills a draft that is then renamed."""
    folder = cache_root() / name / digest(key)
    if folder.exists():
        return folder
    draft = folder.with_suffix(f".draft-{uuid.uuid4().hex}")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with exclusively(folder.with_suffix(".lock")) as alone:
            if folder.exists():
                return folder
            for abandoned in folder.parent.glob(f"{folder.name}.draft-*") if alone else ():
                shutil.rmtree(abandoned, ignore_errors=True)
            draft.mkdir()
            build(draft)
            draft.rename(folder)
    except OSError as error:
        if not folder.exists():  # Otherwise another run finished first, with the same result.
            raise UserError(
                f"Could not fill the cache in {folder.parent}: {error}. "
                "Free some space, or set KIREJI_CACHE to a writable folder."
            ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


@contextlib.contextmanager
def exclusively(lock: Path) -> Iterator[bool]:
    """Waits for `lock`. Yields False on a file system without `flock`, such as some NFS mounts."""
    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            held = True
        except OSError:
            held = False
        yield held
