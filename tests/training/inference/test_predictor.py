"""Mirroring, ensembles, components and surfaces."""

import shutil

import jax
import numpy as np
import pytest
from scipy import ndimage
from skimage import measure

import kireji
from kireji.training.inference.ensemble import Ensemble
from kireji.training.tasks import metrics
from tests.helpers import ok, refused

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)


def test_mirroring_averages_the_flips_of_the_axes_that_training_flipped(segmenter):
    plain = kireji.load(segmenter)
    flips = [np.flip(plain(np.flip(IMAGES, axes)), axes) for axes in ((), 1, 2, (1, 2))]
    mirrored = kireji.load(segmenter, changes={"train.mirror": True, "augment.flip": (0, 1)})
    np.testing.assert_allclose(mirrored(IMAGES), np.mean(flips, axis=0), atol=1e-5)
    assert np.abs(flips[0] - flips[2]).max() > 0.01


def test_an_ensemble_is_the_mean_of_its_members_and_can_be_exported(segmenter, classifier, tmp_path):
    one = kireji.load(segmenter)
    other = kireji.Trained(one.experiment, jax.tree.map(lambda leaf: 0.9 * leaf, one.weights), "other")
    np.testing.assert_allclose(Ensemble.of([one, other], "ab")(IMAGES), (one(IMAGES) + other(IMAGES)) / 2, atol=1e-5)

    early = shutil.copytree(segmenter, tmp_path / "with, comma", ignore=shutil.ignore_patterns("24"))
    ok("export", f"--workdir={segmenter}", f"--workdir={early}", "--mirror", f"--output={tmp_path}/export")
    members = [kireji.load(run, changes={"train.mirror": True})(IMAGES) for run in (segmenter, early)]
    np.testing.assert_allclose(kireji.load(tmp_path / "export")(IMAGES), np.mean(members, axis=0), atol=1e-5)
    assert "task.kind" in refused("evaluate", f"--workdir={segmenter}", f"--workdir={classifier}")


def test_strays_are_all_but_scikit_images_largest_component():
    region = np.random.default_rng(0).random((30, 30)) > 0.65
    pieces = measure.label(region)
    largest = max(measure.regionprops(pieces), key=lambda piece: piece.area).label
    np.testing.assert_array_equal(metrics.strays(region), region & (pieces != largest))


def test_the_largest_component_is_kept_only_where_validation_gains():
    source, task = (
        kireji.FakeMasks(classes=("background", "one", "pair")),
        kireji.Segmentation(try_largest_component=(1, 2)),
    )
    truth = np.uint8([[1, 1, 0, 0, 0, 2, 2, 0, 2]])
    prediction = np.uint8([[1, 1, 0, 1, 0, 2, 2, 0, 2]])
    stats = {name: row[None] for name, row in task.measure_example(prediction, {"targets": truth}, source).items()}
    tuned = task.tuned(stats, source)
    assert tuned["largest_component"] == [1]
    logits = np.eye(3)[prediction][None]
    np.testing.assert_array_equal(kireji.Segmentation(**tuned).infer(lambda _: logits, logits, (1, 9), source), truth)


def test_surface_scores_are_in_physical_units():
    slab = np.zeros((12, 3, 3), bool)
    slab[2] = True
    assert metrics.surface_scores(np.roll(slab, 3, 0), slab, (2.5, 1, 1), tolerance=7) == (0, 7.5)
    assert metrics.surface_scores(np.roll(slab, 3, 0), slab, (2.5, 1, 1), tolerance=7.5) == (1, 7.5)
    assert metrics.surface_scores(slab & False, slab, (1, 1, 4 / 3), 1) == (0, pytest.approx(13))
    assert np.isnan(metrics.surface_scores(slab & False, slab & False, (1, 1, 1), 1)).all()


@pytest.mark.hub
@pytest.mark.parametrize(("shape", "spacing"), [((30, 40), (0.7, 1.3)), ((20, 24, 9), (1.5, 1.5, 4.0))])
def test_surface_scores_are_monais(shape, spacing):
    import torch
    from monai import metrics as monai

    ours, theirs = (
        ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2) > 0.03 for seed in (0, 1)
    )
    pair = [torch.tensor(region[None, None]) for region in (ours, theirs)]
    dice = monai.compute_surface_dice(*pair, [2.0], include_background=True, spacing=spacing)
    distance = monai.compute_hausdorff_distance(*pair, include_background=True, percentile=95, spacing=spacing)
    assert metrics.surface_scores(ours, theirs, spacing, 2.0) == pytest.approx((dice.item(), distance.item()), rel=1e-5)
