"""What `predict` gives beside a mask, and what it does with files that differ from the run's."""

import csv
import json
import shutil
import sys

import nibabel
import numpy as np
import pydicom
import pytest
import rasterio
import slicerio
from PIL import Image
from scipy.special import log_softmax, softmax
from skimage.transform import resize

import kireji
from kireji.data.folders.readers import usual
from kireji.data.formats import images
from kireji.training.inference.certainty import Certainty
from kireji.training.tasks import calibration
from tests import exported
from tests.exported import binary, geo, grey, photo, save, tiff, volume
from tests.helpers import EXACT, TINY, cli, ok, refused

pytestmark = pytest.mark.slow
SMALL = [
    *TINY, EXACT, "--model.pretrained=none", "--model.encoder.patch=8", "--model.features=8", "--train.batch_size=4",
    "--optimizer.encoder_learning_rate=1e-3", "--optimizer.learning_rate=1e-2", "--train.steps=60", "--devices=1",
]  # fmt: skip


def trained_on(root, *flags):
    ok(*flags, *SMALL, f"--data.dir={root}/data", f"--workdir={root}/run")
    return root


@pytest.fixture(scope="module")
def maps(tmp_path_factory):
    """A run on 16-bit chips of 32 pixels at 10 m."""
    root = tmp_path_factory.mktemp("maps")
    for i in range(20):
        tiff(scene(i, 32), root / f"data/images/{i}.tif", extratags=geo())
        save(binary(i, 32, 32), root / f"data/masks/{i}.png")
    return trained_on(root, "--experiment=unetr_folder", "--data.size=32")


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    exported.ct_not_hounsfield(root := tmp_path_factory.mktemp("scans"))
    return trained_on(root, "--experiment=unetr_msd", "--data.size=16")


def scene(seed, side):
    return (grey(seed, side, side) * 3000).astype(np.uint16)


def predict(root, folder, *flags, run=ok):
    return run("predict", f"--workdir={root}/run", f"--input={folder}/in", f"--output={folder}/out", *flags)


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def dice(found, true):
    return 2 * np.sum((found > 0) & (true > 0)) / (np.count_nonzero(found) + np.count_nonzero(true))


def test_a_scene_gives_geotiffs_and_measurements_at_the_runs_scale(maps, tmp_path):
    values = scene(99, 96).repeat(2, 0).repeat(2, 1)
    values[:, -20:] = 65535
    tiff(values, tmp_path / "in/=fine.tif", extratags=geo(east=612_340, metres=5, nodata=65535))
    predict(maps, tmp_path, "--probabilities=true")
    with rasterio.open(tmp_path / "in/=fine.tif") as given, rasterio.open(tmp_path / "out/=fine.tif") as written:
        assert (written.crs.to_epsg(), written.transform) == (32633, given.transform)
        np.testing.assert_array_equal(written.dataset_mask(), given.dataset_mask())
        mask = written.read(1)
        with rasterio.open(tmp_path / "out/probabilities/=fine.tif") as bands:
            assert (bands.crs, bands.transform, bands.descriptions) == (
                given.crs,
                given.transform,
                ("class_0", "class_1"),
            )
            chances = np.moveaxis(bands.read(), 0, -1)
    assert set(np.unique(mask)) == {0, 255} and not mask[:, -20:].any()
    assert dice(mask[:, :-20], binary(99, 96, 96).repeat(2, 0).repeat(2, 1)[:, :-20]) > 0.85
    assert np.mean(255 * chances.argmax(-1)[:, :-20] == mask[:, :-20]) > 0.99

    run = kireji.load(maps / "run")
    np.testing.assert_array_equal(run.predict(tmp_path / "in/=fine.tif", probabilities=True), chances)
    ground, spots = rows(tmp_path / "out/measurements.csv")
    assert list(spots)[:3] == ["file", "class", "pixels"] and (spots["file"], spots["area_mm2"]) == ("'=fine.tif", "")
    assert int(spots["pixels"]) == np.count_nonzero(mask) == 192 * 172 - int(ground["pixels"])
    assert float(spots["area_m2"]) == 25 * int(spots["pixels"])
    assert float(spots["mean_intensity"]) == pytest.approx(values[mask > 0].mean())
    assert float(spots["confidence"]) == pytest.approx(chances[mask > 0, 1].mean(), abs=0.05)
    assert run.measure(tmp_path / "in/=fine.tif")[1]["expected_dice"] == pytest.approx(float(spots["expected_dice"]))


def test_probabilities_are_the_softmax_of_the_resized_logits(maps, tmp_path):
    tiff(scene(50, 48)[:41], tmp_path / "a.tif")
    run = kireji.load(maps / "run", changes={"task.temperature": 2})
    data = run.experiment.data
    logits = resize(run(data.prepare(data.read_image(tmp_path / "a.tif"))[None])[0], (41, 48), 1, "edge")
    np.testing.assert_allclose(run.predict(tmp_path / "a.tif", probabilities=True), softmax(logits / 2, -1), atol=1e-5)


def test_a_file_that_is_unlike_the_runs_is_refused_by_name_and_the_others_are_predicted(maps, tmp_path):
    files = {
        "usual": scene(50, 32), "blank": np.zeros((32, 32), np.uint16), "large": scene(99, 128),
        "bytes": (scene(50, 32) // 16).astype(np.uint8), "offset": scene(50, 32) + 2000,
        "unit": np.float32(grey(50, 32, 32)),
    }  # fmt: skip
    for name, values in files.items():
        tiff(values, tmp_path / f"in/{name}.tif")
    for name in ("phone.heic", "scan.nii", "notes.txt"):
        (tmp_path / "in" / name).write_text("x")
    message = predict(maps, tmp_path, run=refused)
    lines = {line.split(": ")[0].rpartition("/")[2]: line for line in message.splitlines() if f"{tmp_path}/in/" in line}
    assert lines.keys() == {"large.tif", "bytes.tif", "offset.tif", "unit.tif", "phone.heic", "scan.nii", "notes.txt"}
    assert "--data.tiles=true --data.scale=1," in lines["large.tif"] and "--data.allow=size" in lines["large.tif"]
    assert "eight_bits=values" in lines["bytes.tif"] and "HEIF" in lines["phone.heic"] and "2 of 8" in message
    assert {row["file"] for row in rows(tmp_path / "out/measurements.csv")} == {"usual.tif", "blank.tif"}

    run = kireji.load(maps / "run")
    low, high = run.experiment.data.window
    remedies = {
        "bytes": {"eight_bits": "pixels"},
        "offset": {"window": (low + 2000, high + 2000)},
        "large": {"tiles": True},
    }
    for name, keys in remedies.items():
        with pytest.raises(kireji.UserError, match=f"{name}.tif"):
            run.predict(tmp_path / f"in/{name}.tif")
        mask = run.changed({f"data.{key}": value for key, value in keys.items()}).predict(tmp_path / f"in/{name}.tif")
        assert dice(mask, binary(99, 128, 128) if name == "large" else binary(50, 32, 32)) > 0.8


def test_a_run_on_grey_images_refuses_colour_but_not_grey_that_is_saved_as_rgb(maps, tmp_path):
    as_rgb = scene(50, 32)[..., None].repeat(3, -1)
    tiff(as_rgb, tmp_path / "grey.tif", photometric="rgb")
    tiff(as_rgb * np.uint16([1, 1, 0]), tmp_path / "yellow.tif", photometric="rgb")
    run = kireji.load(maps / "run")
    assert dice(run.predict(tmp_path / "grey.tif"), binary(50, 32, 32)) > 0.8
    with pytest.raises(kireji.UserError, match="all grey.*data.allow=colour"):
        run.predict(tmp_path / "yellow.tif")
    assert run.changed({"data.allow": ("colour",)}).predict(tmp_path / "yellow.tif").shape == (32, 32)


def test_masks_of_an_earlier_batch_keep_their_rows(maps, tmp_path):
    for name, seed in (("=a", 50), ("b", 51)):
        tiff(scene(seed, 32), tmp_path / f"in/{name}.tif")
    predict(maps, tmp_path)
    first = rows(tmp_path / "out/measurements.csv")
    (tmp_path / "in/b.tif").rename(tmp_path / "in/c.tif")
    predict(maps, tmp_path)
    assert rows(tmp_path / "out/measurements.csv") == first[2:] + first[:2] + [
        row | {"file": "c.tif"} for row in first[2:]
    ]


def test_evaluate_checks_new_files_and_scores_their_sizes(maps, tmp_path):
    for i in range(2):
        tiff(scene(60 + i, 128), tmp_path / f"test/images/{i}.tif", extratags=geo())
        save(binary(60 + i, 128, 128), tmp_path / f"test/masks/{i}.png")
    command = "evaluate", f"--workdir={maps}/run", f"--data.dir={tmp_path}", f"--output={tmp_path}.csv"
    scores, table = json.loads(ok(*command).out), rows(tmp_path.with_name(f"{tmp_path.name}.csv"))
    run = kireji.load(maps / "run")
    true = np.array([np.count_nonzero(binary(60 + i, 128, 128)) for i in range(2)])
    found = np.array([np.count_nonzero(run.predict(tmp_path / f"test/images/{i}.tif")) for i in range(2)])
    assert scores["test/dice"] > 0.85 and [float(row["true_area_m2/class_1"]) for row in table] == list(100 * true)
    assert scores["test/size_error/class_1"] == pytest.approx(np.mean(abs(found - true) / true))
    assert scores["test/area_error_m2/class_1"] == pytest.approx(100 * np.mean(abs(found - true)))
    tiff(scene(60, 128), tmp_path / "test/images/0.tif")
    assert "0.tif: it is 128×128" in refused(*command)


def test_ct_that_is_not_in_hounsfield_units_is_refused(scans, tmp_path):
    shutil.copytree(scans / "new", tmp_path / "in")
    image = volume(99)[0]
    exported.nii(image.clip(-175, 250), tmp_path / "in/clipped.nii")
    exported.nii(np.uint8((image.clip(-175, 250) + 175) * 0.6), tmp_path / "in/bytes.nii")
    exported.nii(np.pad(image + 1024, 1, constant_values=-2000), tmp_path / "in/padded.nii")
    message = predict(scans, tmp_path, run=refused)
    assert "2 of 6" in message and message.count("Hounsfield units") == 4
    assert {row["file"] for row in rows(tmp_path / "out/measurements.csv")} == {"hounsfield.nii.gz", "clipped.nii"}


def test_volumes_give_millilitres_probabilities_overlays_and_the_formats_of_their_viewers(scans, tmp_path):
    image = volume(99)[0]
    exported.nrrd(image, tmp_path / "in/a.nrrd")
    nibabel.save(nibabel.Nifti1Image(image[..., ::2], np.diag([-1, 1, 2, 1])), tmp_path / "in/b.nii.gz")
    for k, plane in enumerate(image.T):
        exported.dicom(plane, tmp_path / f"in/c/{k}.dcm", (0, 0, k), number=k + 1)
    log = predict(scans, tmp_path, "--probabilities=true", "--dicom_seg=true").err
    assert "least confident" in log and Image.open(tmp_path / "out/overlays/b.png").getextrema()[0][1] > 200

    slicer = slicerio.read_segmentation(str(tmp_path / "out/a.nrrd"))
    assert [(each["name"], each["labelValue"]) for each in slicer["segments"]] == [("liver", 1), ("spleen", 2)]
    frames = pydicom.dcmread(tmp_path / "out/c.seg.dcm").pixel_array
    assert frames.sum() == np.count_nonzero(slicer["voxels"]) > 0

    mask, chances = (nibabel.load(tmp_path / "out" / name) for name in ("b.nii.gz", "probabilities/b.nii.gz"))
    np.testing.assert_array_equal(chances.affine, mask.affine)
    np.testing.assert_allclose(chances.get_fdata().sum(-1), np.ones((24, 24, 10)), atol=1e-5)
    assert np.mean(chances.get_fdata().argmax(-1) == mask.get_fdata()) > 0.98
    liver = next(row for row in rows(tmp_path / "out/measurements.csv") if row["file"][0] + row["class"] == "bliver")
    assert float(liver["volume_ml"]) == pytest.approx(np.sum(mask.get_fdata() == 1) * 0.002)
    assert float(liver["mean_intensity"]) == pytest.approx(image[..., ::2][mask.get_fdata() == 1].mean())


def test_dicom_seg_says_what_it_needs(scans, tmp_path, monkeypatch):
    exported.nii(volume(9)[0], tmp_path / "in/a.nii")
    assert "DICOM files" in predict(scans, tmp_path, "--dicom_seg=true", run=refused)
    exported.dicom(volume(9)[0][0], tmp_path / "in/b/1.dcm")
    monkeypatch.setitem(sys.modules, "highdicom", None)
    assert 'pip install ".[dicom]"' in predict(scans, tmp_path, "--dicom_seg=true", run=refused)


def test_a_classifier_lists_all_probabilities_and_the_least_confident(classifier, tmp_path):
    for i in range(7):
        save(np.roll(photo(i), i, -1), tmp_path / f"in/{i}.{'avif' if i % 2 else 'jpg'}")
    flags = f"--workdir={classifier}", f"--input={tmp_path}/in", f"--output={tmp_path}/out", "--probabilities=true"
    outcome, best = cli("predict", *flags), rows(tmp_path / "out/predictions.csv")
    assert outcome.status == 0 and outcome.err.split()[-9::2] == [
        row["file"] for row in sorted(best, key=lambda row: float(row["probability"]))[:5]
    ]
    for row, top in zip(rows(tmp_path / "out/probabilities.csv"), best, strict=True):
        assert float(row[f"probability_{top['label']}"]) == pytest.approx(float(top["probability"]), abs=1e-6)


@pytest.mark.parametrize(("factor", "count"), [(2, 20_000), (0.5, 20_000), (1, 20_000), (2, 99)])
def test_the_temperature_undoes_overconfidence_where_there_is_evidence(factor, count):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(count, 4))
    labels = (log_softmax(logits, -1) + rng.gumbel(size=logits.shape)).argmax(-1)
    assert calibration.fitted(calibration.tally(factor * logits, labels)) == (
        factor if factor != 1 and count > 99 else None
    )


def test_a_fitted_temperature_serves_scores_predictions_and_exports(tmp_path):
    for i in range(260):  # The labels are noise, so confidence that is learned is too high.
        save(np.random.default_rng(i).integers(0, 256, (16, 16, 3), np.uint8), tmp_path / f"data/{i % 2}/{i}.png")
    flags = "--model.pretrained=none", "--model.encoder.patch=4", "--data.size=16", "--data.valid_fraction=0.45"
    fast = "--optimizer.learning_rate=0.02", "--optimizer.encoder_learning_rate=0.02", "--train.eval_every=1000"
    ok(
        "--experiment=vit_folder",
        *TINY,
        EXACT,
        *flags,
        *fast,
        f"--data.dir={tmp_path}/data",
        f"--workdir={tmp_path}/run",
    )
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    scores = [
        json.loads(ok("evaluate", f"--workdir={tmp_path}/run", *more).out) for more in ([], ["--task.temperature=1"])
    ]
    errors = [each["valid/calibration_error"] for each in (summary, *scores)]
    assert errors[0] == pytest.approx(errors[1]) and errors[1] < errors[2]
    ok("export", f"--workdir={tmp_path}/run", f"--output={tmp_path}/export")
    export, file = kireji.load(tmp_path / "export"), tmp_path / "data/0/0.png"
    logits = export(np.asarray(Image.open(file))[None])[0]
    np.testing.assert_allclose(export.predict(file), softmax(logits / summary["tuned"]["task.temperature"]), atol=1e-5)


def test_expected_dice_follows_its_formula_however_the_rows_come():
    logits = np.random.default_rng(0).normal(size=(40, 9, 3)) - [0, 0, 20]
    certainty = Certainty(3, 2, keep=True)
    for slab in np.split(logits, [7, 8]):
        certainty(slab)
    chances, mask = softmax(logits / 2, -1), logits.argmax(-1) == 1
    assert certainty.overall([1, 2]) == pytest.approx(2 * chances[mask, 1].sum() / (chances[..., 1].sum() + mask.sum()))
    assert certainty.overall([2]) == pytest.approx(1 - chances[..., 2].max())
    blocks = list(certainty.probabilities((600, 5)))
    expected = softmax(resize(logits, (600, 5), 1, "edge", anti_aliasing=False) / 2, -1)
    np.testing.assert_allclose(np.concatenate(blocks), expected, atol=1e-5)
    assert len(blocks) == 3


def test_no_file_is_unlike_a_run_that_trained_on_it():
    rng = np.random.default_rng(0)
    for _ in range(200):
        files = np.sort(rng.normal(size=(3, 2, 5)) * 10 ** rng.uniform(-2, 4, (3, 2, 1)), -1)
        window = np.sort(rng.normal(size=2)) * 10 ** rng.uniform(0, 4)
        assert not any(usual.unlike_values(file, window, usual.values_of(files, window)) for file in files)


@pytest.mark.parametrize(
    ("crs", "corner", "step", "square_metres"),
    [("EPSG:4326", (10, 60), 1e-4, 62.17), ("EPSG:3857", (0, 8.4e6), 20, 100.3), ("EPSG:2263", (1e6, 2e5), 10, 9.29)],
)
def test_a_pixels_area_is_that_on_the_ground(crs, corner, step, square_metres, tmp_path):
    grid = rasterio.transform.from_origin(*corner, step, step) @ rasterio.Affine.rotation(0 if step < 1 else 30)
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 8, 8, 1, crs, grid, "uint8") as file:
        file.write(np.ones((1, 8, 8), np.uint8))
    raster = images.read_raster(tmp_path / "a.tif")
    assert raster.position_size == {"area_m2": pytest.approx(square_metres, rel=2e-3)}
    images.geotiff.save_mask(raster.values[..., 0], tmp_path / "b.tif", raster.header, images.PALETTE, None)
    with rasterio.open(tmp_path / "b.tif") as file:
        assert file.crs == crs and file.transform.almost_equals(grid) and file.colormap(1)[1][:3] == (230, 159, 0)
