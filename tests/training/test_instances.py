"""Trains, scores, predicts and exports objects."""

import csv
import json

import nibabel
import numpy as np
import pytest
import tifffile
from pycocotools import mask as coco
from rasterio import features
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from skimage import measure

import kireji
from kireji.data import objects, shapes
from kireji.data.formats import geojson, images
from kireji.training.tasks.matching import COLOURS, Matching
from tests.data.test_objects import awkward, coded
from tests.exported import geo, save, tiff
from tests.helpers import EXACT, TINY, documented, ok
from tests.medical import write_nifti

SMALL = [
    "--experiment=unetr_instances", *TINY, EXACT, "--model.pretrained=none", "--model.features=12", "--model.stride=1",
    "--model.levels=2", "--train.batch_size=4", "--train.mirror=true", "--augment.flip=1", "--devices=1",
]  # fmt: skip


def balls(seed, shape=(48, 48), classes=3, **options):
    return shapes.balls(np.random.default_rng(seed), shape, 3 if len(shape) == 2 else 1, classes, **options)


def oracle(true, found):
    """Scores one image as StarDist defines it: by an optimal assignment on the table of IoUs."""
    ours, theirs = ([mask == code for code in np.unique(mask[mask > 0])] for mask in (true, found))
    ious = np.array([[(a & b).sum() / (a | b).sum() for b in theirs] for a in ours])
    total, accuracies = len(ours) + len(theirs), []
    for threshold in np.arange(19, 9, -1) / 20:
        chosen = ious[linear_sum_assignment((ious >= threshold) + ious / total, maximize=True)]
        matched = chosen[chosen >= threshold]
        accuracies.append(len(matched) / (total - len(matched)))
    return [
        accuracies[-1],
        2 * len(matched) / total,
        2 * matched.sum() / total,
        np.mean(accuracies),
        abs(len(ours) - len(theirs)),
    ]


def test_scores_agree_with_an_optimal_assignment():
    task, data, rows, expected = kireji.Instances(), kireji.ObjectFolder(classes=("background", "a")), [], []
    for seed in range(8):
        true = balls(seed, classes=2)[1]
        found = np.roll(np.where(true >> 8 == 3, 0, true), seed // 2, 0)
        found[20:22] = np.where(found[20:22], 99 << 8 | 1, 0)
        rows.append(task.measure_whole(found, true, data))
        expected.append(oracle(true, found))
    rows.append(task.measure_whole(0 * true, 0 * true, data))  # It has no accuracy, and its count is right.
    scores = task.finish({name: np.array([row[name] for row in rows]) for name in rows[0]}, data)
    np.testing.assert_allclose([scores[name] for name in task.scores], np.mean(expected, 0) * [1, 1, 1, 1, 8 / 9])


def test_each_mistake_has_its_name():
    true, found = (np.array([list(map(int, row))]) for row in ("1102203333044550999", "1100024455066660888"))
    true = np.where(true == 9, 255, coded(true))
    matching = Matching.of(true, coded(found))
    ours, theirs = ([list(COLOURS)[verdict] for verdict in side] for side in matching.verdicts())
    assert ours == ["right", "missed", "split", "merged", "merged"]
    assert theirs == ["right", "false", "split", "split", "merged"]  # The last one lies in an ignored area.


@pytest.mark.parametrize("on_a_map", [False, True])
def test_outlines_enclose_exactly_their_pixels(on_a_map, tmp_path):
    ids = awkward()
    ids[0, 0], ids[90, 90:93], ids[91, 93] = 9, 7, 7
    tiff(ids, tmp_path / "a.tif", extratags=geo() if on_a_map else ())
    geojson.save(ids, [1] * 10, ("", "cell"), tmp_path / "a.geojson", images.read_raster(tmp_path / "a.tif"))
    found = json.loads((tmp_path / "a.geojson").read_text())
    grid = features.Affine(10, 0, 500_000, 0, -10, 4_200_000) if on_a_map else features.Affine.identity()
    drawn = [(feature["geometry"], feature["properties"]["id"]) for feature in found["features"]]
    np.testing.assert_array_equal(features.rasterize(drawn[::-1], ids.shape, transform=grid), ids)
    assert ("EPSG::32633" in json.dumps(found)) == on_a_map


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on discs of two classes, from COCO's run lengths."""
    root, annotations, listed = tmp_path_factory.mktemp("objects"), [], []
    for i in range(24):
        pixels, mask = balls(i)
        save(pixels, root / f"data/images/{i}.png")
        listed.append({"id": i, "file_name": f"{i}.png"})
        for code in np.unique(mask[mask > 0]).tolist():
            runs = coco.encode(np.asfortranarray(mask == code))
            annotations.append(
                {"image_id": i, "category_id": code & 255, "segmentation": runs | {"counts": runs["counts"].decode()}}
            )
    categories = [{"id": 1, "name": "white"}, {"id": 2, "name": "=cyan"}]
    (root / "data/all.json").write_text(
        json.dumps({"images": listed, "annotations": annotations, "categories": categories})
    )
    ok(
        *SMALL,
        "--data.size=32",
        "--train.steps=150",
        f"--data.dir={root}/data",
        "--data.test_fraction=0.3",
        f"--workdir={root}/run",
    )
    return root / "run"


def test_a_run_finds_objects_and_their_classes_and_evaluate_agrees(trained):
    summary = json.loads((trained / "summary.json").read_text())
    assert summary["test/object_accuracy"] > 0.8 and summary["test/object_class_accuracy"] > 0.9
    assert summary["intervals"]["test/object_accuracy"][0] < summary["test/object_accuracy"]
    scores = json.loads(ok("evaluate", f"--workdir={trained}").out)
    assert scores == pytest.approx({name: summary[name] for name in scores})
    assert (trained / "images/worst_test.png").exists()


def test_predict_gives_ids_a_table_and_outlines(trained, tmp_path):
    pixels, true = balls(99, (120, 100))
    about = {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "micron"}}
    tiff(pixels, tmp_path / "in/a.tif", **about)
    save(np.zeros_like(pixels) + 25, tmp_path / "in/empty.png")
    for _ in range(2):
        ok(
            "predict",
            f"--workdir={trained}",
            f"--input={tmp_path}/in",
            f"--output={tmp_path}/out",
            "--probabilities=true",
        )
    ids, run = tifffile.imread(tmp_path / "out/a.tif"), kireji.load(trained)
    np.testing.assert_array_equal(run.predict(tmp_path / "in/a.tif"), ids)
    assert oracle(true, ids)[0] > 0.8 and tifffile.imread(tmp_path / "out/probabilities/a.tif").shape == (120, 100, 3)
    rows = list(csv.DictReader((tmp_path / "out/objects.csv").read_text().splitlines()))
    assert list(rows[0])[:3] == ["file", "id", "pixels"] and {row["class"] for row in rows} == {"white", "'=cyan"}
    assert len(json.loads((tmp_path / "out/a.geojson").read_text())["features"]) == len(
        run.objects(tmp_path / "in/a.tif")
    )
    assert json.loads((tmp_path / "out/empty.geojson").read_text())["features"] == []
    for row, each in zip(rows, measure.regionprops(ids, pixels.mean(-1), spacing=(0.5, 0.5)), strict=True):
        expected = {
            "id": each.label, "area_um2": each.area, "area_mm2": each.area / 1e6, "centre_x": 2 * each.centroid[1],
            "min_y": each.bbox[0], "major_axis_um": each.axis_major_length, "eccentricity": each.eccentricity,
            "diameter_um": each.equivalent_diameter_area, "perimeter_um": each.perimeter_crofton,
            "mean_intensity": each.intensity_mean, "max_intensity": each.intensity_max,
        }  # fmt: skip
        assert {name: float(row[name]) for name in expected} == pytest.approx(expected, rel=1e-5, abs=1e-6)
    assert sum(row["objects"] or 0 for row in run.measure(tmp_path / "in/a.tif")) == ids.max()


@pytest.mark.usefixtures("tensorflows_xla")
def test_exports_give_the_same_objects(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(image := balls(98, (70, 50))[0], tmp_path / "a.png")
    expected = kireji.load(trained).predict("a.png")
    for form in ("safetensors", "onnx", "saved_model"):
        ok("export", f"--workdir={trained}", f"--output={form.replace('saved_model', 'export')}", f"--format={form}")
    np.testing.assert_array_equal(kireji.load("safetensors").predict("a.png"), expected)
    exec(documented("objects.md")[1][-1], names := {"image": image})
    assert oracle(expected, names["ids"])[2] > 0.93


@pytest.mark.slow
def test_touching_spheres_in_thick_slices(tmp_path):
    affine = np.diag([-1e-3, 1e-3, 3e-3, 1])
    for i in range(8):
        voxels, mask = balls(i, (32, 32, 12), 2, spacing=(1, 1, 3))
        write_nifti(tmp_path / f"data/images/{i}.nii.gz", voxels[..., 0], affine)
        write_nifti(tmp_path / f"data/masks/{i}.nii.gz", (mask >> 8).astype(np.uint16), affine)
    ok(*SMALL, "--data.size=16,16,8", "--train.steps=120", f"--data.dir={tmp_path}/data", f"--workdir={tmp_path}/run")
    assert json.loads((tmp_path / "run/summary.json").read_text())["valid/object_accuracy"] > 0.7
    ok("predict", f"--workdir={tmp_path}/run", f"--input={tmp_path}/data/images/0.nii.gz", f"--output={tmp_path}/out")
    first = measure.regionprops(np.asarray(nibabel.load(tmp_path / "out/0.nii.gz").dataobj))[0]
    row = next(csv.DictReader((tmp_path / "out/objects.csv").read_text().splitlines()))
    assert [float(row[name]) for name in ("centre_x", "volume_um3")] == pytest.approx(
        [first.centroid[0], 3 * first.area]
    )


def test_the_depths_loss_weighs_steep_places_more_and_ignores_unlabelled_ones():
    mask = coded(awkward())
    mask[:9] = 255
    targets = np.asarray(objects.Objects().encode(objects.with_depths(mask)[None], 2))
    logits, depth = np.random.default_rng(0).normal(size=targets.shape).astype(np.float32), targets[0, ..., -1]
    errors = np.logaddexp(0, logits[0, ..., -1]) - depth * logits[0, ..., -1]
    weights = 1 + 4 * ndimage.morphological_gradient(depth, 3) ** 2
    terms = kireji.Instances().loss(logits, {"targets": targets, "weights": np.ones(1), "outputs": {}})
    assert terms["depth"][0] == pytest.approx((errors * weights)[9:].mean(), rel=1e-5)
