"""Lays examples out on one sheet."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from data.examples import IGNORE
from data.formats.images import PALETTE, overlay
from training.tasks.base import Picture

_HEIGHT, _LINE, _GAP, _SHEET_WIDTH = 192, 15, 6, 1600
_FONT = ImageFont.load_default(12)


def _fitted(line: str, width: int) -> str:
    """Cuts from the left, since a path's end says the most."""
    cuts = (line, *(f"...{line[start:]}" for start in range(len(line))))
    return next((cut for cut in cuts if _FONT.getlength(cut) <= width), "")


def _tile(picture: Picture) -> Image.Image:
    panels = [picture.image, *(overlay(picture.image, mask) for mask in picture.masks.values())]
    strip = Image.fromarray(np.concatenate(panels, axis=1))
    small = strip.height < _HEIGHT
    width = max(round(strip.width * _HEIGHT / strip.height), 1)
    strip = strip.resize((width, _HEIGHT), Image.Resampling.NEAREST if small else Image.Resampling.BILINEAR)
    titles = [title.split("\n") for title in (picture.caption, *picture.masks)]
    tile = Image.new("RGB", (width + _GAP, _HEIGHT + len(titles[0]) * _LINE + 2 * _GAP), "white")
    tile.paste(strip)
    draw, room = ImageDraw.Draw(tile), width // len(titles)
    for i, lines in enumerate(titles):
        for j, line in enumerate(lines):
            draw.text((i * room + 2, _HEIGHT + 2 + j * _LINE), _fitted(line, room - _GAP), "black", _FONT)
    return tile


def _legend(pictures: list[Picture], classes: Sequence[str], width: int) -> Image.Image:
    """The colour of each class that the masks show."""
    shown = sorted({int(label) for picture in pictures for mask in picture.masks.values() for label in np.unique(mask)})
    columns = max(width // 150, 1)
    legend = Image.new("RGB", (width, -(-len(shown) // columns) * (_LINE + _GAP)), "white")
    draw = ImageDraw.Draw(legend)
    for i, label in enumerate(shown):
        x, y = i % columns * 150 + 2, i // columns * (_LINE + _GAP)
        name = "ignored" if label == IGNORE else classes[label] if label < len(classes) else str(label)
        draw.rectangle((x, y, x + 12, y + 12), tuple(PALETTE[label].tolist()), "grey")
        draw.text((x + 18, y), _fitted(name, 126), "black", _FONT)
    return legend


def save_sheet(pictures: list[Picture], classes: Sequence[str], path: Path) -> None:
    tiles = [_tile(picture) for picture in pictures]
    width, height = np.max([tile.size for tile in tiles], axis=0).tolist()
    columns = min(max(_SHEET_WIDTH // width, 1), len(tiles))
    bottom, legend = -(-len(tiles) // columns) * height, _legend(pictures, classes, columns * width)
    sheet = Image.new("RGB", (legend.width, bottom + legend.height), "white")
    for i, tile in enumerate(tiles):
        sheet.paste(tile, (i % columns * width, i // columns * height))
    sheet.paste(legend, (0, bottom))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)
