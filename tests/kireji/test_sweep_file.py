"""A sweep file gives the trials that W&B would run, or a message."""

import pytest

import kireji
from kireji.sweep_file import read_grid


def grid(tmp_path, text):
    (tmp_path / "sweep.yaml").write_text(text)
    return read_grid(tmp_path / "sweep.yaml")


def test_values_become_flag_text_and_what_needs_wandb_is_named(tmp_path, capsys):
    text = """
run_cap: 2
parameters:
  a: {values: [1e-3,0.5, ~]}
  b: {values: [0,1,2], distribution: categorical}
  c: {value: [8, 8]}
command: ["${interpreter}", "${program}", "--data.dir=photos", "${args}"]
"""
    expected = {"a": ["1e-3", "0.5", "null"], "b": ["0", "1", "2"], "c": ['["8", "8"]']}
    assert grid(tmp_path, text) == expected
    warnings = capsys.readouterr().err
    assert "only W&B acts on run_cap" in warnings and "data.dir=photos" in warnings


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
    ],
)
def test_nothing_that_was_written_is_lost_in_silence(text, expected, tmp_path):
    with pytest.raises(kireji.UserError, match=expected):
        grid(tmp_path, text)
