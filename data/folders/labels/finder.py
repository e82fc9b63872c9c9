"""Finds the image that a table's cell means."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kireji.data import files
from kireji.data.folders.labels import numbers
from kireji.data.folders.naming import ALIASES


class Finder:
    """Finds files by any ending of their path, in any case, with or without extension, also after foreign folders."""

    def __init__(self, root: Path, pictures: Sequence[Path], suffixes: tuple[str, ...]) -> None:
        self.root, self._suffixes, self._known = root, suffixes, set(pictures)
        self._by_ending: dict[str, list[Path]] = defaultdict(list)
        self._by_number: dict[int, list[Path]] = defaultdict(list)
        self._folders: set[str] = set()
        for path in pictures:
            *folders, name = map(files.folded, path.relative_to(root).parts)
            stem = files.folded(files.stem(path, suffixes))
            self._folders.update(folders)
            for start in range(len(folders) + 1):
                for ending in (name, stem):
                    self._by_ending["/".join([*folders[start:], ending])].append(path)
            if stem.isdecimal():
                self._by_number[int(stem)].append(path)

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else str(path)

    def split_of(self, path: Path) -> str | None:
        """Returns the split that the file's top folder is named for."""
        return ALIASES.get(files.folded(self.name_of(path).partition("/")[0]))

    def find(self, cell: str, split: str | None) -> list[Path]:
        """Returns the files that a cell means. Of several, those in the folder of the row's own split."""
        parts = path_parts(cell)
        try:
            if (exact := self.root / cell.replace("\\", "/")).is_file() or exact in self._known:
                return [exact]
        except (OSError, ValueError):  # Not even a possible name.
            return []
        matches = next(filter(None, self._candidates(parts)), [])
        return [path for path in matches if split and self.split_of(path) == split] or matches

    def _candidates(self, parts: list[str]) -> Iterator[list[Path]]:
        """Yields the files with each ending of the path, the longest first, and then those with its number."""
        for start in range(len(parts)):
            matches = self._by_ending.get("/".join(parts[start:]), [])
            if start and parts[start - 1] in self._folders:
                # That folder is here too and lacks the file, so a namesake from another folder will not do.
                matches = [path for path in matches if self.name_of(path).count("/") == len(parts) - start - 1]
            yield matches
        if len(parts) == 1:  # A spreadsheet turns the id 007 into 7.
            name = files.without_suffix(parts[0], self._suffixes)
            if (number := numbers.whole(name)) is not None:
                yield self._by_number.get(number, [])


def path_parts(cell: str) -> list[str]:
    """Splits a path of any system, or a URL, into its folded folders and name."""
    if cell.lower().startswith(("file://", "http://", "https://")):
        cell = unquote(urlsplit(cell.replace("[", "%5B").replace("]", "%5D")).path)
    return [part for part in files.folded(cell).replace("\\", "/").split("/") if part not in ("", ".")]
