"""The examples of docs/methods.md and docs/own-code.md, and the seams that they show."""

import json
import re
import shutil
from dataclasses import dataclass, replace

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image

import kireji
from kireji.training.idle import warn_of_idle_keys
from kireji.training.resolve import set_up
from tests.helpers import (
    EXACT,
    TINY,
    UNETR,
    VIT,
    assert_resumes_exactly,
    documented,
    ok,
    record,
    refused,
    tiny,
    write_hub_folder,
)
from tests.training.test_step import states

pytestmark = pytest.mark.slow
FILES, _ = documented("methods.md")
_, NOTEBOOK = documented("own-code.md")
SHORT = ["--data.size=16", "--train.steps=8", "--train.log_every=2", "--train.eval_every=4", "--devices=1", EXACT]


def command(name, folder, *flags):
    (folder / name).write_text(FILES[name])
    return [f"--experiment={folder / name}", f"--workdir={folder}/run", *SHORT, *flags]


def test_an_optimizer_and_a_schedule(tmp_path):
    assert "Warning" not in ok(*command("my_optimizer.py", tmp_path, *TINY, "--optimizer.beta3=0.95")).err
    rates = [row["train/learning_rate"] for row in record(tmp_path / "run")]
    assert rates[0] < rates[1] and rates[-1] < rates[2] < rates[1] <= 0.01
    assert kireji.load(tmp_path / "run").experiment.optimizer.beta3 == 0.95
    assert_resumes_exactly(tmp_path / "run")


def test_an_augmentation_moves_the_mask_too(tmp_path):
    ok(*command("my_augmentation.py", tmp_path, *TINY, "--model.stride=2", "--augment.pixels=3"))
    experiment = kireji.load(tmp_path / "run").experiment
    masks = np.random.default_rng(0).integers(0, 3, (2, 4, 4), np.uint8).repeat(8, 1).repeat(8, 2)
    batch = {"inputs": 255 * np.eye(3, dtype=np.uint8)[masks], "targets": masks}
    augment = replace(experiment.augment, flip=())
    moved = jax.jit(lambda: augment(jax.random.key(0), batch, jnp.arange(2), experiment.data, None))()
    inside, labels = moved["targets"].sum(-1) == 1, moved["targets"].argmax(-1)
    assert (moved["inputs"].argmax(-1) == labels)[inside].mean() > 0.99 and (labels == masks)[inside].mean() < 0.8


def test_an_encoder_and_a_decoder(tmp_path):
    ok(*command("my_network.py", tmp_path, "--model.encoder.channels=4,6"))
    model = kireji.load(tmp_path / "run")
    assert {"encoder/block_1", "decoder/lateral_1", "decoder/fuse/conv_1"} <= model.weights.params.keys()
    assert model.features(np.zeros((1, 16, 16, 3), np.uint8)).shape == (1, 6)
    shown = ok("show", f"--experiment={tmp_path}/my_network.py", "--model.decoder.kind=skips")
    assert "decoder/level_1" in shown.out and "model.encoder.heads" not in shown.err
    assert "encoder.heads has no effect" in ok("show", f"--experiment={tmp_path}/my_network.py", TINY[2]).err


def test_lora_trains_only_its_adapters_resumes_and_exports_merged(tmp_path):
    write_hub_folder(tmp_path / "hub", "dinov2")
    ok(*command("my_lora.py", tmp_path, f"--model.pretrained={tmp_path}/hub", "--model.encoder.rank=2"))
    assert_resumes_exactly(tmp_path / "run")
    model, first = (
        kireji.load(tmp_path / "run", "latest"),
        set_up(kireji.load(tmp_path / "run").experiment).first_weights(),
    )
    moved = {key for key, value in model.weights.flat().items() if not np.array_equal(value, first.flat()[key])}
    assert {key.split("/")[-2] for key in moved} == {"lora", "head"} and len(moved) == 2 * 2 * 2 + 2

    ok("export", f"--workdir={tmp_path}/run", "--checkpoint=latest", f"--output={tmp_path}/export")
    merged = kireji.load(tmp_path / "export", run_code=False)
    assert type(merged.experiment.model.encoder) is kireji.Encoder and not any(
        "lora" in m for m in merged.weights.params
    )
    layer = "encoder/block_0/qkv"
    assert np.abs(merged.weights.params[layer]["w"] - first.params[layer]["w"]).max() > 1e-6
    x = np.random.default_rng(0).integers(256, size=(2, 16, 16, 3), dtype=np.uint8)
    np.testing.assert_allclose(merged(x), model(x), atol=1e-5)


def test_pretrained_weights_and_several_outputs(tmp_path):
    write_hub_folder(hub := tmp_path / "hub", "dinov2")
    flags = command("my_probe.py", tmp_path, f"--model.pretrained={hub}", "--model.encoder.patch=4")
    assert "unused" not in ok(*flags, "--model.noise=1").err
    run, x = tmp_path / "run", np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3))
    model = kireji.load(run)
    np.testing.assert_allclose(model.features(x), kireji.load(hub).features(x), atol=1e-5)

    last = record(run)[-1]
    assert last["train/focus"] == pytest.approx(last["train/entropy"]) and 0 < last["valid/entropy"] < np.log(16)
    assert last["train/loss"] == pytest.approx(last["train/cross_entropy"] + 0.01 * last["train/focus"])
    elsewhere = ["--split=valid", "--checkpoint=8", "--devices=4", "--train.eval_batch_size=12"]
    scores = json.loads(ok("evaluate", f"--workdir={run}", *elsewhere).out)
    assert scores["valid/entropy"] == pytest.approx(last["valid/entropy"], rel=1e-5)
    twins = model.outputs(x[[0, 0]])["attention"]
    assert not np.allclose(twins[0], twins[1], atol=1e-3)
    hottest = np.asarray(Image.open(run / "images/best_test.png"))[:192, 192:384]
    assert hottest.min(-1).max() >= 178 and hottest.max(-1).min() < 77


def test_an_objective_with_a_frozen_network(classifier, tmp_path):
    teacher = shutil.copytree(classifier, tmp_path / "teacher")
    other_range = ["--data.mean=0.2", "--data.std=0.3", "--augment.flip=", "--train.log_every=1"]
    flags = command("my_objective.py", tmp_path, *TINY, *other_range)
    assert "needs a workdir" in refused(*flags)
    ok(*flags, f"--objective.teacher={teacher}")
    run = tmp_path / "run"
    pixels = next(kireji.dataset(kireji.load(run).experiment).train())["inputs"]
    wanted = np.asarray(jax.nn.softmax(kireji.load(teacher)(pixels) / 2))
    gap_to_uniform = (wanted * np.log(4 * wanted)).sum(-1).mean()  # The student's head starts at zero.
    assert record(run)[0]["train/gap"] == pytest.approx(gap_to_uniform, rel=1e-4)
    assert_resumes_exactly(run)

    (run / "summary.json").unlink()
    shutil.rmtree(teacher / f"checkpoints/{json.loads((teacher / 'summary.json').read_text())['best_step']}")
    assert "frozen networks differ" in refused(f"--workdir={run}", "--devices=1")
    shutil.rmtree(teacher)
    ok("evaluate", f"--workdir={run}", "--devices=1")


@dataclass(frozen=True)
class Consistent(kireji.Objective):
    def views(self, view, augment):
        return view(augment) | {"same": view(augment)["inputs"], "other": view(augment, draw=1)["inputs"]}

    def __call__(self, batch, keys, networks):
        both = networks.trained(jnp.concatenate([batch["inputs"], batch["other"]]))["main"]
        terms = networks.task_loss(networks.trained(batch["inputs"]), batch)
        gap = jnp.square(jnp.split(both, 2)[1] - networks.ema(batch["inputs"])["main"]).sum(-1)
        gap += 0.01 * jnp.square(networks.trained.features(batch["other"]).pooled).mean(-1)
        apart = {name: abs(batch[name] - batch["inputs"]).mean((1, 2, 3)) for name in ("same", "other")}
        return terms | apart | {"loss": terms["loss"] + jax.vmap(jax.random.uniform)(keys) * gap, "gap": gap}


def test_views_keys_and_the_ema_are_the_same_on_any_layout():
    base = replace(kireji.get("vit_fake"), objective=Consistent())
    keys = {"train.ema": 0.9, "model.encoder.dropout": 0.2, "optimizer.name": "sgd"}
    alone, metrics = states(VIT, base=base, **keys)
    spread, spread_metrics = states(VIT, 2, base=base, **keys, **{"train.accumulate": 2})
    chex.assert_trees_all_close((alone[-1], metrics), (spread[-1], spread_metrics), atol=1e-5)
    assert metrics["same"] == 0 < metrics["other"] and metrics["gap"] > 0


@dataclass(frozen=True)
class HaikuNormed(kireji.Block):
    def __call__(self, x, channels, norm, mode):
        return hk.BatchNorm(True, True, 0.9)(kireji.conv(x, channels, mode, "conv"), mode.train)


def test_replicas_stay_equal_whoever_writes_the_state():
    base = kireji.get("unetr_fake")
    history, _ = states(UNETR, 2, base=replace(base, model=replace(base.model, block=HaikuNormed())))  # It compares.
    assert {leaves["counter"].item() for leaves in history[-1].weights.state.values()} == {2}


def test_the_step_and_the_evaluation_are_traced_once(tmp_path):
    chex.clear_trace_counter()
    in_training = chex.assert_max_traces(lambda batch: batch, n=1)
    in_evaluation = chex.assert_max_traces(lambda outputs: outputs, n=1)

    class Counted(kireji.Supervised):
        def __call__(self, batch, keys, networks):
            return super().__call__(in_training(batch), keys, networks)

    class Measured(kireji.Classification):
        def measure(self, outputs, batch, source):
            return super().measure(in_evaluation(outputs), batch, source)

    experiment = replace(kireji.get("vit_fake"), objective=Counted(), task=Measured())
    run = kireji.train(tiny(experiment, {"train.eval_train": True, "train.eval_batch_size": 24}), tmp_path, devices=2)
    assert run.summary["test/examples"] == 64


def test_lists_and_single_numbers_among_the_outputs_and_keys_that_own_parts_pass_over(tmp_path, capsys):
    class Deep(kireji.ViT):
        def __call__(self, x, outputs, mode):
            logits = super().__call__(x, outputs, mode)
            return {"main": logits, "deep": [logits, x], "size": jnp.square(logits).mean()}

    class Size(kireji.Loss):
        def __call__(self, outputs, batch):
            return batch["outputs"]["size"]

    class Still(kireji.Augment):
        shift = 0.3

        def example(self, key, sample):
            return sample

    task = kireji.Classification(losses=(kireji.CrossEntropy(), Size(weight=0.1)))
    experiment = replace(kireji.get("vit_fake"), model=Deep(), augment=Still(flip=(1,)), task=task)
    with pytest.raises(kireji.UserError, match="both be logged as 'size'"):
        kireji.train(tiny(experiment), tmp_path, devices=1)

    class Shrink(Size):
        pass

    task = kireji.Classification(losses=(kireji.CrossEntropy(), Shrink(weight=0.1)))
    last = kireji.train(tiny(replace(experiment, task=task)), tmp_path, devices=1).history[-1]
    assert last["train/shrink"] == pytest.approx(last["train/size"]) and last["valid/size"] > 0
    warnings = capsys.readouterr().err
    assert "augment.flip has no effect" in warnings and "Still.shift has no effect" in warnings


def test_an_own_optimizer_is_told_which_inherited_keys_it_ignores(capsys):
    class Plain(kireji.Optimizer):
        def transformation(self, learning_rate):
            return optax.sgd(learning_rate, self.momentum)

    optimizer = Plain(learning_rate=0.1, momentum=0.5, weight_decay=0.1, warmup=0.2, clip=1)
    experiment = tiny(replace(kireji.get("vit_fake"), optimizer=optimizer))
    warn_of_idle_keys(experiment, set_up(experiment, read=False).network)
    assert re.findall(r"(\S+) has no effect", capsys.readouterr().err) == ["optimizer.weight_decay"]


def test_the_notebook_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(NOTEBOOK[0], names := {})
    model, pixels, x = names["model"], names["batch"]["inputs"], names["x"]
    assert names["run"].summary["test/accuracy"] > 0.5 and names["run"].history[-1]["step"] == 30
    assert names["saliency"].shape == (32, 32, 32) and names["saliency"].max() > 0
    assert names["batch"]["keys"][0] == "fake/test/0"
    in_pairs = jax.jit(jax.vmap(kireji.load("runs/notebook").apply))(x.reshape(16, 2, 32, 32, 3)).reshape(32, 4)
    for logits in (model(pixels.astype(int)), model(model.normalize(pixels.astype(float))), in_pairs):
        np.testing.assert_allclose(logits, names["logits"], atol=1e-4)
    for raw in (model, jax.grad(lambda x: model.apply(x).sum())):
        with pytest.raises(kireji.UserError, match="taken as normalised"):
            raw(pixels.astype(np.float32))


@pytest.mark.hub
def test_nearest_neighbours_on_hub_weights():
    exec(NOTEBOOK[1], names := {})
    assert names["accuracy"] > 0.6
    with pytest.raises(kireji.UserError, match="no head"):
        names["dinov2"](np.zeros((1, 56, 56, 3), np.uint8))
