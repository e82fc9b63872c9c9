"""Per-example scores, intervals, worst cases and calibration."""

import csv
import json

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import kireji
from kireji.training.evidence import bootstrap
from kireji.training.evidence.gallery import Gallery
from kireji.training.evidence.record import Evidence
from kireji.training.tasks.metrics import calibration_error
from tests.helpers import everything, ok, refused


def mean(rows):
    return {"mean": rows["x"].mean()}


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_an_interval_is_scipys():
    x = np.random.default_rng(0).exponential(size=300)
    ours = bootstrap.interval(bootstrap.replicates({"x": x}, np.arange(300), mean)["mean"], 300)
    theirs = stats.bootstrap([x], np.mean, method="percentile", rng=0).confidence_interval
    np.testing.assert_allclose(ours, theirs, atol=0.015)


def test_intervals_cover_the_truth_only_if_whole_groups_are_drawn(monkeypatch):
    monkeypatch.setattr(bootstrap, "_REPLICATES", 200)
    rng, patients = np.random.default_rng(0), np.tile(np.arange(12), 6)
    covered = {"by group": [], "by example": []}
    for _ in range(200):
        x = rng.normal(size=12)[patients] + 0.3 * rng.normal(size=72)
        for how, groups in {"by group": patients, "by example": np.arange(72)}.items():
            low, high = bootstrap.interval(bootstrap.replicates({"x": x}, groups, mean)["mean"], len(set(groups)))
            covered[how].append(low < 0 < high)
    assert 0.91 <= np.mean(covered["by group"]) <= 0.99 and np.mean(covered["by example"]) < 0.7


def test_the_test_of_two_equal_methods_errs_at_most_at_its_level():
    rng, alarms = np.random.default_rng(0), []
    for _ in range(1000):
        # Two methods, three seeds and 40 examples, each with luck of its own.
        scores = rng.normal(size=40) + 0.2 * rng.normal(size=(2, 3, 1)) + 0.5 * rng.normal(size=(2, 1, 40))
        gaps = scores[0].mean(0) - scores[1].mean(0)
        examples = bootstrap.over_examples(gaps[rng.integers(40, size=(200, 40))].mean(1), 40)
        seeds = [bootstrap.Variance(runs.mean(1).var(ddof=1) / 3, 2) for runs in scores]
        alarms.append([bootstrap.p_value(gaps.mean(), parts) < 0.05 for parts in ([examples, *seeds], [examples])])
    with_seeds, without = np.mean(alarms, axis=0)
    assert 0.02 < with_seeds < 0.07 and without > 0.15


def test_a_volume_that_is_drawn_twice_counts_twice():
    ssim = np.repeat([0.0, 0.0, 0.9], [2, 5, 3])
    rows = dict.fromkeys(("mse", "energy", "loss", "zero_filled_mse", "zero_filled_ssim"), np.ones(10))
    rows |= {"group": np.repeat([0, 1, 2], [2, 5, 3]), "ssim": ssim}
    evidence = Evidence.of(list("abcdefghij"), list("abcdefghij"), rows, kireji.Reconstruction(), kireji.FastMRI())
    np.testing.assert_allclose(np.unique(evidence.replicates["ssim"].round(4)), [0, 0.3, 0.6, 0.9], atol=1e-6)


def test_calibration_error_follows_its_formula():
    confidence, is_right = np.array([0.95, 0.95, 0.55, 0.55, 1.0]), np.array([True, False, True, True, True])
    assert calibration_error(confidence, is_right) == pytest.approx(3 / 5 * abs(2.9 / 3 - 2 / 3) + 2 / 5 * 0.45)


def test_mistakes_are_listed_by_confidence_and_names_stay_text(tmp_path):
    rows = {"label": np.array([0, 1, 1, 0]), "prediction": np.array([1, 1, 0, 0]), "in_top5": np.ones(4, bool)}
    rows["confidence"] = np.array([0.6, 0.99, 0.9, 0.5])
    names, source = ["=a", "b", "c", "d"], kireji.FakeLabels(classes=("cat", "@dog"))
    evidence = Evidence.of(names, names, rows, kireji.Classification(), source)
    evidence.write_table(tmp_path / "mistakes.csv", evidence.mistakes())
    listed = [(row["name"], row["label"], row["prediction"]) for row in table(tmp_path / "mistakes.csv")]
    assert listed == [("c", "'@dog", "cat"), ("'=a", "cat", "'@dog")]


def test_the_worst_cases_are_kept_across_batches_with_their_scores_and_errors():
    dice, gallery = np.random.default_rng(0).permutation(30) / 100, Gallery(3, 30, has_album=False)
    masks = {"truth": np.uint8([[0, 1, 255]]), "prediction": np.uint8([[0, 0, 0]])}
    picture = kireji.Picture(np.zeros((1, 3, 3), np.uint8), "name", masks)
    for indices in np.arange(30).reshape(3, 10):
        gallery.study(
            np.arange(10), indices, {"dice": dice[indices]}, 1 - dice[indices], lambda rows: [picture] * len(rows)
        )
    assert [picture.caption for picture in gallery.worst] == [f"dice {n / 100:g}\nname" for n in range(8)]
    assert gallery.worst[0].maps["errors"].any(-1).tolist() == [[False, True, False]]


def test_a_run_keeps_the_rows_that_evaluate_writes(segmenter, tmp_path):
    outcome = ok("evaluate", f"--workdir={segmenter}", f"--output={tmp_path}/examples.csv", "--devices=1")
    rows, summary = table(tmp_path / "examples.csv"), json.loads((segmenter / "summary.json").read_text())
    assert rows == table(segmenter / "scores/test.csv") and len(rows) == 64
    trained = kireji.load(segmenter)
    image, truth = everything(trained.experiment.data.load(), "test")[rows[5]["name"]]
    predicted = trained(image[None])[0].argmax(-1)
    expected = 2 * np.sum((predicted == 0) & (truth == 0)) / (np.sum(predicted == 0) + np.sum(truth == 0))
    assert float(rows[5]["dice/pet"]) == pytest.approx(expected, abs=1e-6)
    low, high = summary["intervals"]["test/mean_iou"]
    assert low < summary["test/mean_iou"] < high and f"{low:.4f} to {high:.4f}" in outcome.err
    assert Image.open(segmenter / "images/worst_test.png").height > 192
    assert "examples.csv" in refused("evaluate", f"--workdir={segmenter}", "--output=examples.txt")


@pytest.mark.parametrize(("shape", "shown"), [((20, 24, 5), (24, 20)), ((20, 1, 24), (24, 20)), ((8, 9, 7), (7, 9))])
def test_a_flat_volume_is_pictured_in_its_plane(shape, shown):
    targets = np.zeros(shape, np.uint8)
    targets[-1, -1, -1] = 1
    example = {"inputs": targets[..., None].astype(np.float32), "targets": targets}
    picture = kireji.Segmentation().picture(example, None, kireji.Decathlon(classes=("background", "spot")))
    assert picture.image.shape[:2] == shown and picture.masks["truth"].sum() == 1
