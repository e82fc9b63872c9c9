"""The examples of docs/own-code.md, and Kireji as an installed program."""

import json
import os
import shlex
import shutil
import sys

import pytest

from tests.helpers import ROOT, VIT, documented, in_process_of_its_own, ok, photo, refused, save

FILES, _ = documented("own-code.md")
pytestmark = pytest.mark.slow


def succeed(*arguments, **options):
    outcome = in_process_of_its_own(*arguments, **options)
    assert outcome.status == 0, outcome.err
    return outcome


@pytest.mark.parametrize("name", FILES)
def test_an_experiment_file_trains_and_its_workdir_outlives_it(name, tmp_path):
    (tmp_path / name).write_text(FILES[name])
    (tmp_path / "models.py").write_text("raise SystemExit('the models.py of a user')")
    small = ["--data.size=16", "--model.encoder.depth=1", "--model.stride=2"] * ("unetr_fake" in FILES[name])
    succeed(f"--experiment={name}", "--workdir=run", "--train.steps=20", *small, cwd=tmp_path)
    (tmp_path / name).unlink()
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    (tmp_path / "run/summary.json").unlink()
    assert "code has changed" not in succeed("--workdir=run", cwd=tmp_path).err
    assert json.loads((tmp_path / "run/summary.json").read_text()) == summary
    if small:
        succeed(
            "predict", "--workdir=run", f"--input={save(photo(0), tmp_path / 'a.jpg')}", "--output=out", cwd=tmp_path
        )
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


def test_a_module_that_hides_one_of_ours_is_named(tmp_path):
    (tmp_path / "models.py").touch()
    outcome = in_process_of_its_own(
        "-c", "import kireji", program=[sys.executable], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert f"{tmp_path}/models.py hides Kireji's own `models`" in outcome.err


@pytest.mark.hub
def test_an_installed_command_trains_beside_a_users_own_data_and_models(tmp_path):
    clone, site, project = tmp_path / "clone", tmp_path / "site", tmp_path / "project"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "runs", "tests", "__pycache__"))
    for step in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm all"):
        succeed(*shlex.split(step), program=["git"], cwd=clone)
    succeed("-m", "pip", "install", "--no-deps", f"--target={site}", f"git+file://{clone}", program=[sys.executable])
    for folder in ("data", "models"):
        (project / folder).mkdir(parents=True)
        (project / folder / "__init__.py").write_text("raise SystemExit('a package of the user')")
    outcome = succeed(*VIT, program=[site / "bin/kireji"], cwd=project, env=os.environ | {"PYTHONPATH": str(site)})
    assert "kireji predict" in outcome.err and list(project.glob("runs/vit_fake/*/summary.json"))
