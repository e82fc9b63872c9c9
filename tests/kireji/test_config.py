import json
import sys
from dataclasses import dataclass, replace

import pytest

import kireji
from kireji import flags
from kireji.common.config import from_dict, to_dict
from kireji.experiments import REGISTRY
from tests.helpers import ROOT, in_process_of_its_own, ok, refused


@pytest.mark.parametrize("name", REGISTRY)
def test_every_experiment_survives_json(name):
    experiment = kireji.get(name)
    assert from_dict(kireji.Experiment, json.loads(json.dumps(to_dict(experiment)))) == experiment
    assert experiment.train.accumulate == 1


@pytest.mark.parametrize(
    ("arguments", "read", "value"),
    [
        (["--optimizer.learning_rate=1e-4"], lambda e: e.optimizer.learning_rate, 1e-4),
        (["--optimizer.learning-rate", "1e-4"], lambda e: e.optimizer.learning_rate, 1e-4),
        (["--train.steps=1e3"], lambda e: e.train.steps, 1000),
        (["--train.steps=None"], lambda e: e.train.steps, None),
        (["--train.epochs=3"], lambda e: (e.train.steps, e.train.total_steps(32)), (None, 6)),
        (["--train.epochs=3", "--train.steps=5"], lambda e: e.train.total_steps(32), 5),
        (["--data.fake=True"], lambda e: e.data.fake, True),
        (["--data.fake", "--seed=1"], lambda e: e.data.fake, True),
        (["--model.batch_norm.sync=false"], lambda e: e.model.batch_norm.sync, False),
        (["--data.size=[64, 32]"], lambda e: e.data.size, (64, 32)),
        (["--data.mean", "-1,0.5,2"], lambda e: e.data.mean, (-1, 0.5, 2)),
        (["--wandb.tags=['a', 'b']"], lambda e: e.wandb.tags, ("a", "b")),
        (
            ["--task.losses.dice.weight=2"],
            lambda e: [(t.kind, t.weight) for t in e.task.losses][1:],
            [("jaccard", 1), ("dice", 2)],
        ),
        (["--data.kind=pets"], lambda e: (e.data.kind, e.data.size), ("pets", (32, 32))),
    ],
)
def test_flag_spellings(arguments, read, value):
    assert read(flags.apply(kireji.get("unetr_fake"), flags.split(arguments)[1])) == value


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--experiment=unetr_pet"], "Did you mean unetr_pets?"),
        (["evalute"], "Did you mean evaluate?"),
        (["--experimnt=unetr_pets"], "Did you mean experiment?"),
        (["--experiment=unetr_pets", "--train.step=3"], "Did you mean train.steps?"),
        (["--experiment=unetr_pets", "--learning_rate=3"], "optimizer.learning_rate"),
        (["--experiment=unetr_pets", "--trian.steps=3"], "train.steps"),
        (["--experiment=unetr_pets", "--seed.x=3"], "Unknown key --seed.x"),
        (["--experiment=unetr_pets", "--train.steps=2.5"], "must be a whole number"),
        (["--experiment=unetr_pets", "--train.steps"], "needs a value"),
        (["--experiment=unetr_pets", "--train.batch_size=0"], "at least 1"),
        (["--experiment=unetr_pets", "--optimizer.learning_rate=nan"], "must be a number"),
        (["--experiment=unetr_pets", "--model.norm=layer"], "batch, group, instance"),
        (["--experiment=unetr_pets", "--model.encoder=3"], "group of keys"),
        (["--experiment=unetr_pets", "--task.losses.dise.weight=1"], "Did you mean dice?"),
        (["--experiment=unetr_pets", "--train.best_metric=iou"], "mean_iou"),
        (["--experiment=unetr_pets", "--data.size=250"], "--data.size=256,256"),
        (["--experiment=unetr_pets", "--model.encoder.patch=14", "--data.size=224"], "times 2, 4, 8"),
        (["--experiment=unetr_pets", "--train.batch_size=6", "--devices=4"], "--train.batch_size=8"),
        (["--experiment=unetr_fake", "--model.encoder.heads=5"], "must divide the width"),
        (["--experiment=vit_fake", "--data.kind=fake_masks"], "needs the target 'label'"),
        (["--experiment=unetr_fake", "--coordinator=localhost:1"], "together"),
        (["--workdir=nowhere"], "--experiment=NAME"),
        (["predict", "--workdir=x"], "needs --input"),
    ],
)
def test_wrong_input_is_refused_before_any_download_and_leaves_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in refused(*arguments)
    assert not list(tmp_path.iterdir())


def test_help_comes_from_the_types():
    text = " ".join(ok("--experiment=unetr_fake", "--help").out.replace("│", " ").split())
    for expected in (
        "--optimizer.learning_rate FLOAT",
        "Wins over epochs",
        "--model.norm batch|group|instance",
        "--workdir",
    ):
        assert expected in text


@pytest.mark.parametrize(
    "verb", ["train", "list", "show", "prepare", "evaluate", "predict", "export", "compare", "sweep", "convert"]
)
def test_every_command_has_help(verb):
    assert verb in ok("--help").out
    assert "usage" in ok(verb, "--help").out


def test_list_and_show():
    assert [line.split()[0] for line in ok("list").out.splitlines()] == list(REGISTRY)
    shown = ok("show", "--experiment=unetr_fake", "--seed=3").out
    assert "seed = 3" in shown and "model.encoder.mlp = 128" in shown and "44,011" in shown


def test_light_commands_load_no_heavy_library_and_no_backend():
    script = """if True:
        import sys, kireji.cli as cli
        assert [cli.run(a) for a in (["list"], ["--help"], ["--experiment=unetr_pets", "--trian.steps=1"])] == [0, 0, 2]
        from jax._src import xla_bridge
        assert not xla_bridge.backends_are_initialized()
        assert not {"tensorflow", "tensorflow_datasets", "orbax.checkpoint", "wandb", "grain"} & sys.modules.keys()
    """
    outcome = in_process_of_its_own("-c", script, program=[sys.executable], cwd=ROOT)
    assert outcome.status == 0, outcome.err


def test_own_parts_are_checked():
    class Undecorated(kireji.Loss):
        power: float = 2.0

    with pytest.raises(kireji.UserError, match="@dataclass"):
        to_dict(Undecorated())
    with pytest.raises(kireji.UserError, match="built in"):

        @dataclass(frozen=True)
        class Dice(kireji.Loss):
            pass

    with pytest.raises(kireji.UserError, match="train.steps must be at least 1"):
        kireji.train(replace(kireji.get("vit_fake"), train=kireji.Train(steps=0)))
