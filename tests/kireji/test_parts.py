"""What a user writes is honoured or refused, and never dropped in silence."""

import csv
import json
from dataclasses import dataclass, replace
from typing import Literal

import jax
import numpy as np
import optax
import pytest

import kireji
from kireji.common.config import from_dict, to_dict
from kireji.common.parts import Part
from kireji.training.reporting.pictures import save_sheet
from kireji.training.resolve import set_up
from tests.helpers import ok, photo, refused, save, tiny


@dataclass(frozen=True)
class OwnLion(kireji.Optimizer):
    b3: Literal[1, 2] = 1
    note: int | str | None = None

    def direction(self):
        return optax.scale_by_lion()


@dataclass(frozen=True)
class OwnAugment(kireji.Augment):
    blur: float = 0.0


@dataclass(frozen=True)
class OwnEncoder(kireji.Encoder):
    def attention(self, q, k, v, mode):
        return v


def test_subclasses_survive_flags_json_and_resolving():
    base = kireji.get("vit_fake")
    mine = replace(base, optimizer=OwnLion(), augment=OwnAugment(), model=kireji.ViT(encoder=OwnEncoder(patch=8)))
    changed = kireji.override(mine, {"optimizer.b3": "2", "optimizer.note": "x", "augment.blur": "1"})
    stored = from_dict(kireji.Experiment, json.loads(json.dumps(to_dict(set_up(changed).experiment))))
    assert (stored.optimizer, stored.augment) == (OwnLion(b3=2, note="x"), OwnAugment(blur=1))
    assert type(stored.model.encoder) is OwnEncoder
    with pytest.raises(kireji.UserError, match="^optimizer.b3 must be one of 1, 2"):
        kireji.override(mine, {"optimizer.b3": 3})


def test_a_part_keeps_its_class_when_another_takes_its_name():
    def defined():
        return dataclass(frozen=True)(type("Twin", (kireji.Loss,), {}))

    first, _ = defined(), defined()
    experiment = replace(kireji.get("vit_fake"), task=kireji.Classification(losses=(first(),)))
    assert type(kireji.override(experiment, {}).task.losses[0]) is first


def test_a_subclass_of_what_is_no_part_is_refused_if_it_adds_anything():
    class Longer(kireji.Train):
        def total_steps(self, examples):
            return 5

    with pytest.raises(kireji.UserError, match="train takes a Train.*total_steps"):
        kireji.override(replace(kireji.get("vit_fake"), train=Longer()), {})


def test_every_built_in_part_has_a_public_name():
    public = {getattr(kireji, name) for name in kireji.__all__}
    parts = {cls for base in Part.__subclasses__() for cls in base.family.values()}
    assert {cls for cls in parts if cls.__module__.startswith("kireji.")} <= public


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "flags"),
    [
        ("resnet_mlperf", ["--model.blocks=1,1,1,1", "--optimizer.encoder_learning_rate=0"]),
        ("unetr_fake", ["--model.norm=group", "--model.batch_norm.momentum=0.5"]),
        ("unetr_fake", ["--optimizer.encoder_learning_rate=0", "--optimizer.layer_decay=0.5"]),
        ("vit_fake", ["--model.encoder.swiglu=true", "--model.encoder.gelu=tanh"]),
        ("unetr_fake", ["--task.overlap=0.1"]),
        ("vit_fake", ["--optimizer.name=sgd", "--optimizer.beta2=0.9"]),
        ("vit_fake", ["--augment.mixup_count=3"]),
    ],
)
def test_a_key_without_effect_gets_a_warning(experiment, flags):
    show = ["show", f"--experiment={experiment}", *flags[:-1]]
    assert "no effect" not in ok(*show).err
    assert f"Warning: {flags[-1].partition('=')[0]} has no effect" in ok(*show, flags[-1]).err


def test_a_background_that_is_no_class_is_refused(tmp_path):
    assert "2 is border" in refused("--experiment=unetr_fake", "--task.background=3", f"--workdir={tmp_path}/run")


def test_messages_speak_of_arguments_in_python_and_of_flags_in_a_shell(tmp_path):
    with pytest.raises(kireji.UserError, match=r"^The patch size 8 .* Try data.size=32,32, or change model.encoder"):
        kireji.train(kireji.override(kireji.get("vit_fake"), {"data.size": 30}), tmp_path)
    assert "Try --data.size=32,32" in refused("--experiment=vit_fake", "--data.size=30")
    assert str(kireji.UserError("Add --accept_changes to a--b.\n  kireji --x=1")) == (
        "Add accept_changes=True to a--b.\n  kireji --x=1"
    )


@dataclass(frozen=True)
class Levels(kireji.Source):
    size: tuple[int, ...] = (8, 8)
    scale: float = 1.0
    target = "values"

    def load(self):
        levels = np.arange(0, 250, 5).reshape(-1, 1, 1, 1)
        inputs = np.broadcast_to(levels, (50, *self.size, 3))
        targets = inputs / 255 if self.target == "image" else self.scale * levels[:, 0, 0] / 255
        return kireji.Splits(kireji.InMemory({"inputs": inputs, "targets": np.float32(targets)}), valid=None)


class Copies(Levels):
    target = "image"


@dataclass(frozen=True)
class Linear(kireji.Model):
    pooled: bool = True

    def __call__(self, x, outputs, mode):
        return kireji.dense(x.mean((1, 2)) if self.pooled else x, outputs, mode, "head")


class Distance(kireji.Loss):
    def __call__(self, outputs, batch):
        return ((outputs - batch["targets"]) ** 2).reshape(len(outputs), -1).mean(1)


@dataclass(frozen=True)
class Fit(kireji.Task):
    losses: tuple[kireji.Loss, ...] = (Distance(),)
    target = "values"
    scores = ("loss",)

    def outputs(self, source):
        return 3 if source.target == "image" else 1

    def measure(self, outputs, batch, source):
        return {"loss": self.loss(outputs, batch)["loss"]}

    def finish(self, stats, source):
        return {}

    def picture(self, example, prediction, source):
        return kireji.Picture(example["inputs"], masks={"output": prediction})


class FitImage(Fit):
    target = "image"


@pytest.mark.slow
@pytest.mark.parametrize("dense", [False, True])
def test_own_targets_train_on_a_carved_split_and_predict_their_values(dense, tmp_path):
    parts = (Copies(), Linear(pooled=False), FitImage()) if dense else (Levels(), Linear(), Fit())
    keys = {"train.steps": 60, "train.eval_every": 60, "optimizer.learning_rate": 0.1, "augment.flip": 1}
    run = kireji.train(tiny(kireji.Experiment(*parts), keys | {"augment.cutmix": 1}), tmp_path / "run", devices=1)
    assert run.summary["valid/examples"] == 5
    save(np.full((9, 9, 3), 204, np.uint8), tmp_path / "in/a.png")
    ok("predict", f"--workdir={run.workdir}", f"--input={tmp_path}/in", f"--output={tmp_path}/out")
    if dense:
        predicted = np.load(tmp_path / "out/a.predicted.npy")
    else:
        (row,) = csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines())
        predicted = float(row["value"])
    np.testing.assert_allclose(predicted, 0.8, atol=0.05)


def test_the_fingerprint_covers_values():
    same, again, other = (Levels(scale=scale).load().with_validation().fingerprint() for scale in (1, 1, 2))
    assert same == again != other and (same["train"], same["valid"]) == (45, 5)


@pytest.mark.slow
def test_an_image_target_moves_with_its_image_but_mri_is_not_augmented():
    images = np.stack([photo(i, (16, 16)) for i in range(2)])
    batch = {"inputs": images, "targets": np.float32(images / 255)}
    augment = kireji.Augment(flip=(0, 1), rotate=30, zoom=0.2)
    moved = jax.jit(lambda: augment(jax.random.key(0), batch, jax.numpy.arange(2), Copies(), None))()
    np.testing.assert_allclose((moved["inputs"] + 1) / 2, moved["targets"], atol=1e-5)
    assert np.abs(moved["targets"] - batch["targets"]).mean() > 0.02
    assert "masks are its augmentation" in refused("--experiment=unetr_fastmri", "--augment.flip=1")


def test_a_picture_takes_images_maps_and_masks_of_any_size(tmp_path):
    rgb = np.asarray(photo(0))
    picture = kireji.Picture(rgb / 255, masks={"rgb": rgb, "heat": np.eye(4), "mask": np.eye(5, dtype=bool)})
    assert (list(picture.masks), list(picture.maps)) == (["mask"], ["rgb", "heat"])
    save_sheet([picture], ["off", "on"], tmp_path / "sheet.png")
    assert (tmp_path / "sheet.png").stat().st_size


@pytest.mark.parametrize(
    "flag",
    [
        "--data.size=80000",
        "--train.batch_size=100000000",
        "--train.eval_batch_size=100000000",
        "--model.encoder.depth=100000",
        "--model.encoder.width=1000000",
        "--train.epochs=1e12",
    ],
)
def test_limits_name_their_key(flag, tmp_path):
    message = refused("--experiment=vit_fake", flag, f"--workdir={tmp_path}/run")
    assert flag.partition("=")[0] in message and "over the limit" in message


def test_a_sweep_of_a_million_trials_is_refused(tmp_path):
    values = {"values": list(range(1, 101))}
    sweep = {"parameters": {"seed": values, "train.steps": values, "train.log_every": values}}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    flags = ["--experiment=vit_fake", f"--sweep={tmp_path}/sweep.yaml", f"--workdir={tmp_path}/trials"]
    assert "1,000,000 trials" in refused("sweep", *flags)
