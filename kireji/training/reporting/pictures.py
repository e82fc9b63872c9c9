"""Draws examples: as one sheet, as an album for `compare`, and from an objective's training pictures."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from kireji.common.files import drafted
from kireji.data.augment.encoding import denormalize
from kireji.data.examples import IGNORE
from kireji.data.formats.images import PALETTE, overlay, resize_mask
from kireji.data.source import Source
from kireji.training.tasks.base import Picture, displayed, fullest_slice

_HEIGHT, _LINE, _GAP, _SHEET_WIDTH = 192, 15, 6, 1600
_FONT = ImageFont.load_default(12)


def _fitted(line: str, width: int) -> str:
    """Shortens a line to fit, from the left, since a path's end says the most."""
    cuts = (line, *(f"...{line[start:]}" for start in range(len(line))))
    return next((cut for cut in cuts if _FONT.getlength(cut) <= width), "")


def map_panels(picture: Picture) -> dict[str, np.ndarray]:
    """Renders each of the picture's maps as RGB, at the size of its image."""
    return {name: _panel(np.asarray(array), picture.image) for name, array in picture.maps.items()}


def _panel(array: np.ndarray, image: np.ndarray) -> np.ndarray:
    size = image.shape[1::-1]
    if array.ndim == 3 and array.shape[-1] == 3:
        return np.asarray(Image.fromarray(displayed(array)).resize(size, Image.Resampling.BILINEAR))
    plane = np.atleast_2d(np.nan_to_num(array.squeeze().astype(np.float32)))
    plane = plane.reshape(-1, *plane.shape[-2:]).mean(0)  # Over heads, or a volume's first axis.
    level = (plane - plane.min()) / (np.ptp(plane) or 1)
    level = np.asarray(Image.fromarray(level).resize(size, Image.Resampling.NEAREST))
    heat = np.clip(3 * level[..., None] - np.arange(3), 0, 1)  # From black through red and yellow to white.
    return (0.3 * image + 0.7 * 255 * heat).astype(np.uint8)


def _strip(picture: Picture) -> Image.Image:
    masks = (resize_mask(np.asarray(mask, np.uint8), picture.image.shape[:2]) for mask in picture.masks.values())
    panels = [picture.image, *(overlay(picture.image, mask) for mask in masks), *map_panels(picture).values()]
    return Image.fromarray(np.concatenate(panels, axis=1))


def _tile(picture: Picture) -> Image.Image:
    strip = _strip(picture)
    small = strip.height < _HEIGHT
    width = max(round(strip.width * _HEIGHT / strip.height), 1)
    strip = strip.resize((width, _HEIGHT), Image.Resampling.NEAREST if small else Image.Resampling.BILINEAR)
    titles = [title.split("\n") for title in (picture.caption, *picture.masks, *picture.maps)]
    tile = Image.new("RGB", (width + _GAP, _HEIGHT + len(titles[0]) * _LINE + 2 * _GAP), "white")
    tile.paste(strip)
    draw, room = ImageDraw.Draw(tile), width // len(titles)
    for i, lines in enumerate(titles):
        for j, line in enumerate(lines):
            draw.text((i * room + 2, _HEIGHT + 2 + j * _LINE), _fitted(line, room - _GAP), "black", _FONT)
    return tile


def _legend(pictures: list[Picture], classes: Sequence[str], width: int) -> Image.Image:
    """Draws the colour of each class that the masks show."""
    shown = sorted({int(label) for picture in pictures for mask in picture.masks.values() for label in np.unique(mask)})
    columns = max(width // 150, 1)
    legend = Image.new("RGB", (width, -(-len(shown) // columns) * (_LINE + _GAP)), "white")
    draw = ImageDraw.Draw(legend)
    for i, label in enumerate(shown):
        x, y = i % columns * 150 + 2, i // columns * (_LINE + _GAP)
        name = "ignored" if label == IGNORE else classes[label] if label < len(classes) else str(label)
        draw.rectangle((x, y, x + 12, y + 12), tuple(PALETTE[label % 256].tolist()), "grey")
        draw.text((x + 18, y), _fitted(name, 126), "black", _FONT)
    return legend


def save_sheet(pictures: list[Picture], classes: Sequence[str], path: Path) -> None:
    if not pictures:  # This host had only padding to score.
        return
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


def save_album(pictures: dict[int, Picture], path: Path) -> None:
    """Writes a ZIP with each picture's panels side by side. A file's comment has its caption and titles, in JSON."""
    with drafted(path) as draft, zipfile.ZipFile(draft, "w") as album:
        for row, picture in pictures.items():
            strip = _strip(picture)
            entry = zipfile.ZipInfo(f"{row}.png" if strip.height < _HEIGHT / 2 else f"{row}.jpeg")
            entry.comment = json.dumps([picture.caption[:2000], *picture.masks, *picture.maps]).encode()
            with album.open(entry, "w") as file:
                strip.save(file, entry.filename.rpartition(".")[2], quality=88)


def as_pictures(arrays: dict[str, np.ndarray], source: Source) -> list[Picture]:
    """Converts an objective's arrays, with a row an example. `image` is the input; integers are classes, or −1."""
    examples = [{name: rows[row] for name, rows in arrays.items()} for row in range(len(arrays["image"]))]
    return [_picture(example.pop("image"), example, source) for example in examples]


def _picture(image: np.ndarray, others: dict[str, np.ndarray], source: Source) -> Picture:
    if source.pixels:
        image = np.rint(255 * np.clip(denormalize(image, source), 0, 1)).astype(np.uint8)  # type: ignore[arg-type]
    caption = "\n".join(f"{name}: {_spelled(value, source)}" for name, value in others.items() if not value.ndim)
    grids = {name: value for name, value in others.items() if value.ndim}
    masks = {name: np.where(grid < 0, IGNORE, grid) for name, grid in grids.items() if grid.dtype.kind in "iub"}
    maps = {name: grid for name, grid in grids.items() if name not in masks}
    if source.rank == 3:
        first = next(iter(masks.values()), np.zeros(image.shape[:-1]))
        cut = fullest_slice((first != 0) & (first != IGNORE))
        image = np.rot90(image[cut])
        masks, maps = ({name: np.rot90(grid[cut]) for name, grid in each.items()} for each in (masks, maps))
    return Picture(displayed(image), caption, masks, maps)


def _spelled(value: np.ndarray, source: Source) -> str:
    if value.dtype.kind == "f":
        return f"{value:.3g}"
    return source.class_names()[value] if value >= 0 else "none"
