import contextlib
import json
import os
import pty
import subprocess
import sys
import termios

import numpy as np
import pytest

from kireji.training.hardware import runtime
from kireji.training.workdir import lock as workdir
from kireji.training.workdir.history import History
from kireji.training.workdir.layout import Workdir
from tests.helpers import ROOT, TINY, VIT, contents, ok, record, refused, saved_steps, write_idx, write_imagenet


def test_a_workdir_holds_the_whole_run(segmenter):
    rows, summary = record(segmenter), json.loads((segmenter / "summary.json").read_text())
    assert [row["step"] for row in rows] == [5, 10, 12, 15, 20, 24]
    assert {"train/loss", "train/cross_entropy", "train/jaccard", "train/learning_rate", "train/gradient_norm"} <= rows[
        0
    ].keys()
    assert rows[0]["train/loss"] == pytest.approx(rows[0]["train/cross_entropy"] + rows[0]["train/jaccard"])
    assert all(row["train/examples_per_second"] > 0 for row in History(Workdir(segmenter)).rows)
    assert (
        summary["best_step"] == 24
        and summary["valid/mean_iou"] == rows[-1]["valid/mean_iou"] > rows[2]["valid/mean_iou"]
    )
    assert (summary["test/examples"], summary["weights"]) == (64, "ema")
    config = json.loads((segmenter / "config.json").read_text())
    assert config["format_version"] == 2 and config["data"]["valid"] == 64 and config["versions"]["jax"]
    assert config["experiment"]["model"]["encoder"]["grid"] == [4, 4]
    assert (segmenter / "images/best_test.png").exists() and "parameters" in (segmenter / "log.txt").read_text()


def test_evaluate_repeats_the_summary_at_any_batch_size_and_writes_nothing(segmenter):
    before, summary = contents(segmenter), json.loads((segmenter / "summary.json").read_text())
    outcome = ok("evaluate", f"--workdir={segmenter}", "--devices=4", "--train.eval_batch_size=20")
    assert json.loads(outcome.out) == pytest.approx(
        {k: v for k, v in summary.items() if k.startswith("test/")}, abs=1e-4
    )
    assert "EMA weights of step 24, the best by valid/mean_iou" in outcome.err
    earlier = json.loads(
        ok("evaluate", f"--workdir={segmenter}", "--devices=1", "--split=valid", "--checkpoint=12").out
    )
    assert earlier["valid/mean_iou"] == record(segmenter)[2]["valid/mean_iou"]
    assert "12, 24" in refused("evaluate", f"--workdir={segmenter}", "--checkpoint=7")
    assert contents(segmenter) == before


def test_eval_train_is_limited_only_during_training(tmp_path):
    ok(*VIT, "--train.steps=1", "--train.eval_train=true", f"--workdir={tmp_path}")
    assert record(tmp_path)[-1]["eval_train/examples"] == 16 * 32
    scores = json.loads(ok("evaluate", f"--workdir={tmp_path}", "--devices=1", "--split=eval_train").out)
    assert scores["eval_train/examples"] == 2048


@pytest.mark.slow
def test_the_best_checkpoint_outlives_later_ones(tmp_path):
    # A rate this high makes the validation loss jump about.
    ok(
        *VIT,
        f"--workdir={tmp_path}",
        "--train.steps=8",
        "--train.eval_every=1",
        "--train.best_metric=loss",
        "--optimizer.learning_rate=3",
        "--optimizer.schedule=constant",
    )
    best = min(record(tmp_path), key=lambda row: row["valid/loss"])
    assert best["step"] < 7 and saved_steps(tmp_path) == [best["step"], 7, 8]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["best_step"], summary["valid/loss"]) == (best["step"], best["valid/loss"])


@pytest.mark.slow
def test_a_dataset_smaller_than_a_batch_and_a_run_shorter_than_eval_every(tmp_path, monkeypatch):
    write_idx(tmp_path / "digits", "t10k", 30)
    monkeypatch.chdir(tmp_path)
    ok(
        "--experiment=vit_mnist",
        *TINY,
        "--data.dir=digits",
        "--train.epochs=1",
        "--train.eval_every=1000",
        "--train.precision=bfloat16",
        "--train.profile=1,1",
    )
    (run,) = (tmp_path / "runs/vit_mnist").iterdir()
    (row,) = record(run)
    assert row["step"] == 1 and row["valid/examples"] == 10 and row["train/loss"] == pytest.approx(np.log(10), rel=1e-4)
    assert list(run.glob("profile/**/*.xplane.pb"))


def test_the_precision_is_stored_as_it_was_decided(tmp_path):
    ok(*VIT, "--train.steps=1", "--train.precision=auto", f"--workdir={tmp_path}")
    assert json.loads((tmp_path / "config.json").read_text())["experiment"]["train"]["precision"] != "auto"


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_no_library_noise(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    process = subprocess.Popen(
        [sys.executable, ROOT / "run.py", *VIT, f"--workdir={tmp_path}"], stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error.
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert process.wait() == 0
    text = shown.decode()
    assert (
        text.startswith("Experiment: vit_fake")
        and "24/24" in text
        and "step/s, loss " in text
        and "run.py predict" in text
    )
    assert not any(
        noise in text for noise in ("WARNING", "UserWarning", "DeprecationWarning", "absl", "E0000", "Traceback")
    )


def test_generated_data_can_be_learned(classifier, segmenter):
    assert json.loads((classifier / "summary.json").read_text())["test/accuracy"] > 0.9
    assert json.loads((segmenter / "summary.json").read_text())["test/pixel_accuracy"] > 0.7


def test_default_workdirs_are_new_except_for_a_requeued_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({workdir.new_workdir("a") for _ in range(3)}) == 3
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert str(workdir.new_workdir("a")) == "runs/a/7"
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "5")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    assert str(workdir.new_workdir("a")) == "runs/a/5_2"


def test_an_unused_gpu_is_pointed_out(monkeypatch, capsys):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setattr(runtime, "has_gpu", lambda: True)
    runtime.start()
    assert "NVIDIA GPU" in capsys.readouterr().err


def test_prepare_fills_the_cache(tmp_path, monkeypatch):
    write_imagenet(tmp_path / "data")
    monkeypatch.setenv("KIREJI_CACHE", str(tmp_path / "cache"))
    assert "train 12, valid 12" in ok("prepare", "--experiment=vit_imagenet", f"--data.dir={tmp_path}/data").err
    assert len(list(tmp_path.glob("cache/listings/*/names.npy"))) == 2
