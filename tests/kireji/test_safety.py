"""No command replaces a user's file, and no stranger's code runs."""

import json
import shutil
import sys

import pytest

import kireji
from kireji.common.outputs import Output
from kireji.training.inference.trained import Trained
from kireji.training.workdir import own_code
from tests.helpers import UNETR, VIT, cli, contents, ok, photo, refused, save


def test_predict_repeats_after_an_interrupt_or_a_move_but_spares_a_correction(segmenter, tmp_path, monkeypatch):
    for seed, name in enumerate("ab"):
        save(photo(seed), tmp_path / f"in/{name}.jpg")
    command, once = ["predict", f"--workdir={segmenter}", f"--input={tmp_path}/in"], [Trained.infer]

    def infer_once(*arguments):
        if not once:
            raise KeyboardInterrupt
        return once.pop()(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trained, "infer", infer_once)
        assert cli(*command, f"--output={tmp_path}/first").status == 130
    out = shutil.copytree(tmp_path / "first", tmp_path / "out")
    assert sorted(map(str, contents(out))) == ["a.png", "overlays/a.png"]
    command.append(f"--output={out}")
    ok(*command)
    predicted = contents(out)
    for name in ("b.png", "overlays/b.png"):
        (out / "a.png").unlink()
        save(photo(5), out / name)
        before = contents(out)
        assert f"{out / name}\n" in refused(*command) and contents(out) == before
        ok(*command, "--overwrite=true")
        assert contents(out) == predicted


@pytest.mark.parametrize("verb", ["evaluate", "compare", "show", "predict", "export"])
def test_a_command_replaces_its_own_file_but_not_an_edited_one(verb, classifier, tmp_path):
    run, out = f"--workdir={classifier}", tmp_path / "out"
    image = save(photo(0), tmp_path / "a.jpg")
    name, *flags = {
        "evaluate": ["a.csv", run, "--devices=1", f"--output={out}/a.csv"],
        "compare": ["a.csv", classifier, f"--output={out}/a.csv"],
        "show": ["a.png", *(flag for flag in VIT if "devices" not in flag), f"--output={out}/a.png"],
        "predict": ["predictions.csv", run, f"--input={image}", f"--output={out}"],
        "export": ["config.json", run, f"--output={out}"],
    }[verb]
    ok(verb, *flags)
    ok(verb, *flags)
    (out / name).write_text("mine")
    assert "--overwrite=true" in refused(verb, *flags) and (out / name).read_text() == "mine"
    ok(verb, *flags, "--overwrite=true")
    assert (out / name).read_bytes() != b"mine" and not list(out.glob(".*"))


def test_an_input_is_spared_even_with_the_flag(segmenter, classifier, tmp_path):
    image, table = save(photo(0), tmp_path / "a.png"), tmp_path / "labels.csv"
    table.write_text("file,label\na.png,red\n")
    ok("export", f"--workdir={classifier}", f"--output={tmp_path}/export")
    before, data = contents(tmp_path), ["--experiment=vit_folder", f"--data.dir={tmp_path}"]
    for command in (
        ["predict", f"--workdir={segmenter}", f"--input={image}", f"--output={tmp_path}"],
        ["show", *data, f"--output={image}"],
        ["evaluate", *data, f"--output={table}"],
        ["export", f"--workdir={tmp_path}/export", f"--output={tmp_path}/export"],
    ):
        assert "could overwrite" in refused(*command, "--overwrite=true")
    assert contents(tmp_path) == before


def test_an_export_leaves_nothing_of_the_ensemble_that_it_replaces(classifier, tmp_path):
    command = ["export", f"--workdir={classifier}", f"--output={tmp_path}"]
    ok(*command, f"--workdir={classifier}")
    ok(*command)
    assert "mean of" not in kireji.load(tmp_path).origin


def test_a_draft_is_deleted_only_once_its_command_has_ended(tmp_path):
    (tmp_path / ".draftabcd1234").mkdir()
    with Output(tmp_path, "test", False).draft() as first:
        (first / "a").write_text("a")
        with Output(tmp_path, "test", False).draft() as second:
            (second / "b").write_text("b")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_a_sweep_applies_the_keys_in_its_files_command(tmp_path):
    command = '["${program}", --experiment=vit_fake, --train.steps=7, --train.batch_size=2, "${args}"]'
    (tmp_path / "s.yaml").write_text(f"parameters: {{seed: {{values: [1]}}}}\ncommand: {command}")
    trial = ok("sweep", f"--sweep={tmp_path}/s.yaml", f"--workdir={tmp_path}", "--dry_run", "--train.batch_size=4").out
    assert "--train.steps=7" in trial and "--train.batch_size=4" in trial


def test_stored_code_runs_only_for_the_user_whose_run_wrote_it(tmp_path, monkeypatch):
    (tmp_path / "near.py").write_text(f"print('it ran in {tmp_path}')")
    file, run = tmp_path / "mine.py", tmp_path / "moved"
    file.write_text("import kireji, near\ndef experiment():\n    return kireji.get('unetr_fake')")
    ok(*UNETR, f"--experiment={file}", f"--workdir={tmp_path}/run")
    (tmp_path / "run").rename(run)
    monkeypatch.setattr(own_code, "_named", set())  # As in a new process.
    monkeypatch.setattr(sys, "path", list(sys.path))
    export = ["export", f"--workdir={run}", f"--output={tmp_path}/export"]
    assert "it ran" in ok(*export).out
    assert "run_code is false" in refused(*export, "--run_code=false")

    config = json.loads((run / "config.json").read_text())
    config["experiment"]["code"] = "elsewhere/mine.py"
    (run / "config.json").write_text(json.dumps(config))
    kireji.load(run)
    assert not [place for place in sys.path if place.startswith((str(run), f"{tmp_path}/export"))]

    (run / "imported/near.py").write_text("print('it ran, edited')")
    outcome = cli(*export)
    assert outcome.status == 2 and "--run_code=true" in outcome.err and not outcome.out
    assert "it ran, edited" in ok(*export[:2], f"--output={tmp_path}/edited", "--run_code=true").out
    with pytest.raises(kireji.UserError, match="run_code=True"):
        kireji.load(tmp_path / "edited")

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    start = ["show", UNETR[0], f"--model.pretrained={tmp_path}/export"]
    assert "--run_code=true" in refused(*start)
    kireji.get(file)
    kireji.load(tmp_path / "export")


@pytest.mark.same_programs
def test_an_export_that_would_lack_a_sources_own_preparation_is_refused(segmenter, tmp_path, monkeypatch):
    monkeypatch.setattr(kireji.FakeMasks, "prepare", lambda self, image: image[::2, ::2])
    command = ["export", f"--workdir={segmenter}", f"--output={tmp_path}", "--format=saved_model"]
    assert "--prepared_inputs=true" in refused(*command) and not contents(tmp_path)
