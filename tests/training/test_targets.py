"""A user's own targets, written through public names only."""

import csv
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import kireji
from tests.helpers import EXACT, documented, ok, save


class Vectors(kireji.Target):
    dense = True

    def warped(self, values, turn):
        return turn(values)


class Direction(Vectors):
    dense = False


class Side(kireji.Target):
    """Left or right, with sharpened probabilities."""

    has_classes = True

    def flipped(self, values, axis):
        return 1 - values if axis == 1 else values

    def flipped_outputs(self, outputs, axis):
        return outputs[:, ::-1] if axis == 1 else outputs

    def probabilities(self, outputs):
        return jax.nn.softmax(2 * outputs)


def ramp(gradient, side=13):
    return np.tensordot(gradient, np.indices((side,) * len(gradient)), 1)[..., None].astype(np.float32)


def gradient_at_the_centre(image):
    return np.array([change[(6,) * (image.ndim - 1)] for change in np.gradient(np.asarray(image)[..., 0])])


@pytest.mark.parametrize("target", [Vectors(), Direction()], ids=["dense", "one an example"])
@pytest.mark.parametrize(("rank", "thick_axis"), [(2, None), (3, None), (3, 1)])
def test_vectors_turn_with_their_image(target, rank, thick_axis):
    """A rotation or a flip turns an image's gradient as it turns any vector."""
    gradient = np.float32([1, 2, -3][:rank])
    image = ramp(gradient)
    values = np.broadcast_to(gradient, (*image.shape[:-1], rank)) if target.dense else gradient
    augment = kireji.Augment(flip=tuple(range(rank)), rotate=60, thick_axis=thick_axis)

    def changed(key):
        sample = augment.example(key, kireji.Sample(image, values, target, False))
        sample = sample.rearranged(lambda array: jnp.roll(jnp.rot90(array), 1, 0))
        return sample.image, sample.target[(6,) * rank] if target.dense else sample.target

    images, vectors = jax.jit(jax.vmap(changed))(jax.random.split(jax.random.key(0), 16))
    np.testing.assert_allclose(vectors, list(map(gradient_at_the_centre, images)), atol=1e-3)
    assert np.std(vectors, 0).min() > 0.5


def test_a_zoom_stretches_vectors():
    sample = kireji.Sample(ramp([1, 0]), np.float32([3, 4]), Direction(), False)
    np.testing.assert_allclose(sample.resampled(np.indices((13, 13)) * [[[0.5]], [[2]]]).target, [6, 2])


@dataclass(frozen=True)
class Halves(kireji.Source):
    """Images that brighten to the left or to the right. Training sees only the latter, until it flips them."""

    size: tuple[int, ...] = (4, 4)
    channels: int = 1
    target = Side()

    def load(self):
        right = np.broadcast_to(np.uint8([0, 80, 160, 240])[:, None], (8, 4, 4, 1))
        both = {"inputs": np.concatenate([right, right[:, :, ::-1]]), "targets": np.repeat([1, 0], 8)}
        train = kireji.InMemory({"inputs": right, "targets": np.ones(8, int)})
        return kireji.Splits(train, kireji.InMemory(both), classes=("left", "right"))


class Flat(kireji.Model):
    def __call__(self, x, outputs, mode):
        return kireji.dense(x.reshape(len(x), -1), outputs, mode, "head")


class Sides(kireji.Classification):
    target = Side()


@pytest.mark.slow
def test_an_own_target_holds_in_training_mirroring_and_prediction(tmp_path):
    train = kireji.Train(steps=20, batch_size=8, eval_every=20, mirror=True, precision="float32")
    optimizer = kireji.Optimizer(learning_rate=0.01)
    experiment = kireji.Experiment(Halves(), Flat(), Sides(), kireji.Augment(flip=(1,)), optimizer, train)
    run = kireji.train(experiment, tmp_path / "run", devices=1)
    assert run.summary["valid/accuracy"] == 1

    left = np.broadcast_to(np.uint8([200, 160, 80, 0])[:, None], (1, 4, 4, 1))
    plain = kireji.load(run.workdir, changes={"train.mirror": False})
    ((for_left, for_right),) = (plain(left) + plain(left[:, :, ::-1])[:, ::-1]) / 2
    save(left[0, ..., 0], tmp_path / "in/a.png")
    ok("predict", f"--workdir={run.workdir}", f"--input={tmp_path}/in", f"--output={tmp_path}/out")
    (row,) = csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines())
    assert row["label"] == "left" and 0.6 < float(row["probability"]) < 0.999
    assert float(row["probability"]) == pytest.approx(1 / (1 + np.exp(2 * (for_right - for_left))), abs=1e-5)


@pytest.mark.slow
def test_the_documented_vector_field_learns_every_direction_from_flips_and_survives_mirroring(tmp_path):
    (file := tmp_path / "my_target.py").write_text(documented("methods.md")[0]["my_target.py"])
    ok(f"--experiment={file}", "--train.eval_every=60", EXACT, "--devices=1", f"--workdir={tmp_path}/run")
    rows, columns = np.indices((8, 8))
    save(np.uint8(120 - 15 * rows + 15 * columns), tmp_path / "in/a.png")
    ok("predict", f"--workdir={tmp_path}/run", f"--input={tmp_path}/in", f"--output={tmp_path}/out")
    predicted = np.load(tmp_path / "out/a.predicted.npy")
    np.testing.assert_allclose(predicted[1:-1, 1:-1] * 2**0.5, np.broadcast_to([-1, 1], (6, 6, 2)), atol=0.05)
    ok("export", f"--workdir={tmp_path}/run", f"--output={tmp_path}/onnx", "--format=onnx")
    served = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    ((found,),) = served.run(["prediction"], {"inputs": np.uint8(120 - 15 * rows + 15 * columns)[None, ..., None]})
    np.testing.assert_allclose(found, predicted, atol=1e-4)


def test_a_task_and_a_source_must_name_one_target(tmp_path):
    with pytest.raises(kireji.UserError, match="needs the target 'label', but halves data has 'side'"):
        kireji.train(kireji.Experiment(Halves(), Flat(), kireji.Classification()), tmp_path)
