"""Planned runs, budgets, patience and folds, from the command line."""

import csv
import json

import numpy as np
import pytest

import kireji
from kireji.common.config import flatten, from_dict, to_dict
from kireji.training.hardware.devices import Devices
from kireji.training.planning import memory, planner
from kireji.training.resolve import set_up
from kireji.training.sharded_step import step_of
from tests.folders import classes_folder, masks_folder
from tests.helpers import EXACT, TINY, VIT, documented, ok, photo, record, refused, save, saved_steps

pytestmark = pytest.mark.slow
SMALL = [*TINY, EXACT, "--model.pretrained=none", "--model.features=2", "--optimizer.name=adamw", "--devices=1"]
SMALL += ["--augment.rotate=0", "--augment.shift=0", "--model.stride=4"]


def test_three_images_are_planned_trained_and_scored_on_their_own_masks(tmp_path):
    for number in range(3):
        save(photo(number), tmp_path / f"data/images/{number}.png")
        save(
            np.pad(np.ones((20, 25 + number), np.uint8), [(9, 11), (11, 12 - number)]),
            tmp_path / f"data/masks/{number}.png",
        )
    run = tmp_path / "run"
    flags = [
        "--experiment=unetr_auto",
        f"--data.dir={tmp_path}/data",
        *SMALL,
        "--data.size=16",
        "--data.tiles=false",
        f"--workdir={run}",
    ]
    messages = ok(*flags, "--train.steps=2").err
    assert "--data.original_masks=true" in messages and "pixels thick" in messages and "no effect" not in messages
    (row,) = csv.DictReader((run / "scores/valid.csv").read_text().splitlines())
    predicted = kireji.load(run).predict(tmp_path / "data" / row["name"])
    truth = kireji.dataset(kireji.load(run).experiment).evaluation("valid").__next__()["targets"][0]
    assert truth.shape == (40, 48) and float(row["pixel_accuracy"]) == pytest.approx(np.mean(predicted == truth))

    summary = (run / "summary.json").read_text()
    (run / "summary.json").write_text(summary[:9])
    assert "which components to keep" in refused("export", f"--workdir={run}", f"--output={tmp_path}/export")
    (run / "summary.json").write_text(summary)

    planned = flatten(to_dict(kireji.load(run).experiment))
    assert "already finished" in ok(*flags, "--train.steps=2").err
    assert "augment.zoom" in refused(*flags, "--train.steps=2", "--augment.zoom=0")
    longer = ok(f"--workdir={run}", "--train.steps=3", "--accept_changes", "--devices=1").err
    assert "Resuming from step 2" in longer and "Plan:" not in longer
    resumed = flatten(to_dict(kireji.load(run).experiment))
    assert "task.losses.dice.weight" in planned and resumed == planned | {"train.steps": 3}


def test_a_plan_of_only_a_probe_takes_no_other_length(tmp_path):
    flags = ["--experiment=vit_auto", f"--data.dir={classes_folder(tmp_path / 'photos')}", *TINY, EXACT, "--devices=1"]
    ok(*flags, "--model.pretrained=none", "--data.size=16", "--train.steps=2", f"--workdir={tmp_path}/first")
    flags += [f"--model.pretrained={tmp_path}/first", f"--workdir={tmp_path}/run"]
    assert "--train.steps=0" in ok(*flags, "--train.minutes=1").err
    for length in ("--train.minutes=15", "--train.steps=9", "--train.epochs=3"):
        assert "only a probe" in refused(*flags, length, "--accept_changes")
    assert "already finished" in ok(*flags, "--train.minutes=1").err


def test_the_documented_planner_plans_a_classifier_once(tmp_path):
    (file := tmp_path / "my_planner.py").write_text(documented("methods.md")[0]["my_planner.py"])
    photos, run = classes_folder(tmp_path / "photos"), tmp_path / "run"
    flags = [f"--experiment={file}", f"--data.dir={photos}", "--data.size=16", "--model.pretrained=none", *TINY, EXACT]
    flags += ["--plan.planner.passes=3", "--train.balanced=false", "--train.batch_size=4", "--devices=1"]
    said = ok(*flags, f"--workdir={run}").err
    steps = 3 * json.loads((run / "config.json").read_text())["data"]["train"] // 4
    assert f"--train.steps={steps}" in said and "--train.balanced" not in said and record(run)[-1]["step"] == steps
    file.unlink()
    assert kireji.load(run).experiment.plan.chosen == ("train.steps",)


def test_a_planner_gets_the_shares_of_labels_and_may_choose_nothing():
    seen = []

    class Idle(kireji.Planner):
        def __call__(self, draft, data, budget):
            seen.append(data)

    keys = {"plan.auto": True, "plan.planner": Idle(), "data.size": (16, 32)}
    assert not set_up(kireji.override(kireji.get("vit_fake"), keys)).experiment.is_unplanned
    (data,) = seen
    assert data.shape == (16, 32) and [stats.share for stats in data.classes.values()] == [0.25] * 4
    assert "--plan.planner.kind" in refused("show", "--experiment=vit_fake", "--plan.auto=true")


def test_a_plan_that_was_stored_without_a_planner_has_the_built_in_one():
    assert from_dict(kireji.Plan, {"auto": True, "chosen": ["seed"]}).planner == kireji.SegmentationPlanner()


def test_masks_without_foreground_are_refused(tmp_path):
    flags = ["--experiment=unetr_auto", f"--data.dir={masks_folder(tmp_path, np.zeros_like)}"]
    assert "No mask marks anything" in refused("show", *flags)
    assert "No training mask marks anything" in refused("show", *flags, "--data.mask_values=0,1")


def test_show_plans_for_a_device_that_is_not_there(tmp_path):
    flags = ["show", "--experiment=unetr_auto", f"--data.dir={masks_folder(tmp_path)}", "--model.pretrained=none"]
    shown = ok(*flags, "--device=a100", "--devices=8", "--train.minutes=600").out
    assert "model.encoder.width = 384" in shown and "train.batch_size = 8" in shown
    assert "A100" in refused(*flags, "--device=A1000")
    assert "planned" in refused("show", "--experiment=vit_fake", "--device=A100")


def test_a_step_that_the_compiler_finds_too_large_is_recomputed_and_split(monkeypatch):
    keys = {"plan.chosen": ["seed"], "train.batch_size": 64, "data.size": 64, "model.stride": 2}
    setup = set_up(kireji.override(kireji.get("unetr_fake"), keys), Devices(1))
    step = step_of(setup)
    whole = memory.bytes_of(setup, step)
    assert memory.within_limit(setup, step) == (setup, step)
    monkeypatch.setattr(planner, "memory_of", lambda devices: 0.7 * whole)
    leaner, step = memory.within_limit(setup, step)
    assert leaner.experiment.model.encoder.remat and leaner.experiment.train.batch_size == 64
    assert memory.bytes_of(leaner, step) < 0.6 * whole and "model.encoder.remat" in leaner.experiment.plan.chosen


def test_a_limit_holds_only_during_training_and_a_subset_is_named_as_one(tmp_path):
    def scored(*flags):
        return json.loads(ok("evaluate", f"--workdir={tmp_path}", "--devices=1", *flags).out)

    ok(*VIT, "--train.eval_batches=1", f"--workdir={tmp_path}")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert {row["valid/examples"] for row in record(tmp_path) if "valid/examples" in row} == {32}
    assert summary["valid/examples"] == summary["test/examples"] == 64
    assert scored().items() <= summary.items()
    subset = scored("--train.eval_batches=1")
    assert subset["test_subset/examples"] == 32 and not subset.keys() & summary.keys()

    (tmp_path / "summary.json").write_text(json.dumps(summary | {"test/examples": 32, "test/accuracy": 1.0}))
    ok(f"--workdir={tmp_path}", "--devices=1")
    assert json.loads((tmp_path / "summary.json").read_text()) == summary


def test_patience_ends_a_run_and_a_resume_ends_there_too(tmp_path):
    flags = [*VIT, "--optimizer.learning_rate=0", "--train.eval_every=3", "--train.patience=2", f"--workdir={tmp_path}"]
    assert "Ending at step 9" in ok(*flags).err
    summary = (tmp_path / "summary.json").read_text()
    (tmp_path / "summary.json").unlink()
    ok(*flags)
    assert (tmp_path / "summary.json").read_text() == summary and json.loads(summary)["steps"] == 9
    assert saved_steps(tmp_path)[-1] == record(tmp_path)[-1]["step"] == 9


def test_folds_score_each_example_once_and_compare_averages_them(tmp_path):
    photos = classes_folder(tmp_path / "photos")
    (photos / "cat/c é.0.png").unlink()  # The folds then differ in their class weights.
    flags = ["--experiment=vit_folder", f"--data.dir={photos}", "--data.folds=2", r"--data.group_pattern=\w é\.\d"]
    flags += [*TINY, "--model.pretrained=none", "--data.size=16", "--train.steps=2", "--task.balance_classes=true"]
    scores = json.loads(ok("folds", *flags, "--devices=1", f"--workdir={tmp_path}/runs").out)
    rows = list(csv.DictReader((tmp_path / "runs/scores/out_of_fold.csv").read_text().splitlines()))
    assert len({row["name"] for row in rows}) == len(rows) == scores["out_of_fold/examples"] == 19
    assert scores["out_of_fold/accuracy"] == pytest.approx(np.mean([row["label"] == row["prediction"] for row in rows]))
    _, _, row = ok("compare", tmp_path / "runs", "--over=seed,data.fold").out.splitlines()
    assert row.split()[:2] == ["vit_folder", "2"]
    folds = [f"--workdir={tmp_path}/runs/fold_{number}" for number in range(2)]
    assert "valid examples have shaped these weights" in refused("evaluate", *folds, "--devices=1")
