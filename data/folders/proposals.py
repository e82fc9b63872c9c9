"""Finds `data.images` and `data.masks` patterns that fit a folder's files, for a refusal to offer."""

import itertools
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from kireji.common.errors import bullets
from kireji.data import files
from kireji.data.folders.naming import ALIASES

_SPLIT_WORD = re.compile(f"(?<![a-z])({'|'.join(sorted(ALIASES, key=len, reverse=True))})", re.IGNORECASE)
_MASK_WORD = re.compile(r"mask|label|seg|ann|manual|truth|(?<![a-z])gt", re.IGNORECASE)
_IMAGE_WORD = re.compile(r"imag|img|jpe?g", re.IGNORECASE)
_SEPARATOR = re.compile(r"[ ._-]")
_LAST_WORD = re.compile(r"(?<=[ _/-])[^ ._/{}-]+(?=\.[^/]*$)")
_WORD_BEFORE_NUMBER = re.compile(r"[^\W\d_]+(?=\d)")
_MOST_PATTERNS = 60

Family = dict[tuple[str, ...], str]
"""The files that one pattern fits, by the values of its fields."""


def propose(names: Sequence[str], suffixes: tuple[str, ...], channels: bool = False) -> list[tuple[str, str]]:
    """Proposes up to three (images, masks) patterns, likeliest first. With `channels`, a case may be many files."""
    words = {ALIASES[found[0].lower()] for name in names if (found := _SPLIT_WORD.search(name))}
    in_splits = _best(_families(names, suffixes, has_splits=True)) if "train" in words else []
    # The word may only be part of each case's name, as in `BraTS20_Training_001`.
    proposals = in_splits or _best(_families(names, suffixes, has_splits=False))
    return (_with_channels(proposals) if channels else proposals)[:3]


def _best(families: dict[str, Family]) -> list[tuple[str, str]]:
    """Returns the pairs of patterns that pair the most files."""
    ranked = []
    for first, second in itertools.combinations(families, 2):
        images, masks = sorted((first, second), key=_mask_likeness)
        keys = families[images].keys() & families[masks].keys()
        paired = frozenset((families[images][key], families[masks][key]) for key in keys)
        if len(paired) > 1 and all(image != mask for image, mask in paired) and _fields(images) == _fields(masks):
            plausible = _mask_likeness(images)[0] <= 0 < _mask_likeness(masks)[0]
            rank = (-len(paired), not plausible, "{split}" not in images, -_spelled_out(images + masks))
            ranked.append((rank, images, masks, paired))
    ranked.sort(key=lambda row: row[:3])

    chosen: dict[frozenset[tuple[str, str]], tuple[str, str]] = {}
    for rank, images, masks, paired in ranked:
        as_good = rank[0] <= ranked[0][0][0] / 2 and rank[1] <= ranked[0][0][1]
        if as_good and not any(paired <= other for other in chosen):
            chosen[paired] = (images, masks)
    return list(chosen.values())


def advice(names: Sequence[str], suffixes: tuple[str, ...], channels: bool = False) -> str:
    """Words the end of a refusal: flags that can be pasted into a shell."""
    lines = [
        f"--data.images={shlex.quote(images)} --data.masks={shlex.quote(masks)}"
        for images, masks in propose(names, suffixes, channels)
    ]
    if lines:
        return f"These patterns fit its files:{bullets(lines)}"
    return "Name the files with patterns, such as --data.images='scans/{id}.*' --data.masks='truth/{id}_mask.*'."


def _families(names: Sequence[str], suffixes: tuple[str, ...], has_splits: bool) -> dict[str, Family]:
    """Returns the patterns that fit the most files."""
    counts = Counter(pattern for name in names for pattern, _ in _readings(name, suffixes, has_splits))
    common = {pattern for pattern, count in counts.most_common(_MOST_PATTERNS) if count > 1}
    families: dict[str, Family] = defaultdict(dict)
    for name in names:
        for pattern, key in _readings(name, suffixes, has_splits):
            if pattern in common:
                families[pattern][key] = name
    return families


def _readings(name: str, suffixes: tuple[str, ...], has_splits: bool) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields each pattern that this file could be an instance of, with the values of its fields."""
    path = files.without_suffix(name, suffixes)
    suffix, split = name[len(path) :].lower(), ""
    if has_splits and (found := _SPLIT_WORD.search(path)):
        split = ALIASES[found[0].lower()]
        path = re.sub(f"(?<![A-Za-z]){found[0]}", "{split}", path)
    *folders, stem = path.split("/")
    cuts = [separator.start() for separator in _SEPARATOR.finditer(stem)]
    starts, ends = [0, *(cut + 1 for cut in cuts[:2])], [*cuts[-3:], len(stem)]
    if word := _WORD_BEFORE_NUMBER.match(stem):
        starts.append(word.end())
    for start, end in itertools.product(starts, ends):
        if (value := stem[start:end]) and "{" not in value:
            last = f"{stem[:start]}{{id}}{stem[end:]}{suffix}"
            yield "/".join([*folders, last]), (split, value)
            if folders and "{" not in folders[-1]:
                yield "/".join([*folders[:-1], "{folder}", last]), (split, value, folders[-1])
    for at, value in enumerate(folders):
        if "{" not in value:
            inside = [part.replace(value, "{id}", 1) for part in (*folders[at:], stem)]
            yield "/".join([*folders[:at], *inside]) + suffix, (split, value)


def _fields(pattern: str) -> set[str]:
    return set(re.findall(r"\{\w+\}", pattern))


def _spelled_out(pattern: str) -> int:
    return len(re.sub(r"\{\w+\}", "", pattern))


def _mask_likeness(pattern: str) -> tuple[int, int]:
    """Ranks a pattern. Of two, the greater is the masks'."""
    words = len(_MASK_WORD.findall(pattern)) or -len(_IMAGE_WORD.findall(pattern))
    return words, len(pattern)


def _with_channels(proposals: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Joins the proposals whose images differ only in their last word."""
    joined = defaultdict(list)
    for images, masks in proposals:
        joined[_LAST_WORD.sub("{channel}", images, count=1), masks].append((images, masks))
    return [proposal if len(alike) > 1 else alike[0] for proposal, alike in joined.items()]
