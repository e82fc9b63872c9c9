import os
import resource
import shutil
import sys
import threading

import chex
import pytest

from kireji.training.reporting.report import Report
from kireji.training.workdir import checkpoints
from tests.helpers import (
    ROOT,
    UNETR,
    VIT,
    cli,
    contents,
    finish,
    in_process_of_its_own,
    ok,
    record,
    refused,
    saved_steps,
    saved_weights,
    spawned,
)


def test_a_full_disk_spares_earlier_checkpoints(segmenter, tmp_path):
    run = shutil.copytree(segmenter, tmp_path / "run")
    before, flags = (
        contents(run / "checkpoints"),
        [f"--workdir={run}", "--train.steps=40", "--accept_changes", "--devices=1"],
    )
    with spawned(*flags) as process:
        while "step 25/40" not in process.stderr.readline():
            assert process.poll() is None
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (8000, 8000))
        outcome = finish(process)
    assert outcome.status == 1 and "Earlier checkpoints are intact" in outcome.err and "Traceback" not in outcome.err, (
        outcome.err
    )
    assert saved_steps(run) == [12, 24] and before.items() <= contents(run / "checkpoints").items()
    assert "Resuming from step 24" in ok(f"--workdir={run}", "--devices=1").err


def test_an_unwritable_workdir(tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot write to the workdir" in refused(*VIT, f"--workdir={tmp_path}/file/run")


@pytest.mark.slow
def test_divergence_names_the_batch_saves_nothing_bad_and_can_be_replayed(tmp_path):
    outcome = cli(*VIT, f"--workdir={tmp_path}", "--optimizer.learning_rate=3e38", "--train.checkpoint_every=1")
    assert outcome.status == 3 and "not finite at step" in outcome.err and outcome.err.count("fake/train/") == 32
    assert f"--workdir={tmp_path}" in outcome.err.split("JAX_DEBUG_NANS=1")[1]
    assert saved_steps(tmp_path)
    for step in saved_steps(tmp_path):
        chex.assert_tree_all_finite(saved_weights(tmp_path, step))
    assert "diverged" in ok("compare", tmp_path).out
    replay = in_process_of_its_own(f"--workdir={tmp_path}", "--devices=1", env=os.environ | {"JAX_DEBUG_NANS": "1"})
    assert "invalid value (nan) encountered in" in replay.err.lower(), replay.err
    # Whether the overflow first makes a NaN in a matmul's sum or in the softmax depends on the CPU's vector width.
    assert "log_softmax" in replay.err or "in matmul" in replay.err, replay.err


@pytest.mark.slow
def test_running_out_of_memory_names_the_remedies(tmp_path):
    # Attention over 2^20 tokens asks for terabytes, which no allocator grants.
    huge = [
        "--data.size=1024",
        "--model.encoder.patch=1",
        "--model.encoder.positions=sincos",
        "--model.encoder.width=2",
        "--train.batch_size=1",
    ]
    limited = ["sh", "-c", 'ulimit -v 67108864 && exec "$@"', "sh", sys.executable, ROOT / "run.py"]
    outcome = in_process_of_its_own(*VIT, *huge, f"--workdir={tmp_path}", program=limited)
    assert outcome.status == 1 and "Traceback" not in outcome.err, outcome.err
    assert all(flag in outcome.err for flag in ("--train.batch_size", "--train.accumulate", "--model.encoder.remat"))


@pytest.mark.parametrize("name", ["config.json", "checkpoints/model.pt", "images/cat.jpg"])
def test_someone_elses_files_are_never_overwritten(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    before = contents(tmp_path)
    assert "Choose another --workdir" in refused(*UNETR, f"--workdir={tmp_path}")
    assert contents(tmp_path) == before


def test_other_files_may_share_a_workdir(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    ok(*VIT, f"--workdir={tmp_path}", "--train.steps=1")
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.same_programs
def test_training_goes_on_while_a_checkpoint_is_checksummed_and_its_score_waits(tmp_path, monkeypatch):
    went_on, logged_meanwhile = threading.Event(), []
    checksum, advance = checkpoints.checksum, Report.advance

    def held_checksum(arrays):
        assert went_on.wait(120)
        return checksum(arrays)

    def noted_advance(report, step, loss):
        if step == 20:
            logged_meanwhile.extend(row["step"] for row in record(tmp_path))
            went_on.set()
        advance(report, step, loss)

    monkeypatch.setattr(checkpoints, "checksum", held_checksum)
    monkeypatch.setattr(Report, "advance", noted_advance)
    ok(*VIT, f"--workdir={tmp_path}")
    assert logged_meanwhile == [5, 10] and [row["step"] for row in record(tmp_path)] == [5, 10, 12, 15, 20, 24]
