"""A seal records a folder's files as they were built, so that damage to them shows."""

import contextlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from kireji.common.console import progress
from kireji.common.files import write_atomically

ALWAYS_READ = 64_000_000
"""A folder of up to this many bytes is read whole at each check. Of a larger one, only the files written to since."""


@dataclass(frozen=True)
class Mark:
    """What a seal holds of one file."""

    size: int
    checksum: int
    changed: int
    """The file's `ctime`. Every write moves it, and no tool can set it back."""


@dataclass(frozen=True)
class Seal:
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
        """None if the seal is missing, or is damaged itself."""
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
