"""Images and masks as datasets publish them: known layouts, patterns, and what is said about them."""

import json
import re
import shlex
import time
import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.folders import assert_masks, mask, masks_by_name, masks_folder, message, unresized, with_palette
from tests.helpers import everything, photo, save, source

SPLITS = ["train"] * 6 + ["val"] * 2 + ["test"] * 2


def write(root, image, label, encode=lambda m: m, words=None):
    for i, split in enumerate(SPLITS):
        split = (words or {}).get(split, split)
        save(photo(i), root / image.format(i=i, split=split))
        save(encode(mask(i)), root / label.format(i=i, split=split))
    return root


def sizes(found):
    return {split: len(masks) for split, masks in found.items()}


def proposed(text):
    """The first pair of patterns in a message, as a shell would pass them."""
    flags = shlex.split(re.search(r"data.images='.*", text)[0])
    return dict(flag.removeprefix("data.").split("=") for flag in flags)


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("{split}/images/{i}.png", "{split}/masks/{i}.png"),
        ("Img/{split}/a/{i}.jpg", "annotations/{split}/a/{i}.jpg.png"),
        ("wrapped/twice/{split}/imgs/{i}.png", "wrapped/twice/{split}/label/{i}-GT.png"),
        ("img_dir/{split}/{i}.png", "ann_dir/{split}/{i}.png"),
        ("{split}/p{i}_jpg.rf.a.jpg", "{split}/p{i}_jpg.rf.a_mask.png"),
        ("unzipped/{split}/p{i}.jpg", "unzipped/{split}/p{i}_mask.png"),
    ],
)
def test_known_layouts_need_no_flag(image, label, tmp_path, capsys):
    _, found = assert_masks(write(tmp_path, image, label), mask)
    assert sizes(found) == {"train": 6, "valid": 2, "test": 2}
    said = capsys.readouterr().err
    share = np.mean([mask(i) == 2 for i in range(10)])
    assert f"2 is class_2 ({share:.1%})" in said and "Warning" not in said
    assert re.search(r"images from .*test/.* and masks from .*test/", said)


def test_roboflow_names_its_classes(tmp_path):
    root = write(tmp_path, "{split}/{i}.jpg", "{split}/{i}_mask.png")
    for split in ("train", "val"):
        (root / split / "_classes.csv").write_text("Pixel Value, Class\n0, background\n1, crack\n2, rust\n")
    assert assert_masks(root, mask)[0].classes == ("background", "crack", "rust")
    (root / "test/_classes.csv").write_text("Pixel Value, Class\n0, background\n1, rust\n2, crack\n")
    assert "name the classes differently" in message("unetr_folder", root)


def test_pascal_voc_follows_its_lists(tmp_path):
    def indices(m):
        return np.uint8([0, 15, 255])[m]

    colours = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)
    root = tmp_path / "VOCdevkit/VOC2012"
    write(root, "JPEGImages/{i}.jpg", "SegmentationClass/{i}.png", lambda m: with_palette(indices(m), colours))
    save(photo(0), root / "JPEGImages/only_boxes.jpg")
    (lists := root / "ImageSets/Segmentation").mkdir(parents=True)
    for name, lines in {"train": "0 1 2 3 4", "val": "7 8", "trainval": "0 1 2 3 4 7 8", "test": "absent"}.items():
        (lists / f"{name}.txt").write_text(lines.replace(" ", "\n"))
    splits, found = assert_masks(tmp_path, lambda i: indices(mask(i)))
    assert len(found["train"]) == 5 and sorted(found["valid"]) == ["JPEGImages/7.jpg", "JPEGImages/8.jpg"]
    assert len(splits.classes) == 21 and splits.classes[15] == "person"

    (lists / "val.txt").write_text("4\nlost\nonly_boxes\n")
    refusal = message("unetr_folder", root)
    assert "called lost" in refusal and "4.jpg: the lists put it in train and valid" in refusal
    assert "only_boxes.jpg: it has no mask" in refusal


@pytest.mark.parametrize(("kind", "ids"), [("labelIds", [7, 26, 4]), ("labelTrainIds", [0, 13, 255])])
def test_cityscapes_has_19_classes_and_no_test_labels(kind, ids, tmp_path):
    label = "gtFine/{split}/ulm/ulm_{i}_gtFine_"
    write(tmp_path, "leftImg8bit/{split}/ulm/ulm_{i}_leftImg8bit.png", label + "color.png")
    write(tmp_path, "leftImg8bit/{split}/ulm/ulm_{i}_leftImg8bit.png", f"{label}{kind}.png", lambda m: np.uint8(ids)[m])
    for path in tmp_path.glob(f"gtFine/test/*/*{kind}.png"):
        save(np.full((40, 48), ids[2], np.uint8), path)
    splits, found = assert_masks(tmp_path, lambda i: np.uint8([0, 13, 255])[mask(i)])
    assert sizes(found) == {"train": 6, "valid": 2} and len(splits.classes) == 19 and splits.classes[13] == "car"


def test_ade20k_ignores_0(tmp_path):
    words = {"train": "training", "val": "validation", "test": "training"}
    write(tmp_path, "images/{split}/ADE_{i}.jpg", "annotations/{split}/ADE_{i}.png", words=words)
    rows = ["Idx\tRatio\tTrain\tVal\tName", "1\t0.15\t11664\t1172\twall", "2\t0.1\t6046\t612\tscreen door, screen"]
    (tmp_path / "objectInfo150.txt").write_text("\n".join(rows))
    assert assert_masks(tmp_path, lambda i: np.uint8([255, 0, 1])[mask(i)])[0].classes == ("wall", "screen door")


def nnunet(root, channels, suffix):
    for i in range(10):
        for number, plane in enumerate(channels(i)):
            save(plane, root / f"imagesTr/c{i}_{number:04d}{suffix}")
            save(plane, root / f"imagesTs/new{i}_{number:04d}{suffix}")
        save(mask(i), root / f"labelsTr/c{i}{suffix}")
    labels = {"background": 0, "cell": 1, "ignore": 2}
    (root / "dataset.json").write_text(json.dumps({"labels": labels, "file_ending": suffix}))
    folds = [{"train": [f"c{i}" for i in range(10) if i != held], "val": [f"c{held}"]} for held in (3, 7)]
    (root / "splits_final.json").write_text(json.dumps(folds))
    return root


def test_nnunet_with_ignore_and_its_own_folds(tmp_path):
    root = nnunet(tmp_path, lambda i: [photo(i)], ".png")
    splits, found = assert_masks(root, lambda i: np.uint8([0, 1, 255])[mask(i)], fold=1)
    assert splits.classes == ("background", "cell") and list(found["valid"]) == ["imagesTr/c7_0000.png"]
    assert sizes(masks_by_name(root, given_splits=False, test_fraction=0.2)[1]) == {"train": 6, "valid": 2, "test": 2}


@pytest.mark.parametrize(("dtype", "count"), [(np.uint8, 2), (np.uint16, 4)])
def test_a_file_for_each_channel_equals_one_file_of_bands(dtype, count, tmp_path):
    def planes(i):
        return list(np.random.default_rng(i).integers(0, np.iinfo(dtype).max // 2, (count, 40, 48), dtype))

    root, whole = nnunet(tmp_path / "apart", planes, ".tif"), tmp_path / "whole"
    for i in range(10):
        save(mask(i), whole / f"masks/{i}.png")
        (whole / "images").mkdir(exist_ok=True)
        bands = np.dstack(planes(i))
        tifffile.imwrite(whole / f"images/{i}.tif", bands, photometric="minisblack", planarconfig="contig")

    def stored(folder):
        splits = masks_by_name(folder)[0]
        return splits, unresized(**splits.inferred)

    (splits, apart), (_, together) = stored(root), stored(whole)
    ((inputs, _),) = everything(splits, "valid").values()
    np.testing.assert_array_equal(inputs, together.read_image(whole / "images/3.tif"))
    np.testing.assert_array_equal(apart.read_case(root / "imagesTs/new3_0001.tif").inputs[0], inputs)
    assert inputs.shape[-1] == count
    assert [str(saved) for _, saved in apart.list_inputs(root / "imagesTs")] == [f"new{i}.png" for i in range(10)]

    (root / "imagesTr/c1_0001.tif").unlink()
    (root / "imagesTr/c2_0001.tif").write_bytes(b"junk")
    assert re.search(r"\(2\):\n.*c1_0000.tif: its case has.*\n.*c2_0001.tif: it is not", message("unetr_folder", root))


def test_a_refusal_proposes_patterns_that_load(tmp_path):
    root = write(tmp_path, "{split}/shot_{i}_rgb.jpg", "{split}annot/shot_{i}_truth.png")
    patterns = proposed(message("unetr_folder", root))
    assert sizes(assert_masks(root, mask, **patterns)[1]) == {"train": 6, "valid": 2, "test": 2}
    wrong = message("unetr_folder", root, images="{split}/{id}.jpg", masks="truth/{id}.png")
    assert "fits 10 files and data.masks='truth/{id}.png' fits 0 files" in wrong
    assert "not in the voc layout" in message("unetr_folder", root, layout="voc")


def test_one_pattern_takes_the_other_from_a_known_layout(tmp_path):
    assert_masks(write(tmp_path, "{split}/images/{i}.png", "{split}/roads/{i}.png"), mask, masks="{split}/roads/{id}")


def test_a_group_in_a_pattern_stays_in_one_split(tmp_path):
    for i in range(20):
        save(photo(i), tmp_path / f"p{i // 4}/{i}.png")
        save(mask(i), tmp_path / f"p{i // 4}/{i}.gt.png")
    _, found = assert_masks(tmp_path, mask, images="{group}/{id}.png", masks="{group}/{id}.gt.png")
    assert len(found["valid"]) == 4 and len({name[:2] for name in found["valid"]}) == 1


def test_a_second_folder_of_masks_is_named_with_its_flags(tmp_path, capsys):
    image = "{split}/images/{i}_{split}.tif"
    write(tmp_path, image, "{split}/mask/{i}_{split}_mask.gif", lambda m: 255 * (m < 2).astype(np.uint8))
    write(tmp_path, image, "{split}/previews/{i}.png", lambda m: photo(int(m.sum())))
    masks_by_name(tmp_path)
    write(tmp_path, image, "{split}/1st_manual/{i}_manual1.gif")
    refusal = message("unetr_folder", tmp_path)
    assert "Several folders could be the masks" in refusal and "data.layout=plain" in refusal
    assert_masks(tmp_path, mask, **proposed(refusal.rpartition("\n")[0]))
    assert_masks(tmp_path, lambda i: mask(i) < 2, layout="plain")


def test_a_missing_mask_can_be_empty(tmp_path):
    root = write(tmp_path, "images/{i}.png", "masks/{i}_mask.png")
    for i in (1, 4):
        (root / f"masks/{i}_mask.png").unlink()
    assert "data.missing_is_empty=true" in message("unetr_folder", root)
    _, found = assert_masks(root, lambda i: mask(i) * (i not in (1, 4)), missing_is_empty=True)
    assert sum(sizes(found).values()) == 10


def test_a_folder_of_volumes_gets_the_reader_of_volumes(tmp_path):
    (tmp_path / "1.nii.gz").touch()
    assert "has no volumes with masks" in message("unetr_folder", tmp_path)


def test_strips_are_tiled_and_erased_classes_are_counted(tmp_path, capsys):
    for i in range(10):
        scratch = np.zeros((16, 160), np.uint8)
        scratch[:, 20 + i] = 255
        save(photo(i, scratch.shape), tmp_path / f"strips/images/{i}.png")
        save(scratch, tmp_path / f"strips/masks/{i}.png")
    assert source("unetr_folder", dir=tmp_path / "strips", size=16).load().inferred["tiles"]
    assert "erases" not in capsys.readouterr().err
    assert "class_1: from 9 of its 10 masks" in message("unetr_folder", tmp_path / "strips", tiles=False)
    assert source("unetr_folder", dir=tmp_path / "strips", size=64).load().inferred["tiles"]
    source("unetr_folder", dir=tmp_path / "strips", size=16, tiles=False, original_masks=True).load()
    assert "erases these classes, from training:" in capsys.readouterr().err
    assert not unresized((14, 14), dir=masks_folder(tmp_path / "photos"), tiles=None).load().inferred["tiles"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["files", "coco"])
def test_time_and_memory_are_linear_in_the_files(kind, tmp_path):
    def cost(count):
        root = tmp_path / str(count)
        for i in range(count):
            save(photo(i, (8, 8)), root / f"images/{i}.png")
            if kind == "files":
                save(np.eye(8, dtype=np.uint8), root / f"masks/{i}.png")
        pictures = [{"id": i, "file_name": f"{i}.png"} for i in range(count)]
        shapes = [{"image_id": i, "category_id": 1, "segmentation": [[0, 0, 6, 0, 0, 6]]} for i in range(count)]
        coco = {"images": pictures, "annotations": shapes, "categories": [{"id": 1, "name": "a"}]}
        (root / "coco.json").write_text(json.dumps(coco))
        tracemalloc.start()
        start = time.process_time()
        unresized((8, 8), dir=root).load()
        spent, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([spent, peak])

    cost(5)  # Imports.
    few, many = cost(20), cost(200)
    assert (many < 20 * few).all()


@pytest.mark.parametrize(
    ("name", "keys", "counts", "truth", "decode"),
    [
        # One of its 800 training images is a copy of a test image.
        ("Kvasir-SEG", {}, [799, 100, 100], lambda name: name.replace("images", "masks"), lambda m: m > 127),
        (
            "DRIVE",
            {"images": "{split}/images/{id}_*.tif", "masks": "{split}/1st_manual/{id}_manual1.gif"},
            [16, 4, 20],
            lambda name: name.replace("images", "1st_manual").replace("test.tif", "manual1.gif"),
            lambda m: m > 127,
        ),
        (
            "CamVid",
            {"images": "{split}/{id}.jpg", "masks": "{split}annot/{id}.png", "ignore_values": 11},
            [367, 101, 233],
            lambda name: name.replace("/", "annot/").replace(".jpg", ".png"),
            lambda m: np.where(m == 11, 255, m),
        ),
    ],
)
def test_public_datasets_load_untouched(name, keys, counts, truth, decode, samples):
    splits = source("unetr_folder", dir=samples / name, tiles=True, **keys).load()
    assert [len(split) for split in splits.present().values()] == counts
    for key, (_, found) in everything(splits, "test", 1).items():
        np.testing.assert_array_equal(found, decode(np.asarray(Image.open(samples / name / truth(key)).convert("L"))))


def test_pascal_voc_saved_as_colours_keeps_its_names_and_its_outlines(tmp_path, capsys):
    colours = np.uint8([[0, 0, 0], [192, 128, 128], [224, 224, 192]])
    root = write(tmp_path / "VOC2012", "JPEGImages/{i}.jpg", "SegmentationClass/{i}.png", lambda m: colours[m])
    assert assert_masks(root, lambda i: np.uint8([0, 15, 255])[mask(i)])[0].classes[15] == "person"
    assert "ignore_values='#e0e0c0'" in message("unetr_folder", root.rename(tmp_path / "mine"))


def test_what_a_dataset_ignores_does_not_become_foreground(tmp_path):
    def expected(i):
        return np.uint8([0, 1, 255])[mask(i)]

    assert_masks(nnunet(tmp_path / "a", lambda i: [photo(i)], ".png"), expected, nonzero_is_foreground=True)
    colours = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)
    root, indices = tmp_path / "VOC2012", np.uint8([0, 15, 255])
    write(root, "JPEGImages/{i}.jpg", "SegmentationClass/{i}.png", lambda m: with_palette(indices[m], colours))
    assert_masks(root, expected, nonzero_is_foreground=True)


def test_cityscapes_with_a_folder_for_each_archive(tmp_path):
    image = "leftImg8bit_trainvaltest/leftImg8bit/{split}/ulm/ulm_{i}_leftImg8bit.png"
    label = "gtFine_trainvaltest/gtFine/{split}/ulm/ulm_{i}_gtFine_labelIds.png"
    write(tmp_path, image, label, lambda m: np.uint8([7, 26, 4])[m])
    _, found = assert_masks(tmp_path, lambda i: np.uint8([0, 13, 255])[mask(i)])
    assert sizes(found) == {"train": 6, "valid": 2, "test": 2}


def test_a_lone_training_folder_is_no_wrapper(tmp_path):
    """The names decide the carve, so they must stay as the first release had them."""
    _, found = masks_by_name(write(tmp_path, "train/images/{i}.png", "train/masks/{i}.png"))
    assert all(name.startswith("train/images/") for name in found["valid"])


def test_a_second_mask_beside_its_image_is_no_empty_image(tmp_path):
    save(np.zeros_like(mask(0)), write(tmp_path, "{i}.png", "{i}_mask.png") / "3_mask_1.png")
    _, found = assert_masks(tmp_path, mask, missing_is_empty=True)
    assert not any("mask" in name for split in found.values() for name in split)
