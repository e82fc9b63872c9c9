"""What the release 48333e2 wrote and did, seen through public names only. Its fixtures must never be written again."""

import csv
import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image

import kireji
from tests.helpers import ROOT, as_released, ok, public_surface, record

FIXTURES = ROOT / "tests/fixtures/format_1_48333e2"
STOPPED = ["tiles", "volumes", "table", "self_training", "distillation"]
MODELS = [*(f"{name}/finished" for name in (*STOPPED, "tiffs", "mae")), "ensemble/export"]
UNUSED_KEYS = (
    "images", "masks", "mask_values", "ignore_values", "nonzero_is_foreground", "missing_is_empty", "foreground",
    "given_splits",
)  # fmt: skip


def read(path):
    return json.loads(Path(path).read_text())


FIRST_LOSSES = read(FIXTURES / "first_losses.json")


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return shutil.copytree(FIXTURES, tmp_path_factory.mktemp("release") / "moved")


@pytest.fixture
def moved(copy, monkeypatch):
    """Works in a copy of the fixtures, since the stored flags are relative.

    The release seals a teacher's absolute path into the run, so that one goes through /proc/self/cwd. The runs' own
    data folders do not exist, as after a move.
    """
    monkeypatch.chdir(copy)


def assert_holds(found, expected):
    """Later releases may log more. Scores that count pixels can differ by a tie, and distances by a voxel."""
    for key, value in expected.items():
        counted = not key.startswith("train/") and not key.endswith(("loss", "mse", "patch_error"))
        slack = 1 if "hd95" in key else 0.02 if counted else 1e-6
        close = pytest.approx(value, rel=2e-4, abs=slack) if isinstance(value, float) else value
        assert found[key] == close, key


def spelled(mask):
    """A mask as its shape and a digit for each position."""
    return {"shape": list(mask.shape), "digits": "".join(map(str, mask.ravel().tolist()))}


def names_in_splits(model, folders):
    data = kireji.dataset(kireji.override(model.experiment, folders))
    return {
        split: [str(key) for batch in data.evaluation(split) for key in np.array(batch["keys"])[batch["weights"] > 0]]
        for split in ("eval_train", "valid", "test")
    }


def raw_outputs(model):
    """Some of the outputs for a fixed input, which no file reader has touched."""
    data = model.experiment.data
    shape = (1, *data.size, data.channels)
    outputs = model(np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)).ravel()
    return outputs[:: outputs.size // 24 + 1].tolist()


def from_python(model, file):
    prediction = model.predict(file)
    if prediction.ndim == 1:
        return {"class": int(prediction.argmax()), "probabilities": prediction.tolist()}
    return spelled(prediction)


def from_command(workdir, file, output):
    ok("predict", f"--workdir={workdir}", f"--input={file}", f"--output={output}")
    (written,) = (path for path in output.iterdir() if path.is_file() and path.stem != "measurements")
    if written.suffix == ".csv":
        (row,) = csv.DictReader(written.read_text().splitlines())
        return {"file": written.name, "label": row["label"]}
    if written.suffix == ".png":
        return {"file": written.name} | spelled(np.asarray(Image.open(written)))
    volume = nibabel.load(written)
    return {"file": written.name, "affine": volume.affine.ravel().tolist()} | spelled(np.asarray(volume.dataobj))


def assert_predicts(found, expected):
    for key, value in expected.items():
        if key == "digits":
            assert np.mean([ours != theirs for ours, theirs in zip(found[key], value, strict=True)]) < 0.002
        else:
            assert found[key] == (pytest.approx(value, abs=1e-4) if isinstance(value, list) else value), key


def as_flags(keys):
    return [f"--{key}={value}" for key, value in keys.items()]


def validation_scores(workdir, folders):
    return json.loads(ok("evaluate", f"--workdir={workdir}", "--split=valid", "--devices=1", *as_flags(folders)).out)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_run_or_export_opens_scores_and_predicts_as_it_did(name, moved, tmp_path):
    workdir = Path("runs", name)
    expected, model = read(workdir.parent / "expected.json"), kireji.load(workdir)
    assert list(model.experiment.data.classes) == expected["classes"]
    assert names_in_splits(model, expected["folders"]) == expected["splits"]
    assert_holds(validation_scores(workdir, expected["folders"]), expected["valid"])
    assert raw_outputs(model) == pytest.approx(expected["outputs"], rel=2e-4, abs=2e-4)
    for number, (file, predicted) in enumerate(expected["predictions"].items()):
        assert_predicts(from_python(model, file), predicted["python"])
        assert_predicts(from_command(workdir, file, tmp_path / str(number)), predicted["command"])


@pytest.mark.slow
@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_resumes_to_the_end_that_the_release_reached(name, moved, tmp_path):
    expected, run = read(f"runs/{name}/expected.json"), shutil.copytree(f"runs/{name}/stopped", tmp_path / "run")
    said = ok(f"--workdir={run}", "--devices=1", *as_flags(expected["folders"])).err
    assert f"Resuming from step {expected['resumed']['from_step']}" in said
    for row, released in zip(record(run), expected["resumed"]["rows"], strict=True):
        assert_holds(row, released)
    released = expected["resumed"]["summary"]
    del released["intervals"]  # They were too narrow, and are computed in another way now.
    assert_holds(read(run / "summary.json"), released)
    assert read(run / "config.json")["changes"] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [*STOPPED, "tiffs", "mae"])
def test_the_command_of_a_finished_run_finds_it_finished(name, moved, tmp_path):
    expected, run = read(f"runs/{name}/expected.json"), shutil.copytree(f"runs/{name}/finished", tmp_path / "run")
    before = record(run), read(run / "summary.json")
    assert "Resuming" not in ok(*expected["flags"], f"--workdir={run}", "--devices=1").err
    assert (record(run), read(run / "summary.json")) == before


def assert_begins_as_released(released, workdir):
    upgrade = as_released(released["flags"][0].removeprefix("--experiment="))
    ok(*upgrade, *released["flags"], f"--workdir={workdir}", "--devices=1")
    for row, pinned in zip(record(workdir)[: len(released["steps"])], released["steps"], strict=True):
        assert_holds(row, pinned)


@pytest.mark.slow
@pytest.mark.parametrize("name", FIRST_LOSSES["folders"])
def test_a_recipe_keeps_its_first_losses_on_a_folder(name, moved, tmp_path):
    assert_begins_as_released(FIRST_LOSSES["folders"][name], tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("name", FIRST_LOSSES["fake"])
def test_a_recipe_keeps_its_first_losses_on_fake_data(name, request, tmp_path):
    if name in read(FIXTURES.parent / "format_1_experiments.json") and not request.config.getoption("--samples"):
        pytest.skip("needs --samples=DIR, since test_release.py pins this recipe's losses too")
    assert_begins_as_released(FIRST_LOSSES["fake"][name], tmp_path / "run")


def test_every_public_name_keeps_its_members_and_their_arguments():
    released, now = read(FIXTURES / "api.json"), public_surface(added=("temperature",))
    surface = released["surface"]
    # Of a folder source, the docs showed its keys, by name, and what it has as a `Source`.
    folders = {name for name in surface if f"{name}.fold" in surface}
    shown = {"to_pixels", *(name[7:] for name in surface if name.startswith("Source.") and "__" not in name)}
    for name in folders:
        gone = {"label_rules", "pixel_rules", "channel_files", *(UNUSED_KEYS if name == "UnlabelledVolumes" else ())}
        assert set(surface[name]) - gone <= set(now[name])
    kept = {k: v for k, v in surface.items() if k.partition(".")[0] not in folders or k.partition(".")[2] in shown}
    assert set(released["all"]) <= set(kireji.__all__) and not kept.keys() - now.keys()
    assert {name: now[name][: len(arguments)] for name, arguments in kept.items()} == kept
