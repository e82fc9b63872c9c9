"""Lays examples out on one sheet."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from data.images import overlay
from training.tasks.base import Picture

_HEIGHT, _CAPTION, _GAP, _SHEET_WIDTH = 192, 32, 6, 1600


def _tile(picture: Picture) -> Image.Image:
    panels = [picture.image, *(overlay(picture.image, mask) for mask in picture.masks.values())]
    strip = Image.fromarray(np.concatenate(panels, axis=1))
    small = strip.height < _HEIGHT
    width = max(round(strip.width * _HEIGHT / strip.height), 1)
    strip = strip.resize((width, _HEIGHT), Image.Resampling.NEAREST if small else Image.Resampling.BILINEAR)
    tile = Image.new("RGB", (width + _GAP, _HEIGHT + _CAPTION + _GAP), "white")
    tile.paste(strip)
    draw, font = ImageDraw.Draw(tile), ImageFont.load_default(12)
    titles = [picture.caption or "input", *picture.masks]
    for i, title in enumerate(titles):
        draw.text((i * width // len(titles) + 2, _HEIGHT + 2), title, "black", font, spacing=2)
    return tile


def save_sheet(pictures: list[Picture], path: Path) -> None:
    tiles = [_tile(picture) for picture in pictures]
    width, height = max(tile.width for tile in tiles), tiles[0].height
    columns = min(max(_SHEET_WIDTH // width, 1), len(tiles))
    sheet = Image.new("RGB", (columns * width, -(-len(tiles) // columns) * height), "white")
    for i, tile in enumerate(tiles):
        sheet.paste(tile, (i % columns * width, i // columns * height))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)
