"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with shapes in per cent of the image."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from kireji.data.folders.annotations.drawing import Drawing, Polygons, Region, Shape, blamed_on
from kireji.data.formats.images import BadFile

_SHAPES = {"points", "rle", "radiusX", "width"}


def is_label_studio(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, dict) and ({"data", "annotations"} <= first.keys() or "annotation_id" in first)


def before_upload(image: str) -> str:
    """Removes what Label Studio puts before the name of an uploaded file."""
    return re.sub(r"^.*/[0-9a-f]{8}-", "", image)


def read(file: Path, tasks: list[dict[str, Any]]) -> list[Drawing]:
    """Reads a drawing for each task that someone has annotated."""
    with blamed_on(file, "it is not a valid Label Studio export"):
        found = ((task, _results(file, task)) for task in tasks)
        return [_drawing(file, _image(task), results) for task, results in found if results is not None]


def _image(task: dict[str, Any]) -> str:
    data = task.get("data", task)
    texts = [text for text in (data.get("image"), *data.values()) if isinstance(text, str)]
    address = next((text for text in texts if re.search(r"\.[A-Za-z]\w{1,3}(\?|$)", text)), texts[0])
    return unquote(re.sub(r"^.*[?&]d=|\?.*", "", address))


def _results(file: Path, task: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Returns the task's regions as JSON-MIN has them: each one mapping with its shape, its labels and the size."""
    if "annotations" not in task:
        return [item for value in task.values() if isinstance(value, list) for item in value if isinstance(item, dict)]
    finished = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
    chosen = [annotation for annotation in finished if annotation.get("ground_truth")] or finished
    if len(chosen) > 1:
        raise BadFile(f"{file}: {_image(task)} has {len(chosen)} annotations; mark one as the ground truth")
    regions: dict[object, dict[str, Any]] = {}
    for number, result in enumerate(chosen[0]["result"] if chosen else ()):  # A shape and its labels may be two.
        regions.setdefault(result.get("id", number), {}).update(result | result.get("value", {}))
    return list(regions.values()) if chosen else None


def _drawing(file: Path, image: str, results: list[dict[str, Any]]) -> Drawing:
    shapes, size = [], None
    for result in (result for result in results if _SHAPES & result.keys() and "keypointlabels" not in result):
        size = int(result["original_height"]), int(result["original_width"])
        labels = [label for key, value in result.items() if key.endswith("labels") for label in value]
        shapes.append(Shape(str(labels[0]).strip() if labels else "foreground", _region(result, size)))
    return Drawing(file, image, shapes, size)


def _region(result: dict[str, Any], size: tuple[int, int]) -> Region:
    to_pixels = np.divide(size[::-1], 100)
    if "rle" in result:
        return _Brush(bytes(result["rle"]))
    if "points" in result:
        return Polygons([np.array(result["points"], float).reshape(-1, 2) * to_pixels])
    if "radiusX" in result:
        angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
        outline = np.stack([np.cos(angles), np.sin(angles)], -1) * (result["radiusX"], result["radiusY"])
    else:
        outline = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (result["width"], result["height"])
    cosine, sine = np.cos(angle := np.radians(result.get("rotation", 0))), np.sin(angle)
    return Polygons([outline * to_pixels @ [[cosine, sine], [-sine, cosine]] + to_pixels * (result["x"], result["y"])])


@dataclass(frozen=True)
class _Brush:
    """RGBA bytes as a stream of bits: their number, a word's size, four sizes of lengths, and then the runs."""

    packed: bytes

    def pixels(self, height: int, width: int) -> np.ndarray:
        bits, at = f"{int.from_bytes(self.packed):0{8 * len(self.packed)}b}", 0

        def take(count: int) -> int:
            nonlocal at
            return int(bits[at : (at := at + count)], 2)

        if take(32) != 4 * height * width:
            raise ValueError(f"a brush stroke does not fit an image of {width}×{height}")
        word, sizes = take(5) + 1, [take(4) + 1 for _ in range(4)]
        values, filled = np.zeros(4 * height * width, np.uint8), 0
        while filled < len(values):
            repeats, length = take(1), take(sizes[take(2)]) + 1
            values[filled : filled + length] = take(word) if repeats else [take(word) for _ in range(length)]
            filled += length
        alpha = values.reshape(height, width, 4)[..., 3]
        return alpha > alpha.max() // 2
