"""Probes of frozen features, against scikit-learn."""

import json
import shutil

import numpy as np
import pytest
from sklearn.linear_model import RidgeClassifier, RidgeClassifierCV
from sklearn.neighbors import KNeighborsClassifier

import kireji
from kireji.data.shapes import draw
from kireji.training.probes import classifiers, ridge
from kireji.training.probes.classifiers import Labelled
from tests.helpers import EXACT, TINY, assert_resumes_exactly, cli, ok, record, refused, save, write_hub_folder

COLOURS = ("red", "blue", "lime")


def clusters(seed, count):
    labels = np.arange(count) % 4 * 2  # Not every number is a class.
    centres = np.random.default_rng(0).normal(size=(8, 12))
    return Labelled(np.float32(centres[labels] + 2 * np.random.default_rng(seed).normal(size=(count, 12))), labels)


def nearest(train):
    return KNeighborsClassifier(20, metric="cosine", weights=lambda gaps: np.exp((1 - gaps) / 0.07)).fit(*train)


def test_the_probes_answer_as_scikit_learn_does():
    train, test = clusters(1, 120), clusters(2, 1500)

    def unit(examples):
        return len(examples.labels) * examples.features.var(0).mean()

    found = classifiers.accuracies(train, test)
    expected = {
        "nearest_neighbours": nearest(train).predict(test.features),
        "linear_probe": RidgeClassifierCV(ridge.PENALTIES * unit(train)).fit(*train).predict(test.features),
    }
    for name, answers in expected.items():
        assert np.mean(found[name] == (answers == test.labels)) > 0.998 and 0.4 < found[name].mean() < 0.95
    for shots in (1, 5, 10):
        draws = [classifiers.few_of_each(train, shots, number) for number in range(10)]
        assert all(np.bincount(few.labels)[::2].tolist() == [shots] * 4 for few in draws)
        scores = [RidgeClassifier(0.1 * unit(few)).fit(*few).score(*test) for few in draws]
        assert found[f"{shots}_shot"].mean() == pytest.approx(np.mean(scores), abs=1e-3)
    assert "10_shot" not in classifiers.accuracies(clusters(1, 36), test)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("shapes"), np.random.default_rng(0)
    for split, count in {"train": 45, "valid": 24, "test": 24}.items():
        for i in range(count):
            save(draw(rng, (16, 16), 3, COLOURS, i % 3)["inputs"], root / split / COLOURS[i % 3] / f"{split}{i}.png")
    return root


@pytest.mark.slow
def test_encoders_are_probed_ranked_like_runs_and_their_features_written(classifier, folder, tmp_path):
    write_hub_folder(tmp_path / "hub")
    encoders = {"run": classifier, "hub": tmp_path / "hub"}
    for name, encoder in encoders.items():
        probe = ["probe", f"--encoder={encoder}", f"--data.dir={folder}", f"--output={tmp_path}/probes/{name}"]
        scores = json.loads(ok(*probe).out)
        ok("features", f"--encoder={encoder}", f"--input={folder}", f"--output={tmp_path}/{name}.npz")
        names, features = np.load(tmp_path / f"{name}.npz").values()
        splits, labels, _ = np.transpose([name.split("/") for name in names])
        train, test = (Labelled(features[splits == split], labels[splits == split]) for split in ("train", "test"))
        assert scores["test/nearest_neighbours"] == pytest.approx(nearest(train).score(*test))
    assert ok(*probe).out and "test/10_shot" in scores
    header, _, *rows = ok("compare", tmp_path / "probes", "--metrics=5_shot").out.splitlines()
    assert "model.pretrained" in header and "test/linear_probe" in header and "test/5_shot" in header
    assert len(rows) == 2 and "not comparable" not in rows[1] and "p " in rows[1]
    assert "holds a model" in refused(*probe[:-1], f"--output={classifier}")
    assert "one class for each" in refused("probe", probe[1], "--experiment=unetr_fake", f"--output={tmp_path}/masks")


@pytest.mark.slow
def test_features_go_on_past_a_bad_file(classifier, tmp_path):
    image = draw(np.random.default_rng(0), (16, 16), 3, COLOURS, 0)["inputs"]
    save(image, tmp_path / "in/a.png")
    (tmp_path / "in/b.png").write_text("no image")
    outcome = cli("features", f"--encoder={classifier}", f"--input={tmp_path}/in", f"--output={tmp_path}/f.npz")
    names, features = np.load(tmp_path / "f.npz").values()
    assert outcome.status == 2 and "b.png" in outcome.err and names.tolist() == ["a.png"]
    np.testing.assert_allclose(features, kireji.load(classifier).features(image[None]), atol=1e-5)


MAE = ["--experiment=vit_mae", *TINY, EXACT, "--data.size=16", "--model.encoder.patch=4", "--model.decoder_depth=1"]
MAE += ["--train.steps=8", "--train.eval_every=4", "--train.batch_size=8", "--train.keep_latest=3", "--devices=1"]


@pytest.mark.slow
def test_a_probe_picks_the_checkpoint_of_masked_pretraining(folder, tmp_path):
    ok(*MAE, f"--data.dir={folder}", f"--train.eval_probe={folder}", f"--workdir={tmp_path}/run")
    scores = {row["step"]: row["valid/linear_probe"] for row in record(tmp_path / "run") if "valid/mse" in row}
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert len(scores) == 2 and summary["valid/linear_probe"] == scores[summary["best_step"]] == max(scores.values())
    assert "best by valid/linear_probe" in kireji.load(tmp_path / "run").origin
    again = json.loads(ok("probe", f"--encoder={tmp_path}/run", f"--data.dir={folder}", f"--output={tmp_path}/p").out)
    assert again["valid/linear_probe"] == summary["valid/linear_probe"]
    assert_resumes_exactly(tmp_path / "run")
    shutil.copytree(folder, tmp_path / "fewer")
    ok(*MAE, f"--data.dir={folder}", f"--train.eval_probe={tmp_path}/fewer", f"--workdir={tmp_path}/other")
    (tmp_path / "other/summary.json").unlink()
    next(tmp_path.glob("fewer/train/red/*.png")).unlink()
    assert "probe's examples differ" in refused(f"--workdir={tmp_path}/other", "--devices=1")


@pytest.mark.slow
def test_a_probe_scores_no_example_that_the_encoder_trains_on(folder, tmp_path):
    flags = [*MAE, f"--data.dir={folder}/valid", f"--workdir={tmp_path}/run"]
    (tmp_path / "labelled").mkdir()
    for split in ("train", "valid"):
        (tmp_path / "labelled" / split).symlink_to(folder / split)
    assert "have shaped these weights" in refused(*flags, f"--train.eval_probe={tmp_path}/labelled")
    assert "needs data with classes" in refused(*flags, "--train.eval_probe=own")
