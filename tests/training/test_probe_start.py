"""The linear probe: its ridge regression, what it learns for each kind of target, and runs that start from it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import Ridge, RidgeCV

import kireji
from kireji.training.evaluation import Evaluator
from kireji.training.hardware.devices import Devices
from kireji.training.inference.predictor import Predictor
from kireji.training.probes import head, ridge
from kireji.training.resolve import set_up
from tests.helpers import TINY, UNETR, VIT, checksums, ok, record, refused


@pytest.mark.parametrize(("rows", "width"), [(200, 12), (30, 80)])
def test_the_ridge_and_its_held_out_predictions_match_scikit_learn(rows, width):
    rng = np.random.default_rng(rows)
    x = (3 * rng.normal(size=(rows, 4)) @ rng.normal(size=(4, width)) + rng.normal(5, 1, (rows, width))).astype("f")
    y = (x[:, :2] + 4 * rng.normal(size=(rows, 2))).astype("f")
    fit, unit = ridge.ridge(x, y), rows * x.var(0).mean()
    theirs = RidgeCV(ridge.PENALTIES * unit).fit(x.astype(float), y)
    assert fit.penalty * unit == pytest.approx(theirs.alpha_, rel=1e-4)
    np.testing.assert_allclose(x @ fit.kernel + fit.bias + y.mean(0), theirs.predict(x), atol=0.01)
    without_the_first = Ridge(theirs.alpha_).fit(x[1:], y[1:]).predict(x[:1])
    np.testing.assert_allclose(fit.predictions[:1] + y.mean(0), without_the_first, atol=0.02)


def test_a_short_sample_holds_all_of_a_rare_class():
    labels = np.repeat([0, 1, 2], [90, 7, 3])
    order = head.in_turns(kireji.InMemory({"targets": labels}), seed=0)
    assert sorted(order) == list(range(100)) and np.bincount(labels[order[:9]]).tolist() == [3, 3, 3]


def scores_of_a_probe(name, source=None, **keys):
    experiment = replace(kireji.get(name), data=source) if source else kireji.get(name)
    keys = dict(flag[2:].split("=") for flag in TINY) | {key.replace("__", "."): value for key, value in keys.items()}
    keys |= {"data.fake": not source, "model.pretrained": "none", "plan.auto": False, "train.precision": "float32"}
    setup = set_up(kireji.override(experiment, keys | {"train.probe_examples": 256}), devices := Devices(1))
    weights, _ = head.fit(setup, setup.first_weights())
    return Evaluator(Predictor(setup.network, devices), setup.dataset)(devices.replicate(weights), "valid").metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys", "metric", "least"),
    [
        ("vit_auto", {}, "accuracy", 0.9),
        ("vit_auto", {"data__kind": "multi_label_folder", "task__kind": "multi_label_classification"}, "auroc", 0.9),
        ("vit_auto", {"data__kind": "value_folder", "task__kind": "value_regression"}, "r2", 0.5),
        ("unetr_fake", {"model__probe": 2}, "dice", 0.6),
        ("unetr_fake", {"model__probe": 2, "task__regions": "all=0+2,inner=0"}, "dice", 0.6),
    ],
)
def test_a_probe_learns_each_kind_of_target_from_random_features(name, keys, metric, least):
    sizes = {"data__size": 16, "model__encoder__patch": 4, "model__encoder__width": 64}
    assert scores_of_a_probe(name, **keys, **sizes)[f"valid/{metric}"] > least


@pytest.mark.slow
def test_a_probe_on_slices_finds_each_cell_its_place():
    bright = np.random.default_rng(0).random((300, 8, 1, 12)) > 0.5
    source = kireji.Arrays(train=(np.float32(bright[..., None]) - 0.5, np.uint8(bright)))
    keys = {"model__levels": 2, "model__features": 2, "model__encoder__width": 48}
    assert scores_of_a_probe("unetr_auto", source, model__probe=4, **keys)["valid/dice"] > 0.99


@pytest.mark.slow
def test_one_example_of_each_class_is_learned():
    images, labels = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 3), np.uint8), np.arange(6)
    source = kireji.Arrays(train=(images, labels), valid=(images // 2 * 2, labels))
    assert scores_of_a_probe("vit_auto", source, model__encoder__patch=4)["valid/accuracy"] == 1


@pytest.mark.slow
def test_a_probe_is_a_whole_run_that_predicts_exports_and_trains_on(tmp_path):
    flags = [*UNETR, "--model.probe=2", "--train.probe_examples=64", f"--workdir={tmp_path}/run"]
    ok(*flags, "--train.steps=0")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["best_step"] == summary["steps"] == 0 and [row["step"] for row in record(tmp_path / "run")] == [0]
    assert "already finished" in ok(*flags, "--train.steps=0").err
    ok("export", f"--workdir={tmp_path}/run", f"--output={tmp_path}/export")
    scored = json.loads(ok("evaluate", f"--workdir={tmp_path}/export", "--devices=1").out)
    assert scored["test/mean_iou"] == pytest.approx(summary["test/mean_iou"]) and summary["test/mean_iou"] > 0.3
    assert "Resuming from step 0" in ok(*flags, "--train.steps=4", "--accept_changes").err


@pytest.mark.slow
def test_training_that_harms_leaves_the_probe_as_the_best_and_resumes_from_it(tmp_path):
    flags = [*VIT, "--train.probe_examples=256", "--optimizer.learning_rate=3", "--train.keep_latest=3"]
    ok(*flags, f"--workdir={tmp_path}")
    whole = record(tmp_path), checksums(tmp_path), (tmp_path / "summary.json").read_text()
    assert json.loads(whole[2])["best_step"] == 0
    (tmp_path / "summary.json").unlink()
    for step in (12, 24):
        shutil.rmtree(tmp_path / f"checkpoints/{step}")
    assert "Probe:" not in ok(*flags, f"--workdir={tmp_path}").err
    assert (record(tmp_path), checksums(tmp_path), (tmp_path / "summary.json").read_text()) == whole


def test_no_steps_need_a_probe_and_a_probe_needs_its_layer(tmp_path):
    assert "--train.probe_examples" in refused(*VIT, "--train.steps=0", f"--workdir={tmp_path}")
    assert "--model.probe" in refused(*UNETR, "--train.probe_examples=8", f"--workdir={tmp_path}")
