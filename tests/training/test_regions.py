"""Regions that overlap: from a key, from dataset.json and from masks' own layers."""

import json
from dataclasses import replace

import chex
import jax
import numpy as np
import optax
import pytest

import kireji
from kireji.training.inference.certainty import Certainty
from kireji.training.tasks import regions, sizes
from tests import exported
from tests.helpers import EXACT, TINY, everything, ok, refused, source
from tests.medical import describe, write_nifti

CLASSES = ("background", "a", "b", "c")
NESTED = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1]])


def resolved(*given, **keys):
    splits = kireji.Splits(None, classes=CLASSES, inferred={"mask_values": ("0", "1", "2", "4")})
    return kireji.Segmentation(regions=given, **keys).resolve(splits)


def test_regions_name_mask_values_or_classes():
    assert resolved("whole=1+2+4", "core = b + c", "inner=#3").region_classes[:-1] == ("1+2+3", "2+3", "3")
    for wrong, message in {("x=3",): "no class has the name or value '3'", ("1+2",): "distinct names"}.items():
        with pytest.raises(kireji.UserError, match=message):
            resolved(*wrong)


def test_nested_regions_are_painted_in_order():
    logits = np.sort(np.random.default_rng(0).normal(size=(200, 3)), -1)[:, ::-1]
    task, data = resolved("whole=1+2+4", "core=2+4", "inner=4"), kireji.FakeMasks(classes=CLASSES)
    np.testing.assert_array_equal(task.completed({"main": logits}, data)["main"].argmax(-1), (logits > 0).sum(-1))
    painted = resolved("whole=1+2+4", regions_class_order=(2,)).completed({"main": logits[:, :1]}, data)["main"]
    np.testing.assert_array_equal(painted.argmax(-1), 2 * (logits[:, 0] > 0))


class TestLoss(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_it_is_the_mean_sigmoid_cross_entropy_of_what_is_not_ignored(self):
        rng = np.random.default_rng(0)
        logits, labels = rng.normal(size=(2, 9, 3)).astype(np.float32), rng.integers(4, size=(2, 9))
        labels[:, 0] = 255
        task = resolved("whole=1+2+4", "core=2+4", "inner=4", losses=(kireji.CrossEntropy(),))
        outputs = task.completed({"main": logits}, kireji.FakeMasks(classes=CLASSES))
        batch = {"targets": jax.nn.one_hot(labels, 4), "outputs": outputs, "weights": np.ones(2)}
        expected = optax.sigmoid_binary_cross_entropy(logits[:, 1:], NESTED[labels[:, 1:]]).mean((1, 2))
        chex.assert_trees_all_close(self.variant(task.loss)(outputs["main"], batch)["loss"], expected, rtol=1e-5)


def test_margins_count_the_unions():
    true, found = np.random.default_rng(0).integers(4, size=(2, 500))
    confusion = np.bincount(4 * true + found).reshape(4, 4)
    expected = [(NESTED[true] * NESTED[found]).sum(0), NESTED[true].sum(0), NESTED[found].sum(0)]
    np.testing.assert_array_equal(regions.margins(confusion, NESTED), expected)


def tumour(seed):
    label = np.zeros((16, 16, 16), np.uint8)
    for value, margin in ((2, 2), (1, 4), (4, 6)):
        label[margin + seed % 2 : -margin, margin:-margin, margin:-margin] = value
    return (np.array([10, 60, 35, 0, 90])[label] + np.random.default_rng(seed).normal(0, 4, label.shape)).astype(
        np.float32
    ), label


@pytest.mark.slow
def test_nnunets_regions_need_no_flag(tmp_path):
    for i in range(8):
        for name, array in zip((f"imagesTr/c{i}_0000", f"labelsTr/c{i}"), tumour(i), strict=True):
            write_nifti(tmp_path / f"data/{name}.nii.gz", array)
    labels = {"background": 0, "whole": [1, 2, 4], "core": [1, 4], "enhancing": 4}
    describe(tmp_path / "data", channel_names={"0": "T1"}, labels=labels, regions_class_order=[2, 1, 4])
    small = *TINY, EXACT, "--model.features=8", "--model.stride=1", "--model.levels=2", "--data.size=16", "--devices=1"
    ok(
        "--experiment=unetr_auto",
        *small,
        "--train.steps=80",
        f"--data.dir={tmp_path}/data",
        f"--workdir={tmp_path}/run",
    )
    run, summary = kireji.load(tmp_path / "run"), json.loads((tmp_path / "run/summary.json").read_text())
    assert run.weights.params["head"]["b"].shape == (3,)
    names = list(everything(run.experiment.data.load(), "test", 1))
    files = [tmp_path / f"data/imagesTr/{name}_0000.nii.gz" for name in names]
    masks, true = np.stack(list(map(run.predict, files))), np.stack([tumour(int(name[1]))[1] for name in names])
    assert set(np.unique(masks)) == {0, 1, 2, 4}
    measured = {row["class"]: row["pixels"] for row in run.measure(files[0])}
    for region, values in list(labels.items())[1:]:
        ours, theirs = (np.isin(each, values).reshape(len(names), -1) for each in (masks, true))
        dice = np.mean(2 * (ours & theirs).sum(1) / (ours.sum(1) + theirs.sum(1)))
        assert summary[f"test/dice/{region}"] == pytest.approx(dice)
        assert dice > 0.7 and measured[region] == ours[0].sum()
    assert summary["test/dice"] == pytest.approx(np.mean([summary[f"test/dice/{r}"] for r in list(labels)[1:]]))
    ok("export", f"--workdir={tmp_path}/run", f"--output={tmp_path}/onnx", "--format=onnx")
    assert "no class weights" in refused(
        "show", "--experiment=unetr_fake", "--task.regions=a=0+2", "--task.balance_classes"
    )


def test_layers_that_overlap_become_regions(tmp_path):
    layers = np.zeros((24, 24, 20, 3), np.uint8)
    layers[2:16, 2:16, :, 0] = layers[4:8, 4:8, :, 1] = layers[12:20, 10:14, :, 2] = 1
    for i in range(6):
        names = [("liver", 1, 0), ("tumour", 1, 1), ("vessel", 1, 2)][:: 1 if i % 2 else -1]
        exported.nrrd(exported.volume(i)[0], tmp_path / f"images/{i}.nrrd")
        exported.nrrd(layers, tmp_path / f"labels/{i}.nrrd", **exported.segments(*names))
    data = source("unetr_msd", dir=tmp_path)
    splits = data.load()
    assert splits.classes == ("background", "liver", "tumour", "vessel", "liver & vessel")
    task = kireji.Segmentation().resolve(splits)
    assert [regions.name_of(region) for region in task.regions] == ["liver", "tumour", "vessel"]
    for found in (splits, replace(data, classes=splits.classes, **splits.inferred).load()):
        for _, mask in everything(found, "valid", 1).values():
            np.testing.assert_array_equal(regions.membership(task.region_classes[:-1], 5)[mask], layers[::-1, ::-1])
    assert not replace(data, regions=False).load().regions


@pytest.mark.parametrize("files", ["ab", "12"])
def test_label_files_that_overlap_become_regions(files, tmp_path):
    layers = np.zeros((2, 24, 24, 20), np.uint8)
    layers[0, 2:16, 2:16] = layers[1, 4:8, 4:8] = 1
    for i in range(6):
        exported.nrrd(exported.volume(i)[0], tmp_path / f"{i}/image.nrrd")
        for file, (name, layer) in zip(
            files[:: 1 if i % 2 else -1], zip(("liver", "lesion"), layers, strict=True), strict=True
        ):
            exported.nrrd(layer, tmp_path / f"{i}/labels/{i}{file}.nrrd", **exported.segments((name, 1, 0)))
    splits = source("unetr_msd", dir=tmp_path, images="{id}/image.nrrd", masks="{id}/labels/*.nrrd").load()
    assert splits.classes == ("background", "lesion", "liver") and splits.regions == ("lesion=#1", "liver=#1+#2")
    for _, mask in everything(splits, "valid", 1).values():
        assert np.bincount(mask.ravel())[1:].tolist() == [4 * 4 * 20, (14 * 14 - 4 * 4) * 20]


def test_regions_are_measured_and_rated_and_classes_that_they_merge_are_not():
    logits = np.random.default_rng(0).normal(0, 2, (9, 9, 4)).astype(np.float32)
    mask, members = logits.argmax(-1), np.array([[0, 0], [1, 0], [1, 0], [1, 1]])
    (certainty := Certainty(4, 1, False, members))(logits)
    rows = sizes.with_regions(sizes.measurements(mask, None, certainty, CLASSES), ["all", "core"], members, certainty)
    assert [row["class"] for row in rows] == ["background", "c", "all", "core"]
    chance = np.asarray(jax.nn.softmax(logits))[..., 1:].sum(-1)
    assert rows[2]["pixels"] == (mask > 0).sum() and rows[2]["confidence"] == pytest.approx(chance[mask > 0].mean())
    assert rows[2]["expected_dice"] == pytest.approx(2 * chance[mask > 0].sum() / ((mask > 0).sum() + chance.sum()))
    assert rows[3] | {"class": "c"} == pytest.approx(rows[1])


@pytest.mark.parametrize(("stray", "is_dropped"), [((1, 1), True), ((slice(6, 9), slice(6, 9)), False)])
def test_a_stray_is_dropped_only_if_the_regions_gain(stray, is_dropped):
    true = np.zeros((20, 20), np.uint8)
    true[5:19, 5:19], true[12:18, 12:18] = 1, 2
    predicted = true.copy()
    predicted[stray] = 2
    task = kireji.Segmentation(regions=("all=1+2",), region_classes=("1+2", ""), try_largest_component=(2,))
    data = source("unetr_folder", classes=CLASSES[:3], fake=True)
    stats = {name: value[None] for name, value in task.measure_example(predicted, {"targets": true}, data).items()}
    assert task.tuned(stats, data).get("largest_component") == ([2] if is_dropped else None)
