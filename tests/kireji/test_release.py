"""What the first release wrote and did. Its fixtures must never be written again."""

import json
import shutil

import numpy as np
import pytest

import kireji
from kireji.common.config import flatten, from_dict, to_dict
from kireji.data.augment.encoding import network_inputs
from kireji.experiments import REGISTRY
from kireji.training.workdir.migrate import migrate_data
from tests.helpers import AS_RELEASED, EXACT, ROOT, TINY, UNETR, as_released, ok, public_surface, record, refused

FIXTURES = ROOT / "tests/fixtures"
RELEASED = json.loads((FIXTURES / "format_1_experiments.json").read_text())
"""Each experiment's recipe, and the first two steps of its shrunken form."""
UPGRADE = {
    "import data.fake\n": "",
    "data.fake.FakeMasks": "kireji.FakeMasks",
    "from data import": "from kireji.data.formats import",
    "from data.pets": "from kireji",
    "from models.norms": "from kireji",
    "from training.tasks.classes": "from kireji",
}


def assert_holds(found, expected):
    """Later releases may log more. Scores that count pixels can differ by a tie."""
    for key, value in expected.items():
        counted = not key.startswith("train/") and not key.endswith("loss")
        close = pytest.approx(value, rel=2e-4, abs=0.02 if counted else 0) if isinstance(value, float) else value
        assert found[key] == close, key


@pytest.mark.slow
@pytest.mark.parametrize("by_command", [False, True])
@pytest.mark.parametrize("name", ["own_code", "masks", "labels", "volumes"])
def test_an_unfinished_run_goes_on_with_the_losses_of_the_release(name, by_command, tmp_path):
    case = shutil.copytree(FIXTURES / "format_1_runs" / name, tmp_path / name)
    expected = json.loads((case / "expected.json").read_text())
    flags = [flag.format(case=case) for flag in expected["flags"] if by_command or flag.startswith("--data.dir")]
    upgraded = name == "own_code" and by_command
    if upgraded:
        assert "begin with `kireji.`" in refused(*flags, f"--workdir={case}/run")
        text = (case / "mine.py").read_text()
        for old, new in UPGRADE.items():
            text = text.replace(old, new)
        (case / "mine.py").write_text(text)
    if name == "labels":  # That release guessed the encoding of its table, which now has to be named.
        assert "--data.encoding=cp1252" in refused(*flags, f"--workdir={case}/run", "--devices=1")
        flags.append("--data.encoding=cp1252")
    if name == "own_code" and not by_command:
        flags.append("--run_code=true")
    assert "Resuming from step 3" in ok(*flags, f"--workdir={case}/run", "--devices=1").err
    for row, released in zip(record(case / "run"), expected["rows"], strict=True):
        assert_holds(row, released)
    assert_holds(json.loads((case / "run/summary.json").read_text()), expected["summary"])
    config = json.loads((case / "run/config.json").read_text())
    assert config["format_version"] == 2 and [change["key"] for change in config["changes"]] == ["own code"] * upgraded
    assert kireji.load(case / "run").experiment.data.kind == config["experiment"]["data"]["kind"]


def test_a_released_run_of_an_own_source_keeps_its_rule_for_normalising():
    class Bytes(kireji.Source):
        pixels = False

    def scaled(source):
        stored = {"kind": source.kind, "mean": [0], "std": [1]}
        earlier = from_dict(kireji.Source, migrate_data(stored))
        return [
            network_inputs(np.full(1, 255, dtype), data).item()
            for data in (earlier, source(mean=(0,), std=(1,)))
            for dtype in (np.uint8, np.int32)
        ]

    assert scaled(Bytes) == [1, 255, 255, 255] and scaled(kireji.Pets) == [1, 1, 1, 1]


def test_every_public_name_keeps_its_members_and_their_arguments():
    released, now = json.loads((FIXTURES / "format_1_api.json").read_text()), public_surface()
    assert not released.keys() - now.keys()
    assert {name: now[name][: len(arguments)] for name, arguments in released.items()} == released


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_experiment_keeps_its_recipe(name):
    experiment = kireji.override(kireji.get(name), AS_RELEASED.get(name, {}))
    assert flatten(RELEASED[name]["recipe"]).items() <= flatten(to_dict(experiment)).items()


@pytest.mark.slow
@pytest.mark.parametrize("name", REGISTRY)
def test_every_experiment_trains_on_fake_data_and_keeps_its_random_streams(name, tmp_path):
    shrunk = {
        "resnet": ["--model.blocks=1,1,1,1"],
        "vit": [*TINY, "--model.encoder.patch=8"],
        "mae": [*TINY, "--model.encoder.patch=4", "--model.decoder_width=8", "--model.decoder_depth=1"],
        "unetr": [*TINY, "--model.encoder.patch=4", "--model.stride=2", "--model.features=2"],
        "stem_unetr": [*TINY, "--model.features=2", "--model.stride=4", "--train.mirror=false"],
    }[kireji.get(name).model.kind]
    data = ["--data.fake=true", "--data.size=16", "--train.batch_size=2", "--train.eval_batch_size=32"]
    length = ["--train.steps=2", "--train.eval_every=2", "--train.log_every=1"]
    hardware = [EXACT, "--devices=1", f"--workdir={tmp_path}"]
    ok(f"--experiment={name}", "--model.pretrained=none", *as_released(name), *shrunk, *data, *length, *hardware)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert 0 < summary["test/examples"] <= 64 and np.isfinite(summary[kireji.get(name).best_metric])
    # Batch norm over two single pixels magnifies rounding, so only ResNet's first step repeats across CPUs.
    steps = RELEASED.get(name, {}).get("steps", [])[: 1 if name == "resnet_mlperf" else 2]
    for row, released in zip(record(tmp_path), steps, strict=False):
        assert_holds(row, released)


@pytest.mark.slow
def test_a_format_1_workdir_opens_evaluates_and_resumes(tmp_path):
    """The fixture was stopped at step 4 of 8. It must never be written again."""
    run = shutil.copytree(FIXTURES / "format_1", tmp_path / "run")
    stored = next(row for row in record(run) if "valid/loss" in row)
    scores = json.loads(ok("evaluate", f"--workdir={run}", "--split=valid", "--devices=1").out)
    assert scores["valid/loss"] == pytest.approx(stored["valid/loss"], rel=1e-4)
    assert "Resuming from step 4" in ok(f"--workdir={run}", "--devices=1").err
    expected = json.loads((FIXTURES / "format_1_summary.json").read_text())
    assert json.loads((run / "summary.json").read_text())["test/loss"] == pytest.approx(expected["test/loss"], rel=1e-3)
    assert kireji.load(FIXTURES / "format_1_export")(np.zeros((1, 8, 8, 3), np.uint8)).shape == (1, 8, 8, 3)


def test_a_newer_format_is_refused(segmenter, tmp_path):
    config = json.loads((segmenter / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 3}))
    assert "Upgrade Kireji" in refused(*UNETR, f"--workdir={tmp_path}")
