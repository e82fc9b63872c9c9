"""Bayesian search and early stopping."""

import json
import math
import os

import numpy as np
import pytest
from scipy import stats

from kireji.search import distributions
from kireji.search.bayes import Search
from kireji.search.progress import Goal, Hyperband
from kireji.search.sweep_file import read_sweep
from kireji.search.trials import Trial
from tests.helpers import VIT, ok, record, refused

GOAL = Goal("valid/score", maximize=True)
SPACE = """
method: bayes
parameters:
  rate: {distribution: log_uniform_values, min: 1e-6, max: 1}
  norm: {values: [good, bad]}
"""


@pytest.mark.parametrize(
    ("spec", "oracle"),
    [
        ({"distribution": "log_uniform_values", "min": 1e-4, "max": 1}, stats.loguniform(1e-4, 1)),
        ({"distribution": "log_normal", "mu": 1, "sigma": 2}, stats.lognorm(2, scale=math.e)),
        ({"distribution": "beta", "a": 2, "b": 5}, stats.beta(2, 5)),
        ({"min": "2", "max": "6"}, stats.randint(2, 7)),
    ],
)
def test_a_quantile_gives_scipys_value(spec, oracle):
    shares = [0.001, 0.3, 0.55, 0.999]
    assert [float(distributions.numeric(spec).at(share)) for share in shares] == pytest.approx(oracle.ppf(shares), 1e-5)


def searched(root, seed, count, text=SPACE):
    """Plays the trials of a search on a known function, and returns their scores."""
    root.mkdir(exist_ok=True)
    (root / "sweep.yaml").write_text(text)

    def plan(number, settings):
        return Trial(number, root / f"{settings['rate']},{settings['norm']}", [], False, GOAL)

    search, scores = Search(read_sweep(root / "sweep.yaml"), seed, root, plan), []
    while len(search.trials) < count and (proposal := search.propose(GOAL)):
        folder = search.record(*proposal).folder
        rate, norm = folder.name.split(",")
        scores.append(-abs(math.log10(float(rate)) + 2) - 2 * (norm == "bad"))
        folder.mkdir()
        (folder / "metrics.jsonl").write_text(json.dumps({"step": 1, GOAL.metric: scores[-1]}) + "\n")
        (folder / "summary.json").touch()
    return scores


def test_the_search_learns_and_resumes_as_if_undisturbed(tmp_path):
    whole = [searched(tmp_path / str(seed), seed, 20) for seed in range(3)]
    assert np.mean(np.array(whole)[:, 10:]) > -1.7  # A random trial scores −2.7 on average.
    assert searched(tmp_path / "parts", 0, 8) + searched(tmp_path / "parts", 0, 12) == whole[0][:12]
    with pytest.raises(Exception, match="other parameters"):
        searched(tmp_path / "parts", 0, 13, SPACE.replace("1e-6", "1e-5"))


def test_a_small_space_is_tried_once_and_then_the_search_ends(tmp_path):
    text = "method: bayes\nparameters: {rate: {values: [0.1, 0.01]}, norm: {values: [good, bad]}}"
    assert sorted(searched(tmp_path, 0, 10, text)) == [-3, -2, -1, 0]


def test_hyperband_keeps_the_best_third_at_each_band():
    rule, others = Hyperband(first=2, eta=3), [[5, 4, 3, 3, 3, 1], [6, 5], [9, 3, 2, 2, 2, 0.5]]
    assert not rule.stops([9], others) and not rule.stops([9, 9], others[:1])
    assert [rule.stops([9, loss], others) for loss in (2, 3.5, 4.5)] == [False, False, True]
    assert not rule.stops([3.5, 9, 9, 9, 9], others) and rule.stops([3.5, 9, 9, 9, 9, 0.7], others)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("metric: {name: test/accuracy, goal: maximize}", "Test is for the end"),
        ("metric: {name: valid/accuracy}", "and a `goal`"),
        ("early_terminate: {type: hyperband}", "`min_iter`"),
        ("early_terminate: {type: hyperband, min_iter: 1, eta: 1}", "above 1"),
    ],
)
def test_a_search_that_could_mislead_is_refused(text, message, tmp_path):
    (tmp_path / "sweep.yaml").write_text(f"method: bayes\nrun_cap: 2\n{text}\nparameters: {{seed: {{min: 0, max: 9}}}}")
    assert message in refused("sweep", VIT[0], f"--sweep={tmp_path}/sweep.yaml", f"--workdir={tmp_path}/trials")


@pytest.mark.slow
def test_real_trials_are_proposed_side_by_side_and_kept(tmp_path):
    (tmp_path / "sweep.yaml").write_text("method: bayes\nparameters: {optimizer.warmup: {min: 0.0, max: 0.5}}")
    sweep = ["sweep", *VIT, "--train.steps=4", f"--sweep={tmp_path}/sweep.yaml", f"--workdir={tmp_path}/trials"]
    assert "dashboard" in ok(*sweep, "--count=2", f"--parallel={min(len(os.sched_getaffinity(0)), 2)}").err
    assert ok(*sweep, "--count=3").err.count("has finished already") == 2
    assert len(list(tmp_path.glob("trials/*/summary.json"))) == 3
    assert "--parallel" in refused(*sweep, "--count=3", "--trial=0")


@pytest.mark.slow
def test_a_trial_that_falls_behind_is_stopped_and_stays_so(tmp_path):
    (tmp_path / "sweep.yaml").write_text(
        "early_terminate: {type: hyperband, min_iter: 1, eta: 2}\nmetric: {name: valid/loss, goal: minimize}\n"
        "parameters: {optimizer.learning_rate: {values: [0.02, 0]}}"
    )
    flags = [*(flag for flag in VIT if "rate" not in flag), "--train.steps=240", "--train.eval_every=20"]
    sweep = ["sweep", *flags, f"--sweep={tmp_path}/sweep.yaml", f"--workdir={tmp_path}/trials"]
    assert "Trial 1 is stopped early" in ok(*sweep).err
    (stopped,) = tmp_path.glob("trials/*/stopped.txt")
    assert 20 <= record(stopped.parent)[-1]["step"] < 240
    assert ok(*sweep).err.count("has finished already") == 2
    stopped.unlink()  # As if the sweep had been killed before it could write that.
    assert "Trial 1 is stopped early" in ok(*sweep).err and stopped.exists()
    assert "stopped early" in ok("compare", tmp_path / "trials").out.splitlines()[3]
