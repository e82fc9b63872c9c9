"""A run that is killed or signalled, in a real process, ends as if nothing had happened."""

import json
import os
import shutil
import signal
import sys

import psutil
import pytest

from tests import helpers
from tests.helpers import UNETR, VIT, checksums, contents, finish, ok, record, refused, saved_steps, spawned, wait_for

HARD = [
    *VIT, "--augment.mixup=0.5", "--model.encoder.dropout=0.1", "--model.encoder.stochastic_depth=0.1",
    "--train.ema=0.9", "--train.accumulate=2", "--train.checkpoint_every=3", "--data.classes=",
    "--data.num_classes=3", "--train.batch_size=8",
]  # fmt: skip
ENDLESS = ["--train.steps=1000000000", "--train.eval_every=1000000"]


def with_source(kind, folder):
    if kind == "mnist":
        helpers.write_idx(folder, "t10k", 100)
    elif kind == "imagenet":
        helpers.write_imagenet(folder, (0, 1, 2), 5)
    else:
        helpers.write_hugging_face(folder)
    return [*HARD, f"--data.kind={kind}", f"--data.dir={folder}", *["--data.random_crop=0.3"] * (kind == "imagenet")]


def saving(workdir, after):
    return lambda: any(int(path.name.split(".")[0]) > after for path in workdir.glob("checkpoints/*.orbax*"))


def logged(workdir):
    return lambda: (workdir / "metrics.jsonl").exists() and (workdir / "metrics.jsonl").stat().st_size


def assert_same_run(workdir, reference):
    assert record(workdir) == record(reference)
    assert checksums(workdir) == checksums(reference)
    assert (workdir / "summary.json").read_text() == (reference / "summary.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mnist", "imagenet", "hugging_face"])
def test_a_kill_in_the_middle_of_a_save_changes_no_bit(kind, tmp_path):
    flags, run = with_source(kind, tmp_path / "data"), tmp_path / "run"
    ok(*flags, f"--workdir={tmp_path}/reference", *["--data.workers=0"] * (kind == "hugging_face"))
    with spawned(*flags, f"--workdir={run}") as process:
        wait_for(saving(run, after=7), process)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert bool(children) == (kind == "hugging_face")
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, 15)[1])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    assert "Resuming from step" in ok(f"--workdir={run}", "--devices=1").err
    assert_same_run(run, tmp_path / "reference")
    assert not saving(run, after=0)()


@pytest.mark.parametrize(
    ("number", "status", "moment"),
    [
        (signal.SIGTERM, 143, "compiling"),
        (signal.SIGINT, 130, "training"),
        (signal.SIGUSR1, 143, "evaluating"),
        (signal.SIGHUP, 143, "testing"),
    ],
)
def test_a_signal_saves_first(number, status, moment, segmenter, tmp_path):
    ready = {
        "compiling": (tmp_path / "metrics.jsonl").exists,
        "training": logged(tmp_path),
        "evaluating": saving(tmp_path, after=0),
        "testing": lambda: (tmp_path / "log.txt").exists() and "Scoring the" in (tmp_path / "log.txt").read_text(),
    }[moment]
    hearing_hang_ups = ["env", "--default-signal=HUP", sys.executable, helpers.ROOT / "run.py"]  # Even under nohup.
    with spawned(*UNETR, f"--workdir={tmp_path}", program=hearing_hang_ups) as process:
        wait_for(ready, process)
        process.send_signal(number)
        outcome = finish(process)
    assert outcome.status == status and "Traceback" not in outcome.err, outcome.err
    assert (
        f"Saved step {saved_steps(tmp_path)[-1]}." in outcome.err
        and f"run.py --workdir={tmp_path} --devices=1" in outcome.err
    )
    ok(f"--workdir={tmp_path}", "--devices=1")
    assert_same_run(tmp_path, segmenter)


@pytest.mark.slow
def test_a_signal_to_the_whole_group_and_then_a_dead_worker(tmp_path):
    flags, run = (
        [*with_source("hugging_face", tmp_path / "data"), *ENDLESS, "--train.checkpoint_every=None"],
        tmp_path / "run",
    )
    with spawned(*flags, f"--workdir={run}") as process:
        wait_for(logged(run), process)
        os.killpg(process.pid, signal.SIGTERM)
        outcome = finish(process)
    assert outcome.status == 143 and "Traceback" not in outcome.err, outcome.err
    (stopped_at,), size = saved_steps(run), (run / "metrics.jsonl").stat().st_size
    with spawned(f"--workdir={run}", "--devices=1") as process:
        wait_for(lambda: (run / "metrics.jsonl").stat().st_size > size + 1000, process)
        next(
            child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())
        ).kill()
        outcome = finish(process)
    assert outcome.status == 1 and "A data worker failed" in outcome.err, outcome.err
    assert saved_steps(run)[-1] > stopped_at


@pytest.mark.slow
def test_a_live_run_saves_by_time_keeps_others_out_and_obeys_a_second_interrupt(tmp_path):
    flags = [*VIT, *ENDLESS, "--train.checkpoint_minutes=0.005", "--train.log_every=200", f"--workdir={tmp_path}"]
    with spawned(*flags) as process:
        wait_for(lambda: len(saved_steps(tmp_path)) > 1, process)
        assert "Another run is using" in refused(*flags)
        assert "test/accuracy" in json.loads(ok("evaluate", f"--workdir={tmp_path}", "--devices=1").out)
        process.send_signal(signal.SIGINT)
        assert any("Ctrl-C again" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        outcome = finish(process)
    assert outcome.status == 130 and "To resume" not in outcome.err


@pytest.fixture
def unfinished(segmenter, tmp_path):
    """A moved copy of a run that died while scoring its best checkpoint."""
    run = shutil.copytree(segmenter, tmp_path / "moved")
    (run / "summary.json").unlink()
    return run


def test_a_finished_run_says_so(segmenter):
    before = contents(segmenter)
    for flags in (UNETR, []):
        outcome = ok(*flags, f"--workdir={segmenter}")
        assert "already finished" in outcome.err and "mean_iou" in outcome.out
    assert contents(segmenter) == before


@pytest.mark.slow
def test_changed_hyperparameters_need_the_flag(unfinished):
    before, flags = (
        contents(unfinished),
        [f"--workdir={unfinished}", "--devices=1", "--train.steps=30", "--optimizer.learning_rate=0.005"],
    )
    message = refused(*flags)
    assert (
        "train.steps: 24 → 30" in message
        and "optimizer.learning_rate: 0.01 → 0.005" in message
        and "--accept_changes" in message
    )
    assert "do not fit" in refused(*flags, "--model.features=8", "--accept_changes")
    assert contents(unfinished) == before
    ok(*flags, "--accept_changes")
    assert [row["step"] for row in record(unfinished)][-3:] == [24, 25, 30]
    assert "already finished" in ok(f"--workdir={unfinished}").err


def test_harmless_changes_need_no_flag_and_changed_code_warns(unfinished):
    config = json.loads((unfinished / "config.json").read_text())
    config["versions"]["jax"], config["code"]["hash"] = "0.0.1", "other"
    (unfinished / "config.json").write_text(json.dumps(config))
    err = ok(
        *UNETR,
        f"--workdir={unfinished}",
        "--train.log_every=2",
        "--train.eval_batch_size=8",
        "--model.encoder.remat=true",
        "--wandb.tags=a",
    ).err
    assert "jax: 0.0.1 →" in err and "The code has changed" in err


@pytest.mark.slow
def test_moved_data_is_the_same_data_but_changed_data_is_not(tmp_path):
    run = tmp_path / "run"
    ok(*with_source("mnist", tmp_path / "data"), f"--workdir={run}", "--train.steps=1")
    (run / "summary.json").unlink()
    ok(f"--workdir={run}", "--devices=1", f"--data.dir={(tmp_path / 'data').rename(tmp_path / 'moved')}")
    (run / "summary.json").unlink()
    helpers.write_idx(tmp_path / "moved", "t10k", 110)
    assert "examples differ" in refused(f"--workdir={run}", "--devices=1")
    assert "changed data" in ok(f"--workdir={run}", "--devices=1", "--accept_changes").err


@pytest.mark.parametrize("damage", ["flipped", "truncated", "missing"])
def test_a_damaged_checkpoint_is_passed_over_and_kept(damage, unfinished, segmenter):
    newest = unfinished / "checkpoints/24"
    if damage == "missing":
        shutil.rmtree(newest / "progress")
    else:
        for path in newest.glob("ema/**/d/*"):
            data = path.read_bytes()
            path.write_bytes(
                data[: len(data) // 2]
                + (b"" if damage == "truncated" else bytes(b ^ 1 for b in data[len(data) // 2 :]))
            )
    damaged = contents(newest)
    assert "step 12" in ok("evaluate", f"--workdir={unfinished}", "--devices=1").err
    assert "Falling back to step 12" in ok(f"--workdir={unfinished}", "--devices=1").err
    assert contents(unfinished / "damaged/24-1") == damaged
    assert_same_run(unfinished, segmenter)


@pytest.mark.same_programs
def test_running_ahead_as_on_an_accelerator_changes_nothing(segmenter, tmp_path, monkeypatch):
    diverging = [*VIT, "--optimizer.learning_rate=3e38"]
    error = helpers.cli(*diverging, f"--workdir={tmp_path}/a").err.split("Error: ")[1].splitlines()[0]
    monkeypatch.setattr("kireji.training.hardware.devices.Devices.lag", 2)
    ok(*UNETR, f"--workdir={tmp_path}/run")
    assert_same_run(tmp_path / "run", segmenter)
    assert error in helpers.cli(*diverging, f"--workdir={tmp_path}/b").err and not saved_steps(tmp_path / "b")
