"""COCO, LabelMe and run-length tables give the masks that pycocotools gives."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO

from tests.folders import assert_masks, masks_by_name, message
from tests.helpers import photo, save

H, W = 40, 48


def outline(i):
    return [4.5 + i, 3, 30.2, 6 + i, 22, 18, 12, 33.7]


def filled(points):
    return rle.decode(rle.merge(rle.frPyObjects([points], H, W))) > 0


def blob(i):
    y, x = np.mgrid[:H, :W]
    return (y - 25) ** 2 + (x - 25 - i) ** 2 < 90


def edges(flat):
    """Where each run starts and ends."""
    return np.flatnonzero(np.diff(flat.astype(int), prepend=0, append=0))


def coco_of(numbers, categories=((7, "rust"), (3, "crack"))):
    ids = {name: number for number, name in categories}
    annotations = []
    for i in numbers:
        packed = rle.encode(np.asfortranarray(blob(i), np.uint8))["counts"].decode()
        counts = np.diff(edges(blob(i).ravel("F")), prepend=0, append=H * W).tolist()
        shapes = {
            "crack": [outline(i), [40, 1, 46, 1, 46, 9]],
            "rust": {"size": [H, W], "counts": [packed, counts][i % 2]},
        }
        for name, shape in shapes.items() if i != 5 else ():
            annotations.append({"id": len(annotations), "image_id": i, "category_id": ids[name], "segmentation": shape})
    return {
        "images": [{"id": i, "file_name": f"{i}.jpg", "height": H, "width": W} for i in numbers],
        "categories": [{"id": number, "name": name, "supercategory": "project"} for number, name in categories],
        "annotations": annotations,
    }


def by_pycocotools(i, labels=None):
    coco = COCO()
    coco.dataset = coco_of([i])
    coco.createIndex()
    mask = np.zeros((H, W), np.uint8)
    for annotation in coco.imgToAnns[i]:
        mask[coco.annToMask(annotation) > 0] = (labels or {3: 1, 7: 2})[annotation["category_id"]]
    return mask


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def pictures(root, place="images/{}.jpg", numbers=range(10)):
    for i in numbers:
        save(photo(i), root / place.format(i))
    return root


def test_coco_polygons_and_both_kinds_of_run_lengths(tmp_path, capsys):
    put(pictures(tmp_path) / "annotations/instances_default.json", coco_of(range(10)))
    splits, _ = assert_masks(tmp_path, by_pycocotools)
    assert splits.classes == ("background", "crack", "rust") and "Warning" not in capsys.readouterr().err
    for keys, labels in [
        ({"classes": "background,rust,crack"}, {3: 2, 7: 1}),
        ({"classes": "road,a,b"}, {3: 1, 7: 2}),
        ({"ignore_values": "crack"}, {3: 255, 7: 1}),
        ({"classes": "rust"}, {3: 0, 7: 1}),
        ({"nonzero_is_foreground": True}, {3: 1, 7: 1}),
    ]:
        assert_masks(tmp_path, lambda i, labels=labels: by_pycocotools(i, labels), **keys)


@pytest.mark.parametrize(
    ("folder", "file"), [("{}2017", "annotations/instances_{}2017.json"), ("{}", "{}/_annotations.coco.json")]
)
def test_coco_splits_with_one_set_of_names_and_their_own_ids(folder, file, tmp_path):
    categories = {"train": ((0, "project"), (1, "crack"), (2, "rust")), "val": ((1, "rust"), (2, "crack"))}
    for split, numbers in {"train": range(8), "val": range(3), "test": range(2)}.items():
        for i in numbers:
            save(photo(100 * len(split) + i), tmp_path / folder.format(split) / f"{i}.jpg")
        if split in categories:
            put(tmp_path / file.format(split), coco_of(numbers, categories[split]))
    splits, found = assert_masks(tmp_path, by_pycocotools)
    assert splits.classes == ("background", "crack", "rust")
    assert {split: len(masks) for split, masks in found.items()} == {"train": 8, "valid": 3}


def test_the_flag_picks_one_of_several_coco_files(tmp_path, capsys):
    put(pictures(tmp_path) / "all.json", coco_of(range(10)))
    put(tmp_path / "checked.json", coco_of(range(7)))
    assert "annotated twice" in message("unetr_folder", tmp_path)
    splits, _ = assert_masks(tmp_path, by_pycocotools, masks="checked.json")
    assert len(splits.train) + len(splits.valid) == 7 and "3 images are left out" in capsys.readouterr().err


def test_a_box_without_an_outline_is_ignored(tmp_path):
    coco = coco_of(range(10))
    coco["annotations"].append({"image_id": 5, "category_id": 3, "segmentation": [], "bbox": [2, 3, 10, 20]})
    put(pictures(tmp_path) / "coco.json", coco)
    boxed = np.zeros((H, W), np.uint8)
    boxed[3:23, 2:12] = 255
    assert_masks(tmp_path, lambda i: boxed if i == 5 else by_pycocotools(i))
    put(tmp_path / "coco.json", coco | {"annotations": coco["annotations"][-1:]})
    assert "boxes but no outlines" in message("unetr_folder", tmp_path)


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("annotations", {"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}),
        ("annotations", {"segmentation": [[1, 2, 3, 4, 5, 1e12]]}),
        ("annotations", {"segmentation": [[1, 2, 3, 4, 5, None]]}),
        ("annotations", {"segmentation": "polygon"}),
        ("annotations", {"segmentation": {"size": [H, W], "counts": [5, 5]}}),
        ("annotations", {"segmentation": {"size": [H, W], "counts": "55"}}),
        ("annotations", {"segmentation": {"size": [H, W], "counts": "5o"}}),
        ("annotations", {"segmentation": {"size": [H, W], "counts": "5ooo5"}}),
        ("annotations", {"segmentation": {"size": [W, H], "counts": [0, H * W]}}),
        ("annotations", {"category_id": 99}),
        ("images", {"file_name": "lost.jpg"}),
        ("images", {"id": 1}),
        ("categories", {"id": [1]}),
    ],
)
def test_a_damaged_coco_file_is_named(part, change, tmp_path):
    coco = coco_of(range(5))
    coco[part][0] |= change
    put(pictures(tmp_path, numbers=range(5)) / "coco.json", coco)
    assert message("unetr_folder", tmp_path).count("coco.json: ") == 1


def test_one_cut_file_among_sound_ones_is_named(tmp_path):
    put(pictures(tmp_path) / "train.json", coco_of(range(8)))
    put(tmp_path / "val.json", json.dumps(coco_of([8, 9]))[:-30])
    assert "val.json: it cannot be read as JSON" in message("unetr_folder", tmp_path)


def shape(label, kind, points, **more):
    return {"label": label, "shape_type": kind, "points": np.reshape(points, (-1, 2)).tolist(), **more}


def labelme(root, shapes, place="{}.json"):
    for i in range(10):
        content = {"shapes": shapes(i), "imagePath": "C:\\before\\renaming.jpg", "imageHeight": H, "imageWidth": W}
        put(root / place.format(i), content)
    return root


@pytest.mark.parametrize(("image", "file"), [("test_{}.jpg", "test_{}.json"), ("images/{}.jpg", "labels/{}.json")])
def test_labelme_polygons_boxes_and_bitmaps(image, file, tmp_path):
    Image.fromarray(np.eye(5, dtype=np.uint8)).save(png := io.BytesIO(), "PNG")

    def shapes(i):
        return [
            shape("rust", "polygon", outline(i)),
            shape("crack", "rectangle", [44, 30, 20, 10]),
            shape("_background_", "rectangle", [25, 15, 28, 18]),
            shape("__ignore__", "rectangle", [0, 38, 48, 40]),
            shape("crack", "mask", [42, 1, 46, 5], mask=base64.b64encode(png.getvalue()).decode()),
        ]

    def expected(i):
        mask = 2 * filled(outline(i))
        mask[10:30, 20:44], mask[15:18, 25:28], mask[38:] = 1, 0, 255
        mask[range(1, 6), range(42, 47)] = 1
        return mask

    root = labelme(pictures(tmp_path, image), shapes, file)
    splits, found = assert_masks(root, expected)
    assert splits.classes == ("background", "crack", "rust") and list(found) == ["train", "valid"]

    (root / file.format(1)).unlink()
    put(root / file.format(2), {"shapes": [shape("a", "spiral", [1, 2])]})
    put(root / file.format(3), {"shapes": [], "imageHeight": 4, "imageWidth": 9})
    refusal = message("unetr_folder", root)
    assert "1.jpg: it has no mask" in refusal and "2.json: it is not a valid" in refusal and "is 9×4" in refusal


def test_labelme_circles_lines_and_points_have_their_areas(tmp_path):
    shapes = [
        shape("a", "circle", [12, 12, 22, 12]),
        shape("b", "line", [4, 32, 34, 32]),
        shape("c", "point", [38, 10]),
    ]
    mask, *_ = masks_by_name(labelme(pictures(tmp_path, "{}.jpg"), lambda i: shapes))[1]["valid"].values()
    assert np.bincount(mask.ravel())[1:] == pytest.approx([np.pi * 10**2, 300, np.pi * 5**2], rel=0.08)
    assert (mask[12, 12], mask[32, 20], mask[10, 38]) == (1, 2, 3)


def runs(mask, order="F"):
    starts, ends = edges(mask.ravel(order)).reshape(-1, 2).T
    return " ".join(f"{start + 1} {end - start}" for start, end in zip(starts, ends, strict=True))


@pytest.mark.parametrize(
    ("header", "row", "order"),
    [
        ("ImageId,ClassId,EncodedPixels", "{i}.jpg,{label},{runs}", "F"),
        ("ImageId_ClassId,EncodedPixels", "{i}.jpg_{label},{runs}", "F"),
        ("id;class;segmentation", "{i};{label}.0;{runs}", "C"),
    ],
)
def test_run_length_tables(header, row, order, tmp_path):
    rows = [
        row.format(i=i, label=label, runs=runs(region, order) if i != 5 else "")
        for i in range(10)
        for label, region in {2: filled(outline(i)), 10: blob(i)}.items()
    ]
    pictures(pictures(tmp_path, "train_images/{}.jpg"), "test_images/{}.jpg")
    put(tmp_path / "train.csv", "\n".join([header, *rows]))
    put(tmp_path / "sample_submission.csv", "\n".join([header, rows[0]]))
    put(tmp_path / "metadata.csv", "id,camera\n0,left")
    splits, found = assert_masks(tmp_path, lambda i: np.where(blob(i), 2, filled(outline(i))) * (i != 5))
    assert splits.classes == ("background", "2", "10") and all("train_images" in name for name in found["valid"])


@pytest.mark.parametrize("cell", ["1 2 3", "0 4", "1 x", "5 -2", "1900 50", "9" * 30 + " 1"])
def test_damaged_run_lengths_are_named(cell, tmp_path):
    rows = [f"{i}.jpg,{cell if i == 2 else '5 9'}" for i in range(5)]
    put(pictures(tmp_path, numbers=range(5)) / "masks.csv", "\n".join(["img,rle_mask", *rows]))
    assert message("unetr_folder", tmp_path).count("masks.csv: ") == 1
