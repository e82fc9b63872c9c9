"""Pairs images with masks by the path patterns `data.images` and `data.masks`.

    {id}        pairs the files, with every other field that both patterns have
    {split}     train, valid or test, in any usual spelling
    {group}     the patient or slide, whose files stay in one split
    {channel}   orders the files of one case
    {class}     names the class that a mask file marks
    *           anything within one name
    **/         any folders, or none. If both patterns have it, it pairs like a field

A field stays within one name, and has one value wherever it is repeated. Where a name can be divided in several
ways, {id} takes as much as it can. Case does not matter. An ending of `.*`, or none, is any format that is read.

    names = names_below(root, suffixes)
    pairing = pair(root, names, Pattern(images, suffixes), Pattern(masks, suffixes))
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.folders.naming import ALIASES, FileEntry
from kireji.data.folders.nnunet import Fold

Fields = dict[str, str]

SPLIT_WORDS = ALIASES | {"tr": "train", "va": "valid", "ts": "test"}
_FOLDERS = "_folders"
_PIECES = re.compile(r"(\{[A-Za-z]\w*\}|\*\*/|\*+)", re.ASCII)
_ANY_SPLIT = "|".join(sorted(SPLIT_WORDS, key=len, reverse=True))


class Pattern:
    """A path pattern for files that end in one of `suffixes`."""

    def __init__(self, text: str, suffixes: tuple[str, ...] = ()) -> None:
        self.text, self.suffixes = text, suffixes
        plain = unicodedata.normalize("NFC", text).replace("\\", "/").removeprefix("./").removesuffix("/")
        pieces = _PIECES.split(plain.removesuffix(".*"))
        literal = "".join(pieces[::2])
        if "{id}" not in pieces or {"{", "}"} & set(literal):
            raise UserError(f"The pattern {text!r} needs {{id}}, and braces only around fields: images/{{id}}.png.")
        if plain.startswith(("/", "~", "../")):
            raise UserError(f"The pattern {text!r} must be a path below --data.dir: images/{{id}}.png.")
        self._has_suffix = plain.lower().endswith(suffixes)
        self._strict = _compile(pieces, _ANY_SPLIT)
        self._loose = _compile(pieces, "[^/]+?")
        self.fields = frozenset(self._strict.groupindex)
        self.specificity = len(files.without_suffix(literal, suffixes))
        """A file that fits two patterns belongs to the one that spells out more of it."""

    def match(self, name: str, any_split: bool = False) -> Fields | None:
        """Returns the fields of a path below the data folder, or None if it does not fit."""
        name = unicodedata.normalize("NFC", name)
        regex = self._loose if any_split else self._strict
        found = None if self._has_suffix else regex.fullmatch(files.without_suffix(name, self.suffixes))
        found = found or regex.fullmatch(name)
        return found.groupdict() if found else None

    def matches(self, names: Iterable[str]) -> dict[str, Fields]:
        return {name: fields for name in names if (fields := self.match(name)) is not None}


def _compile(pieces: list[str], split: str) -> re.Pattern[str]:
    bodies = {"id": "[^/]+", "split": split, _FOLDERS: "(?:[^/]+/)*"}
    seen, parts = set(), []
    for piece in pieces:
        if not _PIECES.fullmatch(piece):
            parts.append(re.escape(piece))
        elif set(piece) == {"*"}:
            parts.append("[^/]*?")
        else:
            name = _FOLDERS if piece == "**/" else piece[1:-1]
            parts.append(f"(?P={name})" if name in seen else f"(?P<{name}>{bodies.get(name, '[^/]+?')})")
            seen.add(name)
    return re.compile("".join(parts), re.IGNORECASE | re.DOTALL)


@dataclass
class Pairing:
    """What two patterns found. Nothing is printed or refused yet, so that layouts can be tried in turn."""

    entries: list[FileEntry] = field(default_factory=list)
    """The images that have a mask."""
    unmasked: list[FileEntry] = field(default_factory=list)
    """The images that have none."""
    problems: list[str] = field(default_factory=list)
    """A line for each image with the wrong channels, or with masks that may be another's."""
    unused: list[Path] = field(default_factory=list)
    """The masks that have no image."""
    unknown_split: list[str] = field(default_factory=list)
    """Files that would be images if their {split} were a known word."""
    channels: tuple[str, ...] = ()
    """The values of {channel}, in order."""
    folds: list[Fold] = field(default_factory=list)
    """Those that the dataset's lists give."""

    def warn(self) -> None:
        """Says what is left out, or looks unintended."""
        if self.unused:
            log.warning("%d masks have no image and are left out, such as %s.", len(self.unused), self.unused[0])
        if self.unknown_split:
            message = "%d files are left out because their {split} is none of train, val and test, such as %s."
            log.warning(message, len(self.unknown_split), self.unknown_split[0])
        users = defaultdict(list)
        for entry in self.entries:
            users[entry.mask].append(entry.name)
        if shared := [names for mask, names in users.items() if mask and len(names) > 1]:
            message = "%d masks serve several images, such as %s. If those are one case's channels, use {channel}."
            log.warning(message, len(shared), " and ".join(shared[0][:2]))


def names_below(root: Path, suffixes: tuple[str, ...]) -> list[str]:
    """Lists the paths that patterns are matched against. List them once, however many patterns are tried."""
    depth = len(root.parts)
    return ["/".join(path.parts[depth:]) for path in files.walk(root, suffixes)]


def pair(root: Path, names: Sequence[str], images: Pattern, masks: Pattern | None) -> Pairing:
    """Pairs `names` in time linear in their number. Without `masks`, every image is `unmasked`."""
    pictures = images.matches(names)
    labels = masks.matches(names) if masks else {}
    for name in pictures.keys() & labels.keys():
        del (pictures if masks and masks.specificity >= images.specificity else labels)[name]
    shared = sorted(images.fields & masks.fields - {"channel", "class"}) if masks else []
    by_key = defaultdict(list)
    for name, fields in labels.items():
        by_key[_key(fields, shared)].append(name)

    pairing = Pairing()
    cases = _cases(root, pictures, images, pairing)
    classes = _classes(masks, labels, by_key.values()) if masks else {}
    users = Counter(_key(pictures[entry.name], shared) for entry in cases)
    for entry in cases:
        found = by_key.get(key := _key(pictures[entry.name], shared), [])
        if len(found) > 1 and (users[key] > 1 or not classes and are_versions(found)):
            pairing.problems.append(f"{entry.image}: it has several masks: {', '.join(found[:8])}")
        elif found:
            paired = _entry(root, entry.name, labels[found[0]] | pictures[entry.name])
            named = tuple(classes[name] for name in found if classes)
            paired = with_masks(paired, [root / name for name in found])
            pairing.entries.append(replace(paired, channels=entry.channels, mask_classes=named))
        else:
            pairing.unmasked.append(entry)
    wanted = {_key(fields, shared) for fields in pictures.values()}
    pairing.unused = [root / name for key, found in by_key.items() if key not in wanted for name in found]
    if "split" in images.fields:
        rest = (name for name in names if name not in pictures and name not in labels)
        pairing.unknown_split = [name for name in rest if images.match(name, any_split=True)]
    return pairing


def with_masks(entry: FileEntry, masks: Sequence[Path]) -> FileEntry:
    return replace(entry, mask=masks[0], masks=tuple(masks) if masks[1:] else ())


def are_versions(masks: Sequence[str] | Sequence[Path]) -> bool:
    """Tells whether two masks of one image have one name but for its format or case, and so are not its parts."""
    stems = {files.folded(re.sub(r"\.[a-z]\w{1,3}(\.gz)?$", "", Path(mask).name.lower())) for mask in masks}
    return len(stems) < len(masks)


def _classes(masks: Pattern, labels: dict[str, Fields], by_image: Collection[list[str]]) -> dict[str, str]:
    """Returns each mask's class: its {class}, or else the words that tell one image's masks apart, if those recur."""
    if "class" in masks.fields:
        return {name: fields["class"] for name, fields in labels.items()}
    wildcard = list(re.finditer(r"(?<![*.])\*(?!\*)", masks.text))[-1:]
    if not wildcard or all(len(found) < 2 for found in by_image):
        return {}
    named = Pattern(f"{masks.text[: wildcard[0].start()]}{{class}}{masks.text[wildcard[0].end() :]}", masks.suffixes)
    matches = named.matches(labels).items()
    classes = {name: fields["class"].removeprefix(fields["id"]).strip(" _-") for name, fields in matches}
    words = {re.sub(r"[\W\d_]", "", files.folded(name)) for name in classes.values()}
    are_names = len(classes) == len(labels) and "" not in words and 1 < len(words) <= len(labels) / 2
    return _without_counters(classes, by_image) if are_names else {}


def _without_counters(classes: dict[str, str], by_image: Collection[list[str]]) -> dict[str, str]:
    """Makes `cell_1` and `cell_2` one class, if each image counts its own from the start. `rib_5` stays."""
    words = {name: label.rstrip("0123456789").rstrip(" _-") for name, label in classes.items()}
    numbers: dict[str, list[list[int]]] = defaultdict(list)
    for found in by_image:
        for word in {words[name] for name in found}:
            ends = (classes[name].removeprefix(word).strip(" _-") for name in found if words[name] == word)
            numbers[word].append(sorted(int(end or 0) for end in ends))
    counted = {
        word
        for word, lists in numbers.items()
        if len(set(map(len, lists))) > 1 and all(n[0] <= 1 and n[-1] - n[0] == len(n) - 1 for n in lists)
    }
    return {name: words[name] if words[name] in counted else label for name, label in classes.items()}


def _key(fields: Fields, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(SPLIT_WORDS[files.folded(fields[n])] if n == "split" else files.folded(fields[n]) for n in names)


def _entry(root: Path, name: str, fields: Fields) -> FileEntry:
    split = SPLIT_WORDS[files.folded(fields["split"])] if "split" in fields else None
    group = files.folded(fields["group"]) if "group" in fields else None
    return FileEntry(root / name, name, split, group=group, id=fields["id"])


def _cases(root: Path, pictures: dict[str, Fields], images: Pattern, pairing: Pairing) -> list[FileEntry]:
    """Makes an entry for each image, or for each set of channels. An incomplete set goes to `pairing.problems`."""
    if "channel" not in images.fields:
        return [_entry(root, name, fields) for name, fields in pictures.items()]
    others = sorted(images.fields - {"channel"})
    spelled = {files.folded(fields["channel"]): fields["channel"] for fields in pictures.values()}
    order = sorted(spelled, key=files.natural)
    pairing.channels = tuple(spelled[channel] for channel in order)
    members = defaultdict(list)
    for name, fields in pictures.items():
        members[_key(fields, others)].append((files.folded(fields["channel"]), name))

    cases = []
    for found in members.values():
        channels, names = zip(*sorted(found, key=lambda member: files.natural(member[0])), strict=True)
        if list(channels) == order:
            first = _entry(root, names[0], pictures[names[0]])
            cases.append(replace(first, channels=tuple(root / name for name in names)))
        else:
            has, needs = ", ".join(channels), ", ".join(order[:12])
            pairing.problems.append(f"{root / names[0]}: its case has the channels {has}, but the dataset has {needs}")
    return cases


def folders_of(root: Path, paths: Iterable[Path], most: int = 4) -> str:
    """Names the folders that hold `paths`, for the line that says what became images and masks."""
    folders = sorted({path.parent for path in paths})
    shown = [f"{(f.relative_to(root) if f.is_relative_to(root) else f).as_posix()}/" for f in folders[:most]]
    rest = f" and {len(folders) - most:,} more folders" if len(folders) > most else ""
    return ", ".join(shown) + rest
