"""The arithmetic of the time budget, and runs under a clock that the steps themselves advance."""

import json
import math
import shutil

import pytest

import kireji
from kireji.common import stopwatch
from kireji.training.planning import time_budget
from kireji.training.step import Step
from tests.helpers import VIT, checksums, ok, record, refused, saved_steps

BUDGETED = [
    *(flag for flag in VIT if not flag.startswith(("--train.steps", "--train.eval_every"))),
    "--train.minutes=2",
]


@pytest.mark.parametrize("scored_batch", [0.001, 0.3, 1, 10, 100])
def test_a_schedule_fills_the_budget_and_leaves_at_least_half_of_it_to_the_rest(scored_batch):
    experiment = kireji.override(kireji.get("unetr_pets_small"), {"train.minutes": 10})
    times = time_budget.Timings(30, 0.5, scored_batch)
    keys = time_budget.schedule(experiment, times, time_budget.Batches(valid=20, test=50))
    scoring = math.ceil(keys["train.steps"] / keys["train.eval_every"]) * 20 * scored_batch
    assert 30 + 0.5 * keys["train.steps"] + min(scoring, 300) == pytest.approx(600, rel=0.01)
    assert "train.eval_batches" not in keys and scoring - 20 * scored_batch <= 30


def test_frequent_evaluations_of_a_large_split_are_limited_to_keep_the_budget():
    experiment = kireji.override(kireji.get("vit_fake"), {"train.minutes": 10, "train.eval_every": 100})
    keys = time_budget.schedule(experiment, time_budget.Timings(30, 0.5, 1), time_budget.Batches(200, 0))
    scoring = math.ceil(keys["train.steps"] / 100) * keys["train.eval_batches"] + 200
    assert keys["train.steps"] > 600 and 30 + 0.5 * keys["train.steps"] + scoring == pytest.approx(600, rel=0.02)


@pytest.fixture
def clock(monkeypatch):
    """Only steps take time: `clock.cost(n)` seconds for the n-th."""

    class Clock:
        now, steps = 10.0, 0

        def cost(self, number):
            return 1

    clock, take_step = Clock(), Step.__call__

    def timed_step(*arguments):
        clock.steps += 1
        clock.now += clock.cost(clock.steps)
        return take_step(*arguments)

    monkeypatch.setattr(Step, "__call__", timed_step)
    monkeypatch.setattr(stopwatch, "seconds", lambda: clock.now)
    return clock


def stored(workdir):
    return json.loads((workdir / "config.json").read_text())


@pytest.mark.slow
def test_every_timed_step_counts_and_a_steady_run_records_no_change(clock, tmp_path):
    ok(*BUDGETED, f"--workdir={tmp_path}")
    config = stored(tmp_path)
    assert clock.now == pytest.approx(120, abs=4) and not config["changes"]
    assert (
        clock.steps == config["total_steps"] == config["experiment"]["train"]["steps"] == record(tmp_path)[-1]["step"]
    )
    assert record(tmp_path)[-1]["train/learning_rate"] < 1e-4


@pytest.mark.slow
def test_a_busier_machine_shortens_the_run_and_a_resume_repeats_it(clock, tmp_path):
    clock.cost = lambda number: 1 if number < 30 else 3
    run, steady = tmp_path / "run", tmp_path / "steady"
    assert "so the run ends at step" in ok(*BUDGETED, "--train.keep_latest=9", f"--workdir={run}").err
    changes, whole = stored(run)["changes"], (record(run), checksums(run))
    assert clock.now == pytest.approx(120, rel=0.05) and changes[-1]["after"] == clock.steps < changes[0]["before"]
    assert {(change["key"], change["by"]) for change in changes} == {("train.steps", "train.minutes")}

    (run / "summary.json").unlink()
    for step in (step for step in saved_steps(run) if step > changes[-1]["step"]):
        shutil.rmtree(run / f"checkpoints/{step}")
    assert f"Resuming from step {changes[-1]['step']}" in ok(f"--workdir={run}", "--devices=1").err
    assert (record(run), checksums(run)) == whole and stored(run)["changes"] == changes

    clock.now, clock.cost = 10, lambda number: 4
    ok(*BUDGETED, "--train.keep_latest=9", "--seed=1", f"--workdir={steady}")
    _, _, row = ok("compare", run, steady).out.splitlines()[:3]
    assert row.split()[:2] == ["vit_fake", "2"]


@pytest.mark.slow
def test_a_budget_that_compiling_uses_up_gives_the_model_so_far(clock, tmp_path):
    clock.cost = lambda number: 500 if number == 1 else 1
    ok(*BUDGETED, f"--workdir={tmp_path}")
    assert json.loads((tmp_path / "summary.json").read_text())["steps"] == 2 and kireji.load(tmp_path)


@pytest.mark.slow
def test_a_probe_whose_scoring_uses_up_the_budget_is_the_result(clock, tmp_path):
    clock.now = 119
    ok(*BUDGETED, "--train.probe_examples=64", f"--workdir={tmp_path}")
    assert clock.steps == stored(tmp_path)["experiment"]["train"]["steps"] == 0
    assert stored(tmp_path)["experiment"]["train"]["probe_examples"] == 64 and saved_steps(tmp_path) == [0]


def test_an_impossible_budget_is_refused_before_anything_is_written(tmp_path):
    for flags in (["--experiment=vit_fake", "--train.minutes=0.1"], ["--experiment=unetr_auto", "--train.minutes=0.3"]):
        assert "--train.minutes=1" in refused(*flags, "--data.fake=true", f"--workdir={tmp_path}/run")
    assert not (tmp_path / "run").exists()


def test_reading_that_would_outlast_the_budget_is_refused_early_or_not_at_all(clock):
    with stopwatch.refusing_beyond(1):
        stopwatch.check_rate("Checking files", began=5, done=100, total=1000)
        with pytest.raises(kireji.UserError, match="500 s.*prepare"):
            stopwatch.check_rate("Checking files", began=5, done=10, total=1000)
        clock.now = 40
        stopwatch.check_rate("Checking files", began=5, done=10, total=1000)
