"""Labels mean what their own file says, in one file or in several."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image

import kireji
from tests import exported
from tests.exported import N, nrrd, save, segments, spots, volume
from tests.folders import assert_masks, masks_by_name
from tests.helpers import everything, source

ORGANS = ("background", "liver", "spleen")
SLICER = {"images": "images/case{id}.nrrd", "masks": "labels/case{id}.seg.nrrd"}


def volumes_of(root, expected=lambda i: volume(i)[1][::-1, ::-1], **keys):
    """Checks each mask, also as the stored run would read it. ITK's axes run against R and A."""
    data = source("unetr_msd", dir=root, **keys)
    splits = data.load()
    stored = replace(data, classes=splits.classes, **splits.inferred).load()
    for found in (splits, stored):
        masks = {
            name: mask
            for part in ("eval_train", "valid", "test")
            for name, (_, mask) in everything(found, part, 1).items()
        }
        assert len(masks) == N
        for name, mask in masks.items():
            np.testing.assert_array_equal(mask, expected(int(name[-1])))
    assert stored.inferred == splits.inferred
    return splits


def test_slicers_segments_go_by_name(tmp_path):
    exported.slicer_segment_order(tmp_path)
    assert volumes_of(tmp_path, **SLICER).classes == ORGANS
    nrrd(volume(3)[1], tmp_path / "labels/case3.seg.nrrd")
    with pytest.raises(kireji.UserError, match="case3.seg.nrrd: it does not name its values"):
        volumes_of(tmp_path, **SLICER)


def test_a_run_on_steady_numbers_reads_new_files_by_name(tmp_path):
    exported.slicer_cropped_extent(tmp_path / "old")
    splits = volumes_of(tmp_path / "old")
    assert (splits.classes, splits.inferred["mask_values"]) == (ORGANS, ("0", "1", "2"))
    exported.slicer_segment_order(tmp_path / "new")
    volumes_of(tmp_path / "new", classes=ORGANS, mask_values=("0", "1", "2"), **SLICER)
    nrrd(volume(3)[1], tmp_path / "old/labels/case3.nrrd")  # A mask without names goes by the others' numbers.
    assert volumes_of(tmp_path / "old").classes == ORGANS


def test_segments_outside_their_image_are_refused(tmp_path):
    exported.slicer_cropped_extent(tmp_path)
    nrrd(np.ones((4, 4, 4), np.uint8), tmp_path / "labels/case1.nrrd", (90, 0, 0), **segments(("liver", 1, 0)))
    with pytest.raises(kireji.UserError, match="case1.nrrd: most of its segments lie outside"):
        volumes_of(tmp_path)


@pytest.mark.parametrize("classes", [(), ("background", "body")])
def test_the_inner_of_two_layers_wins_unless_it_is_no_class(classes, tmp_path):
    for i in range(N):
        image, label = volume(i)
        layers = {"liver": label == 1, "BODY" if i == 4 else "body": image > -500}
        names = list(layers)[:: 1 if i % 2 else -1]
        fields = segments(*((name, 1, layer) for layer, name in enumerate(names)))
        nrrd(image, tmp_path / f"images/case{i}.nrrd")
        nrrd(
            np.stack([layers[name] for name in names], -1).astype(np.uint8), tmp_path / f"labels/case{i}.nrrd", **fields
        )

    def expected(i):
        return ((volume(i)[0] > -500).astype(int) + (volume(i)[1] == 1) * (not classes))[::-1, ::-1]

    assert volumes_of(tmp_path, expected, classes=classes).classes == (classes or ("background", "body", "liver"))


@pytest.mark.parametrize("masks", [None, "{id}/segmentations/*.nii.gz", "{id}/segmentations/{class}.*"])
def test_a_file_for_each_organ(masks, tmp_path):
    exported.file_for_each_organ(tmp_path)
    (tmp_path / "s0002/segmentations/liver.nii.gz").unlink()
    keys = {"images": "{id}/ct.nii.gz", "masks": masks} if masks else {}
    splits = volumes_of(tmp_path, lambda i: volume(i)[1] * ((volume(i)[1] == 2) | (i != 2)), **keys)
    assert splits.classes == ORGANS


def test_a_file_for_each_class_of_an_image(tmp_path):
    for i in range(N):
        save(exported.photo(i), tmp_path / f"photos/{i}.png")
        save(exported.binary(i), tmp_path / f"truth/spots/{i}.png")
        save(~spots(i) & (np.arange(64) < 9), tmp_path / f"truth/edge/{i}.png")
    keys = {"size": (64, 64), "images": "photos/{id}.png", "masks": "truth/{class}/{id}.png"}
    splits, _ = assert_masks(tmp_path, lambda i: np.where(spots(i), 2, np.arange(64) < 9), **keys)
    assert splits.classes == ("background", "edge", "spots")


def test_each_labelme_folder_has_its_own_list(tmp_path):
    exported.labelme_folder_each(tmp_path)
    listed = tmp_path / "4_json/label_names.txt"
    listed.write_bytes(b"\xef\xbb\xbf" + listed.read_bytes().replace(b"\n", b" \r\n"))
    splits, found = masks_by_name(tmp_path, size=(64, 64))
    assert splits.classes == ("background", "cat", "dog")
    for name, mask in (found["train"] | found["valid"]).items():
        assert (mask[10, 10], mask[40, 10]) == [(1, 0), (0, 2), (1, 2)][int(name[0]) % 3]


def test_an_imagej_mask_counts_by_its_stored_values(tmp_path):
    exported.imagej_inverting_lut(tmp_path)
    (tmp_path / "masks/3.tif").unlink()
    as_png = Image.fromarray(exported.binary(3))
    as_png.putpalette(np.arange(256, dtype=np.uint8)[::-1].repeat(3).tobytes())
    as_png.save(tmp_path / "masks/3.png")
    assert_masks(tmp_path, spots, size=(64, 64))
    assert_masks(tmp_path, lambda i: ~spots(i), size=(64, 64), masks_as_shown=True, mask_values="0,255")


def test_several_masks_of_an_image_are_its_parts(tmp_path):
    exported.second_lesion_mask(tmp_path / "lesions")
    _, found = masks_by_name(tmp_path / "lesions", size=(64, 64))
    assert sorted(mask.sum() for split in found.values() for mask in split.values()) == [256] * 7 + [512] * 3
    exported.file_for_each_nucleus(tmp_path / "nuclei")
    _, found = masks_by_name(tmp_path / "nuclei", size=(64, 64))
    assert [mask.sum() for split in found.values() for mask in split.values()] == [192] * N


def test_two_masks_of_one_region_are_refused(tmp_path):
    exported.second_lesion_mask(tmp_path)
    shutil.copy(tmp_path / "benign/benign (5)_mask.png", tmp_path / "benign/benign (5)_mask_2.png")
    with pytest.raises(kireji.UserError, match=r"(?s)two annotators.*\(5\)_mask_2.png.*data.allow=masks"):
        masks_by_name(tmp_path, size=(64, 64))


@pytest.mark.parametrize("keys", [{}, {"original_masks": True}, {"tiles": True}])
def test_pixels_with_no_data_are_ignored(keys, tmp_path):
    exported.nodata_is_scored(tmp_path)
    assert_masks(tmp_path, lambda i: np.where(np.arange(64) < 40, spots(i), 255), size=(64, 64), **keys)
    assert_masks(tmp_path, spots, size=(64, 64), score_no_data=True, **keys)


def test_black_in_one_band_is_data(tmp_path):
    pixels = np.uint8([[[0, 0, 0], [200, 0, 0], [9, 9, 9]]])
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=exported.geo(nodata=0))
    assert kireji.MaskFolder().file_reader.open(tmp_path / "a.tif").no_data.tolist() == [[True, False, False]]


def rectangle(i):
    mask = np.zeros((64, 64), np.uint8)
    mask[16:32, 16:48] = 1 + i % 2
    return mask


def test_yolo_polygons(tmp_path):
    exported.yolo_polygons(tmp_path)
    (tmp_path / "labels/train/2.txt").unlink()
    odd = tmp_path / "labels/train/1.txt"
    odd.write_bytes(b"\xef\xbb\xbf" + odd.read_bytes().replace(b" ", b"\t").replace(b"\n", b" \r\n\r\n"))
    splits, found = assert_masks(tmp_path, lambda i: rectangle(i) * (i != 2), size=(64, 64))
    assert splits.classes == ("background", "crack", "rust") and [len(split) for split in found.values()] == [8, 2]


def test_yolo_follows_the_lists_in_its_yaml_file(tmp_path):
    for i in range(N):
        save(exported.photo(i), tmp_path / f"images/{i}.jpg")
        exported.made(tmp_path / f"labels/{i}.txt").write_text(f"{i % 2} .25 .25 .75 .25 .75 .5 .25 .5")
    for name, numbers in {"a.txt": range(3, N), "b.txt": range(3)}.items():
        (tmp_path / name).write_text("".join(f"C:\\data\\images\\{i}.jpg\n" for i in numbers))
    (tmp_path / "set.yml").write_text("train: ../set/a.txt\nval: b.txt\nnames: [no, 1.10]")
    splits, found = assert_masks(tmp_path, rectangle, size=(64, 64))
    assert splits.classes[1:] == ("no", "1.10") and sorted(found["valid"]) == [f"images/{i}.jpg" for i in range(3)]


@pytest.mark.parametrize(
    ("line", "message"),
    [("0 .5 .5 .2 .2", "boxes but no outlines"), ("0 9 9 40 9 40 30", "outside 0 to 1"), ("7 0 0 0 1 1 1", "class 7")],
)
def test_what_yolo_files_cannot_hold(line, message, tmp_path):
    exported.yolo_polygons(tmp_path)
    for path in tmp_path.glob("labels/*/*.txt"):
        path.write_text(line)
    with pytest.raises(kireji.UserError, match=message):
        masks_by_name(tmp_path)


def brush(mask):
    """Packs RGBA bytes in runs of up to 16, every other one spelled out."""
    bits = f"{4 * mask.size:032b}{7:05b}" + f"{3:04b}" * 4
    for number, run in enumerate((255 * mask.astype(np.uint8)).repeat(4).reshape(-1, 16)):
        repeats = number % 2 and len(set(run)) == 1
        bits += f"{repeats:b}00{15:04b}" + "".join(f"{value:08b}" for value in run[: 1 if repeats else 16])
    return np.packbits(list(map(int, bits))).tolist()


def test_label_studios_shapes(tmp_path):
    exported.label_studio_polygons(tmp_path)
    tasks = json.loads((tmp_path / "project-1.json").read_text())
    results = [task["annotations"][0]["result"][0] for task in tasks]
    results[1]["value"] = {"x": 75, "y": 25, "width": 25, "height": 50, "rotation": 90, "rectanglelabels": ["rust"]}
    results[2]["value"] = {"format": "rle", "rle": brush(rectangle(2) > 0), "brushlabels": ["crack"]}
    tasks[3]["annotations"].append({"was_cancelled": True, "result": []})
    tasks[4]["data"]["image"] = "/data/local-files/?d=my%20files/00000004-part4.jpg"
    for path in list((tmp_path / "images").iterdir()):
        path.rename(path.with_name(path.name[9:] if path.stem[-1] != "4" else path.name))
    (tmp_path / "project-1.json").write_text(json.dumps(tasks), "utf-16")
    assert assert_masks(tmp_path, rectangle, size=(64, 64))[0].classes == ("background", "crack", "rust")

    short = [
        {"image": task["data"]["image"], "annotation_id": 1, "label": [result["value"] | result]}
        for task, result in zip(tasks, results, strict=True)
    ]
    (tmp_path / "project-1.json").write_text(json.dumps(short))
    assert_masks(tmp_path, rectangle, size=(64, 64))


def test_a_format_that_is_not_read_is_named(tmp_path):
    exported.matlab_masks(tmp_path)
    with pytest.raises(kireji.UserError, match=r"10 .mat \(MATLAB\), which is not read") as error:
        masks_by_name(tmp_path)
    assert "--data.images" not in str(error.value)


@pytest.mark.parametrize("kind", ["nnunet", "imagej", "ome"])
def test_tiff_stacks_are_volumes_with_their_spacing(kind, tmp_path):
    exported.tiff_stacks(tmp_path)
    about = {
        "imagej": {
            "imagej": True,
            "resolution": (2e-3, 2e-3),
            "metadata": {"axes": "ZYX", "spacing": 2e3, "unit": "um"},
        },
        "ome": {
            "ome": True,
            "metadata": {"axes": "ZYX", "PhysicalSizeX": 500, "PhysicalSizeY": 500, "PhysicalSizeZ": 2e3},
        },
    }
    for path in tmp_path.glob("*Tr/*") if kind in about else ():
        if path.suffix == ".json":
            path.unlink()
        elif path.parent.name == "imagesTr":
            tifffile.imwrite(path, tifffile.imread(path), **about[kind])
    splits = volumes_of(tmp_path, lambda i: volume(i)[1])
    assert splits.inferred["spacing"] == (0.5, 0.5, 2) and splits.classes == ("background", "cell", "nucleus")
    data = kireji.MaskFolder(dir=str(tmp_path)).detected()
    assert data.reader == "volumes"
    data.file_reader.write(volume(1)[1], tmp_path / "mask.tif", tmp_path / "imagesTr/cell1_0000.tif")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "mask.tif"), volume(1)[1].T)
    assert data.file_reader.open(tmp_path / "mask.tif").spacing == (0.5, 0.5, 2)
