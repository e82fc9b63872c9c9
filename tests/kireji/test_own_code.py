"""The examples of docs/own-code.md, and Kireji as an installed program."""

import contextlib
import importlib
import json
import multiprocessing
import os
import shlex
import shutil
import sys

import numpy as np
import pytest

import kireji
from tests.helpers import EXACT, ROOT, VIT, contents, documented, in_process_of_its_own, ok, photo, refused, save

FILES, _ = documented("own-code.md")
pytestmark = pytest.mark.slow


def succeed(*arguments, **options):
    outcome = in_process_of_its_own(*arguments, **options)
    assert outcome.status == 0, outcome.err
    return outcome


@pytest.mark.parametrize("name", FILES)
def test_an_experiment_file_trains_and_its_workdir_outlives_it(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(FILES[name])
    (tmp_path / "models.py").write_text("raise SystemExit('the models.py of a user')")
    small = ["--data.size=16", "--model.encoder.depth=1", "--model.stride=2"] * ("unetr_fake" in FILES[name])
    ok(f"--experiment={name}", "--workdir=run", "--train.steps=20", "--devices=1", *small)
    (tmp_path / name).unlink()
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    (tmp_path / "run/summary.json").unlink()
    assert "code has changed" not in succeed("--workdir=run", "--devices=1", cwd=tmp_path).err
    assert json.loads((tmp_path / "run/summary.json").read_text()) == summary
    if small:
        ok("predict", "--workdir=run", f"--input={save(photo(0), tmp_path / 'a.jpg')}", "--output=out")
        assert (tmp_path / "out/a.png").exists()


BRIGHTEST = """
import dataclasses, kireji

@dataclasses.dataclass(frozen=True)
class Brightest(kireji.Loss):
    def __call__(self, outputs, batch):
        return batch["inputs"].max(AXES)

def experiment():
    return dataclasses.replace(kireji.get("vit_fake"), task=kireji.Classification(losses=(Brightest(),)))
"""


def test_a_loss_from_its_first_mistake_to_an_edit_after_the_run(tmp_path):
    file, command = tmp_path / "mine.py", [*VIT, f"--experiment={tmp_path}/mine.py", f"--workdir={tmp_path}/run"]
    file.write_text(BRIGHTEST.replace("AXES", ""))
    assert "one value an example" in refused(*command)
    file.write_text(BRIGHTEST.replace("AXES", "(1, 2, 3)"))
    ok(*command, "--train.steps=2")  # The failed run trained no step, so it binds no setting.
    assert 0.5 < json.loads((tmp_path / "run/summary.json").read_text())["valid/loss"] <= 1  # Normalised, not 0 to 255.
    assert "old code" not in ok(*command, "--train.steps=2").err
    file.write_text(BRIGHTEST.replace("AXES", "(3, 2, 1)"))
    assert "old code" in ok(*command, "--train.steps=2").err


NET = """
import dataclasses, haiku, kireji
from . import sizes

@dataclasses.dataclass(frozen=True)
class Net(kireji.Model):
    def __call__(self, x, outputs, mode):
        from data.shapes import flat

        return haiku.Linear(outputs)(flat(x)) * 0 + sizes.BIAS
"""
WITH_NEIGHBOURS = """
import dataclasses, kireji
import models.net

def experiment():
    return dataclasses.replace(kireji.get("vit_fake"), model=models.net.Net())
"""


def write_project(folder, bias):
    files = {
        "mine.py": WITH_NEIGHBOURS,
        "models/net.py": NET,
        "models/sizes.py": f"BIAS = {bias}",
        "models/unused.py": "",
    }
    for name, text in (files | {"data/shapes.py": "def flat(x):\n    return x.reshape(len(x), -1)"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return [f"--experiment={folder}/mine.py", "--train.steps=1", "--data.size=8", "--devices=1", EXACT]


def test_runs_keep_the_local_files_that_they_import_and_open_side_by_side(tmp_path):
    project, runs = tmp_path / "project", [tmp_path / "1", tmp_path / "2"]
    ok(*write_project(project, 1), f"--workdir={runs[0]}")
    assert "old code" in ok(*write_project(project, 2), f"--workdir={runs[0]}").err
    ok(*write_project(project, 2), f"--workdir={runs[1]}")
    shutil.rmtree(project)
    assert sorted(map(str, contents(runs[0] / "imported"))) == ["data/shapes.py", "models/net.py", "models/sizes.py"]
    models = [kireji.load(run) for run in runs]
    assert [model(np.zeros((1, 8, 8, 3), np.uint8)).max() for model in models] == [1, 2]
    (runs[0] / "summary.json").unlink()
    assert "code has changed" not in ok(f"--workdir={runs[0]}", "--devices=1").err


IN_WORKERS = """
import dataclasses, kireji
import data.squares

class Squares(kireji.Indexed):
    def open(self):
        return {"train": data.squares.Items()}

def experiment():
    return dataclasses.replace(kireji.get("vit_fake"), data=Squares(size=(8, 8), workers=1))
"""
SQUARES = """
import numpy as np

class Items:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return np.full((8, 8, 3), 100 + index % 2, np.uint8), index % 2
"""


def test_a_data_worker_runs_a_neighbour_that_has_since_been_deleted(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/squares.py").write_text(SQUARES)
    (tmp_path / "mine.py").write_text(IN_WORKERS)
    experiment = kireji.get(tmp_path / "mine.py")
    shutil.rmtree(tmp_path / "data")
    with contextlib.closing(kireji.dataset(experiment).train()) as batches:
        batch = next(batches)
        assert multiprocessing.active_children()
    assert (batch["inputs"][:, 0, 0, 0] == 100 + batch["targets"]).all()


@pytest.mark.parametrize("name", ["data", "models", "experiments"])
def test_a_linked_package_refuses_its_bare_name(name):
    with pytest.raises(ModuleNotFoundError, match=f"kireji.{name}"):
        importlib.import_module(name)


@pytest.mark.hub
@pytest.mark.parametrize("way", ["git", "sdist", "editable"])
def test_an_install_holds_only_kireji_and_trains_beside_a_users_own_data_and_models(way, tmp_path):
    clone, site, project = tmp_path / "clone", tmp_path / "site", tmp_path / "project"
    shutil.copytree(
        ROOT,
        clone,
        symlinks=True,
        ignore=shutil.ignore_patterns(".*cache", ".git", ".venv", "runs", "tests", "__pycache__"),
    )
    python = {"program": [sys.executable], "cwd": clone}
    if way == "git":  # pip builds a wheel from it.
        for step in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm all"):
            succeed(*shlex.split(step), program=["git"], cwd=clone)
    if way == "sdist":
        succeed("-m", "pip", "install", f"--target={tmp_path}/tools", "hatchling", **python)
        succeed(
            "-m", "hatchling", "build", "-t", "sdist", env=os.environ | {"PYTHONPATH": f"{tmp_path}/tools"}, **python
        )
    what = {"git": [f"git+file://{clone}"], "sdist": clone.glob("dist/*.tar.gz"), "editable": ["-e", clone]}[way]
    succeed("-m", "pip", "install", "--no-deps", f"--target={site}", *what, **python)
    (site / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(site)!r})")  # It reads .pth files.
    installed = {"cwd": project, "env": os.environ | {"PYTHONPATH": str(site)}}
    flags = write_project(project, 1)
    look = "import importlib.util as u; print(*(u.find_spec(n) for n in ('data', 'models', 'experiments', 'tests')))"
    assert succeed("-P", "-c", look, program=[sys.executable], **installed).out.split() == ["None"] * 4
    assert way == "editable" or (site / "kireji/py.typed").exists()
    outcome = succeed(*flags, program=[site / "bin/kireji"], **installed)
    assert "kireji predict" in outcome.err and list(project.glob("runs/mine/*/summary.json"))
