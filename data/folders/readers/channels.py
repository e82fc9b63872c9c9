"""Finds the files of a case that has one for each channel.

`data.channel_patterns` holds a pattern for each channel, which is matched against the end of a path:
`{id}_0000`, `{id}/t1`, `t1/{id}`.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kireji.common.console import log
from kireji.data import files
from kireji.data.folders.patterns import Pattern
from kireji.data.formats.images import BadFile


class _CaseKey(NamedTuple):
    """What makes files one case."""

    folder: Path
    """The folder that the pattern starts from."""
    fields: tuple[str, ...]


def patterns_from(images: str, channels: Sequence[str], suffixes: tuple[str, ...]) -> tuple[str, ...]:
    """Derives the patterns from `data.images`, without the folders and the format that only the training data has."""
    if not channels:
        return ()
    parts = images.replace("\\", "/").replace("**/", "").replace("{split}", "*").split("/")
    start = next(at for at, part in enumerate(parts) if "{id}" in part or "{channel}" in part)
    ending = files.without_suffix("/".join(parts[start:]), (*suffixes, ".*"))
    return tuple(ending.replace("{channel}", channel) for channel in channels)


def patterns_like(paths: Sequence[Path], suffixes: tuple[str, ...]) -> tuple[str, ...]:
    """Derives the patterns from the files of one case that dataset.json lists."""
    if len(paths) < 2:
        return ()
    stems = [files.stem(path, suffixes) for path in paths]
    if len(set(stems)) == 1:
        return tuple(f"{path.parent.name}/{{id}}" for path in paths)
    shared = re.match(r".+(?=[ ._-])|", os.path.commonprefix(stems))
    if shared and shared[0]:
        return tuple("{id}" + stem.removeprefix(shared[0]) for stem in stems)
    return tuple(f"{{id}}/{stem}" for stem in stems)


class ChannelFiles:
    """Groups files into cases by `data.channel_patterns`."""

    def __init__(self, patterns: Sequence[str], suffixes: tuple[str, ...]) -> None:
        self._suffixes = suffixes
        self.patterns = [Pattern(text, suffixes) for text in patterns]
        self._listed: dict[_CaseKey, list[list[Path]]] = {}

    def cases(self, paths: Iterable[Path]) -> Iterator[tuple[Path, Path]]:
        """Yields one file of each case, and the case's own path. With one channel, any other file is a case too."""
        seen, others = set(), []
        for path in paths:
            member = self._member(path)
            if member is None and len(self.patterns) < 2:
                yield self._alone(path)
            elif member is None:
                others.append(path)
            elif member not in seen:
                seen.add(member)
                yield path, member.folder / "_".join(member.fields)
        if seen and others:
            log.info("Leaving out %d files that are named like no channel, such as %s.", len(others), others[0])
        else:
            yield from map(self._alone, others)

    def beside(self, path: Path) -> list[Path]:
        """Returns all the files of the case that `path` is a channel of, in order."""
        if len(self.patterns) < 2 or (member := self._member(path)) is None:
            return [path]
        found = self._listed.get(member)
        if not found or any(len(matches) != 1 or not matches[0].exists() for matches in found):
            self._listed = listed = self._list(member.folder)
            found = listed[member]
        for pattern, matches in zip(self.patterns, found, strict=True):
            if len(matches) != 1:
                raise BadFile(f"{path}: its case has {len(matches) or 'no'} files for the channel {pattern.text}")
        return [matches[0] for matches in found]

    def _list(self, folder: Path) -> dict[_CaseKey, list[list[Path]]]:
        """Finds the files of each channel for all the cases of a folder, so that it is searched once."""
        listed: dict[_CaseKey, list[list[Path]]] = defaultdict(lambda: [[] for _ in self.patterns])
        for channel, pattern in enumerate(self.patterns):
            for file in folder.glob("/".join(["[!.]*"] * (1 + pattern.text.count("/")))):
                if member := _member(file, pattern):
                    listed[member][channel].append(file)
        return listed

    def _alone(self, path: Path) -> tuple[Path, Path]:
        return path, Path(os.path.abspath(path)).with_name(
            path.name if path.is_dir() else files.stem(path, self._suffixes)
        )

    def _member(self, path: Path) -> _CaseKey | None:
        return next(filter(None, (_member(path, pattern) for pattern in self.patterns)), None)


def _fields(path: Path, pattern: Pattern) -> dict[str, str] | None:
    return pattern.match("/".join(Path(os.path.abspath(path)).parts[-1 - pattern.text.count("/") :]))


def _member(path: Path, pattern: Pattern) -> _CaseKey | None:
    fields = _fields(path, pattern)
    if not fields:
        return None
    return _CaseKey(Path(os.path.abspath(path)).parents[pattern.text.count("/")], tuple(fields.values()))
