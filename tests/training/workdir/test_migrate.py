"""Stored runs under a later release: old formats, changed defaults and moved modules."""

import json
import shutil
from dataclasses import dataclass, replace

import pytest

import kireji
from kireji.common.config import role_of, setting, to_dict
from kireji.experiments import REGISTRY
from kireji.training.workdir import migrate, own_code, resume
from kireji.training.workdir.layout import Workdir
from kireji.training.workdir.manifest import Manifest, describe
from tests.helpers import ROOT, UNETR, ok, refused

OLD_RUN = ROOT / "tests/fixtures/format_1_runs/masks/run"


def manifest_of(experiment, stored=None):
    return describe(experiment, experiment, stored)


def change_recipe(monkeypatch, keys):
    changed = kireji.override(REGISTRY["unetr_fake"](), keys)
    monkeypatch.setitem(REGISTRY, "unetr_fake", lambda: changed)


@pytest.mark.same_programs
def test_a_run_keeps_its_settings_when_its_recipe_changes(segmenter, tmp_path, monkeypatch):
    run = shutil.copytree(segmenter, tmp_path / "run")
    change_recipe(monkeypatch, {"optimizer.learning_rate": 0.5, "task.losses.focal.weight": 2})
    for _ in range(2):  # The second resume reads the config that the first wrote.
        (run / "summary.json").unlink()
        assert "optimizer.learning_rate: 0.01, not 0.5" in ok(*UNETR, f"--workdir={run}").err
        assert Manifest.read(Workdir(run)).changes == []
    assert (run / "summary.json").read_text() == (segmenter / "summary.json").read_text()
    assert "learning_rate: 0.01 → 0.5" in refused(*UNETR, f"--workdir={run}", "--optimizer.learning_rate=0.5")
    assert "differ" in refused(*UNETR, f"--workdir={run}", "--experiment=unetr_pets")


@pytest.mark.parametrize("keys", [{"seed": 1}, {"task.losses.focal.weight": 1}, {"model.kind": "stem_unetr"}])
def test_a_key_that_the_user_sets_or_stops_setting_is_a_change(keys):
    plain, changed = kireji.get("unetr_fake"), kireji.override(kireji.get("unetr_fake"), keys)
    for then, now in ((plain, changed), (changed, plain)):
        assert resume.with_stored_defaults(manifest_of(then), now) == now


def test_migrated_data_keys_reach_plans_changes_and_checkpoints(monkeypatch):
    stored = json.loads((OLD_RUN / "config.json").read_text())
    stored["experiment"]["plan"] = {"chosen": ["data.size", "data.gone", "seed"]}
    stored["changes"] = [{"step": 1, "key": "data.tiles", "before": True, "after": False}]
    monkeypatch.setattr(
        migrate, "migrate_data", lambda data: {key.replace("tiles", "patches"): data[key] for key in data}
    )
    migrated = migrate.migrate(stored)
    assert migrated["experiment"]["plan"]["chosen"] == ["data.size", "seed"]
    assert migrated["changes"] == [{"step": 1, "key": "data.patches", "before": True, "after": False}]
    assert migrate.migrate_settings({"data.tiles": True, "seed": 1}, 1) == {"data.patches": True, "seed": 1}
    assert migrate.migrate_settings({"data.tiles": True}, 2) == {"data.tiles": True}


def test_scores_stay_comparable_until_a_setting_that_affects_them_changes():
    stored = replace(manifest_of(experiment := kireji.get("unetr_fake")), scoring_id="from an earlier release")
    for key, same in {"optimizer.learning_rate": True, "train.log_every": True, "model.features": False}.items():
        assert (manifest_of(kireji.override(experiment, {key: 3}), stored).conditions() == stored.scoring_id) == same


OLD_IMPORTS = """
import common.errors, data.carve, experiments
from data import pets
from data.formats import images
from data.sources.fake import FakeMasks
from models.layers.linear import *
from training.step import Given
from training.tasks import classes

found = [common.errors.UserError, data.carve.carve, experiments.get, pets.Pets, images.read_image, FakeMasks, dense]
found += [Given, classes.Dice]
"""


def test_stored_code_of_format_1_finds_each_name_where_it_lives_today(tmp_path, monkeypatch):
    monkeypatch.setenv("KIREJI_RUN_CODE", "true")
    workdir = Workdir(tmp_path)
    names = ["UserError", "carve", "get", "Pets", "read_image", "FakeMasks", "dense", "StepInputs", "Dice"]
    workdir.code.write_text(f"{OLD_IMPORTS}\nassert [each.__name__ for each in found] == {names}")
    own_code.run_stored(workdir, tmp_path, old_imports=True)
    workdir.code.write_text("from data.pets import Unicorns")
    with pytest.raises(kireji.UserError, match="no longer has data.pets.Unicorns"):
        own_code.run_stored(workdir, tmp_path, old_imports=True)


@dataclass(frozen=True)
class Staged(kireji.FakeMasks):
    dir: str | None = "/data"
    scratch: str | None = setting("/scratch/me", role="path")
    threads: int = setting(2, role="local")
    noise: float = 0.0


def test_a_users_part_gives_its_keys_roles_which_hold_without_its_code(tmp_path, monkeypatch):
    experiment = replace(kireji.get("unetr_fake"), data=Staged())
    stored = manifest_of(experiment)
    assert resume.reconcile(stored, kireji.override(experiment, {"data.threads": 4}), False)[1] == set()
    assert resume.reconcile(stored, kireji.override(experiment, {"data.noise": 1}), True)[1] == {"data.noise"}
    assert stored.for_export().experiment["data"] == to_dict(Staged(dir=None, scratch=None))
    assert "data.threads" not in stored.shared_by_hosts() and "train.log_every" in stored.shared_by_hosts()
    assert role_of(kireji.Experiment, "task.losses.dice.weight", {}) == "scores"
    stored.write(Workdir(tmp_path))
    monkeypatch.delitem(kireji.Source.family, "staged")
    read = Manifest.read(Workdir(tmp_path))
    assert read.is_harmless("data.threads") and not read.is_harmless("data.noise") and not read.was_edited
