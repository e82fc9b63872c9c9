"""The one cache root. An entry appears whole or not at all, and is built again if it is found damaged."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from humanize import naturalsize

from kireji.common.cache.entry import Entry
from kireji.common.console import command, log
from kireji.common.errors import UserError
from kireji.common.locks import exclusively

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
        if not entry.seal() and not os.access(entry.folder.parent, os.W_OK):
            log.warning("%s has no checksums and is read-only, so it is used unchecked.", entry.folder)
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
    """By name, all that Kireji put in the cache root, which may hold other people's files too."""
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
