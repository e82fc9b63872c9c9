"""ONNX exports, and the trial that every export must pass."""

import json
import sys

import jax
import numpy as np
import pytest

import kireji
from kireji.common.errors import Fault
from kireji.training.inference.exports import safetensors, trial
from tests import medical
from tests.helpers import EXACT, ROOT, TINY, cli, documented, in_process_of_its_own, ok, photo, refused, save

pytestmark = pytest.mark.slow


def test_a_classifier_and_two_segmenters_run_in_onnx_runtime_without_this_project(classifier, segmenter, tmp_path):
    medical.write_pairs(tmp_path / "volumes", count=4)
    flags = ["--experiment=unetr_auto", f"--data.dir={tmp_path}/volumes", "--data.size=8", "--model.levels=2"]
    flags += [*TINY, EXACT, "--model.features=4", "--optimizer.name=adamw", "--train.steps=30", "--train.mirror=false"]
    ok(*flags, "--task.try_largest_component=", "--devices=1", f"--workdir={tmp_path}/run")
    runs = {"labels": classifier, "masks": segmenter, "export": tmp_path / "run"}
    for name, workdir in runs.items():
        assert (
            "generated" not in ok("export", f"--workdir={workdir}", f"--output={tmp_path / name}", "--format=onnx").err
        )

    files = [save(photo(seed, (37, 45)), tmp_path / f"{seed}.png") for seed in range(3)]
    volume = tmp_path / "volumes/imagesTr/c0.nii.gz"
    (loop,) = (block for block in documented("exports.md")[1] if "prepare.onnx" in block)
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
    assert np.mean(np.equal(voxels, segment_volume(volume))) > 0.995 and np.std(voxels) > 0
    assert np.mean(np.equal(masks, list(map(segment, files)))) > 0.999 and np.std(masks) > 0
    np.testing.assert_allclose(probabilities, list(map(classify, files[:2])), atol=2e-3)
    assert names == ["red", "blue", "lime", "magenta"] and labels == [names[i] for i in np.argmax(probabilities, -1)]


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
def test_each_preparation_gives_in_onnx_what_it_gives_in_python(source, tmp_path):
    from kireji.training.inference.exports import onnx_model

    noise = np.random.default_rng(0).random((*source.size, source.channels))
    sample = (noise * np.iinfo(source.pixel_type).max).astype(source.pixel_type) if source.pixels else noise
    raw, expected = trial._example(source.preparation(), sample, source)
    onnx_model._write_preparation(source, tmp_path / "prepare.onnx")
    ((found,),) = onnx_model._session(tmp_path / "prepare.onnx").run(None, {"inputs": raw[None]})
    np.testing.assert_allclose(found.astype(float), expected, atol=1 if source.pixels else 2e-3)


def test_an_export_that_disagrees_is_not_published(classifier, tmp_path, monkeypatch):
    write = safetensors.write

    def damaging(trained, *rest):
        weights = jax.tree.map(np.negative, trained.weights)
        write(kireji.Trained(trained.experiment, weights, trained.origin), *rest)

    monkeypatch.setattr(safetensors, "write", damaging)
    outcome = cli("export", f"--workdir={classifier}", f"--output={tmp_path}")
    assert outcome.status == 1 and "does not agree" in outcome.err and not list(tmp_path.iterdir())


def test_a_mask_that_loses_a_small_object_disagrees():
    mask = np.pad(np.ones((5, 5), np.uint8), 50)
    trial.check_agrees({"mask": mask * (np.arange(105) != 50)}, {"mask": mask})
    with pytest.raises(Fault, match="differs in 25 of 11,025 pixels"):
        trial.check_agrees({"mask": 0 * mask}, {"mask": mask})


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    monkeypatch.delitem(sys.modules, "kireji.training.inference.exports.onnx_model", raising=False)
    export = ROOT / "tests/fixtures/format_1_export"
    assert "kireji[onnx]" in refused("export", f"--workdir={export}", f"--output={tmp_path}", "--format=onnx")
