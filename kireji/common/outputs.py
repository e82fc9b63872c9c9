"""Writes a command's output. It replaces only what the same command wrote, if nobody has changed it since."""

import contextlib
import fcntl
import hashlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kireji.common.errors import UserError, bullets
from kireji.common.receipts import Receipts


@dataclass(frozen=True)
class Replacing:
    overwrite: bool = False
    """Also replace files that this command did not write, or that have changed since. An input is never replaced."""


class Output:
    """The folder that a command writes to. Call `check` before the work, and write inside `draft`.

    Args:
        folder: Where the files go.
        command: Who writes them. One command does not replace another's files.
        overwrite: Whether to replace the user's files too.
        inputs: Files that are never replaced, and folders in which the user's files are never replaced.
    """

    def __init__(self, folder: Path, command: str, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
        self.folder, self._command, self._overwrite = folder, command, overwrite
        self._inputs = set(map(_identity, inputs)) - {None}
        self._receipts = Receipts("written")

    def check(self, paths: Iterable[Path]) -> None:
        """Refuses unless each of these files is missing or may be replaced."""
        if lines := list(itertools.islice(filter(self._is_protected, paths), 6)):
            listed = bullets([*map(str, lines[:5]), *["..."] * (len(lines) > 5)])
            raise UserError(
                f"This could overwrite files that `{self._command}` did not write, or that have changed since:{listed}"
                "\nMove them, choose another --output, or add --overwrite=true."
            )

    def _is_protected(self, path: Path) -> bool:
        if not os.path.lexists(path):
            return False
        if path.is_dir():
            raise UserError(f"This could overwrite the folder {path}. Choose another --output.")
        if _identity(path) in self._inputs:
            raise UserError(f"This could overwrite {path}, which is an input. Choose another --output.")
        if self.wrote(path):
            return False
        if any(_identity(folder) in self._inputs for folder in (*path.absolute().parents, *path.resolve().parents)):
            raise UserError(f"This could overwrite {path}, which lies among the inputs. Choose another --output.")
        return not self._overwrite

    def wrote(self, path: Path) -> bool:
        """Tells whether this command has written a file of this name and content, in any folder."""
        return path.is_file() and os.access(path, os.R_OK) and self._receipt(path) in self._receipts

    def _receipt(self, path: Path) -> bytes:
        with path.open("rb") as file:
            return os.fsencode(f"{self._command}/{path.name}/") + hashlib.file_digest(file, "sha256").digest()

    @contextlib.contextmanager
    def draft(self, superseded: Iterable[Path] = ()) -> Iterator[Path]:
        """Yields a hidden folder. If the block succeeds, its files are published and `superseded` ones deleted."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with _hidden_folder(self.folder) as draft:
                yield draft
                names = [path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]
                stale = set(superseded) - {self.folder / name for name in names}
                self.check(stale)
                self.publish(draft, names)
                for path in stale:
                    path.unlink(missing_ok=True)
        except OSError as error:
            raise UserError(f"Cannot write to --output: {error}") from error

    def publish(self, draft: Path, names: Iterable[Path]) -> None:
        """Moves those of the named files that the draft holds into the folder."""
        names = [name for name in names if (draft / name).is_file()]
        self.check(self.folder / name for name in names)
        for name in names:
            self._receipts.add(self._receipt(draft / name))  # First, so that a kill leaves no file without one.
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(draft / name, self.folder / name)


class OutputFile(Output):
    """One file that a command writes. It is checked at once."""

    def __init__(self, path: Path, command: str, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
        super().__init__(path.parent, command, overwrite, inputs)
        self.path = path
        self.check([path])

    @contextlib.contextmanager
    def drafted(self) -> Iterator[Path]:
        with self.draft() as folder:
            yield folder / self.path.name


def _identity(path: Path) -> tuple[int, int] | None:
    """Returns what all names and links of one file share."""
    try:
        return (status := path.stat()).st_dev, status.st_ino
    except (OSError, ValueError):
        return None


@contextlib.contextmanager
def _hidden_folder(parent: Path) -> Iterator[Path]:
    """Yields a temporary folder, which is locked while in use. Deletes those that killed commands left."""
    for abandoned in parent.glob(".draft" + "[a-z0-9_]" * 8):
        with _locked(abandoned) as is_free:
            if is_free:
                shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=".draft", dir=parent) as draft, _locked(Path(draft)):
        yield Path(draft)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_held = True
        except OSError:
            is_held = False
        yield is_held
