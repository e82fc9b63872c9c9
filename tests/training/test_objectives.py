"""Self-training, distillation and masked pretraining, through the real step and the command line."""

import json
import shutil
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest
from scipy import special

import kireji
from tests.folders import mask
from tests.helpers import EXACT, TINY, UNETR, VIT, assert_resumes_exactly, ok, photo, record, refused, save
from tests.medical import write_pairs
from tests.training.test_step import prepared, states

pytestmark = pytest.mark.slow
SHORT = ["--train.steps=8", "--train.log_every=1", "--train.eval_every=4"]
SELF_TRAINING = ["--objective.kind=self_training", "--objective.threshold=0.3", "--objective.warmup=0"]
MAE = [
    "--experiment=vit_mae", *TINY, *SHORT, EXACT, "--devices=1", "--train.batch_size=8", "--data.size=16",
    "--model.encoder.patch=4", "--model.decoder_width=8", "--model.decoder_depth=1",
]  # fmt: skip


@pytest.fixture
def commands(segmenter):
    return {
        "self_training": [*UNETR, *SELF_TRAINING, "--data.labelled=8"],
        "distillation": [*UNETR, "--objective.kind=distillation", f"--objective.teacher={segmenter}"],
        "masked": [*MAE, "--data.fake=true"],
    }


@pytest.mark.parametrize("kind", ["self_training", "distillation", "masked"])
def test_it_is_the_same_on_four_devices_draws_pictures_and_resumes_exactly(kind, commands, tmp_path):
    assert "Warning" not in ok(*commands[kind], *SHORT, f"--workdir={tmp_path}").err
    assert (tmp_path / f"images/{'valid' if kind == 'masked' else 'train'}_0000004.png").exists()
    assert_resumes_exactly(tmp_path)
    (alone, metrics), (spread, spread_metrics) = (
        states(commands[kind], count, **{"optimizer.name": "sgd"}) for count in (1, 4)
    )
    chex.assert_trees_all_close((alone[-1], metrics), (spread[-1], spread_metrics), atol=2e-5, rtol=1e-4)


def test_self_training_learns_the_averages_confident_answers(classifier):
    class OnPlainViews(kireji.SelfTraining):
        def views(self, view, augment):
            views = super().views(view, augment)
            return views | {"strong": -views["weak"]}

    keys = {"model.pretrained": classifier, "augment.flip": (), "data.labelled": 8}
    model = kireji.load(classifier)
    pixels = next(prepared([*VIT, *SELF_TRAINING], **keys).training_data.train())["unlabelled"]["inputs"]
    chances = special.softmax(model(pixels), -1)
    threshold = float(np.median(chances.max(-1)))
    losses = -special.log_softmax(model(255 - pixels), -1)[np.arange(32), chances.argmax(-1)]

    for warmup, expected in ((0, (losses * (chances.max(-1) >= threshold)).mean()), (0.5, 0)):
        base = replace(kireji.get("vit_fake"), objective=OnPlainViews(threshold, warmup))
        _, metrics = states(VIT, steps=1, base=base, **keys)
        assert metrics["confident"] == 0.5 and metrics["unlabelled_loss"] == pytest.approx(expected, rel=1e-4)


def test_self_training_on_volumes_is_planned_with_unetr_auto(tmp_path):
    data = [f"--data.dir={write_pairs(tmp_path / 'data')}", f"--data.unlabelled={tmp_path}/data/imagesTr"]
    small = [*TINY, "--model.features=2", "--data.size=8,8,8", "--train.batch_size=2", "--devices=1", EXACT]
    said = ok("--experiment=unetr_auto", *data, *small, *SELF_TRAINING, *SHORT, f"--workdir={tmp_path}/run").err
    assert "left out: 3 copies" in said and "unlabelled 5" in said
    assert 0 < record(tmp_path / "run")[-1]["train/confident"] <= 1

    (tmp_path / "run/summary.json").unlink()
    shutil.copytree(tmp_path / "data/imagesTr", tmp_path / "other")
    shutil.copy(write_pairs(tmp_path / "more", count=9) / "imagesTr/c8.nii.gz", tmp_path / "other")
    changed = refused(f"--workdir={tmp_path}/run", f"--data.unlabelled={tmp_path}/other", "--devices=1")
    assert "The unlabelled examples differ" in changed


def test_the_supervised_objective_says_that_it_leaves_examples_unused(tmp_path):
    assert "leaves the unlabelled examples unused" in ok(*VIT, "--data.labelled=8", f"--workdir={tmp_path}").err


def test_a_student_of_an_ensemble_minimises_the_divergence_and_then_stands_alone(classifier, tmp_path):
    teachers = [shutil.copytree(classifier, tmp_path / "first"), tmp_path / "second"]
    ok(*VIT, f"--workdir={teachers[1]}")
    objective = ["--objective.kind=distillation", f"--objective.teacher={teachers[0]},{teachers[1]}"]
    ok(*VIT, *SHORT, *objective, "--augment.flip=", "--data.labelled=8", f"--workdir={tmp_path}/run")

    batch = next(kireji.dataset(kireji.load(tmp_path / "run").experiment).train())
    pixels = np.concatenate([batch["inputs"], batch["unlabelled"]["inputs"]])
    wanted = special.softmax(np.mean([kireji.load(teacher)(pixels) for teacher in teachers], axis=0) / 2, -1)
    first = record(tmp_path / "run")[0]  # The student's head starts at zero.
    assert first["train/distillation"] == pytest.approx(4 * special.rel_entr(wanted, 1 / 4).sum(-1).mean(), rel=1e-4)
    assert first["train/loss"] == pytest.approx(first["train/distillation"] + np.log(4), rel=1e-4)

    for teacher in teachers:
        shutil.rmtree(teacher)
    ok("export", f"--workdir={tmp_path}/run", f"--output={tmp_path}/export")
    assert json.loads(ok("evaluate", f"--workdir={tmp_path}/export", "--devices=1").out)["test/examples"] == 64


def test_a_teacher_that_does_not_fit_is_refused(classifier, segmenter, tmp_path):
    student = [*VIT, "--objective.kind=distillation", f"--workdir={tmp_path}"]
    assert "needs a workdir" in refused(*student)
    assert "gives a mask, and this data has a label" in refused(*student, f"--objective.teacher={segmenter}")
    assert "this data has a, b, c, d" in refused(
        *student, f"--objective.teacher={classifier}", "--data.classes=a,b,c,d"
    )
    assert not (tmp_path / "config.json").exists()


def test_prepare_refuses_a_teacher_with_other_classes(classifier):
    student = ["prepare", "--experiment=vit_fake", "--objective.kind=distillation", f"--objective.teacher={classifier}"]
    assert "Ready" in ok(*student).err
    assert "this data has a, b, c, d" in refused(*student, "--data.classes=a,b,c,d")


def test_a_teacher_that_read_or_split_the_files_in_another_way_is_named(tmp_path):
    for i in range(10):
        save(photo(i), tmp_path / f"data/images/{i}.png")
        save(mask(i), tmp_path / f"data/masks/{i}.png")
    run = ["--experiment=unetr_folder", f"--data.dir={tmp_path}/data", "--model.pretrained=none", "--data.size=16"]
    run += [*TINY, "--model.encoder.patch=4", "--model.features=2", "--train.steps=1", "--devices=1"]
    ok(*run, "--data.tiles=true", "--data.scale=0.5", f"--workdir={tmp_path}/teacher")
    run += ["--objective.kind=distillation", f"--objective.teacher={tmp_path}/teacher", f"--workdir={tmp_path}/run"]
    flags = refused(*run).split("add ")[-1].split()
    assert flags == ["--data.scale=0.5", "--data.tiles=True"]
    assert "have shaped these weights or their teachers" in refused(*run, *flags, "--data.fold=1")
    ok(*run, *flags)


def test_compare_keeps_apart_runs_with_other_unlabelled_files(tmp_path):
    for i in range(24):
        save(photo(i), tmp_path / (f"data/{'ab'[i % 2]}/{i}.png" if i < 20 else f"more{i % 2}/{i}.png"))
    data = ["--data.kind=label_folder", f"--data.dir={tmp_path}/data", "--data.classes=a,b", "--data.size=16"]
    for i in range(2):
        ok(*VIT, *SELF_TRAINING, *data, f"--data.unlabelled={tmp_path}/more{i}", f"--workdir={tmp_path}/runs/{i}")
    assert ok("compare", f"{tmp_path}/runs").out.count("2 examples") == 2


@pytest.mark.parametrize(("tuned", "rank"), [("vit_fake", 2), ("unetr_fake", 2), ("unetr_msd", 3)])
def test_a_pretrained_workdir_gives_its_encoder_to_another_model(tuned, rank, tmp_path):
    if rank == 3:
        write_pairs(tmp_path / "data")
    for i in range(10 * (rank == 2)):
        save(photo(i), tmp_path / f"data/{i}.jpg")
    ok(*MAE, f"--data.dir={tmp_path}/data", f"--workdir={tmp_path}/mae")
    assert "predicts nothing" in refused(
        "predict", f"--workdir={tmp_path}/mae", f"--input={tmp_path}/data", f"--output={tmp_path}/out"
    )

    base = kireji.get(tuned)
    base = replace(base, model=replace(base.model, encoder=kireji.Encoder(patch=4), pretrained=f"{tmp_path}/mae"))
    ours = prepared(["--experiment=", "--devices=1", "--data.fake=true", "--data.size=16"], base=base).first_weights()
    theirs = kireji.load(tmp_path / "mae").weights.params
    encoder = [name for name in theirs | ours.params if name.startswith("encoder/")]
    jax.tree.map(np.testing.assert_array_equal, *({n: params[n] for n in encoder} for params in (ours.params, theirs)))


def test_masked_pretraining_takes_labelled_volumes_and_refuses_other_tasks(tmp_path):
    data = ["--data.kind=decathlon", f"--data.dir={write_pairs(tmp_path / 'data')}", "--data.size=8"]
    ok(*MAE, *data, f"--workdir={tmp_path}/run")
    assert 0 < json.loads((tmp_path / "run/summary.json").read_text())["test/mse"] < 2
    assert "Use --experiment=vit_mae" in refused(*VIT, "--objective.kind=masked", f"--workdir={tmp_path}/other")
