"""Per-example scores, intervals, worst cases and calibration."""

import csv
import json

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import kireji
from benchmarks import coverage
from kireji.training.evidence import bootstrap
from kireji.training.evidence.bootstrap import Bootstrap
from kireji.training.evidence.gallery import Gallery
from kireji.training.evidence.record import Evidence
from kireji.training.tasks.metrics import calibration_error
from tests.helpers import everything, ok, refused


def mean(rows):
    return {"mean": rows["x"].mean()}


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def interval(x, metric, groups=None):
    groups = np.arange(len(x)) if groups is None else groups
    values = bootstrap.replicates({"x": x}, groups, mean)["mean"]
    return Bootstrap.of(values, np.bincount(groups)[:, None]).interval(metric)


def classified(labels, predictions, groups=None):
    rows = {"label": labels, "prediction": predictions, "in_top5": labels == predictions}
    rows["confidence"], names = np.full(len(labels), 0.9), list(map(str, range(len(labels))))
    return Evidence.of(names, names if groups is None else groups, rows, kireji.Classification(), kireji.FakeLabels())


def test_an_interval_is_scipys():
    x = np.random.default_rng(0).exponential(size=300)
    theirs = stats.bootstrap([x], np.mean, method="percentile", rng=0).confidence_interval
    np.testing.assert_allclose(interval(x, "psnr"), theirs, atol=0.015)
    low, high = interval(x, "mae")
    assert low == pytest.approx(theirs.low, abs=0.015) and theirs.high + 0.03 < high < theirs.high + 0.08


@pytest.mark.parametrize(("right", "count"), [(20, 20), (0, 20), (19, 20), (45, 60), (495, 500)])
def test_an_accuracys_interval_is_close_to_the_exact_binomial_one(right, count):
    exact = stats.binomtest(right, count).proportion_ci()
    ours = interval(np.arange(count) < right, "accuracy")
    np.testing.assert_allclose(ours, exact, atol=0.15 * (exact.high - exact.low))


@pytest.mark.parametrize("groups", [np.arange(60) % 2, np.arange(60) % 5, np.maximum(np.arange(60) - 48, 0)])
def test_few_groups_or_one_that_outweighs_the_rest_give_a_reason_and_no_interval(groups):
    evidence = classified(np.arange(60) % 2, np.arange(60) % 3, groups)
    assert evidence.intervals() == {} and evidence.no_interval()["accuracy"] == "too few groups"


def test_a_mean_over_classes_rests_on_its_rarest_class():
    labels = (np.arange(100) == 0).astype(int)
    evidence = classified(labels, labels)
    assert evidence.intervals().keys() == {"accuracy", "top5_accuracy"}
    assert evidence.no_interval() == {"balanced_accuracy": "too few groups", "calibration_error": "biased estimate"}
    pixels = np.stack([np.full(100, 90), 10 * (np.arange(100) < 3)], 1)
    rows, names = {"margins": np.stack([pixels] * 3, 1)}, list(map(str, range(100)))
    evidence = Evidence.of(names, names, rows, kireji.Segmentation(), kireji.FakeMasks(classes=("background", "spot")))
    assert evidence.resampled("dice").groups == 3 and evidence.no_interval()["dice"] == "too few groups"
    assert evidence.resampled("mean_iou").groups < 12 < 99 < evidence.resampled("pixel_accuracy").groups


def test_a_constant_without_bounds_has_no_interval():
    assert interval(np.full(30, 100.0), "percent_right") == "no spread"


def test_the_simulation_resamples_as_a_run_does():
    rng = np.random.default_rng(0)
    labels, predictions = rng.choice(3, (2, 60), p=[0.7, 0.2, 0.1])
    has = labels[:, None] == np.arange(3)
    simulated = coverage.pooled(has * (labels == predictions)[:, None], has, 0).bootstrap().interval("accuracy")
    ours = classified(labels, predictions, [f"{row:02}" for row in range(60)]).intervals()["balanced_accuracy"]
    np.testing.assert_allclose(ours, simulated, atol=1e-5)


@pytest.mark.parametrize("problem", coverage.INTERVALS)
def test_intervals_cover_the_truth_wherever_they_are_given(problem):
    given, covered = np.sum([coverage.coverage(problem, n, 40) for n in (3, 6, 20, 50, 200)], axis=0)
    assert given >= 40 and stats.binomtest(covered, given, 0.95, "less").pvalue > 0.05


def test_intervals_cover_the_truth_only_if_whole_groups_are_drawn(monkeypatch):
    monkeypatch.setattr(bootstrap, "_REPLICATES", 200)
    rng, patients = np.random.default_rng(0), np.tile(np.arange(12), 6)
    samples = [rng.normal(size=12)[patients] + 0.3 * rng.normal(size=72) for _ in range(100)]
    by_group, by_example = ([np.prod(interval(x, "psnr", how)) < 0 for x in samples] for how in (patients, None))
    assert 0.93 <= np.mean(by_group) <= 0.99 and np.mean(by_example) < 0.7


@pytest.mark.parametrize("problem", ["Dice, skewed", "Accuracy, unequal groups", "Balanced accuracy, rare classes"])
def test_equal_methods_get_a_verdict_in_at_most_7_percent(problem):
    tested, false = np.sum([coverage.false_verdicts(problem, n, 200) for n in (3, 6, 20, 50)], axis=0)
    assert tested >= 300 and 0.01 < false / tested <= 0.07


def test_the_test_of_two_equal_methods_errs_at_most_at_its_level():
    rng, alarms = np.random.default_rng(0), []
    for _ in range(1000):
        # Two methods, three seeds and 40 examples, each with luck of its own.
        scores = rng.normal(size=40) + 0.2 * rng.normal(size=(2, 3, 1)) + 0.5 * rng.normal(size=(2, 1, 40))
        ours, theirs = (coverage.mean(runs.mean(0), 0) for runs in scores)
        seeds = tuple(bootstrap.Variance(runs.mean(1).var(ddof=1) / 3, 2) for runs in scores)
        alarms.append([coverage.paired(ours, theirs, parts) < 0.05 for parts in (seeds, ())])
    with_seeds, without = np.mean(alarms, axis=0)
    assert 0.02 < with_seeds < 0.07 and without > 0.15


def test_groups_that_all_differ_alike_get_the_sign_tests_p():
    p = coverage.paired(coverage.mean(np.ones(6), 0), coverage.mean(np.zeros(6), 0))
    assert p == pytest.approx(stats.binomtest(6, 6).pvalue)


def test_holms_correction_follows_its_formula():
    assert bootstrap.holm([0.04, 0.01, 0.6, 0.011], 4) == pytest.approx([0.08, 0.04, 0.6, 0.04])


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
    assert summary["no_interval"]["test/loss"] == "too few groups" and "too few groups" in outcome.err
    assert Image.open(segmenter / "images/worst_test.png").height > 192
    assert "examples.csv" in refused("evaluate", f"--workdir={segmenter}", "--output=examples.txt")


@pytest.mark.parametrize(("shape", "shown"), [((20, 24, 5), (24, 20)), ((20, 1, 24), (24, 20)), ((8, 9, 7), (7, 9))])
def test_a_flat_volume_is_pictured_in_its_plane(shape, shown):
    targets = np.zeros(shape, np.uint8)
    targets[-1, -1, -1] = 1
    example = {"inputs": targets[..., None].astype(np.float32), "targets": targets}
    picture = kireji.Segmentation().picture(example, None, kireji.Decathlon(classes=("background", "spot")))
    assert picture.image.shape[:2] == shown and picture.masks["truth"].sum() == 1
