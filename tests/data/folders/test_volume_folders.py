import json
import re
import shlex
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK

import kireji
from tests.helpers import EXACT, TINY, everything, ok, photo, refused, save, source
from tests.medical import box, describe, listed, write_nifti, write_pairs

LABELS = {"0": "background", "1": "organ"}


def load(root, **keys):
    return source("unetr_msd", dir=root, **keys).load()


def cases(splits):
    return {name: pair for split in ("eval_train", "valid", "test") for name, pair in examples(splits, split).items()}


def examples(splits, split):
    return everything(splits, split, 1) if getattr(splits, split) else {}


def names(splits):
    return {split: {found.name(i) for i in range(len(found))} for split, found in splits.present().items()}


def prepare(root, *flags):
    return ["prepare", "--experiment=unetr_msd", f"--data.dir={root}", *flags]


def write_nnunet(root, channels=("CT", "T2"), count=8, **fields):
    for i in range(count):
        image, label = box(i, (1, 2))
        write_nifti(root / f"labelsTr/c_{i}.nii.gz", label)
        for channel in range(len(channels)):
            write_nifti(root / f"imagesTr/c_{i}_{channel:04d}.nii.gz", image * (-1) ** channel)
    labels = {"background": 0, "b": 2, "a": 1}
    return describe(root, **{"channel_names": dict(enumerate(channels)), "labels": labels} | fields)


def test_nnunet_with_a_file_for_each_channel_and_an_ignored_label(tmp_path):
    write_nnunet(tmp_path, labels={"background": 0, "ignore": 2, "a": 1}, file_ending=".nii.gz")
    write_nifti(tmp_path / "imagesTs/new_0000.nii.gz", box(0)[0])
    write_nifti(tmp_path / "imagesTs/new_0001.nii.gz", box(0)[0])
    splits = load(tmp_path)
    assert splits.classes == ("background", "a") and sorted(found := cases(splits)) == [f"c_{i}" for i in range(8)]
    image, label = box(3, (1, 255))
    expected = np.stack([(image - 37.5) / 212.5, (image.mean() - image) / image.std()], -1)
    np.testing.assert_allclose(found["c_3"][0], expected, atol=2e-2)
    np.testing.assert_array_equal(found["c_3"][1], label)
    said = ok(*prepare(tmp_path)).err
    assert "images from imagesTr/ and masks from labelsTr/" in said and "2 is ignored" in said
    assert "CT at 1×1×1 mm, -175 to 250 HU" in said and "T2 at 1×1×1 mm, z-scored" in said
    assert f"1 is a ({14 / 480:.1%})" in said


def test_the_folds_of_nnunet_are_followed_exactly(tmp_path):
    root = write_nnunet(tmp_path / "nnUNet_raw/Dataset001", ["CT"])
    ids = [f"c_{i}" for i in range(8)]
    folds = [{"train": ids[2:], "val": ids[:2]}, {"train": ids[:4], "val": ids[5:]}]
    (kept := tmp_path / "nnUNet_preprocessed/Dataset001").mkdir(parents=True)
    (kept / "splits_final.json").write_text(json.dumps(folds))
    assert names(load(root)) == {"train": set(ids[2:]), "valid": set(ids[:2])}
    assert names(load(root, fold=1)) == {"train": set(ids[:4]), "valid": set(ids[5:])}
    assert "comes with 2 folds" in refused(*prepare(root, "--data.fold=2"))
    assert "test" in names(load(root, given_splits=False))
    (root / "splits_final.json").write_text(json.dumps([{"train": ids[1:], "val": ["gone"]}]))
    assert "does not have:\n  gone" in refused(*prepare(root))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": {"whole": [1, 2], "core": 2}, "regions_class_order": [1]}, "for each of 2 regions"),
        ({"labels": {"background": 0, "a": 1, "b": 1}}, "'a' and 'b' both have the value 1"),
        ({"labels": {"background": 0, "a": 1.5}}, "no whole number"),
        ({"labels": None}, '"labels" is missing'),
        ({"channel_names": {"t1": "MR"}}, "channels' numbers"),
        ({"channel_names": {"0": "CT"}}, "dataset.json.* names 1 channels .*, but the volumes have 2"),
        ({"training": [{"image": "a.nii"}]}, 'case\'s "label" is missing'),
    ],
)
def test_a_dataset_json_that_cannot_be_followed(fields, message, tmp_path):
    with pytest.raises(kireji.UserError, match=message):
        load(write_nnunet(tmp_path, count=4, **fields))


@pytest.mark.slow
@pytest.mark.parametrize("modality", ["ct", " ＣＴ."])
def test_a_list_with_the_keys_of_nnunet(modality, tmp_path):
    describe(write_pairs(tmp_path), channel_names={"0": modality}, labels=LABELS, training=listed(range(8)))
    np.testing.assert_allclose(cases(load(tmp_path))["c0"][0][..., 0], (box(0)[0] - 37.5) / 212.5, atol=1e-3)
    for image in list((tmp_path / "imagesTr").iterdir()):
        image.rename(str(image).replace(".nii", "_0000.nii"))
    assert sorted(cases(load(tmp_path))) == [f"c{i}" for i in range(8)]


@pytest.mark.parametrize(
    ("fields", "keys"),
    [
        ({"training": listed(range(5)), "validation": listed(range(5, 8))}, {}),
        ({"training": listed(range(8)), "val": ["c5", "./imagesTr/c6.nii.gz", "c7.nii.gz"]}, {}),
        ({"training": [case | {"fold": i // 5} for i, case in enumerate(listed(range(8)))]}, {"fold": 1}),
        ({"training": listed(range(8))}, {"valid_list": "valid.txt"}),
    ],
)
def test_a_given_validation_split(fields, keys, tmp_path):
    describe(write_pairs(tmp_path), labels=LABELS, **fields)
    (tmp_path / "valid.txt").write_text("c5\r\nD:\\data\\imagesTr\\C6.nii.gz\r\n\r\nc7.nii.gz")
    found = names(load(tmp_path, **keys))
    assert found["valid"] == {"c5", "c6", "c7"} and sum(map(len, found.values())) == 8


def test_a_released_run_reads_the_training_list_alone_and_keeps_its_unused_class(tmp_path):
    labels = {"0": "background", "2": "organ"}
    describe(write_pairs(tmp_path, values=[2]), labels=labels, training=listed(range(6)), validation=listed([6, 7]))
    splits = load(tmp_path, given_splits=False, classes="background,unused_1,organ", mask_values="0,1,2")
    assert sorted(found := cases(splits)) == [f"c{i}" for i in range(6)]
    np.testing.assert_array_equal(found["c0"][1], box(0, [2])[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"group_pattern": r"patient\d+"},
        {"group_table": "people.csv"},
        {"images": "images/{group}_{id}.*", "masks": "masks/{group}_{id}.*"},
    ],
)
def test_folds_hold_out_each_group_once_beside_one_test_split(keys, tmp_path):
    write_pairs(tmp_path, "images/patient{1}_frame{0}.nii", "masks/patient{1}_frame{0}.nii", count=16)
    (tmp_path / "people.csv").write_text(
        "Subject;File\n" + "".join(f"{i // 2};patient{i // 2}_frame{i}\n" for i in range(20))
    )
    folds = [names(load(tmp_path, folds=3, fold=fold, test_fraction=0.25, **keys)) for fold in range(3)]
    assert folds[0]["test"] == folds[1]["test"] == folds[2]["test"]
    parts = [
        sorted(int(name.split("frame")[1]) // 2 for name in part)
        for part in (folds[0]["test"], *(f["valid"] for f in folds))
    ]
    assert [(len(part), len(set(part))) for part in parts] == [(4, 2)] * 4
    assert len({patient for part in parts for patient in part}) == 8


def test_a_table_must_cover_every_case(tmp_path):
    write_pairs(tmp_path, "images/patient{1}_frame{0}.nii", "masks/patient{1}_frame{0}.nii", count=16)
    (tmp_path / "people.csv").write_text("file,group\npatient0_frame0,a\npatient0_frame0,b\n")
    message = refused(*prepare(tmp_path, "--data.group_table=people.csv"))
    assert "patient0_frame0.nii: 2 groups" in message and "patient0_frame1.nii: no groups" in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("images/c{}.nii.gz", "masks/c{}.nii.gz"),
        ("imagesTr/c{}.nii", "labelsTr/c{}.nii.gz"),
        ("Train/Volumes/site{1}/c{0}.nii", "Train/labels/site{1}/c{0}_seg.nii"),
    ],
)
def test_plain_folders_split_as_a_list_of_the_same_cases_does(image, label, tmp_path):
    expected = load(describe(write_pairs(tmp_path / "listed"), labels=LABELS, training=listed(range(8))))
    found = load(write_pairs(tmp_path / "plain", image, label))
    assert names(found) == names(expected)
    np.testing.assert_equal(cases(found), cases(expected))


def test_a_refusal_proposes_patterns_that_work(tmp_path):
    for sequence in ("t1", "t1ce", "flair"):
        write_pairs(tmp_path, f"B_{{0}}/B_{{0}}_{sequence}.nii.gz", "B_{0}/B_{0}_seg.nii.gz", count=4)
    flags = shlex.split(refused(*prepare(tmp_path)).splitlines()[-1])
    assert "Channel 2:  t1ce" in ok(*prepare(tmp_path, *flags)).err
    assert "--data.masks='labels/{id}' fits 0" in refused(*prepare(tmp_path, flags[0], "--data.masks=labels/{id}"))


def test_a_second_folder_of_masks_and_a_folder_of_photos_are_pointed_out(tmp_path):
    for folder in ("masks", "labels"):
        write_pairs(tmp_path / "two", "images/{}.nii", folder + "/{}.nii", count=4)
    assert "--data.images='images/{id}.nii' --data.masks='labels/{id}.nii'" in refused(*prepare(tmp_path / "two"))
    save(photo(0), tmp_path / "flat/images/a.png")
    assert "--experiment=unetr_auto" in refused(*prepare(tmp_path / "flat"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "dtype", "keys", "numbers", "mask_values"),
    [
        ((500, 205), np.int16, {}, (2, 1), (0, 205, 500)),
        ((2**24 + 1, 2**24), np.int32, {}, (2, 1), (0, 2**24, 2**24 + 1)),
        ((4, 1.9999), np.float32, {}, (2, 1), (0, 2, 4)),
        ((255,), np.uint8, {}, (1,), (0, 255)),
        ((128, 255), np.uint8, {}, (1, 2), (0, 128, 255)),
        ((1, 255), np.uint8, {}, (1, 255), (0, 1)),
        ((300, 65535), np.uint16, {}, (1, 255), (0, 300)),
        ((1, -1), np.int16, {"ignore_values": "-1"}, (1, 255), (0, 1)),
        ((1, 2), np.uint8, {"ignore_values": "0"}, (0, 1), (1, 2)),
        ((1, 2), np.uint8, {"mask_values": "0,2,1"}, (2, 1), (0, 2, 1)),
        ((7, 900, 3), np.uint16, {"nonzero_is_foreground": True, "ignore_values": "3"}, (1, 1, 255), ()),
    ],
)
def test_any_label_values(values, dtype, keys, numbers, mask_values, tmp_path):
    splits = load(write_pairs(tmp_path, count=4, values=values, dtype=dtype), **keys)
    expected = box(0, numbers)[1]
    if keys.get("ignore_values") == "0":
        expected[box(0, values)[1] == 0] = 255
    np.testing.assert_array_equal(cases(splits)["c0"][1], expected)
    assert splits.inferred["mask_values"] == tuple(map(str, mask_values))
    again = load(tmp_path, **keys | splits.inferred, classes=splits.classes)
    np.testing.assert_equal(cases(again), cases(splits))


def test_labels_that_look_wrong(tmp_path):
    write_pairs(tmp_path, values=(1, 2))
    describe(tmp_path, labels={"0": "background", "1": "kidney", "2": "kidney"}, training=listed(range(8)))
    assert load(tmp_path).classes == ("background", "kidney_1", "kidney_2")
    write_nifti(tmp_path / "labelsTr/c2.nii.gz", box(2, [255])[1])
    assert re.search("only 255 where the others have class numbers.*c2.nii.gz", refused(*prepare(tmp_path)))


def test_a_missing_mask_and_an_unreadable_case_each_have_a_switch(tmp_path):
    write_pairs(tmp_path)
    (tmp_path / "labelsTr/c1.nii.gz").unlink()
    (tmp_path / "imagesTr/c2.nii.gz").write_bytes(b"junk")
    message = refused(*prepare(tmp_path))
    assert "--data.missing_is_empty=true" in message and "--data.skip_unreadable=true" in message
    found = cases(load(tmp_path, missing_is_empty=True, skip_unreadable=True))
    assert len(found) == 7 and "c2" not in found and not found["c1"][1].any()


@pytest.mark.parametrize("spacing", [(1.3e-4, 1.3e-4, 2.4e-4), (4e-6, 4e-6, 4e-5), (1.06e-7,) * 3])
def test_tiny_voxels_are_not_resampled_and_their_labels_must_line_up(spacing, tmp_path):
    splits = load(write_pairs(tmp_path, count=4, affine=np.diag([*spacing, 1])))
    assert splits.inferred["spacing"] == spacing and cases(splits)["c0"][0].shape == (8, 10, 6, 1)
    write_nifti(tmp_path / "labelsTr/c0.nii.gz", box(0)[1], nibabel.affines.from_matvec(np.diag(spacing), spacing))
    assert "c0.nii.gz: its affine differs" in refused(*prepare(tmp_path, f"--data.spacing={spacing[0]}"))


def test_outliers_are_named(tmp_path):
    write_pairs(tmp_path)
    assert "Warning" not in ok(*prepare(tmp_path, "--data.modalities=CT")).err
    write_pairs(tmp_path, count=1, affine=np.diag([1, 1, 8, 1]))
    assert "far from the median" in ok(*prepare(tmp_path)).err
    write_pairs(tmp_path, count=1, affine=np.diag([1e-3, 1e-3, 1e-3, 1]))
    assert "c0.nii.gz: 1×1×1 µm" in refused(*prepare(tmp_path))
    write_nifti(tmp_path / "imagesTr/c1.nii.gz", box(1)[0] + 1024)
    write_nifti(tmp_path / "imagesTr/c2.nii.gz", np.zeros((8, 10, 6), np.int16))
    assert "--data.allow=spacing,window" in refused(*prepare(tmp_path, "--data.modalities=CT", "--data.allow=spacing"))
    warnings = ok(*prepare(tmp_path, "--data.modalities=CT", "--data.allow=spacing,window")).err.split("Warning: ")[1:]
    for text, (cause, name) in zip(
        warnings[:3], {"spacing": "c0", "one value": "c2", "--data.window": "c1"}.items(), strict=True
    ):
        assert cause in text and text.count("imagesTr/") == 1 and f"{name}.nii.gz" in text


def test_labels_with_another_affine_need_a_flag(tmp_path):
    write_pairs(tmp_path, count=4, affine=np.diag([-1, 1, 1, 1]))
    write_nifti(tmp_path / "labelsTr/c0.nii.gz", box(0)[1])
    moved = nibabel.load(tmp_path / "imagesTr/c1.nii.gz")
    moved.set_qform(moved.affine, 1)
    moved.set_sform(nibabel.affines.from_matvec(moved.affine[:3, :3], [4, 0, 0]), 2)
    nibabel.save(moved, tmp_path / "imagesTr/c1.nii.gz")
    message = refused(*prepare(tmp_path))
    assert "by up to 14 mm, with the axes RAS for LAS" in message and "4 mm, though their qforms agree" in message
    assert "--data.ignore_affines=true" in message
    for inputs, targets in cases(load(tmp_path, ignore_affines=True, modalities="CT")).values():
        np.testing.assert_array_equal(inputs[..., 0] > 0.2, targets)


@pytest.mark.parametrize("by_list", [False, True])
@pytest.mark.parametrize("pattern", ["x/{id}_{channel}.nii", "x/{id}/{channel}.nii", "x/{channel}/{id}.nii"])
def test_predict_takes_the_files_of_a_case_as_one_input(pattern, by_list, tmp_path):
    def paths(case):
        return [pattern.format(id=case, channel=channel) for channel in ("t1", "t1ce")]

    for i, case in enumerate(["a", "ab", "b", "c"]):
        write_nifti(tmp_path / f"y/{case}.nii", box(i)[1])
        for channel, path in enumerate(paths(case)):
            write_nifti(tmp_path / path, box(2 * i + channel)[0])
    keys = {"images": pattern, "masks": "y/{id}.nii"}
    if by_list:
        training = [{"image": paths(case), "label": f"y/{case}.nii"} for case in ["a", "ab", "b", "c"]]
        keys = {"dir": describe(tmp_path, labels=LABELS, training=training)}
    data = source("unetr_msd", **{"dir": tmp_path} | keys)
    splits = data.load()
    data = replace(data, **splits.inferred)
    inputs = list(data.list_inputs(tmp_path / "x"))
    assert sorted(str(name) for _, name in inputs) == ["a.nii.gz", "ab.nii.gz", "b.nii.gz", "c.nii.gz"]
    read = {data.read_case(path).inputs[0].tobytes() for path, _ in inputs}
    assert read == {example.tobytes() for example, _ in cases(splits).values()}
    (tmp_path / paths("a")[0]).unlink()
    with pytest.raises(kireji.UserError, match="no files for the channel .*t1"):
        data.read_case(tmp_path / paths("a")[1])


@pytest.mark.slow
def test_predictions_have_the_name_the_format_and_the_values_of_the_labels(tmp_path):
    root = tmp_path / "data"
    for i in range(8):
        image, label = box(i, [500], np.int16)
        files = {f"imagesTr/c{i}_0000": image, f"imagesTr/c{i}_0001": -image, f"labelsTr/c{i}": label}
        for name, array in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            SimpleITK.WriteImage(SimpleITK.GetImageFromArray(array.T), root / f"{name}.nrrd")
    describe(root, channel_names={"0": "CT", "1": "PET"}, labels={"background": 0, "a": 500}, file_ending=".nrrd")
    model = [*TINY, EXACT, "--model.encoder.patch=2", "--model.features=4", "--augment.rotate=0", "--augment.zoom=0"]
    sizes = ["--data.size=4", "--train.steps=60", "--train.batch_size=2", "--optimizer.learning_rate=0.03"]
    ok(
        "--experiment=unetr_msd",
        f"--data.dir={root}",
        *model,
        *sizes,
        "--model.norm=batch",
        "--devices=1",
        f"--workdir={tmp_path}/run",
    )
    for _ in range(2):
        ok("predict", f"--workdir={tmp_path}/run", f"--input={root}/imagesTr", f"--output={tmp_path}/out")
    assert sorted(path.name for path in tmp_path.glob("out/c*")) == [f"c{i}.nrrd" for i in range(8)]
    guess = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(tmp_path / "out/c0.nrrd")).T
    assert set(np.unique(guess)) == {0, 500} and (guess[box(0)[1] == 1] == 500).mean() > 0.5
    assert "could overwrite" in refused(
        "predict", f"--workdir={tmp_path}/run", f"--input={root}/imagesTr", f"--output={root}/labelsTr"
    )


def test_the_acdc_sample(samples):
    splits = load(samples / "Dataset027_ACDC")
    assert splits.classes == ("background", "RV", "MLV", "LVC") and splits.inferred["spacing"] == (1.5, 1.5, 10)
    grouped = names(load(samples / "Dataset027_ACDC", group_pattern=r"patient\d+"))
    assert names(splits) == grouped
    assert sum(len({name[:10] for name in split}) for split in grouped.values()) == 50


def test_split_folders_hold_beside_a_folder_of_another_name(tmp_path):
    for i, folder in enumerate(["train"] * 4 + ["val"] * 2 + ["test", "extra"]):
        for side, array in zip(("images", "masks"), box(i), strict=True):
            write_nifti(tmp_path / side / folder / f"c{i}.nii.gz", array)
    assert names(load(tmp_path)) == {"train": {"c0", "c1", "c2", "c3", "c7"}, "valid": {"c4", "c5"}, "test": {"c6"}}


@pytest.mark.parametrize(
    ("keys", "numbers"),
    [
        ({"classes": "background,b,a"}, (2, 1)),
        ({"classes": "air,B,other"}, (2, 1)),
        ({"classes": "air,left,right"}, (1, 2)),
        ({"classes": "background,b,a", "mask_values": "0,1,2"}, (1, 2)),
    ],
)
def test_a_class_keeps_the_value_that_dataset_json_gives_its_name(keys, numbers, tmp_path):
    splits = load(write_nnunet(tmp_path, ["CT"], count=4), **keys)
    np.testing.assert_array_equal(cases(splits)["c_0"][1], box(0, numbers)[1])
    np.testing.assert_equal(cases(load(tmp_path, **keys | splits.inferred)), cases(splits))


def test_a_missing_mask_is_the_background_wherever_that_is_listed(tmp_path):
    (write_nnunet(tmp_path, ["CT"], count=4) / "labelsTr/c_0.nii.gz").unlink()
    assert (cases(load(tmp_path, classes="a,b,background", missing_is_empty=True))["c_0"][1] == 2).all()


def test_va_is_the_validation_split_beside_tr(tmp_path):
    for i, split in enumerate(["Tr"] * 4 + ["Va"] * 2):
        for side, array in zip(("images", "labels"), box(i), strict=True):
            write_nifti(tmp_path / f"{side}{split}/c{i}.nii.gz", array)
    assert names(load(tmp_path))["valid"] == {"c4", "c5"}


def test_a_label_is_ignored_by_its_name(tmp_path):
    splits = load(write_nnunet(tmp_path, ["CT"], count=4), ignore_values="A")
    assert splits.classes == ("background", "b")
    np.testing.assert_array_equal(cases(splits)["c_0"][1], box(0, (255, 1))[1])
    assert "not 'c'" in refused(*prepare(tmp_path, "--data.ignore_values=c"))
    assert "1 is in both" in refused(*prepare(tmp_path, "--data.ignore_values=a", "--data.mask_values=0,1,2"))


def test_a_folder_that_only_wraps_the_dataset_is_looked_through(tmp_path):
    root = write_nnunet(tmp_path / "unzipped/Dataset001", ["CT"], count=4)
    np.testing.assert_equal(cases(load(tmp_path)), cases(load(root)))


def test_a_channel_that_is_named_in_its_file_keeps_its_modality(tmp_path):
    for i in range(4):
        image, label = box(i)
        for name, array in {"ct": image, "pet": -image, "seg": label}.items():
            write_nifti(tmp_path / f"c{i}_{name}.nii.gz", array)
    describe(tmp_path, modality={"0": "PET", "1": "CT"}, labels=LABELS)
    splits = load(tmp_path, images="{id}_{channel}.nii.gz", masks="{id}_seg.nii.gz")
    np.testing.assert_allclose(cases(splits)["c0"][0][..., 0], (box(0)[0] - 37.5) / 212.5, atol=2e-2)


def test_a_wrong_number_of_channels_is_refused(tmp_path):
    write_pairs(tmp_path, count=4)
    assert "modalities names 2 channels (CT, MR), but" in refused(*prepare(tmp_path, "--data.modalities=CT,MR"))
    describe(tmp_path, modality={"0": "CT", "1": "MR"}, labels=LABELS, training=listed(range(4)))
    assert "dataset.json, or {channel}, names 2 channels" in refused(*prepare(tmp_path))
    for i in range(3):
        write_nifti(tmp_path / f"imagesTr/c{i}.nii.gz", np.stack([box(i)[0]] * 2, -1))
    assert "c3.nii.gz: it has 1 channels, not 2" in refused(*prepare(tmp_path))
