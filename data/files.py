"""Finds the files that people mean, and passes over what their systems leave beside them."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from kireji.common.errors import UserError

_SYSTEM = {
    "__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini",
    "lost+found",
}  # fmt: skip


def folded(name: str) -> str:
    """Folds a name, so that it matches whatever its case, and however macOS spells its accents."""
    return unicodedata.normalize("NFC", name).casefold()


def visible(folder: Path) -> list[Path]:
    """Lists the entries of `folder` in order, without hidden and system files."""
    try:
        return sorted(p for p in folder.iterdir() if not p.name.startswith(".") and folded(p.name) not in _SYSTEM)
    except OSError as error:
        raise UserError(f"The folder {folder} cannot be read: {error.strerror}.") from error


def child(folder: Path, *names: str) -> Path | None:
    """Returns the first of `names` that is in `folder`, in any case."""
    entries = {folded(path.name): path for path in visible(folder)}
    return next((entries[name] for name in names if name in entries), None)


def walk(folder: Path, suffixes: tuple[str, ...], skip: tuple[str, ...] = ()) -> Iterator[Path]:
    """Yields the files below `folder` with one of `suffixes`. Follows links, but not in circles or into `skip`."""
    if (real := os.path.realpath(folder)) in skip:
        return
    for path in visible(folder):
        if path.is_dir():
            yield from walk(path, suffixes, (*skip, real))
        elif path.name.lower().endswith(suffixes):
            yield path


def stem(path: Path, suffixes: tuple[str, ...]) -> str:
    """Returns the name without its suffix, which may be a double one such as `.nii.gz`."""
    suffix = max((s for s in suffixes if path.name.lower().endswith(s)), key=len, default=path.suffix)
    return path.name[: len(path.name) - len(suffix)]


def without_suffix(name: str, suffixes: tuple[str, ...]) -> str:
    """Returns a path less the longest of `suffixes` that it ends in, if any."""
    lower = name.lower()
    return name[: len(name) - max((len(suffix) for suffix in suffixes if lower.endswith(suffix)), default=0)]


def natural(name: str) -> str:
    """Returns a sort key that puts 2 before 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)


def read_text(path: Path) -> str:
    """Reads a list or description that the user wrote, in UTF-8."""
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
