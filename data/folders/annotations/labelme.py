"""LabelMe's files: one JSON file of shapes for each image."""

import base64
import io
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from kireji.data.folders.annotations.drawing import Drawing, Polygons, Region, Shape, blamed_on, box

_PEN_RADIUS = 5
"""LabelMe's own export draws lines and points 10 pixels wide."""


def is_labelme(content: Any) -> bool:
    return isinstance(content, dict) and "shapes" in content


def read(file: Path, content: dict[str, Any]) -> Drawing:
    with blamed_on(file, "it is not a valid LabelMe file"):
        shapes = [Shape(str(s["label"]).strip(), _region(s), s.get("group_id")) for s in content["shapes"]]
        height, width = content.get("imageHeight"), content.get("imageWidth")
        size = (int(height), int(width)) if height and width else None
        return Drawing(file, str(content.get("imagePath") or file.stem), shapes, size)


@dataclass(frozen=True)
class _Bitmap:
    """A small PNG mask, whose corner lies at `left` and `top`."""

    png: bytes
    left: int
    top: int

    def pixels(self, height: int, width: int) -> np.ndarray:
        canvas = Image.new("L", (width, height))
        with Image.open(io.BytesIO(self.png), formats=["PNG"]) as patch:
            canvas.paste(patch.convert("L"), (self.left, self.top))
        return np.asarray(canvas) > 0


def _region(shape: dict[str, Any]) -> Region:
    points = np.array(shape["points"], float).reshape(-1, 2)
    match shape.get("shape_type") or "polygon":
        case "polygon" | "rotation" | "oriented_rectangle":
            return Polygons([points])
        case "rectangle":
            return box(*points.min(0), *points.max(0))
        case "circle":
            centre, on_rim = points
            return Polygons([_disc(centre, float(np.linalg.norm(on_rim - centre)))])
        case "line" | "linestrip":
            return Polygons([_stroke(start, end) for start, end in pairwise(points) if (start != end).any()])
        case "point" | "points":
            return Polygons([_disc(point, _PEN_RADIUS) for point in points])
        case "mask":
            left, top = points.min(0)
            return _Bitmap(base64.b64decode(shape["mask"]), int(left), int(top))
        case other:
            raise ValueError(f"shapes of the type {other!r} are not read")


def _disc(centre: np.ndarray, radius: float) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
    return centre + radius * np.stack([np.cos(angles), np.sin(angles)], axis=-1)


def _stroke(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    along_x, along_y = (end - start) / np.linalg.norm(end - start)
    sideways = _PEN_RADIUS * np.array([-along_y, along_x])
    return np.array([start + sideways, end + sideways, end - sideways, start - sideways])
