"""Files in which a user names examples: a validation list, and a table of groups."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from kireji.common.errors import UserError, bullets
from kireji.data import files
from kireji.data.folders.entries import Entry
from kireji.data.folders.table import read_table

_FILE = ("file", "filename", "filepath", "path", "image", "case", "name", "id")
_GROUP = ("group", "patient", "patientid", "subject", "subjectid", "person", "slide")


class Index:
    """Finds entries by their id, or by any ending of their path, with or without its extension."""

    def __init__(self, entries: Sequence[Entry], suffixes: tuple[str, ...]) -> None:
        self._suffixes = suffixes
        self._places: dict[str, set[int]] = defaultdict(set)
        for place, entry in enumerate(entries):
            for name in filter(None, (*self._endings(entry.name), files.folded(entry.id), files.folded(entry.case))):
                self._places[name].add(place)

    def find(self, name: str) -> list[int]:
        """The places of the entries that share the longest ending with `name`."""
        known = (ending for ending in self._endings(name.strip().replace("\\", "/")) if ending in self._places)
        return sorted(self._places.get(next(known, ""), ()))

    def _endings(self, name: str) -> list[str]:
        parts = files.folded(files.without_suffix(name, self._suffixes)).split("/")
        return ["/".join(parts[start:]) for start in range(len(parts))]


def listed(path: Path, entries: Sequence[Entry], suffixes: tuple[str, ...]) -> list[int]:
    """The places of the entries that the lines of a text file name."""
    index = Index(entries, suffixes)
    found = {line: index.find(line) for line in files.read_text(path).splitlines() if line.strip()}
    if wrong := [f"{line}: {len(places) or 'no'} files match" for line, places in found.items() if len(places) != 1]:
        raise UserError(f"--data.valid_list: each line of {path} must name one example.{bullets(wrong)}")
    if not found:
        raise UserError(f"--data.valid_list: {path} is empty.")
    return [places[0] for places in found.values()]


def groups(path: Path, encoding: str, entries: Sequence[Entry], suffixes: tuple[str, ...]) -> list[str]:
    """Each entry's group. The table may have rows for other files too."""
    found = all_groups(path, encoding, entries, suffixes)
    counts = [(entry.name, len(named)) for entry, named in zip(entries, found, strict=True)]
    if wrong := [f"{name}: {count or 'no'} groups" for name, count in counts if count != 1]:
        raise UserError(f"--data.group_table: {path} must give each example one group.{bullets(wrong)}")
    return [named.pop() for named in found]


def all_groups(path: Path, encoding: str, entries: Sequence[Entry], suffixes: tuple[str, ...]) -> list[set[str]]:
    """For each entry, the groups of the rows that name it."""
    table = read_table(path, encoding, needed=[_FILE, _GROUP])
    names, labels = (table.cells(table.column(*headings) or 0) for headings in (_FILE, _GROUP))
    index = Index(entries, suffixes)
    found: list[set[str]] = [set() for _ in entries]
    for name, group in zip(names, labels, strict=True):
        for place in index.find(name) if group else []:
            found[place].add(files.folded(group))
    return found
