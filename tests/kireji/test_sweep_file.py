"""A sweep file gives the trials that W&B would run, or a message."""

import itertools

import numpy as np
import pytest
from scipy import stats

import kireji
from kireji.search.sweep_file import read_sweep
from kireji.search.trials import Seat, seats
from tests.helpers import ok, refused


def sweep(tmp_path, text):
    (tmp_path / "sweep.yaml").write_text(text)
    return read_sweep(tmp_path / "sweep.yaml")


def grid(tmp_path, text):
    return sweep(tmp_path, text).grid


def test_values_become_flag_text_and_what_needs_wandb_is_named(tmp_path, capsys):
    text = """
controller: {type: local}
parameters:
  a: {values: [1e-3,0.5, ~]}
  b: {values: [0,1,2], distribution: categorical}
  c: {value: [8, 8]}
command: ["${interpreter}", "${program}", "--data.dir=photos", "${args}"]
"""
    expected = {"a": ["1e-3", "0.5", "null"], "b": ["0", "1", "2"], "c": ['["8", "8"]']}
    assert grid(tmp_path, text) == expected
    warnings = capsys.readouterr().err
    assert "only W&B acts on controller" in warnings


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("parameters:\n  a: {value: 1}\n  a: {value: 2}", "line 3: a comes twice"),
        ("parameters:\n  a: {value: 1, values: [2]}", "only one of them"),
        ("parameters:\n  a: {value: 0,5}", "has `5`"),
        ("parameters:\n  a: {values: [0,5, 0,9]}", "line 2: 0,5 may be one number or two"),
        ("parameters:\n  a: {values: [1,000]}", "1,000 may be one number or two"),
        ("parameters:\n  a: {value: 1}\nb: {values: [2, 3]}", "b is outside `parameters`"),
        ("parameters:\n  a:\n    value: 1\n    b: {value: 2}", "has `b`"),
        ("method\u00a0: random\nparameters: {a: {value: 1}}", "Did you mean method"),
        ("Method: random\nparameters: {a: {value: 1}}", "Did you mean method"),
        ("method: random\nparameters: {a: {min: 0}}", "parameter a: it needs a number for `max`"),
        ("method: random\nparameters: {a: {min: 2, max: 1}}", "above its `max`"),
        ("method: random\nparameters: {a: {min: 0, max: 1, q: 2}}", "but not `q`"),
        ("method: random\nparameters: {a: {distribution: log_uniform, min: 1e-4, max: 0.1}}", "log_uniform_values"),
        ("method: random\nparameters: {a: {distribution: log_uniform_values, min: 0, max: 1}}", "cannot be drawn"),
        ("method: random\nparameters: {a: {values: [1, 2], probabilities: [0.5, 0.6]}}", "must sum to 1"),
    ],
)
def test_nothing_that_was_written_is_lost_in_silence(text, expected, tmp_path):
    with pytest.raises(kireji.UserError, match=expected):
        grid(tmp_path, text)


@pytest.mark.parametrize(
    ("spec", "oracle"),
    [
        ("min: 1.0, max: 3", stats.uniform(1, 2)),
        ("distribution: log_uniform, min: -3, max: 1", stats.loguniform(np.exp(-3), np.e)),
        ("distribution: log_uniform_values, min: 1e-4, max: 0.1", stats.loguniform(1e-4, 0.1)),
        ("distribution: inv_log_uniform, min: -1, max: 3", stats.loguniform(np.exp(-3), np.e)),
        ("distribution: normal, mu: 2, sigma: 3", stats.norm(2, 3)),
        ("distribution: log_normal, sigma: 0.5", stats.lognorm(0.5)),
        ("distribution: beta, a: 2, b: 5", stats.beta(2, 5)),
    ],
)
def test_random_draws_follow_their_distribution(spec, oracle, tmp_path):
    trials = sweep(tmp_path, f"method: random\nparameters: {{a: {{{spec}}}}}").trials(seed=0)
    assert stats.kstest([float(trial["a"]) for trial in itertools.islice(trials, 400)], oracle.cdf).pvalue > 0.01


def test_discrete_draws_take_exactly_their_values(tmp_path):
    text = """
method: random
parameters:
  whole: {min: 1, max: 3}
  stepped: {distribution: q_uniform, min: 0, max: 0.3, q: 0.1}
  weighted: {values: [x, y, z], probabilities: [0.9, 0.1, 0]}
  fixed: {value: 7}
"""
    trials = list(itertools.islice(sweep(tmp_path, text).trials(seed=0), 300))
    drawn = {key: sorted({trial[key] for trial in trials}) for key in trials[0]}
    assert drawn == {
        "whole": ["1", "2", "3"],
        "stepped": ["0", "0.1", "0.2", "0.3"],
        "weighted": ["x", "y"],
        "fixed": ["7"],
    }
    assert 250 < [trial["weighted"] for trial in trials].count("x") < 290


def test_a_larger_count_keeps_the_earlier_trials(tmp_path):
    sweep(tmp_path, "method: random\nparameters: {optimizer.learning_rate: {min: 0.001, max: 0.1}}")
    command = ["sweep", "--experiment=vit_fake", f"--sweep={tmp_path}/sweep.yaml", f"--workdir={tmp_path}", "--dry-run"]
    two, five, other = (
        ok(*command, *flags).out.splitlines()
        for flags in (["--count=2"], ["--count=5"], ["--count=2", "--sweep_seed=1"])
    )
    assert five[:2] == two != other and len(five) == 5
    assert "--count=N" in refused(*command)


def test_parallel_trials_get_gpus_of_their_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,2")
    assert seats(2) == [Seat(gpus=("4", "5")), Seat(gpus=("6", "7"))]
    with pytest.raises(kireji.UserError, match="only 5 GPUs"):
        seats(6)
