"""The real W&B client, offline."""

import json
import os
import sys

import psutil
import pytest

import kireji
from tests.helpers import ROOT, UNETR, VIT, finish, in_process_of_its_own, ok, record, spawned, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_server(monkeypatch):
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")


def leet(view, workdir, *options):
    (run,) = workdir.glob("wandb/offline-run-*")
    outcome = in_process_of_its_own("-m", "wandb", "leet", view, run, *options, program=[sys.executable])
    assert outcome.status == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


def test_an_offline_run_reads_back(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_MODE"}
    outcome = in_process_of_its_own(*UNETR, f"--workdir={tmp_path}", "--wandb.tags=a,b", env=environment)
    assert outcome.status == 0 and "wandb:" not in outcome.err and "Warning" not in outcome.err, outcome.err

    (run,), (history,) = leet("summary", tmp_path), leet("history", tmp_path, "--keys", "train/loss")
    assert run["state"] == "finished" and run["config"]["model.encoder.width"] == 16
    assert not any(isinstance(value, dict) for value in run["config"].values())
    assert json.loads((tmp_path / "summary.json").read_text()).items() <= run["summary"].items()
    assert history["axes"] == {"train/loss": "step"}
    assert [(r["step"], r["train/loss"]) for r in history["rows"]] == [
        (r["step"], r["train/loss"]) for r in record(tmp_path)
    ]
    header = next(entry["run"] for entry in leet("inspect", tmp_path, "--json") if entry["type"] == "run")
    assert (header["run_group"], header["job_type"], header["tags"]) == ("unetr_fake", "train", ["a", "b"])

    (media,) = tmp_path.glob("wandb/offline-run-*/files/media")
    per_class, confusion = (
        json.loads(next(media.glob(f"table/test/{name}*")).read_text()) for name in ("per_class", "confusion")
    )
    assert per_class["data"][0][per_class["columns"].index("iou")] == pytest.approx(run["summary"]["test/iou/pet"])
    assert sum(count for _, _, count in confusion["data"]) == 64 * 16 * 16
    assert list(media.glob("images/mask/valid/*.mask.png"))


def test_training_outlives_wandb_and_a_resume_keeps_the_run_id(tmp_path):
    flags, log = (
        [*VIT, "--wandb.mode=offline", "--train.steps=1000000", "--train.eval_every=1000000", f"--workdir={tmp_path}"],
        tmp_path / "log.txt",
    )
    with spawned(*flags) as process:
        wait_for(lambda: list(tmp_path.glob("wandb/*/*.wandb")) and record(tmp_path), process)
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
        wait_for(lambda: "W&B failed" in log.read_text(), process)
        size = (tmp_path / "metrics.jsonl").stat().st_size
        wait_for(lambda: (tmp_path / "metrics.jsonl").stat().st_size > size, process)
        process.terminate()
        assert finish(process).status == 143
    last = record(tmp_path)[-1]["step"]
    ok(*flags, f"--train.steps={last + 10}", "--accept_changes")
    sys.modules["wandb"].teardown()
    run_id = json.loads((tmp_path / "config.json").read_text())["run_id"]
    assert [path.stem for path in tmp_path.glob("wandb/offline-run-*/run-*")] == [f"run-{run_id}"] * 2


def test_the_example_sweep_takes_the_flags_that_an_agent_builds():
    import yaml
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    sweep = yaml.safe_load((ROOT / "sweeps/norms.yaml").read_text())
    point = {key: spec.get("value") or spec["values"][-1] for key, spec in sweep["parameters"].items()}
    point |= {"data.fake": True, "train.steps": None, "optimizer.learning_rate": 1e-5, "data.size": [32, 64]}
    flags = create_sweep_command_args({"args": {key: {"value": value} for key, value in point.items()}})["args"]
    shown = ok("show", *flags, "--model.pretrained=none").out.splitlines()
    assert {f"{key} = {json.dumps(value)}" for key, value in point.items() if key != "experiment"} <= set(shown)
    assert (ROOT / sweep["program"]).exists() and sweep["metric"]["name"] == kireji.get(point["experiment"]).best_metric
