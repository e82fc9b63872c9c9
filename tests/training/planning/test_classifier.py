"""`vit_auto`: the kind of target, the fingerprint of labelled data, and the plans."""

import json
import math

import numpy as np
import pytest

import kireji
from kireji.training.checks import check_batches, checked
from kireji.training.planning import fingerprint
from kireji.training.planning.fingerprint import ClassStats, Fingerprint
from tests import medical
from tests.folders import classes_folder
from tests.helpers import EXACT, ok, photo, save
from tests.tables import tabled

LAPTOP = kireji.ComputeBudget(4e13, 1, 16e9, 290, 1.4e11)


def auto(**keys):
    return kireji.override(kireji.get("vit_auto"), {key.replace("__", "."): value for key, value in keys.items()})


def data(shape, shares=(0.5, 0.5), train=500, spacing=None, **facts):
    classes = dict(enumerate(map(ClassStats, shares)))
    return Fingerprint(shape, spacing or (1.0,) * len(shape), train, 50, 0, classes, -1, **facts)


def plan(found, budget=LAPTOP, **keys):
    draft = kireji.Draft(
        checked(auto(train__minutes=5, **keys, **({"data__reader": "volumes"} if found.rank == 3 else {})))
    )
    kireji.ClassifierPlanner()(draft, found, budget)
    return checked(kireji.override(draft.experiment, {"plan.chosen": draft.chosen}))


@pytest.mark.parametrize(
    ("header", "cells", "keys", "kinds"),
    [
        ("file,label", ["cat", "dog"], {}, ("label_folder", "classification")),
        ("file,label", ["0", "1", "2"], {}, ("label_folder", "classification")),
        ("file,label", ["cat|dog", "dog"], {}, ("multi_label_folder", "multi_label_classification")),
        ("file,tags", ["cat", "dog;cat"], {}, ("multi_label_folder", "multi_label_classification")),
        ("file,cat,dog", ["1,1", "0,1", "0,0"], {}, ("multi_label_folder", "multi_label_classification")),
        ("file,targets", ["1.5", "2.5"], {}, ("value_folder", "value_regression")),
        ("file,cat,dog", ["1,0", "0,1"], {}, ("label_folder", "classification")),
        ("file,age", ["31", "45", "31"], {}, ("value_folder", "value_regression")),
        ("file,target", [f"{n}.5" for n in range(10)], {}, ("value_folder", "value_regression")),
        ("file,label", ["0", "1", "2"], {"task__kind": "value_regression"}, ("value_folder", "value_regression")),
        ("file,label", ["0", "1", "2"], {"data__kind": "value_folder"}, ("value_folder", "value_regression")),
        (
            "file,label",
            ["a+b", "a"],
            {"data__label_separator": "+"},
            ("multi_label_folder", "multi_label_classification"),
        ),
    ],
)
def test_the_table_decides_the_source_and_the_task(tmp_path, header, cells, keys, kinds):
    experiment = auto(data__dir=tabled(tmp_path, header, cells), **keys)
    assert (experiment.data.kind, experiment.task.kind) == kinds


def measured(root):
    return fingerprint.take(*fingerprint.first_look(checked(auto(data__dir=root)).data), background=-1)


def test_a_folder_is_measured_by_its_files_own_shapes(tmp_path):
    found = measured(classes_folder(tmp_path))
    assert found.shape == (40, 48) and not found.is_grey and [c.share for c in found.classes.values()] == [0.5, 0.5]


def test_a_class_that_a_flip_would_turn_into_another_forbids_that_flip(tmp_path):
    for number in range(200):
        image = np.array(photo(number, (32, 32)).convert("L")) // 2
        image[:, :8] += 100
        save(image[:, :: 1 if number % 2 else -1], tmp_path / f"{('right', 'left')[number % 2]}/{number}.png")
    found = measured(tmp_path)
    assert found.symmetric_axes == (0,) and found.is_grey


def test_the_input_keeps_the_aspect_and_grows_with_the_work():
    sizes = [plan(data((600, 1800)), kireji.ComputeBudget(work, 1, 8e10)).data.size for work in (2e12, 1e14, 5e15)]
    assert [width / height for height, width in sizes] == pytest.approx([3] * 3, rel=0.15)
    assert math.prod(sizes[0]) < math.prod(sizes[1]) < math.prod(sizes[2])


def test_a_probe_gets_all_the_examples_before_any_step_is_taken():
    few, many = (plan(data((300, 300), train=count)).train for count in (200, 3000))
    assert (few.steps, few.probe_examples, many.steps, many.probe_examples) == (None, 200, 0, 3000)


def test_rare_classes_are_drawn_and_scored_equally():
    even, skewed = plan(data((300, 300))).train, plan(data((300, 300), (0.9, 0.1))).train
    assert (even.balanced, even.best_metric) == (False, None)
    assert (skewed.balanced, skewed.best_metric) == (True, "balanced_accuracy")


def test_only_a_photographs_class_is_cropped_hard_and_a_number_is_left_alone():
    found = data((300, 300), train=100, symmetric_axes=(0, 1))
    assert (plan(found).augment.crop_area, plan(found).augment.flip) == (0.6, (1,))
    assert plan(found, data__kind="multi_label_folder").augment.crop_area > 0.8
    assert plan(found, data__kind="value_folder").augment == kireji.Augment()


@pytest.mark.parametrize("seed", range(16))
def test_any_data_on_any_hardware_gets_a_plan_that_fits(seed):
    rng, rank = np.random.default_rng(seed), 2 + seed % 2

    def between(low, high, size=None):
        return np.exp(rng.uniform(np.log(low), np.log(high), size))

    shape, spacing = between(3, 6000 if rank == 2 else 600, rank).astype(int), between(0.3, 8, 3)
    found = data(tuple(shape.tolist()), train=int(between(2, 1e6)), spacing=tuple(spacing.tolist()) * (rank == 3))
    work, seconds = between(1e12, 1e20), between(30, 1e5)
    budget = kireji.ComputeBudget(work, int(rng.choice([1, 3, 8])), between(4e9, 8e10), seconds, work / seconds)
    experiment = plan(found, budget, **[{}, {"model__pretrained": "none"}, {"model__encoder__patch": 14}][seed % 3])
    check_batches(experiment, budget.devices)
    assert experiment.train.batch_size / budget.devices * math.prod(experiment.data.size) <= budget.positions_that_fit


def test_a_minute_on_volumes_fits_a_probe_to_their_slices(classifier, tmp_path):
    for number in range(24):
        voxels = np.random.default_rng(number).normal(size=(20, 24, 4)).astype(np.float32)
        voxels[4:16, 4:20, number % 4] += 8 * (number % 2)
        medical.write_nifti(tmp_path / f"data/{('well', 'ill')[number % 2]}/{number}.nii.gz", voxels)
    flags = ["--experiment=vit_auto", f"--data.dir={tmp_path}/data", f"--model.pretrained={classifier}", EXACT]
    ok(*flags, "--train.minutes=1", "--devices=1", f"--workdir={tmp_path}/run")
    summary, trained = json.loads((tmp_path / "run/summary.json").read_text()), kireji.load(tmp_path / "run")
    assert (summary["steps"], summary["valid/accuracy"], trained.experiment.model.slice_axis) == (0, 1, 2)
    assert trained.experiment.data.classes[trained.predict(tmp_path / "data/ill/1.nii.gz").argmax()] == "ill"
