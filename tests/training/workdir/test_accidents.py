"""Ordinary accidents delete nothing of value, and credit no score to the wrong weights."""

import contextlib
import json
import os
import random
import shutil

import numpy as np
import pytest

import kireji
from kireji.training.inference.trained import Trained
from kireji.training.workdir import checkpoints, keeper
from kireji.training.workdir.history import History
from kireji.training.workdir.layout import Damaged, Workdir
from kireji.training.workdir.ranking import Aim, Note, Ranking, Score
from tests.helpers import (
    ROOT,
    VIT,
    cli,
    contents,
    in_process_of_its_own,
    ok,
    photo,
    record,
    refused,
    save,
    saved_steps,
    spawned,
)  # fmt: skip

pytestmark = [pytest.mark.slow, pytest.mark.same_programs]
# The rate rises until it does harm, so the best step is an early one.
RISING = [*VIT, "--train.steps=12", "--train.eval_every=2", "--train.log_every=2", "--train.best_metric=loss"]
RISING += ["--optimizer.learning_rate=1.5", "--optimizer.schedule=constant", "--optimizer.warmup=0.9"]


def summary(run):
    return json.loads((run / "summary.json").read_text())


def resume(run, *flags):
    return cli(f"--workdir={run}", "--devices=1", *flags)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("rising") / "run"
    ok(*RISING, f"--workdir={run}")
    assert summary(run)["best_step"] < 10
    return run


@pytest.fixture
def run(finished, tmp_path):
    """As if it had died after step 10."""
    run = shutil.copytree(finished, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/12")
    (run / "summary.json").unlink()
    return run


def forget_notes(run):
    for note in run.glob("checkpoints/*/scores.json"):
        note.unlink()


@pytest.mark.parametrize("notes", ["kept", "lost"])
@pytest.mark.parametrize("accident", ["empty history", "one example"])
def test_the_best_stays_the_best(accident, notes, run, finished):
    if notes == "lost":  # As in a run of the first release.
        forget_notes(run)
    if accident == "empty history":
        (run / "metrics.jsonl").write_text("")
    fewer = ["--train.eval_batches=1", "--train.eval_batch_size=1", "--train.eval_every=1"]
    assert resume(run, *fewer * (accident == "one example")).status == 0
    best = summary(finished)["best_step"]
    assert summary(run)["best_step"] == best and f"step {best}, the best" in kireji.load(run).origin


def test_an_earlier_best_outlives_a_change_of_metric_and_compare_marks_the_change(run, finished):
    changes = ["--train.best_metric=top5_accuracy", "--train.steps=18", "--accept_changes"]
    assert resume(run, *changes).status == 0
    assert saved_steps(run) == [summary(finished)["best_step"], 16, 18]
    assert "changed at step 10: train.steps, train.best_metric" in ok("compare", run).out


def test_the_best_by_a_new_metric_is_kept_though_it_was_scored_under_the_old():
    def note(metric, goal, accuracy, loss):
        return Note([Score("same", metric, goal, {"accuracy": accuracy, "loss": loss})])

    by_accuracy = {30: note("accuracy", "maximize", 0.9, 0.5), 55: note("accuracy", "maximize", 0.8, 0.1)}
    by_loss = {60: note("loss", "minimize", 0.7, 0.9), 65: note("loss", "minimize", 0.6, 1.0)}
    assert Ranking(by_accuracy | by_loss).leaders(1, Aim("loss", "minimize")) >= {30, 55}


def test_a_run_without_weights_is_resolved_anew_and_a_missing_best_is_named(run, finished, tmp_path):
    shutil.rmtree(run / "checkpoints")
    (run / "metrics.jsonl").write_text("")
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"has_saved": False}))  # It failed before its first step.
    ok(*RISING, f"--workdir={run}", "--data.size=24", "--train.steps=4")
    shutil.rmtree(run / f"checkpoints/{summary(run)['best_step']}")
    assert "whose checkpoint is gone" in ok("export", f"--workdir={run}", f"--output={tmp_path}/export").err
    assert kireji.load(run).experiment.model.encoder.grid == (3, 3)


def test_an_edit_by_hand_is_marked_and_then_recorded(run):
    config = json.loads((run / "config.json").read_text())
    config["experiment"]["optimizer"]["learning_rate"] = 0.001
    (run / "config.json").write_text(json.dumps(config))
    assert "edited" in ok("compare", run).out
    assert "edited by hand" in resume(run).err
    change = {"step": 10, "key": "optimizer.learning_rate", "before": 1.5, "after": 0.001}
    assert json.loads((run / "config.json").read_text())["changes"] == [change]


def test_a_refused_command_changes_nothing(finished, tmp_path):
    class Misshapen(kireji.Loss):
        def __call__(self, outputs, batch):
            return outputs

    run = shutil.copytree(finished, tmp_path / "run")
    longer = [f"--workdir={run}", "--devices=1", "--train.steps=14", "--accept_changes"]
    before = contents(run)
    assert "one value an example" in refused(*longer, "--task.losses.misshapen.weight=1")
    assert contents(run) == before
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    assert "holds none" in refused(*longer)
    assert contents(run) == before


@pytest.mark.parametrize("name", ["runs[v2]/a", "back\\slash", "a*b?#c%20"])
def test_any_path_can_be_a_workdir(name, finished, tmp_path):
    ok(*RISING, f"--workdir={tmp_path / name}", "--train.eval_every=6")
    assert record(tmp_path / name)[-1] == record(finished)[-1]
    assert [path.name for path in tmp_path.iterdir()] == [name.split("/")[0]]


@pytest.mark.parametrize("name", ["runs[v2]/a", "back\\slash"])
def test_a_workdir_that_the_first_release_wrote_under_such_a_path_opens(name, tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/format_1_bracketed", tmp_path / name)
    assert not list(run.glob("checkpoints/*/*/manifest.ocdbt"))
    for item in ("weights", "optimizer") if "\\" in name else ():  # TensorStore took the backslash for a slash.
        astray = tmp_path / f"back/slash/checkpoints/2.orbax-checkpoint-tmp/{item}.orbax-checkpoint-tmp"
        os.renames(run / f"checkpoints/2/{item}/ocdbt.process_0", astray / "ocdbt.process_0")
    scores = json.loads(ok("evaluate", f"--workdir={run}", "--split=valid", "--devices=1").out)
    assert scores["valid/loss"] == pytest.approx(record(run)[-1]["valid/loss"], rel=1e-4)
    assert "Resuming from step 2" in resume(run).err and summary(run)["best_step"] == 2


def test_a_save_that_only_seems_to_work_shows_at_the_first_checkpoint(tmp_path, monkeypatch):
    def write(folder, *rest, write=checkpoints.write):
        write(folder, *rest)
        shutil.rmtree(folder / "optimizer")

    monkeypatch.setattr(checkpoints, "write", write)
    outcome = cli(*RISING, f"--workdir={tmp_path}")
    assert outcome.status == 1 and "checkpoints/2 is damaged" in outcome.err


def test_a_bucket_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "mounted file system" in refused(*VIT, "--workdir=gs://bucket/run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("summary.json", lambda text: text[:40]),
        ("summary.json", lambda text: "[]"),
        ("config.json", lambda text: text[:400]),
        ("config.json", lambda text: text.replace('"total_steps": 12', '"total_steps": null')),
        ("metrics.jsonl", lambda text: "[1]\n" + text),
        ("metrics.jsonl", lambda text: text.replace('"step": 4', "\0\0\0")),
    ],
)
def test_a_damaged_file_is_named_and_compare_goes_on(name, damage, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    (run / name).write_text(damage((run / name).read_text()))
    outcome = ok("compare", run, finished)
    assert str(run / name) in outcome.err and str(finished) in outcome.out and str(run) not in outcome.out


def test_an_interrupted_predict_or_export_spoils_nothing(finished, tmp_path, monkeypatch):
    for name in "ab":
        save(photo(0), tmp_path / f"in/{name}.png")
    predict = ["predict", f"--workdir={finished}", f"--input={tmp_path}/in", f"--output={tmp_path}/out"]
    ok(*predict)
    before, results = contents(tmp_path / "out"), [np.ones(4)]

    def infer(self, case, observe):
        if not results:
            raise KeyboardInterrupt
        return results.pop()

    monkeypatch.setattr(Trained, "infer", infer)
    assert cli(*predict).status == 130 and contents(tmp_path / "out") == before
    save(photo(0), tmp_path / "export/.draftk1_led00/half.png")
    ok("export", f"--workdir={finished}", f"--output={tmp_path}/export")
    assert sorted(os.listdir(tmp_path / "export")) == ["config.json", "examples.npz", "weights.safetensors"]


def test_an_export_is_checked_and_names_no_path_or_account_and_its_code_is_announced(tmp_path):
    case = shutil.copytree(ROOT / "tests/fixtures/format_1_runs/own_code", tmp_path / "case")
    config = json.loads((case / "run/config.json").read_text())
    for part in ("experiment", "requested"):
        config[part]["wandb"]["entity"], config[part]["data"]["dir"] = "my-lab", str(tmp_path)
    (case / "run/config.json").write_text(json.dumps(config))
    export = ["export", f"--workdir={case}/run", f"--output={tmp_path}/export"]
    assert "holds code" in refused(*export, "--run_code=false")
    assert f"Running {case}/run/experiment.py" in ok(*export, "--run_code=true").err
    text = (tmp_path / "export/config.json").read_text()
    assert '"/' not in text and "my-lab" not in text
    assert "holds code" in refused("show", *VIT[:1], f"--model.pretrained={tmp_path}/export", "--run_code=false")
    with pytest.raises(kireji.UserError, match="run_code is false"):
        kireji.load(tmp_path / "export", run_code=False)
    assert kireji.load(tmp_path / "export", run_code=True).experiment.model.kind == "probe"
    weights = tmp_path / "export/weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-400] + bytes(400))
    with pytest.raises(kireji.UserError, match="weights.safetensors is damaged: its checksum"):
        kireji.load(tmp_path / "export", run_code=True)


BROKEN = """
import dataclasses, kireji

class Piped(kireji.FakeLabels):
    def load(self):
        raise BrokenPipeError

def experiment():
    return dataclasses.replace(kireji.get("vit_fake"), data=Piped())
"""


def test_only_a_reader_that_leaves_makes_a_broken_pipe_harmless(tmp_path):
    (tmp_path / "piped.py").write_text(BROKEN)
    outcome = in_process_of_its_own("--experiment=piped.py", cwd=tmp_path)
    assert outcome.status == 1 and "BrokenPipeError" in outcome.err
    with spawned("list") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 0)


class Killed(BaseException):
    """Nothing in Kireji catches it."""


@contextlib.contextmanager
def killed_at(count, monkeypatch):
    """Ends the run just before its `count`-th write. As after a real kill, none that follows happens."""
    left = [count]

    def mortal(write):
        def counted(*arguments, **options):
            left[0] -= 1
            if left[0] <= 0:
                raise Killed
            return write(*arguments, **options)

        return counted

    writes = [(os, "replace"), (keeper.shutil, "rmtree"), (History, "append"), (checkpoints, "write")]
    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        for owner, name in writes:
            patch.setattr(owner, name, mortal(getattr(owner, name)))
        yield


class Witness:
    """Scores each checkpoint as it is written, with NumPy and none of the run's own records."""

    def __init__(self, finished):
        self.model = kireji.load(finished)
        batches = list(kireji.dataset(self.model.experiment).evaluation("valid"))
        self.inputs, self.labels = (np.concatenate([b[key] for b in batches]) for key in ("inputs", "targets"))
        self.known = {}

    def losses(self, run):
        """For each intact checkpoint, the loss of each validation example."""
        found = {}
        for step in saved_steps(run):
            with contextlib.suppress(Damaged):
                weights, _ = checkpoints.read_weights(Workdir(run).checkpoint(step), ema=False)
                logits = np.asarray(self.model.predictor.compiled(weights, self.inputs), np.float64)
                found[step] = np.logaddexp.reduce(logits, -1) - logits[np.arange(64), self.labels]
        return found


def damage(run, rng):
    newest = saved_steps(run)[-1:]
    files = [run / "metrics.jsonl", run / "summary.json", *sorted(run.glob("checkpoints/*/scores.json"))]
    files += [run / f"checkpoints/{step}/progress/metadata" for step in newest if len(saved_steps(run)) > 2]
    if (path := rng.choice(files)).exists():
        path.unlink() if rng.random() < 0.5 else os.truncate(path, rng.randrange(path.stat().st_size + 1))


@pytest.mark.parametrize("seed", range(3))
def test_a_random_mix_of_kills_damage_and_changed_flags(seed, run, finished, monkeypatch):
    rng, witness, steps = random.Random(seed), Witness(finished), 12
    for move in [*rng.choices(["kill", "damage", "resume"], [3, 3, 1], k=10), "resume"]:
        if move == "damage":
            damage(run, rng)
            continue
        before, steps = witness.losses(run), steps + 2
        rate, limit = rng.choice([0.01, 1.5]), rng.choice([None, None, 1])
        flags = [f"--train.steps={steps}", f"--optimizer.learning_rate={rate}", f"--train.eval_batches={limit}"]
        with killed_at(rng.randint(1, 14), monkeypatch) if move == "kill" else contextlib.nullcontext():
            outcome = resume(run, *flags, "--accept_changes")
            assert outcome.status == 0, outcome.err
        after = witness.losses(run)

        # Nothing of value is gone: what is left is at least as good as the best that was scored in full.
        best_left = min(losses.mean() for losses in after.values())
        assert best_left <= summary(finished)["valid/loss"] + 1e-4
        assert max(after) >= max(before)
        # Every score on the disk belongs to the weights beside it.
        claims = [(row["step"], row) for row in History(Workdir(run)).rows if "valid/loss" in row]
        claims += [(summary(run)["best_step"], summary(run))] if move == "resume" else []
        for step, scores in claims:
            if step in after:
                scored = after[step][:: 64 // scores["valid/examples"]]
                assert scores["valid/loss"] == pytest.approx(scored.mean(), rel=1e-3, abs=1e-5), (move, step)
    assert after[summary(run)["best_step"]].mean() <= summary(finished)["valid/loss"] + 1e-4
