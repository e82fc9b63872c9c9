"""One data path: images, volumes, a user's own format and arrays all reach the same kinds of examples."""

import csv
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import kireji
from tests.folders import COLOURS, mask, masks_folder
from tests.helpers import everything, ok, photo, save, source, tiny
from tests.medical import box, write_nifti

SMALL = {"model.pretrained": "none", "model.encoder.patch": 4}


def targets(splits):
    parts = ["eval_train", *list(splits.present())[1:]]
    return {name: pair[1] for part in parts for name, pair in everything(splits, part, 1).items()}


@pytest.mark.parametrize("values", [(1, 4), (255,), (2, 255), (100, 200), (3, 65535)])
@pytest.mark.parametrize("layout", [("images/{}", "masks/{}_seg"), ("JPEGImages/{}", "SegmentationClass/{}")])
def test_images_and_volumes_get_the_same_classes_and_splits(values, layout, tmp_path):
    for i in range(10):
        image, label = box(i, values, np.uint16)
        for place, array in zip(layout, (image.clip(0).astype(np.uint8), label), strict=True):
            save(array[..., 1], tmp_path / f"flat/{place.format(i)}.png")
            write_nifti(tmp_path / f"deep/{place.format(i)}.nii", array)
    flat, deep = (source("unetr_folder", dir=tmp_path / name, tiles=True).load() for name in ("flat", "deep"))
    assert flat.classes == deep.classes and flat.inferred["mask_values"] == deep.inferred["mask_values"]
    assert len(flat.classes) == 1 + len(values) - (len(values) > 1 and values[-1] in (255, 65535))
    slices = {name.replace(".nii", ".png"): found[..., 1] for name, found in targets(deep).items()}
    np.testing.assert_equal(list(slices.items()), list(targets(flat).items()))


def write_cubes(root):
    """Bright cubes of a known volume, on grids of two spacings."""
    rows = []
    for i in range(12):
        step, side = 1 + i % 2, 4 + 4 * (i // 2 % 3)
        voxels = np.random.default_rng(i).normal(10, 1, (16 // step,) * 3).astype(np.float32)
        voxels[(np.s_[2 // step : (2 + side) // step],) * 3] += 100
        write_nifti(root / f"{'small' if side < 8 else 'large'}/c{i}.nii.gz", voxels, np.diag([step] * 3 + [1]))
        rows.append(f"c{i},{side**3},{'cube|large' if side > 4 else 'cube'}")
    return "\n".join(["file,value,labels", *rows])


@pytest.mark.parametrize("experiment", ["vit_folder", "vit_multilabel", "vit_regression"])
def test_volumes_with_labels_or_values_keep_their_physical_size(experiment, tmp_path):
    table = write_cubes(tmp_path)
    if experiment != "vit_folder":
        (tmp_path / "table.csv").write_text(table)
    assert source(experiment, dir=tmp_path).size == (96, 96, 96)
    splits = replace(source(experiment, dir=tmp_path), size=(8, 8, 8)).load()
    assert splits.inferred["spacing"] == (2, 2, 2)
    for name, (inputs, target) in everything(splits, "train").items():
        side = 4 + 4 * (int(name.split("/c")[1][:-7]) // 2 % 3)
        assert inputs.shape == (8, 8, 8, 1) and np.sum(inputs[2, 2] > inputs.max() / 2) == side // 2
        expected = {"vit_folder": side == 4, "vit_multilabel": [1, side > 4], "vit_regression": [side**3]}
        np.testing.assert_array_equal(target, expected[experiment])


@pytest.mark.slow
def test_a_classifier_of_volumes_predicts_and_exports(tmp_path):
    write_cubes(tmp_path / "data")
    experiment = tiny(kireji.get("vit_folder"), SMALL | {"data.dir": tmp_path / "data", "data.size": 8})
    kireji.train(experiment, run := tmp_path / "run", devices=1)
    ok("predict", f"--workdir={run}", f"--input={tmp_path}/data", f"--output={tmp_path}/out")
    assert len(list(csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines()))) == 12
    ok("export", f"--workdir={run}", f"--output={tmp_path}/onnx", "--format=onnx")
    voxels = np.random.default_rng(0).normal(10, 3, (5, 8, 11)).astype(np.float32)
    expected = kireji.load(run).predict(write_nifti(tmp_path / "new.nii", voxels, np.diag([2, 2, 2, 1])))
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    (found,) = session.run(["probabilities"], {"inputs": voxels[None, ..., None]})
    np.testing.assert_allclose(found[0], expected, atol=1e-4)


OWN_FORMAT = """
import dataclasses
import numpy as np
import kireji

class Npz(kireji.VolumeReader, kind="npz"):
    suffixes, output_suffix = (".npz",), ".npz"

    def read(self, path):
        stored = np.load(path)
        return kireji.Raster(stored["voxels"], spacing=tuple(stored["mm"]))

    def write(self, mask, path, like):
        np.savez(path, voxels=mask, mm=np.load(like)["mm"])

def experiment():
    small = {"size": None, "width": 8, "depth": 1, "heads": 2, "mlp": 8, "patch": 2}
    keys = {f"model.encoder.{key}": value for key, value in small.items()} | {"model.features": 2}
    return kireji.override(dataclasses.replace(kireji.get("unetr_msd"), data=kireji.MaskFolder()), keys)
"""


@pytest.mark.slow
def test_a_file_format_is_one_class_in_a_file_of_ones_own(tmp_path):
    for i in range(6):
        for side, array in zip(("images", "masks"), box(i, [7]), strict=True):
            (tmp_path / "data" / side).mkdir(parents=True, exist_ok=True)
            np.savez(tmp_path / f"data/{side}/{i}.npz", voxels=array, mm=[1, 1, 2])
    (tmp_path / "mine.py").write_text(OWN_FORMAT)
    flags = [f"--data.dir={tmp_path}/data", "--data.size=4", "--train.steps=2", "--train.batch_size=2", "--devices=1"]
    assert "1×1×2 mm" in ok(f"--experiment={tmp_path}/mine.py", *flags, f"--workdir={tmp_path}/run").err
    (tmp_path / "data/images/9.npz").write_bytes(b"junk")
    with pytest.raises(kireji.UserError, match="9.npz: it cannot be read"):
        kireji.load(tmp_path / "run").predict(tmp_path / "data/images/9.npz")
    ok("predict", f"--workdir={tmp_path}/run", f"--input={tmp_path}/data/images/0.npz", f"--output={tmp_path}/out")
    predicted = np.load(tmp_path / "out/0.npz")["voxels"]
    assert predicted.shape == (8, 10, 6) and set(np.unique(predicted)) <= {0, 7}


@pytest.mark.parametrize("values", [np.uint8([0, 1, 4]), np.uint8([0, 128, 255]), np.uint16([0, 300, 600]), COLOURS])
def test_a_prediction_is_saved_as_the_dataset_spells_its_masks(values, tmp_path):
    data = source("unetr_folder", dir=masks_folder(tmp_path, lambda m: values[m]), size=16)
    data = replace(data, **data.load().inferred)
    data.read_case(tmp_path / "images/a.0.png").save(data.in_own_values(mask(5)), saved := tmp_path / "saved.png")
    np.testing.assert_array_equal(Image.open(saved), values[mask(5)])
    np.testing.assert_array_equal(replace(data, predict_values=False).in_own_values(mask(5)), mask(5))


PHOTOS = np.stack([photo(i, (16, 16)) for i in range(20)])
BRIGHT = PHOTOS[..., 0] > 128


@pytest.mark.parametrize(
    ("x", "y", "target", "classes", "first"),
    [
        (PHOTOS, ["dog", "cat"] * 10, "label", ("cat", "dog"), 1),
        (PHOTOS[..., 0].astype(int), [7, 3] * 10, "label", ("3", "7"), 1),
        (PHOTOS / 255, np.arange(1.0, 21), "values", ("value_0",), [1]),
        (PHOTOS, 255 * BRIGHT, "mask", ("class_0", "class_255"), BRIGHT[0]),
        (PHOTOS / 255, PHOTOS > 128, "mask", ("class_0", "class_1"), PHOTOS[0] > 128),
    ],
)
def test_arrays_infer_their_shape_and_their_targets(x, y, target, classes, first):
    data = kireji.override(replace(kireji.get("vit_fake"), data=kireji.Arrays(train=(x, y))), {}).data
    assert (data.target, data.classes, data.pixels) == (target, classes, x.dtype.kind != "f")
    assert data.size == (np.shape(first) if target == "mask" else (16, 16)) and data.rank == len(data.size)
    splits = data.load()
    found = everything(splits, "train") | everything(splits, "valid")
    assert len(found) == 20 and len(splits.valid) == 2
    np.testing.assert_allclose(found["train/0"][0].ravel(), x[0].ravel(), rtol=1e-6)
    np.testing.assert_array_equal(found["train/0"][1], first)


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ((PHOTOS.transpose(0, 3, 1, 2), [0, 1] * 10), "channels last"),
        ((PHOTOS.astype(float), [0, 1] * 10), "uint8 pixels, or normalised"),
        ((PHOTOS, [0, 1]), "20 examples in x"),
        ((PHOTOS, [np.nan] * 20), "finite values"),
        ((PHOTOS, BRIGHT / 2), "whole numbers"),
    ],
)
def test_arrays_that_cannot_be_meant(pair, message):
    with pytest.raises(kireji.UserError, match=message):
        kireji.Arrays(train=pair)


@pytest.mark.slow
def test_a_run_on_arrays_is_evaluated_without_them(tmp_path):
    data = kireji.Arrays(train=(PHOTOS[:14], [0, 1] * 7), test=(PHOTOS[14:], [0, 1] * 3))
    kireji.train(tiny(replace(kireji.get("vit_fake"), data=data)), tmp_path, devices=1)
    assert '"test/examples": 6' in ok("evaluate", f"--workdir={tmp_path}", "--split=test", "--devices=1").out
