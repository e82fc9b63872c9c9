"""Fingerprints, and the segmenter's plans that follow from them."""

import math
from dataclasses import replace

import jax
import numpy as np
import pytest

import kireji
from benchmarks.compiler import step_shapes
from kireji.training.checks import check_batches, checked
from kireji.training.hardware.devices import Devices
from kireji.training.planning import fingerprint
from kireji.training.planning.fingerprint import ClassStats, Fingerprint
from kireji.training.planning.planner import ComputeBudget, named_budget
from kireji.training.resolve import set_up
from tests import medical
from tests.folders import masks_folder

LAPTOP = ComputeBudget(1.2e14, 1, 16e9)


def auto(**keys):
    return kireji.override(kireji.get("unetr_auto"), {key.replace("__", "."): value for key, value in keys.items()})


def data(shape, thickness, spacing=None, train=100, sided=False):
    classes = {0: ClassStats(0.9, 100, 1), 1: ClassStats(0.1, thickness, 1)}
    return Fingerprint(
        shape, spacing or (1.0,) * len(shape), train, 20, 20, classes, 0, () if sided else tuple(range(len(shape)))
    )


def plan(found, budget=LAPTOP, named=None, origin=None, minutes=15, **keys):
    kind = "decathlon" if found.rank == 3 else "mask_folder"
    keys |= {"train__minutes": minutes} if minutes else {}
    draft = kireji.Draft(checked(auto(data__kind=kind, **keys)), named, origin)
    kireji.SegmentationPlanner()(draft, found, budget)
    return checked(kireji.override(draft.experiment, {"plan.chosen": draft.chosen}))


def test_a_fingerprint_measures_thickness_pieces_and_sides():
    rows, columns = np.indices((80, 120))
    masks = np.zeros((10, 80, 120), np.uint8)
    for shift, mask in enumerate(masks):
        mask[np.hypot(rows - 25 - 3 * shift, columns - 25) < 20] = 1
        mask[np.hypot(rows - 52 + 3 * shift, columns - 95) < 8] = 2
        mask[np.hypot(rows - 52 + 3 * shift, columns - 70) < 8] = 2
    examples = kireji.InMemory({"inputs": np.zeros((10, 4, 4, 3), np.uint8), "targets": masks})
    found = fingerprint.take(kireji.FakeMasks(), kireji.Splits(examples, examples), background=0)
    assert found.shape == (80, 120) and [shape.in_one_piece for shape in found.classes.values()] == [1, 1, 0]
    assert [found.classes[label].thickness for label in (1, 2)] == pytest.approx([20, 8], rel=0.06)
    assert found.classes[1].share == pytest.approx(math.pi * 400 / 9600, rel=0.02)
    assert found.symmetric_axes == (0,)


def measured(masks):
    examples = kireji.InMemory({"inputs": np.zeros((len(masks), 1, 1, 3), np.uint8), "targets": masks})
    return fingerprint.take(kireji.FakeMasks(classes=tuple("abcd")), kireji.Splits(examples, examples), background=0)


@pytest.mark.parametrize(
    ("left", "right", "symmetric"),
    [
        (np.s_[::10], np.s_[::10], (0,)),
        (np.s_[::10], np.s_[5::10], (0,)),
        *((np.s_[at : at + 1], np.s_[:0], (0,)) for at in (0, 99, 199)),
        (np.s_[:0], np.s_[:0], (0, 1)),
    ],
    ids=["together", "apart", "only first", "only in the middle", "only last", "absent"],
)
def test_a_rare_class_that_keeps_to_one_side_forbids_that_flip(left, right, symmetric):
    masks = np.zeros((200, 16, 16), np.uint8)
    masks[:, 6:10, 6:10], masks[left, 6:10, 1:3], masks[right, 6:10, 13:15] = 1, 2, 3
    assert measured(masks).symmetric_axes == symmetric


def test_a_rare_class_on_either_side_allows_the_flip_and_keeps_its_share():
    masks = np.zeros((200, 16, 16), np.uint8)
    masks[:, 6:10, 6:10], masks[::20, 6:10, 1:3], masks[10::20, 6:10, 13:15] = 1, 2, 2
    found = measured(masks)
    assert found.symmetric_axes == (0, 1)
    assert [found.classes[label].share for label in (1, 2)] == pytest.approx([np.mean(masks == c) for c in (1, 2)])


def test_a_ct_window_comes_from_the_foreground(tmp_path):
    for number in range(4):
        labels = np.pad(np.ones((10, 10, 10), np.uint8), 2)
        voxels = np.where(labels, np.random.default_rng(number).uniform(400, 900, labels.shape), -800)
        medical.write_nifti(tmp_path / f"images/{number}.nii.gz", voxels.astype(np.float32))
        medical.write_nifti(tmp_path / f"labels/{number}.nii.gz", labels)
    source, splits = fingerprint.first_look(auto(data__dir=tmp_path, data__modalities="CT").data)
    assert fingerprint.take(source, splits, 0).ct_range == pytest.approx((400, 900), abs=25)


def test_the_folder_picks_the_source(tmp_path):
    medical.write_pairs(tmp_path / "volumes", count=2)
    volumes = auto(data__dir=tmp_path / "volumes", data__spacing="1,1,2").data
    assert volumes == kireji.Decathlon(dir=str(tmp_path / "volumes"), spacing=(1, 1, 2))
    assert auto(data__dir=masks_folder(tmp_path / "images")).data.kind == "mask_folder"


def test_thin_structures_keep_every_pixel_and_broad_ones_are_seen_whole():
    thin, broad = plan(data((1000, 1300), 3)), plan(data((1000, 1300), 200))
    assert (thin.data.tiles, thin.data.scale, thin.model.stride) == (True, 1, 1)
    assert not broad.data.tiles and broad.data.original_masks and broad.model.stride == 4
    assert broad.data.size[1] / broad.data.size[0] == pytest.approx(1.3, abs=0.1)
    assert plan(replace(data((1000, 1300), 3), valid=1000)).data.scale < 0.5


def test_volumes_go_by_slices_by_anisotropic_blocks_or_by_cubes():
    slices = plan(data((9, 200, 200), 8, (10, 1.5, 1.5)))
    assert slices.data.size[0] == 1 and slices.augment.thick_axis == 0 and 0 not in slices.augment.flip
    assert plan(data((256, 256, 60), 8, (1, 1, 4))).model.delays == (0, 0, 2)
    cubes = plan(data((100, 100, 100), 8))
    assert not cubes.model.delays and max(cubes.data.size) - min(cubes.data.size) <= 8
    assert plan(data((100, 100, 100), 8), model__pretrained="a/b").data.size[2] == 1


def test_flags_win_even_where_they_spell_a_default():
    found = data((300, 300), 50)
    assert (
        plan(found).augment.rotate > 0
        and plan(found).augment.flip
        and not plan(data((300, 300), 50, sided=True)).augment.flip
    )
    given = plan(found, augment__rotate=0, augment__flip="", model__stride=1, model__pretrained="none", data__size=64)
    assert (given.augment.rotate, given.augment.flip, given.model.stride, given.data.size) == (0, (), 1, (64, 64))
    assert given.model.encoder_input == "stem" and "model.stride" not in given.plan.chosen


@pytest.mark.parametrize("seed", range(24))
def test_any_data_on_any_hardware_gets_a_plan_that_fits(seed):
    rng, rank = np.random.default_rng(seed), 2 + seed % 2

    def between(low, high, size=None):
        return np.exp(rng.uniform(np.log(low), np.log(high), size))

    shape = tuple(between(3, 6000 if rank == 2 else 600, rank).astype(int).tolist())
    spacing = tuple(between(0.3, 8, 3).tolist()) if rank == 3 else None
    work, seconds = between(1e12, 1e20), between(30, 1e5)
    budget = ComputeBudget(work, int(rng.choice([1, 3, 8])), between(4e9, 8e10), seconds, work / seconds)
    experiment = plan(data(shape, between(1, 300), spacing, int(between(2, 1e5))), budget)
    check_batches(experiment, budget.devices)
    assert experiment.train.batch_size / budget.devices * math.prod(experiment.data.size) <= budget.positions_that_fit


@pytest.mark.parametrize(("depth", "frozen"), [(2, 0), (6, 2), (24, 20)])
def test_the_last_blocks_train_at_any_depth(depth, frozen):
    assert plan(data((400, 400), 60), model__encoder__depth=depth).optimizer.frozen_blocks == frozen


def test_the_test_split_costs_the_plan_nothing():
    assert plan(replace(data((1000, 1300), 3), test=20_000)) == plan(data((1000, 1300), 3))


def test_a_minute_goes_to_a_probe_unless_only_a_stem_can_see_the_classes():
    minute = ComputeBudget(1e13, 1, 16e9, seconds=50, rate=1.7e11)
    broad, thin = plan(data((400, 400), 60), minute), plan(data((400, 400), 2), minute)
    assert broad.train.steps == 0 and broad.train.probe_examples == 100 and broad.model.probe
    assert thin.train.steps is None and thin.model.pretrained == "none" and not thin.train.probe_examples
    longer = plan(data((400, 400), 60))
    assert longer.train.steps is None and longer.train.probe_examples and longer.model.probe


def test_a_trained_decoder_or_a_flag_leaves_no_room_for_a_probe():
    found, minute = data((400, 400), 60), ComputeBudget(1e13, 1, 16e9, seconds=50, rate=1.7e11)
    without = plan(found, minute, model__probe=0)
    assert without.train.steps is None and not (without.train.probe_examples or without.optimizer.multipliers)
    origin = kireji.StemUNETR(stride=2, features=24, probe=2)
    further = plan(found, minute, origin=origin, model__pretrained="a/b")
    assert (further.model.features, further.model.probe, further.train.probe_examples) == (24, 2, 0)


def test_costs_follow_the_encoder_that_is_named():
    def pixels(size):
        return math.prod(plan(data((600, 600), 90), named=kireji.Encoder(size=size), model__pretrained="a/b").data.size)

    assert pixels("Ti") > pixels("S") > pixels("B")
    large = plan(data((600, 600), 90), named=kireji.Encoder(size="L"), model__pretrained="a/b")
    assert large.optimizer.frozen_blocks == 21


@pytest.mark.parametrize("keys", [{"data__tiles": False}, {"data__tiles": True, "data__scale": 1.0}])
def test_epochs_shape_a_plan_as_their_steps_do(keys):
    found, keys = data((256, 256), 30, train=40), keys | {"data__size": 128, "train__batch_size": 4}
    steps = 2 * 40 * (4 if keys["data__tiles"] else 1) // 4
    by_epochs, by_steps = (
        plan(found, minutes=None, **keys, **n) for n in ({"train__epochs": 2}, {"train__steps": steps})
    )
    assert (by_epochs.augment, by_epochs.optimizer) == (by_steps.augment, by_steps.optimizer)
    assert by_epochs.augment.zoom < plan(found, minutes=None, **keys).augment.zoom


def test_more_work_never_gives_a_smaller_plan():
    found, encoders = data((1500, 1500), 30, train=5000), ["small", "base", "large"]
    plans = [plan(found, ComputeBudget(work, 1, 8e10)) for work in np.geomspace(3e13, 2e19, 16)]
    sizes = np.array([(encoders.index(p.model.pretrained.rpartition("-")[2]), -p.model.stride) for p in plans])
    assert (np.diff(sizes, axis=0) >= 0).all() and sizes[[0, -1], 0].tolist() == [0, 2]
    assert plans[-1].train.batch_size > plans[0].train.batch_size and plans[-1].optimizer.frozen_blocks == 0


def test_without_a_budget_the_length_comes_from_the_data():
    def positions(train):
        experiment = plan(data((400, 400), 30, train=train), named_budget(None, "H100"), minutes=None)
        return experiment.train.steps * experiment.train.batch_size * math.prod(experiment.data.size)

    assert 5 * positions(30) < positions(300) < positions(3000) / 5


# Each has its fingerprint, then nnU-Net's published patch and batch. It takes 250,000 steps.
PUBLISHED = {
    "acdc": (data((216, 256, 9), 8, (1.56, 1.56, 10), train=160), 256 * 224, 56),
    "liver": (data((512, 512, 482), 14, (0.77, 0.77, 1), train=105), 128**3, 2),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_an_a100_gets_a_plan_of_nnu_nets_order_that_lowers_for_cuda(name):
    found, patch, batch = PUBLISHED[name]
    experiment = plan(found, named_budget(None, "A100"), minutes=None)
    ours = math.prod(experiment.data.size), experiment.train.batch_size, experiment.train.steps
    assert np.divide(ours, (patch, batch, 250_000)) == pytest.approx(1, abs=0.75), ours
    assert experiment.model.stride == 1 and experiment.model.features == 32
    keys = {"data.fake": True, "train.precision": "bfloat16"}
    setup = set_up(kireji.override(experiment, keys), Devices(1, platform="gpu"))
    program, arguments = step_shapes(setup)
    assert "stablehlo.convolution" in jax.jit(program).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
