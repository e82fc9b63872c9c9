"""ONNX exports, the steps that they share with SavedModels, and the trial that every export must pass."""

import functools
import json
import sys
from dataclasses import dataclass

import jax
import numpy as np
import onnxruntime
import pytest
from scipy import ndimage
from skimage import measure

import kireji
from kireji.commands import export
from kireji.common.errors import Fault
from kireji.data.preparation import Standardized
from kireji.training.inference.exports import onnx_model, saved_model, steps, trial
from kireji.training.network import Network
from tests import medical
from tests.helpers import EXACT, ROOT, TINY, cli, documented, in_process_of_its_own, ok, photo, refused, save

pytestmark = pytest.mark.slow
UNWARPED = [f"--augment.{name}=0" for name in ("rotate", "zoom", "shift")]


def test_a_classifier_and_two_segmenters_run_in_onnx_runtime_without_this_project(classifier, segmenter, tmp_path):
    medical.write_pairs(tmp_path / "volumes", count=4)
    flags = ["--experiment=unetr_auto", f"--data.dir={tmp_path}/volumes", "--data.size=8", "--model.levels=2"]
    flags += [*TINY, EXACT, "--model.features=4", "--optimizer.name=adamw", "--train.steps=30", "--train.mirror=false"]
    ok(
        *flags,
        *UNWARPED,
        "--task.try_largest_component=",
        "--task.largest_component=1",
        "--devices=1",
        f"--workdir={tmp_path}/run",
    )
    runs = {"labels": classifier, "masks": segmenter, "export": tmp_path / "run"}
    for name, workdir in runs.items():
        assert (
            "generated" not in ok("export", f"--workdir={workdir}", f"--output={tmp_path / name}", "--format=onnx").err
        )

    files = [save(photo(seed, (37, 45)), tmp_path / f"{seed}.png") for seed in range(3)]
    volume = tmp_path / "volumes/imagesTr/c0.nii.gz"
    (loop,) = (block for block in documented("predicting.md")[1] if "prepare.onnx" in block)
    script = f"""
import sys
sys.modules["jax"] = sys.modules["haiku"] = sys.modules["kireji"] = None
import nibabel, numpy
from PIL import Image
volume = nibabel.load({str(volume)!r}).get_fdata(dtype="float32")[..., None]
{loop}
pair = model.run(["logits"], {{"inputs": np.stack([0 * x[box], x[box]])}})[0]
np.testing.assert_array_equal(pair[1:], model.run(["logits"], {{"inputs": x[box][None]}})[0])
images = np.stack([Image.open(f"{{seed}}.png") for seed in range(3)])
masks, labels = (onnxruntime.InferenceSession(f"{{name}}/model.onnx") for name in ("masks", "labels"))
results = [mask, *masks.run(["mask"], {{"inputs": images}})]
results += labels.run(["probabilities", "label"], {{"inputs": images[:2]}})
names = json.loads(labels.get_modelmeta().custom_metadata_map["class_names"])
print(json.dumps([x.tolist() for x in results] + [names]))
"""
    outcome = in_process_of_its_own("-I", "-c", script, program=[sys.executable], cwd=tmp_path)
    assert outcome.status == 0, outcome.err
    voxels, masks, probabilities, labels, names = json.loads(outcome.out)
    classify, segment, segment_volume = (kireji.load(run).predict for run in runs.values())
    assert (tmp_path / "export/finish.onnx").exists() and measure.label(np.equal(voxels, 1)).max() == 1
    assert np.mean(np.equal(voxels, segment_volume(volume))) > 0.995 and np.std(voxels) > 0
    assert np.mean(np.equal(masks, list(map(segment, files)))) > 0.999 and np.std(masks) > 0
    np.testing.assert_allclose(probabilities, list(map(classify, files[:2])), atol=2e-3)
    assert names == ["red", "blue", "lime", "magenta"] and labels == [names[i] for i in np.argmax(probabilities, -1)]


@pytest.mark.parametrize(
    "flags",
    [
        ["--experiment=vit_auto", "--model.encoder.patch=8"],
        ["--experiment=vit_auto", "--model.encoder.patch=8", "--data.reader=volumes", "--model.slice_axis=2"],
        ["--experiment=unetr_auto", "--model.levels=3", "--model.stride=4", "--model.features=2", "--model.probe=4"],
    ],
    ids=["blocks", "slices", "masks"],
)
def test_a_probe_passes_its_trial_in_onnx(flags, tmp_path):
    flags = [*flags, "--plan.auto=false", "--data.fake=true", "--data.size=16", *TINY, EXACT, "--devices=1"]
    ok(*flags, "--train.steps=0", "--train.probe_examples=32", f"--workdir={tmp_path}/run")
    ok("export", f"--workdir={tmp_path}/run", f"--output={tmp_path}/export", "--format=onnx")
    assert onnxruntime.InferenceSession(tmp_path / "export/model.onnx").get_outputs()


@pytest.fixture(params=["onnx", "tensorflow"])
def built(request, tmp_path):
    """Builds `step(ops, x)` in a back end, for inputs of any size, and runs it."""

    def in_onnx(step, x):
        graph = onnx_model.Graph()
        result = step(graph, graph.input(x.dtype, [None] * x.ndim))
        onnx_model.save(graph, {"result": result}, tmp_path / "step.onnx", {})
        return onnxruntime.InferenceSession(tmp_path / "step.onnx").run(None, {"inputs": x})[0]

    def in_tensorflow(step, x):
        ops = saved_model.TensorFlowOps()
        signature = [ops.tf.TensorSpec([None] * x.ndim, x.dtype)]
        return ops.tf.function(lambda x: step(ops, x), signature, autograph=False)(x).numpy()

    return in_onnx if request.param == "onnx" else in_tensorflow


@pytest.mark.parametrize(
    "source",
    [
        kireji.ImageNet(size=(16, 16)),
        kireji.MaskFolder(size=(16, 16), tiles=True, scale=0.6),
        kireji.MaskFolder(size=(16, 16), bands=(4, 1, 2), file_bands=5, window=(10.0, 900.0), bits=16),
        kireji.MaskFolder(size=(16, 16), channels=1, window=(-1.0, 1.0), bits=8),
        kireji.Decathlon(size=(4, 5, 6), channels=2, modalities=("CT", "MRI")),
        kireji.FastMRI(size=(16, 16)),
    ],
    ids=lambda source: type(source.preparation()).__name__,
)
def test_each_preparation_gives_in_both_formats_what_it_gives_in_python(source, built):
    noise = np.random.default_rng(0).random((*source.size, source.channels))
    sample = (noise * np.iinfo(source.pixel_type).max).astype(source.pixel_type) if source.pixels else noise
    raw, expected = trial._example(source.preparation(), sample, source)
    found = built(lambda ops, x: steps.prepared(source.preparation(), ops, x, source)[0], np.float32(raw[None]))
    np.testing.assert_allclose(found[0].astype(float), expected, atol=1 if source.pixels else 2e-3)


def test_a_volume_is_resized_as_scipy_does(built):
    volume, shape = np.random.default_rng(0).random((1, 6, 9, 4, 2), np.float32), (13, 5, 4)
    factors = 1, *np.divide(shape, volume.shape[1:-1]), 1
    expected = ndimage.zoom(volume, factors, order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(built(lambda ops, x: ops.resized(x, shape, 3), volume), expected, atol=1e-5)


@pytest.mark.parametrize(("source", "shape"), [(kireji.MaskFolder, (40, 31)), (kireji.Decathlon, (12, 9, 7))])
def test_the_largest_components_are_scikit_images(source, shape, built):
    share = 0.35 if len(shape) == 2 else 0.08
    masks = np.random.default_rng(0).choice(np.uint8([0, 1, 2]), (4, *shape), p=[1 - 2 * share, share, share])
    masks[2:] = 0
    masks[3, 0], masks[3, -1] = 2, 2  # A tie, after an example without the class.
    expected = masks.copy()
    for mask in expected:
        pieces = measure.label(mask == 2)
        for stray in sorted(measure.regionprops(pieces), key=lambda piece: -piece.area)[1:]:
            mask[pieces == stray.label] = 0
    task, data = kireji.Segmentation(largest_component=(2,)), source(classes=tuple("abc"))
    np.testing.assert_array_equal(built(lambda ops, x: steps.finished(ops, x, data, task), masks), expected)
    assert (expected != masks).any(tuple(range(1, masks.ndim))).tolist() == [True, True, False, True]


@dataclass(frozen=True)
class Scans(kireji.Source):
    size: tuple[int, ...] = (4, 6, 2)
    channels: int = 1
    classes: tuple[str, ...] = ("a", "b", "c")
    rank, pixels = 3, False

    def preparation(self):
        return Standardized((None,))

    @property
    def file_reader(self):
        return self

    def standardize(self, voxels):
        return (voxels - voxels.mean()) / voxels.std()


class Dense(kireji.Model):
    def __call__(self, x, outputs, mode):
        return kireji.dense(x if x.ndim == 4 else x.reshape(x.shape[0], -1), outputs, mode, "head")


def untrained(data, task):
    experiment = kireji.Experiment(data, Dense(), task, train=kireji.Train(precision="float32"))
    rng = np.random.default_rng(0)
    weights = jax.tree.map(lambda leaf: np.float32(rng.normal(size=leaf.shape)), Network(experiment).initial(None))
    return kireji.Trained(experiment, weights, "random weights")


@pytest.mark.usefixtures("tensorflows_xla")
@pytest.mark.parametrize("format", [onnx_model, saved_model])
def test_a_volume_classifier_and_a_segmenter_of_one_piece_are_served(format, tmp_path):
    volume = np.random.default_rng(0).uniform(1, 9, (1, 4, 6, 2, 1)).astype(np.float32)
    classifier = untrained(Scans(), kireji.Classification())
    format.write(classifier, tmp_path)
    trial.check_served(classifier, volume[0], functools.partial(format.run, tmp_path))
    expected = jax.nn.softmax(classifier(Scans().standardize(volume)))
    larger = np.pad(volume, [(0, 0), (1, 1), (0, 0), (2, 2), (0, 0)], constant_values=50)  # Its middle is taken.
    np.testing.assert_allclose(format.run(tmp_path, larger)["probabilities"], expected, atol=3e-3)

    image = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    segmenter = untrained(kireji.FakeMasks(size=(16, 16)), kireji.Segmentation(largest_component=(0, 2)))
    format.write(segmenter, tmp_path)
    (mask,), file = format.run(tmp_path, image[None])["mask"], save(image, tmp_path / "a.png")
    np.testing.assert_array_equal(mask, segmenter.predict(file))
    assert (mask != segmenter.changed({"task.largest_component": ()}).predict(file)).any()


def test_a_mask_that_is_not_decided_by_argmax_is_refused():
    class Cautious(kireji.Target):
        dense = has_classes = True

        def decide(self, outputs):
            return super().decide(outputs - np.float32([0, 0, 0.1]))

    class CautiousSegmentation(kireji.Segmentation):
        target = Cautious()

    trained = untrained(kireji.FakeMasks(size=(4, 4)), CautiousSegmentation())
    with pytest.raises(kireji.UserError, match="safetensors"):
        trial.check_served(trained, np.zeros((4, 4, 3), np.uint8), run=None)


def test_an_export_that_disagrees_is_not_published(classifier, tmp_path, monkeypatch):
    write = export.write_model

    def damaging(trained, *rest):
        weights = jax.tree.map(np.negative, trained.weights)
        write(kireji.Trained(trained.experiment, weights, trained.origin), *rest)

    monkeypatch.setattr(export, "write_model", damaging)
    outcome = cli("export", f"--workdir={classifier}", f"--output={tmp_path}")
    assert outcome.status == 1 and "does not agree" in outcome.err and not list(tmp_path.iterdir())


def test_a_mask_that_loses_a_small_object_disagrees():
    mask = np.pad(np.ones((5, 5), np.uint8), 50)
    trial.check_agrees({"mask": mask * (np.arange(105) != 50)}, {"mask": mask})
    with pytest.raises(Fault, match="differs in 25 of 11,025 pixels"):
        trial.check_agrees({"mask": 0 * mask}, {"mask": mask})


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "kireji.training.inference.exports.onnx_model", raising=False)
    stored = ROOT / "tests/fixtures/format_1_export"
    assert "kireji[onnx]" in refused("export", f"--workdir={stored}", f"--output={tmp_path}", "--format=onnx")
