"""Multi-label classification and regression, against scikit-learn."""

import csv
import json

import numpy as np
import pytest
from sklearn import metrics

import kireji
from tests.helpers import EXACT, TINY, ok, save


def finished(task, source, outputs, targets):
    batch = {"targets": targets, "weights": np.ones(len(targets), np.float32)}
    stats = {name: np.asarray(values) for name, values in task.measure(outputs, batch, source).items()}
    return task.finish(stats, source), stats["loss"]


@pytest.mark.slow
def test_multi_label_scores_are_scikit_learns():
    rng = np.random.default_rng(0)
    true = (rng.random((200, 4)) < [0.5, 0.05, 0.9, 0]).astype(np.uint8)
    logits = (rng.normal(size=true.shape) + true - 0.5).round(1).astype(np.float32)  # With many ties.
    source = kireji.MultiLabelFolder(classes=("a", "b", "c", "absent"))
    found, losses = finished(kireji.MultiLabelClassification(), source, logits, true)
    assert found["mean_average_precision"] == pytest.approx(metrics.average_precision_score(true[:, :3], logits[:, :3]))
    assert found["auroc"] == pytest.approx(metrics.roc_auc_score(true[:, :3], logits[:, :3]))
    assert found["f1"] == pytest.approx(metrics.f1_score(true, logits >= 0, average="macro"))
    assert found["auroc/b"] == pytest.approx(metrics.roc_auc_score(true[:, 1], logits[:, 1]))
    assert np.isnan(found["average_precision/absent"]) and np.isnan(found["auroc/absent"])
    assert losses.mean() == pytest.approx(metrics.log_loss(true.ravel(), 1 / (1 + np.exp(-logits.ravel()))), rel=1e-5)


def test_regression_scores_are_scikit_learns_in_the_datas_units():
    rng = np.random.default_rng(0)
    true = rng.normal([2000, -0.01], [50, 0.002], (100, 2)).astype(np.float32)
    splits = kireji.Splits(kireji.InMemory({"inputs": true, "targets": true}), classes=("year", "tilt"))
    task = kireji.ValueRegression().resolve(splits)
    predicted = true + rng.normal(0, [20, 0.003], true.shape)
    outputs = np.float32((predicted - true.mean(0)) / true.std(0))
    found, losses = finished(task, kireji.ValueFolder(classes=splits.classes), outputs, true)
    oracles = {"mae": metrics.mean_absolute_error, "rmse": metrics.root_mean_squared_error, "r2": metrics.r2_score}
    for name, oracle in oracles.items():
        assert found[name] == pytest.approx(oracle(true, predicted), rel=1e-4)
        assert found[f"{name}/tilt"] == pytest.approx(oracle(true[:, 1], predicted[:, 1]), rel=1e-4)
    assert losses.mean() == pytest.approx(1 - metrics.r2_score(true, predicted), rel=1e-4)


def test_pictures_say_what_was_right_and_wrong():
    image = np.zeros((4, 4, 3), np.uint8)
    example = {"inputs": image, "targets": np.array([1, 1, 0, 0])}
    source = kireji.MultiLabelFolder(classes=tuple("abcd"))
    picture = kireji.MultiLabelClassification().picture(example, np.array([0.9, 0.2, 0.7, 0.1]), source)
    assert picture.caption == "b (20%): missed\nc (70%): false\na (90%): right"
    example = {"inputs": image, "targets": np.array([31.0])}
    picture = kireji.ValueRegression().picture(example, np.array([29.5]), kireji.ValueFolder(classes=("age",)))
    assert picture.caption == "age: 31\npredicted: 29.5"


def trained_and_predicted(experiment, root, colours, header, cells):
    """The scores on the test split, and the rows that `predict` writes for it."""
    rows = [header + ",split"]
    for i, (colour, cell) in enumerate(zip(colours, cells, strict=True)):
        split = "test" if i < 16 else "train"
        save(np.full((8, 8, 3), colour, np.uint8), root / f"data/{split}/{i:02d}.png")
        rows.append(f"{i:02d}.png,{cell},{split}")
    (root / "data/labels.csv").write_text("\n".join(rows))
    model = ["--model.pretrained=none", *TINY, "--model.encoder.patch=8", "--data.size=8", EXACT, "--devices=1"]
    recipe = ["--train.steps=80", "--train.eval_every=40", "--optimizer.encoder_learning_rate=0.01"]
    ok(f"--experiment={experiment}", f"--data.dir={root}/data", f"--workdir={root}/run", *model, *recipe,
       "--optimizer.learning_rate=0.03")  # fmt: skip
    ok("predict", f"--workdir={root}/run", f"--input={root}/data/test", f"--output={root}/out")
    with (root / "out/predictions.csv").open() as file:
        return json.loads((root / "run/summary.json").read_text()), list(csv.DictReader(file))


@pytest.mark.slow
def test_a_multi_label_run_learns_and_its_predictions_give_its_scores(tmp_path):
    rng = np.random.default_rng(0)
    true = rng.random((64, 2)) < 0.5
    colours = np.pad(150 * true, ((0, 0), (0, 1))) + rng.integers(20, 80, (64, 3))
    cells = ["|".join(np.array(["=red", "green"])[row]) for row in true]
    summary, rows = trained_and_predicted("vit_multilabel", tmp_path, colours, "file,labels", cells)
    assert [row["labels"] for row in rows] == [cell.replace("=", "'=") for cell in cells[:16]]
    probabilities = [[float(row["probability_=red"]), float(row["probability_green"])] for row in rows]
    expected = metrics.average_precision_score(true[:16], probabilities)
    assert summary["test/mean_average_precision"] == pytest.approx(expected)
    assert summary["test/loss"] == pytest.approx(metrics.log_loss(true[:16].ravel(), np.ravel(probabilities)), abs=1e-4)


@pytest.mark.slow
def test_a_regression_run_learns_and_its_predictions_give_its_scores(tmp_path):
    colours = np.random.default_rng(0).integers(0, 256, (64, 3))
    true = -5000 + 4.5 * colours[:, 0]
    summary, rows = trained_and_predicted("vit_regression", tmp_path, colours, "file,depth", true)
    predicted = [float(row["depth"]) for row in rows]
    assert summary["test/mae"] == pytest.approx(metrics.mean_absolute_error(true[:16], predicted), rel=1e-3)
    assert summary["test/r2"] > 0.8
