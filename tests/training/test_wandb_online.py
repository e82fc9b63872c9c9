"""The real W&B client, its `sync` and its agent, against a loopback stand-in for the server."""

import io
import json
import os
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image
from scipy import sparse

import kireji
from kireji.training.evaluation import Scores
from kireji.training.evidence.record import Evidence
from kireji.training.reporting import wandb_run
from kireji.training.reporting.tracker import Tracker
from kireji.training.tasks.base import Picture
from tests.helpers import ROOT, VIT, finish, in_process_of_its_own, ok, photo, record, save, spawned, wait_for
from tests.training.wandb_server import KEY, Server

pytestmark = pytest.mark.slow
SCAN = Picture(np.full((8, 8, 3), 9, np.uint8), "scan", maps={"attention": np.eye(4, dtype=np.float32)})
SCORES = Scores("valid", {"valid/accuracy": 0.5}, np.array([[3, 1], [0, 4]]), [SCAN])


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A user who is logged in to the stand-in, and has set no mode."""
    import wandb

    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.chdir(tmp_path)
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "settings"))
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        wandb.teardown()  # The client reads its settings once.
        yield server
        wandb.teardown()
        server.shutdown()


def client(*arguments, **options):
    outcome = in_process_of_its_own("-P", "-m", "wandb", *arguments, program=[sys.executable], **options)
    assert outcome.status == 0, outcome.err
    return outcome


def track(scores=SCORES, classes=("a", "b"), experiment=None, workdir=Path("run"), **keys):
    """Logs one evaluated step and a summary, without training."""
    changes = {f"wandb.{key}": value for key, value in keys.items()}
    changes["data.classes"] = classes
    workdir.mkdir(exist_ok=True)
    tracker = Tracker(kireji.override(experiment or kireji.get("vit_fake"), changes), workdir, "id")
    tracker.start()
    tracker.log({"step": 1} | scores.metrics, scores)
    tracker.summarize({"best_step": 1, "steps": 1, "test/accuracy": 0.25}, [scores])
    tracker.close(0, 120)


def losses(rows):
    return [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]


def uploaded(server, prefix):
    return [content for name, content in server.files.items() if name.startswith(prefix)]


@pytest.mark.parametrize(("command", "folder"), [("offline", None), ("disabled", None), ("offline", "elsewhere")])
def test_nothing_is_sent_after_the_client_was_told_not_to(command, folder, server, monkeypatch, capsys):
    if folder:
        Path(folder).mkdir()
        monkeypatch.setenv("WANDB_DIR", folder)
    client(command)
    track()
    assert server.requests == [] and "Warning" not in capsys.readouterr().err
    assert bool(list(Path("run").glob("wandb/offline-run-*/files/media/images"))) == (command == "offline")


def test_only_the_flag_overrides_the_clients_mode_and_it_says_so(server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    track(mode="online")
    assert server.runs["id"].exit_code == 0 and "uploads this run" in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["auto", "online"])
def test_without_a_login_the_run_is_offline(mode, server, monkeypatch, capsys):
    monkeypatch.delenv("WANDB_API_KEY")
    track(mode=mode)
    assert server.requests == [] and list(Path("run").glob("wandb/offline-run-*/*.wandb"))
    assert ("wandb login" in capsys.readouterr().err) == (mode == "online")


def test_a_server_that_refuses_the_key_leaves_an_offline_run(server, capsys):
    server.refuses = True
    track()
    assert "logged offline" in capsys.readouterr().err and list(Path("run").glob("wandb/offline-run-*/*.wandb"))


def test_a_self_hosted_login_is_online_with_pictures_maps_and_tables(server, monkeypatch):
    from wandb.sdk import wandb_setup

    client("login", f"--host={server.url}", KEY)
    monkeypatch.delenv("WANDB_API_KEY")
    with monkeypatch.context() as patch:  # The settings are read, once, with only the login's file to name the host.
        patch.delenv("WANDB_BASE_URL")
        settings = wandb_setup.singleton().settings
        assert settings.base_url == server.url and wandb_run.choose_mode("auto", settings) == "online"
    track()
    run = server.runs["id"]
    assert (run.facts["displayName"], run.facts["groupName"]) == ("vit_fake/run", "vit_fake")
    assert run.summary["test/accuracy"] == 0.25 and run.history[0]["valid/accuracy"] == 0.5
    assert run.history[0]["valid/pictures"]["captions"] == ["scan"]
    assert Image.open(io.BytesIO(uploaded(server, "media/images/valid/maps/attention")[0])).mode == "RGB"
    (table,) = map(json.loads, uploaded(server, "media/table/valid/confusion"))
    assert table["data"] == [["a", "a", 3], ["a", "b", 1], ["b", "a", 0], ["b", "b", 4]]


@pytest.mark.parametrize("flags", [{}, {"name": "n", "group": "g", "job_type": "j", "project": "p"}])
def test_the_clients_variables_label_a_run_unless_a_flag_does(flags, server, monkeypatch, capsys):
    theirs = {"NAME": "N", "RUN_GROUP": "G", "JOB_TYPE": "J", "PROJECT": "my/P", "TAGS": f"x,,{'y' * 70}"}
    for name, value in theirs.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    track(tags=["z" * 70], **flags)
    facts = server.runs["id"].facts
    labels = [facts[name] for name in ("displayName", "groupName", "jobType", "project")]
    assert labels == (list(flags.values()) or ["N", "G", "J", "my-P"])
    assert facts["tags"] == ["z" * 64, "x", "y" * 64] and capsys.readouterr().err.count("does not accept") == 3


def test_a_run_on_ones_own_folder_sends_no_picture_file_name_or_path(server, tmp_path, monkeypatch):
    for number in range(40):
        save(
            photo(number), tmp_path / f"clinic/{['sick', 'well'][number % 2]}/smith{chr(97 + number // 2)}{number}.png"
        )
    flags = [*VIT[1:], "--experiment=vit_folder", "--model.pretrained=none", f"--data.dir={tmp_path}/clinic"]
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "run.py"), *flags])
    assert "--wandb.pictures=true" in ok(*flags, "--train.steps=2", "--train.batch_size=8", "--workdir=run").err
    (run,), sent = server.runs.values(), b"".join(server.received)
    assert "smith" in Path("run/scores/valid.csv").read_text() and Path("run/images/worst_valid.png").exists()
    assert "valid/accuracy" in run.summary and uploaded(server, "media/table/valid/confusion")
    assert (run.config["data.classes"], run.config["data.dir"]) == (["sick", "well"], "(withheld)")
    kept = b"".join(path.read_bytes() for path in Path("run/wandb").rglob("media/**/*") if path.is_file())
    for secret in (b"smith", b"clinic", b"PNG", b"JFIF", bytes(tmp_path)):
        assert secret not in sent and secret not in kept


@pytest.mark.parametrize(("pictures", "mode"), [(False, "online"), (False, "offline"), (True, "online")])
def test_only_the_flag_sends_pictures_mistakes_and_classes_that_are_files(pictures, mode, server, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["run.py", "--data.dir=clinic"])
    keys = {"data.dir": "clinic", "model.pretrained": "/clinic/weights"}
    experiment, rows = (
        kireji.override(kireji.get("vit_folder"), keys),
        {"accuracy": np.zeros(1), "confidence": np.ones(1)},
    )
    evidence = Evidence(np.array(["jones.png"]), np.array(["jones"]), {}, rows, {})
    scores = Scores("valid", {"valid/f1/smith.png": 0.5}, SCORES.confusion, [SCAN], evidence=evidence, worst=[SCAN])
    track(scores, ("a", "smith.png"), experiment, Path("data.dir=clinic,data.fold=1"), pictures=pictures, mode=mode)
    if mode == "offline":
        client("sync", *Path().glob("*/wandb/offline-run-*"))
    sent, run = b"".join(server.received), server.runs["id"]
    assert [secret in sent for secret in (b"smith", b"jones", b"clinic", b"PNG")] == [pictures] * 4
    assert run.history[0]["valid/f1/smith.png" if pictures else "valid/f1/class_1"] == 0.5
    assert run.facts["displayName"].endswith("data.fold=1")


def test_only_generated_data_and_built_in_public_datasets_are_public():
    @dataclass(frozen=True)
    class Ward(kireji.Pets, kind="ward_in_the_layout_of_pets"):
        pass

    folder = kireji.get("vit_folder").data
    public = [
        kireji.Pets(),
        kireji.MNIST(),
        kireji.ImageNet(),
        kireji.FakeMasks(),
        kireji.TFDS(),
        type(folder)(fake=True),
    ]
    own = [folder, Ward(), kireji.Pets(unlabelled="x"), kireji.Decathlon(), kireji.FastMRI(), kireji.TFDS(name="ward")]
    assert all(source.public for source in public) and not any(source.public for source in own)


def test_failed_media_cost_no_numbers(server, capsys):
    unreadable = Picture(SCAN.image, masks={"truth": np.zeros((8, 8), np.uint8)})
    unreadable.masks["truth"] = np.full((8, 8), 300)
    track(Scores("valid", SCORES.metrics, np.eye(3, dtype=int), [unreadable]))  # One class too many.
    run = server.runs["id"]
    assert (run.history[0]["valid/accuracy"], run.summary["test/accuracy"], run.exit_code) == (0.5, 0.25, 0)
    assert capsys.readouterr().err.count("W&B could not take") == 3


def test_a_sparse_confusion_table_keeps_its_largest_cells_and_says_so(server, capsys):
    classes = np.arange(5_001)
    cells = np.concatenate([classes, classes]), np.concatenate([classes, np.roll(classes, 1)])
    matrix = sparse.coo_array((np.repeat([5, 1], len(classes)), cells))
    track(Scores("valid", {}, matrix, []), [f"c{number}" for number in classes])
    (table,) = map(json.loads, uploaded(server, "media/table/valid/confusion"))
    assert len(table["data"]) == 10_000 and sum(actual == predicted for actual, predicted, _ in table["data"]) == 5_001
    cut = "the 10,000 largest of 10,002 cells"
    assert cut in capsys.readouterr().err and cut in server.runs["id"].facts["config"]


def test_a_killed_and_resumed_run_has_every_step_on_the_server(server):
    workdir = Path("run").absolute()
    flags = [*VIT, f"--workdir={workdir}", "--optimizer.schedule=constant", "--train.log_every=1"]
    eager = os.environ | {"WANDB__FILE_STREAM_TRANSMIT_INTERVAL": "1"}  # A fraction gives the default, 15 s.
    with spawned(*flags, "--train.steps=100000", env=eager) as process:
        wait_for(lambda: any(run.history for run in list(server.runs.values())), process)
        (core,) = [child for child in psutil.Process(process.pid).children() if "wandb" in child.name()]
        core.suspend()  # From here on, steps reach metrics.jsonl and not W&B.
        try:
            size = (workdir / "metrics.jsonl").stat().st_size
            wait_for(lambda: (workdir / "metrics.jsonl").stat().st_size > size + 5000, process)
            process.kill()
        finally:
            core.kill()
        finish(process)
    last = json.loads((workdir / "metrics.jsonl").read_text().splitlines()[-2])["step"]
    ok(*flags, f"--train.steps={last + 24}", "--accept_changes")
    (run,) = server.runs.values()
    assert losses(run.history) == losses(record(workdir))
    assert json.loads((workdir / "summary.json").read_text()).items() <= run.summary.items()
    assert run.config["train.steps"] == last + 24


def test_sync_joins_the_starts_of_an_offline_run_whatever_kills_left_of_their_logs(server):
    """The client writes its log in blocks of 32 KiB, so a kill leaves some of those, or only the header."""
    (workdir := Path("run")).mkdir()
    rows = [{"step": step, "train/loss": 1 / step} for step in range(1, 1601)]
    for start, left in enumerate([2 * 32_768, None, 7, None]):
        tracker = Tracker(kireji.override(kireji.get("vit_fake"), {"wandb.mode": "offline"}), workdir, "id")
        tracker.start()
        with (workdir / "metrics.jsonl").open("a") as history:
            for row in rows[400 * start : 400 * (start + 1)]:
                print(json.dumps(row), file=history)
                tracker.log(row)
        tracker.close(143, 120)
        (log,) = workdir.glob("wandb/latest-run/*.wandb")
        if left:
            assert left < log.stat().st_size
            os.truncate(log, left)
    assert server.requests == []
    assert "ERROR" not in client("sync", *workdir.glob("wandb/offline-run-*")).err
    assert losses(server.runs["id"].history) == losses(rows)


def test_an_agent_runs_a_trial_of_the_example_sweep(server):
    server.sweep = (ROOT / "sweeps/norms.yaml").read_text()
    point = dict(flag[2:].split("=") for flag in VIT) | {"seed": 3, "train.eval_every": 24}
    arguments = {key: {"value": value} for key, value in point.items()}
    server.commands = [{"type": "run", "run_id": "trial", "program": str(ROOT / "run.py"), "args": arguments}]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # The agent would sleep for five seconds before the trial, and again after it.
    eager = "from wandb.cli.cli import cli, wandb_agent; wandb_agent.Agent.POLL_INTERVAL = 0.1; cli()"
    agent = [sys.executable, "-P", "-c", eager, "agent"]
    outcome = in_process_of_its_own("--count=1", "team/study/sweep1", program=agent, env=os.environ | {"PATH": path})
    assert outcome.status == 0, outcome.err
    run, workdir = server.runs["trial"], Path("runs/vit_fake/trial")
    assert (run.facts["sweep"], run.facts["project"], run.config["seed"]) == ("sweep1", "study", 3), outcome.err
    assert losses(run.history) == losses(record(workdir)) and run.exit_code == 0
    assert run.summary["valid/accuracy"] == json.loads((workdir / "summary.json").read_text())["valid/accuracy"]
