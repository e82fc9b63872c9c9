"""Bands, window and depth hold from training to every way of predicting."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image

import kireji
from kireji.data.formats.tfds_store import tensorflow
from kireji.training.inference.exports import saved_model, steps
from tests.helpers import EXACT, TINY, everything, ok, refused, source
from tests.rasters import HEIGHT, WIDTH, decided_from, scene, write_pairs, write_tiff

SHORT = [*TINY, EXACT, "--model.pretrained=none", "--train.steps=2", "--train.batch_size=4", "--devices=1"]


def radiance(number, bands=5):
    return (scene(number, bands) * 3000 - 500).astype(np.int16)


def test_a_folder_of_labels_keeps_sixteen_bits_past_an_unreadable_file(tmp_path):
    for number in range(10):
        write_tiff(tmp_path / f"{'ab'[number % 2]}/{number}.tif", radiance(number))
    (tmp_path / "a/0.tif").write_bytes((tmp_path / "a/0.tif").read_bytes()[:999])
    data = replace(source("vit_folder", dir=tmp_path, window=(-500, 65035)), size=(HEIGHT, WIDTH))
    with pytest.raises(kireji.UserError, match=r"\(1\):\n.*0\.tif: it cannot be read"):
        data.load()
    splits = replace(data, skip_unreadable=True).load()
    assert splits.inferred["channels"] == 5 and len(splits.train) + len(splits.valid) == 9
    for name, (inputs, _) in everything(splits, "valid").items():
        np.testing.assert_array_equal(inputs, (radiance(int(name[2])) + 500).astype(np.uint16), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "keys"),
    [
        (radiance(0), {"bands": (5, 1), "window": (0, 900, -500, 2500)}),
        (radiance(0, 1), {}),
        (radiance(0, 3), {"channels": 1, "bits": 8}),
        ((scene(0, 4) * 255).astype(np.uint8), {"bands": (4, 3, 2)}),
        (np.where(scene(1) < 0.1, np.nan, scene(0)).astype(np.float32), {"channels": 1}),
    ],
)
def test_tensorflow_makes_the_pixels_that_the_source_makes(values, keys, tmp_path):
    file = write_tiff(tmp_path / "a.tif", values)
    data = decided_from(source("vit_folder", size=16, **keys), [file])
    dtype, channels = steps.raw_format(data)
    assert channels in (None, values.shape[-1])
    raw = tensorflow().constant(values[None].astype(dtype), np.float32)
    found = steps.prepared(data.preparation(), saved_model.TensorFlowOps(), raw, data)[0].numpy()
    found, expected = found.astype(steps.network_dtype(data)), data.read_case(file).inputs
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected.astype(int), atol=1)


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflows_xla")
def test_a_run_on_deep_bands_predicts_alike_in_every_way(tmp_path):
    files, run = write_pairs(tmp_path / "data", radiance), tmp_path / "run"
    model = ["--data.size=16", "--data.tiles=true", "--model.features=4", "--model.encoder.patch=4", "--model.stride=2"]
    ok("--experiment=unetr_folder", *SHORT, *model, f"--data.dir={tmp_path}/data", f"--workdir={run}")
    stored = json.loads((run / "config.json").read_text())["experiment"]["data"]
    assert (stored["channels"], stored["bits"], stored["window"]) == (5, 16, [-500, 2500])
    shutil.move(files[0], file := tmp_path / "new.tif")

    trained = kireji.load(run)
    data, corner = trained.experiment.data, tifffile.imread(file)[:16, :16]
    outputs = trained(data.to_pixels(corner)[None])
    np.testing.assert_allclose(outputs, trained(((corner[None] + 500) / 1500 - 1).astype(np.float32)), atol=1e-3)
    assert not np.array_equal(outputs, trained(data.to_pixels(corner + 1)[None]))  # A twelfth of an 8-bit level.

    ok("predict", f"--workdir={run}", f"--input={file}", f"--output={tmp_path}/out")
    mask = np.asarray(Image.open(tmp_path / "out/new.png"))
    assert Image.open(tmp_path / "out/overlays/new.png").mode == "RGB" and len(np.unique(mask)) == 2
    ok("export", f"--workdir={run}", f"--output={tmp_path}/saved", "--format=saved_model")
    served = tensorflow().saved_model.load(str(tmp_path / "saved"))
    np.testing.assert_array_equal(served.serve(tifffile.imread(file)[None].astype(np.float32))["mask"][0], mask)

    other = write_tiff(tmp_path / "other.tif", radiance(0, 6))
    assert "other.tif: it has 6 bands" in refused("predict", f"--workdir={run}", f"--input={other}", f"--output={run}2")
