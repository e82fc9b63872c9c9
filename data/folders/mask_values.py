"""Works out how a folder's masks spell their classes: as indices, grey levels, a palette or colours.

Every pixel becomes an integer code: a level stands for itself, and a colour is COLOUR + 0xRRGGBB.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from common.errors import UserError
from data.examples import IGNORE
from data.formats import images

COLOUR = 1 << 24
_MOST_GUESSED = 64
HINT = "If the values are meant, list them in class order with --data.mask_values."


@dataclass(frozen=True)
class Survey:
    """What one mask holds."""

    shape: list[int]
    codes: list[int]
    counts: list[int]
    indices: list[int] | None
    """For a palette image, the index behind each code."""
    one_bit: bool
    smeared: bool


def spell(code: int) -> str:
    return f"#{code - COLOUR:06x}" if code >= COLOUR else str(code)


def parse(value: str) -> int:
    if re.fullmatch(r"#[0-9a-fA-F]{6}", value):
        return int(_colour_codes(np.array(list(bytes.fromhex(value[1:])))))
    if not value.isdecimal():
        raise UserError(f"--data.mask_values takes numbers and colours such as #ff0000, not {value!r}.")
    return int(value)


def _colour_codes(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = (rgb[..., i].astype(np.int32) for i in range(3))
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def _codes(image: Image.Image, path: Path) -> np.ndarray:
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if not ((values == np.rint(values)) & (values >= 0) & (values < COLOUR)).all():
            raise images.BadFile(f"{path}: a mask must hold whole numbers from 0 up")
        return values.astype(np.int32)
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L"))
    rgba = np.asarray(image.convert("RGBA"))
    codes, alpha = _colour_codes(rgba), rgba[..., 3]
    if image.mode == "P" or alpha.min() == alpha.max():
        return codes
    # A layer painted over transparency, which is the background. If all the paint is black, it is the foreground.
    painted = alpha > alpha.max() // 2
    return np.where(painted, codes if codes[painted].any() else 255, 0)


def _has_fringe(codes: np.ndarray, counts: np.ndarray, values: np.ndarray) -> bool:
    """Whether a 0/255 mask has levels in between that fill no area, as resizing leaves along its edges."""
    between = values[1:-1]
    if not (len(between) and values[0] == 0 and values[-1] == 255 and between.max() > 32):
        return False
    corner = codes[:-1, :-1]
    solid = corner[(corner == codes[1:, :-1]) & (corner == codes[:-1, 1:]) & (corner == codes[1:, 1:])]
    return bool(np.isin(solid, between).sum() < 0.1 * counts[1:-1].sum())


def survey(path: Path) -> Survey:
    with images.opened(path) as image:
        pixels, indices = _codes(image, path), None
        if image.mode == "P":
            indices, first, counts = np.unique(np.asarray(image), return_index=True, return_counts=True)
            codes = pixels.ravel()[first]
        else:
            codes, counts = np.unique(pixels, return_counts=True)
        smeared = (image.format == "JPEG" and len(codes) > 2) or (
            indices is None and _has_fringe(pixels, counts, codes)
        )
        listed = None if indices is None else indices.tolist()
        return Survey(
            list(pixels.shape), codes[:300].tolist(), counts[:300].tolist(), listed, image.mode == "1", smeared
        )


@dataclass(frozen=True)
class Legend:
    """How to read the masks of one folder."""

    values: tuple[int, ...]
    """The code of each class."""
    by_index: bool
    """Whether a palette's indices are the codes, and its colours mere decoration."""
    set_bit: int
    """The code of white in a 1-bit image."""

    def codes(self, found: Survey) -> list[int]:
        if found.one_bit:
            return [self.set_bit if code else 0 for code in found.codes]
        return found.indices if self.by_index and found.indices is not None else found.codes

    def counts(self, found: Survey) -> np.ndarray:
        """The pixels of each class."""
        return np.array(
            [
                sum(n for c, n in zip(self.codes(found), found.counts, strict=True) if c == value)
                for value in self.values
            ]
        )

    def read(self, path: Path) -> np.ndarray:
        with images.opened(path) as image:
            codes = np.asarray(image) if self.by_index and image.mode == "P" else _codes(image, path)
            codes = (codes > 0) * self.set_bit if image.mode == "1" else codes
        mask = np.full(codes.shape, IGNORE, np.uint8)
        for label, value in enumerate(self.values):
            mask[codes == np.int32(value)] = label
        return mask


def infer(surveys: dict[str, Survey], given: Sequence[str], classes: int) -> tuple[Legend, list[str]]:
    """The legend, and a line for each mask that does not fit it. `classes` is their number, or 0 if unknown."""
    wanted = tuple(map(parse, given))
    others = {code for s in surveys.values() if s.indices is None and not s.one_bit for code in s.codes}
    pairs = {pair for s in surveys.values() if s.indices for pair in zip(s.indices, s.codes, strict=True)}
    colours = [code for _, code in pairs]
    # Image optimisers number a palette anew in each file, and a grey palette only stores levels.
    steady = len({index for index, _ in pairs}) == len(pairs)
    grey = all(code < COLOUR for code in colours) and len(set(colours)) == len(pairs)
    by_index = steady and not grey and max([*others, *wanted], default=0) < COLOUR
    set_bit = 1 if 1 in others or 1 in wanted or (by_index and pairs) else 255
    reading = Legend((), by_index, set_bit)
    found = {path: set(reading.codes(s)) for path, s in surveys.items()}

    problems = {}
    for path, s in surveys.items():
        rare = sum(count < 1e-3 * np.prod(s.shape) for count in s.counts)
        smeared = s.smeared or (not classes and len(s.codes) > 8 and 2 * rare > len(s.codes))
        if smeared and not found[path] <= set(wanted):
            cause = "JPEG smear or a resize; save masks as PNG, and resize them by nearest neighbour"
            problems[path] = f"{path}: its {len(s.codes)} values look like {cause}"
    clean = {path: codes for path, codes in found.items() if path not in problems}
    if not wanted:
        problems |= _ambiguous(clean, classes)
    values = wanted or _values(set().union(*(codes for path, codes in clean.items() if path not in problems)), classes)
    for path, codes in clean.items():
        if path not in problems and (strays := sorted(codes - {*values, IGNORE})):
            problems[path] = f"{path}: it has the values {', '.join(map(spell, strays[:6]))}, which belong to no class"
    return Legend(values, by_index, set_bit), list(problems.values())


def _values(codes: set[int], classes: int) -> tuple[int, ...]:
    ordered = sorted(codes, key=lambda code: code - COLOUR if code >= COLOUR else code * 0x010101)
    indices = [code for code in ordered if code != IGNORE]
    if codes <= {0, 255}:
        return (0, 255)
    if indices == list(range(1, len(indices) + 1)) and len(indices) > 1 and classes in (0, len(indices)):
        return tuple(indices)  # Counted from 1, as trimaps are.
    if classes and (len(codes) != classes or max(indices) < classes):
        return tuple(range(classes)) if max(indices) < COLOUR else tuple(ordered[:classes])
    # Small numbers are indices, among which 255 means "ignore". Spread-out levels and colours are ranked.
    return (
        tuple(range(max(indices) + 1)) if not classes and max(indices) < max(2 * len(indices), 24) else tuple(ordered)
    )


def _ambiguous(found: dict[str, set[int]], classes: int) -> dict[str, str]:
    """Masks whose values could be classes, but more likely are not."""
    union, sizes = set().union(*found.values()), [len(codes) for codes in found.values()]
    if union == {0, 1, 255} and not any({1, 255} <= codes for codes in found.values()):
        return {
            path: f"{path}: it has 0 and 255 where others have 0 and 1; save all alike"
            for path, codes in found.items()
            if 255 in codes
        }
    counted = all(codes == set(range(len(codes))) for codes in found.values())
    if not classes and (len(union) > _MOST_GUESSED or (counted and len(union) > 5 and len(set(sizes)) > 2)):
        usual = min(max(min(sizes), 2), _MOST_GUESSED)
        suspects = {path: codes for path, codes in found.items() if len(codes) > usual} or found
        return {
            path: f"{path}: its {len(codes)} values look like instance ids, not classes"
            for path, codes in suspects.items()
        }
    return {}
