import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from scipy import ndimage

from kireji.data.augment import Augment, colour, geometry, mixing
from kireji.data.augment.randaugment import randaugment
from kireji.data.sources.fake import FakeLabels, FakeMasks
from tests.helpers import photo

KEY = jax.random.key(0)
PIXELS = (np.asarray(photo(1)) + np.random.default_rng(0).integers(-25, 25, (40, 48, 3))).astype(np.uint8)


@pytest.mark.parametrize(
    ("ours", "pillow", "levels"),
    [
        (colour.autocontrast, ImageOps.autocontrast, 1),
        (colour.equalize, ImageOps.equalize, 0),
        (colour.invert, ImageOps.invert, 0),
        (lambda x: colour.posterize(x, 4), lambda x: ImageOps.posterize(x, 4), 0),
        (lambda x: colour.solarize(x, 140), lambda x: ImageOps.solarize(x, 140), 0),
        (lambda x: colour.solarize_add(x, 110), lambda x: x.point(lambda v: min(v + 110, 255) if v < 128 else v), 0),
        (lambda x: colour.saturation(x, 1.9), lambda x: ImageEnhance.Color(x).enhance(1.9), 1),
        (lambda x: colour.contrast(x, 1.9), lambda x: ImageEnhance.Contrast(x).enhance(1.9), 1),
        (lambda x: colour.brightness(x, 0.4), lambda x: ImageEnhance.Brightness(x).enhance(0.4), 1),
        (lambda x: colour.sharpness(x, 1.9), lambda x: ImageEnhance.Sharpness(x).enhance(1.9), 1),
        (lambda x: colour.hue(x, 1 / 3), lambda x: np.roll(x, 1, -1), 0),
    ],
)
def test_colour_operations_agree_with_pillow(ours, pillow, levels):
    result = np.rint(255 * np.asarray(jax.jit(ours)(PIXELS / np.float32(255))))
    assert np.abs(result - np.asarray(pillow(Image.fromarray(PIXELS)))).max() <= levels


class WarpTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_agrees_with_scipy(self):
        image = PIXELS[..., :1].astype(np.float32)
        matrix = np.asarray(
            geometry.compose(
                geometry.rotation(20.0), geometry.shear(0.2, 1), geometry.translation(jnp.array([2.0, -3.0]))
            )
        )
        centre = (np.array([40, 48]) - 1) / 2
        expected = ndimage.affine_transform(
            image[..., 0], matrix[:2, :2], matrix[:2, 2] + centre - matrix[:2, :2] @ centre, order=1, cval=np.nan
        )
        warp = self.variant(lambda x: geometry.sample_at(x, geometry.positions(matrix, x.shape[:-1]), -1.0))
        warped = np.asarray(warp(image))[..., 0]
        np.testing.assert_allclose(warped[~np.isnan(expected)], expected[~np.isnan(expected)], atol=1e-2)
        assert warped[0, 0] == -1


class PixelVolumes(FakeMasks):
    rank = 3


@pytest.mark.slow
@pytest.mark.parametrize("rank", [2, 3])
def test_masks_move_with_their_images(rank):
    data = FakeMasks() if rank == 2 else PixelVolumes()
    mask = np.random.default_rng(0).integers(0, 3, (4,) * rank, np.uint8)
    for axis in range(rank):
        mask = mask.repeat(8, axis)
    batch = {"inputs": np.stack([255 * np.eye(3, dtype=np.uint8)[mask]] * 4), "targets": np.stack([mask] * 4)}
    augment = Augment(flip=tuple(range(rank)), rotate=35, crop_area=0.7, zoom=0.2, shift=0.1)
    result = jax.device_get(jax.jit(lambda b: augment(KEY, b, jnp.arange(4), data, None))(batch))
    inside = result["targets"].sum(-1) == 1
    assert set(np.unique(result["targets"])) == {0, 1} and 0.6 < inside.mean() < 1
    assert (result["inputs"].argmax(-1) == result["targets"].argmax(-1))[inside].mean() > 0.99
    assert (result["inputs"][~inside] == -1).all()
    assert (result["targets"][0] != result["targets"][1]).mean() > 0.1


@pytest.mark.slow
def test_one_batch_is_the_same_on_one_device_and_on_four():
    augment = Augment(
        flip=(1,),
        brightness=0.2,
        hue=0.1,
        noise=0.02,
        randaugment=2,
        mixup=1,
        mixup_count=4,
        cutmix=1,
        label_smoothing=0.1,
    )
    batch = {"inputs": np.stack([photo(i, (12, 12)) for i in range(8)]), "targets": np.arange(8) % 4}
    whole = jax.jit(lambda key, b: augment(key, b, jnp.arange(8), FakeLabels(), None))
    split = jax.pmap(lambda key, b, rows: augment(key, b, rows, FakeLabels(), "i"), "i", in_axes=(None, 0, 0))
    for key in jax.random.split(KEY, 6):
        parts = split(key, *jax.tree.map(lambda x: x.reshape(4, 2, *x.shape[1:]), (batch, np.arange(8))))
        expected = whole(key, batch)
        chex.assert_trees_all_close(jax.tree.map(lambda x: np.concatenate(np.asarray(x)), parts), expected, atol=1e-5)
        np.testing.assert_allclose(expected["targets"].sum(-1), 1, atol=1e-6)
        assert expected["targets"].min() >= 0.1 / 4 - 1e-6


@pytest.mark.slow
def test_mixup_blends_rolled_copies_by_sorted_dirichlet_weights():
    x = np.random.default_rng(0).normal(size=(5, 2, 2, 1)).astype(np.float32)
    inputs, targets = jax.jit(jax.vmap(lambda key: mixing.mixup(key, x, np.eye(5), 1.0, 3, None)))(
        jax.random.split(KEY, 2000)
    )
    weights = np.asarray(targets[:, 2, 2::-1])
    np.testing.assert_allclose(inputs[0], sum(w * np.roll(x, i, 0) for i, w in enumerate(weights[0])), atol=1e-6)
    np.testing.assert_allclose(
        weights.mean(0), [11 / 18, 5 / 18, 2 / 18], atol=0.015
    )  # The order statistics of Dirichlet(1, 1, 1).


@pytest.mark.slow
def test_cutmix_labels_match_the_pasted_area():
    x = np.arange(2, dtype=np.float32)[:, None, None, None] * np.ones((2, 16, 16, 1), np.float32)
    inputs, targets = jax.jit(jax.vmap(lambda key: mixing.cutmix(key, x, np.eye(2), 1.0, None)))(
        jax.random.split(KEY, 50)
    )
    np.testing.assert_allclose(inputs.mean((2, 3, 4)), targets[..., 1], atol=1e-6)
    assert targets[:, 0, 1].std() > 0.1


@pytest.mark.slow
def test_randaugment_draws_colour_or_geometry():
    image = PIXELS[:16, :16] / np.float32(255)
    images, matrices = jax.jit(jax.vmap(lambda key: randaugment(key, image, 1, 8)))(jax.random.split(KEY, 800))
    moved, recoloured = (np.asarray(matrices) != np.eye(3)).any((1, 2)), (np.asarray(images) != image).any((1, 2, 3))
    assert moved.mean() == pytest.approx(5 / 16, abs=0.05)
    assert not (moved & recoloured).any() and recoloured.mean() > 0.5


def test_rescaling_changes_a_quarter_of_the_examples_by_up_to_its_factor():
    mask = np.pad(np.ones((400, 8, 8), np.uint8), [(0, 0), (28, 28), (28, 28)])
    batch = {"inputs": np.repeat(255 * mask[..., None], 3, -1), "targets": mask}
    source = FakeMasks(size=(64, 64), classes=("a", "b"))
    moved = Augment(rescale=2)(KEY, batch, np.arange(400), source, None)
    sides = np.sqrt(np.asarray(moved["targets"][..., 1]).sum((1, 2))) / 8
    assert 0.15 < np.mean(sides != 1) < 0.3 and 1.7 < sides.max() < 2.1 and np.mean(sides < 0.8) > 0.04
