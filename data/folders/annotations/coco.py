"""COCO's instance files: one JSON file lists images, categories, and a polygon or run lengths for each object."""

from pathlib import Path
from typing import Any

import numpy as np

from kireji.common.console import log
from kireji.data.folders.annotations.drawing import (
    UNKNOWN,
    CompressedRuns,
    Drawing,
    Polygons,
    Region,
    Runs,
    Shape,
    blamed_on,
    box,
)
from kireji.data.formats.images import BadFile


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and ("annotations" in content or {"images", "categories"} <= content.keys())


def read(file: Path, content: dict[str, Any]) -> tuple[list[Drawing], list[str]]:
    """Reads a drawing for each listed image, and the categories in the order of their ids."""
    if content.get("annotations") in (None, []):  # A test set's list of images.
        return [], []
    with blamed_on(file, "it is not a valid COCO file"):
        names = {category["id"]: str(category["name"]) for category in content["categories"]}
        drawings = {image["id"]: _blank(file, image) for image in content["images"]}
        if len(drawings) < len(content["images"]):
            raise ValueError("two images have one id")

        boxes = 0
        for annotation in content["annotations"]:
            if annotation["image_id"] not in drawings or annotation["category_id"] not in names:
                raise ValueError(f"annotation {annotation.get('id')} is of an image or a category that is not listed")
            drawing = drawings[annotation["image_id"]]
            if segmentation := annotation.get("segmentation"):
                name, is_crowd = names[annotation["category_id"]], bool(annotation.get("iscrowd"))
                drawing.shapes.append(Shape(name, _region(segmentation, drawing), is_crowd=is_crowd))
            else:
                left, top, width, height = annotation["bbox"]
                drawing.shapes.insert(0, Shape(UNKNOWN, box(left, top, left + width, top + height)))
                boxes += 1

        if boxes and boxes == len(content["annotations"]):
            raise BadFile(f"{file}: it has boxes but no outlines; export it for segmentation")
        if boxes:
            log.warning("%d objects in %s have a box but no outline. Their boxes are ignored.", boxes, file)
        return list(drawings.values()), _categories(content)


def _blank(file: Path, image: dict[str, Any]) -> Drawing:
    sized = image.get("height") and image.get("width")
    return Drawing(file, str(image["file_name"]), [], (int(image["height"]), int(image["width"])) if sized else None)


def _region(segmentation: Any, drawing: Drawing) -> Region:
    if isinstance(segmentation, list):
        outlines = segmentation if isinstance(segmentation[0], list) else [segmentation]
        return Polygons([np.array(outline, float).reshape(-1, 2) for outline in outlines])

    height, width = segmentation["size"]
    if drawing.size not in (None, (height, width)):
        raise ValueError(f"a mask of {drawing.image} is {width}×{height}, which is not that image's size")
    if isinstance(segmentation["counts"], str):
        return CompressedRuns(segmentation["counts"])

    # The counts take turns, starting with pixels outside the object.
    counts = np.array(segmentation["counts"], np.int64)
    if counts.sum() != height * width:
        raise ValueError(f"the run lengths of {drawing.image} do not add up to its size")
    starts = np.cumsum(counts) - counts
    return Runs(starts[1::2], counts[1::2])


def _categories(content: dict[str, Any]) -> list[str]:
    """Lists the categories, but for those that only head others, such as Roboflow's one for the project."""
    categories = sorted(content["categories"], key=lambda category: category["id"])
    used = {annotation["category_id"] for annotation in content["annotations"]}
    headings = {c.get("supercategory") for c in categories if c["id"] in used}
    return [str(c["name"]) for c in categories if c["id"] in used or c["name"] not in headings]
