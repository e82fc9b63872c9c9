"""The dashboard, alerts and artifacts, with the real client against the stand-in server."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import kireji
from kireji.comparison.runs import group, read_runs
from kireji.training.workdir import artifacts
from tests.helpers import UNETR, VIT, cli, ok, photo, record, refused, save
from tests.training.test_wandb_online import server  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.same_programs]
SHORT = ["--train.steps=4", "--train.eval_every=2", "--train.log_every=1"]


def panels(spec):
    sections = spec["section"]["panelBankConfig"]["sections"]
    return {section["name"]: [panel["config"] for panel in section["panels"]] for section in sections}


def test_a_view_groups_runs_as_compare_does_and_is_updated_in_place(server):  # noqa: F811
    for rate, seed in [(0.1, 0), (0.1, 1), (0.001, 0)]:
        flags = [f"--optimizer.learning_rate={rate}", f"--seed={seed}", "--wandb.group=study"]
        ok(*UNETR, *SHORT, *flags, f"--workdir=runs/unetr_fake,optimizer.learning_rate={rate},seed={seed}")
    runs = read_runs(["runs"])
    variants = [
        {server.runs[run.manifest.run_id].config["variant"] for run in row.runs} for row in group(runs, ["seed"])
    ]
    assert [len(names) for names in variants] == [1, 1] and variants[0] != variants[1]
    online = server.runs[next(run for run in runs if run.settings["seed"]).manifest.run_id]
    assert "learning_rate=0.1" in online.config["variant"] and online.facts["displayName"].endswith("seed=1")
    assert online.summary["test/mean_iou_low"] < online.summary["test/mean_iou"] < online.summary["test/mean_iou_high"]
    assert np.all(np.diff([row["minutes"] for row in online.history if "minutes" in row]) >= 0)

    address = ok("dashboard", "runs").out.strip()
    assert ok("dashboard", "./runs").out.strip() == address and "/team/kireji?nw=" in address
    (view,) = server.views.values()
    assert view["saves"] == 2
    spec = json.loads(view["spec"])
    (table,), sections = spec["section"]["runSets"], panels(spec)
    assert table["grouping"] == [{"section": "config", "name": "variant.value"}]
    assert all(run.manifest.run_id in json.dumps(table["filters"]) for run in runs)
    columns = table["runFeed"]["columnOrder"]
    assert columns[1:4] == ["config:optimizer.learning_rate.value", "config:seed.value", "summary:valid/mean_iou"]
    assert [(line["xAxis"], line["metrics"]) for line in sections["Score"][:2]] == [
        (x, ["valid/mean_iou"]) for x in ("step", "minutes")
    ]
    axes = [(column["accessor"], column.get("log")) for column in sections["Sweep"][0]["columns"]]
    assert axes == [("config:optimizer.learning_rate.value", True), ("summary:valid/mean_iou", None)]
    assert {"Losses", "Scores by class", "Speed", "Pictures"} <= sections.keys()
    # Nothing in the view is empty.
    logged = {key for row in online.history for key in row}
    drawn = {
        key for held in sections.values() for p in held for key in (*p.get("metrics", ()), *p.get("mediaKeys", ()))
    }
    assert drawn <= logged and {name[8:] for name in columns if name.startswith("summary:")} <= online.summary.keys()


@pytest.mark.parametrize("way", ["flag", "no login", "offline"])
def test_the_specification_is_written_and_nothing_is_sent(way, classifier, server, monkeypatch):  # noqa: F811
    if way == "no login":
        monkeypatch.delenv("WANDB_API_KEY")
    if way == "offline":
        monkeypatch.setenv("WANDB_MODE", "offline")
    ok("dashboard", classifier, *["--output=dashboard.json"] * (way == "flag"))
    written = json.loads(Path("dashboard.json").read_text())
    assert server.requests == [] and panels(written["spec"])["Score"][0]["metrics"] == ["valid/accuracy"]


def test_a_divergence_raises_an_alert_that_names_no_example(server):  # noqa: F811
    assert cli(*VIT, "--workdir=run", "--optimizer.learning_rate=3e38").status == 3
    (alert,) = server.alerts
    assert alert["severity"] == "ERROR" and "not finite at step" in alert["text"] and "fake/train" not in alert["text"]


def test_weights_travel_as_an_artifact_with_their_lineage_and_without_names(server, tmp_path):  # noqa: F811
    artifacts._found.cache_clear()
    for number in range(40):
        save(
            photo(number), tmp_path / f"clinic/{['sick', 'well'][number % 2]}/smith{chr(97 + number // 2)}{number}.png"
        )
    for number in range(40, 60):
        save(photo(number), tmp_path / f"clinic_probe/{number % 2}/{number}.png")
    flags = [*VIT[1:], *SHORT, "--experiment=vit_folder", "--train.batch_size=8", f"--data.dir={tmp_path}/clinic"]
    flags += ["--data.group_pattern=smith."]
    first = "vit_folder,train.eval_probe=%2Fclinic"
    name = "wandb-artifact://team/kireji/vit_folder"
    messages = ok(
        *flags,
        f"--train.eval_probe={tmp_path}/clinic_probe",
        "--model.pretrained=none",
        "--wandb.artifact",
        f"--workdir={first}",
    ).err
    assert f"{name}:v0" in messages, messages
    assert set(server.artifacts[0].files) == {"config.json", "weights.safetensors", "examples.npz"}
    assert re.findall(rb".{,60}(?:smith|clinic|%s).{,30}" % re.escape(bytes(tmp_path)), b"".join(server.received)) == []

    file = next(tmp_path.glob("clinic/sick/*.png"))
    np.testing.assert_array_equal(kireji.load(name).predict(file), kireji.load(first).predict(file))
    assert f"from {name}:v0" in ok("predict", f"--workdir={name}:latest", f"--input={file}", "--output=out").err
    teacher = ["--objective.kind=distillation", f"--objective.teacher={name}"]
    ok(*flags, f"--model.pretrained={name}", *teacher, "--workdir=second")
    second = read_runs(["second"])[0]
    assert [second.settings["model.pretrained"]] == second.settings["objective.teacher"] == [f"{name}:v0"]
    assert server.uses == {(second.manifest.run_id, server.artifacts[0].id)} and len(record(Path("second"))) == 4
    assert "does not give" in refused("predict", f"--workdir={name}_other", f"--input={file}", "--output=out")
