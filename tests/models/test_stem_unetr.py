"""The UNETR with a convolutional stem, its losses, and the augmentations that came with it."""

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import kireji
from kireji.data.augment import colour
from kireji.data.targets import TARGETS
from kireji.models.layers.linear import interpolate
from kireji.training.hardware.devices import AXIS

SMALL = kireji.Encoder(width=8, depth=1, heads=2, mlp=8)
RNG = np.random.default_rng(0)


class Interpolation(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_it_is_linear_resizing(self):
        x = RNG.normal(size=(2, 3, 4, 5, 2)).astype(np.float32)
        ours = self.variant(lambda x: interpolate(x, (4, 1, 2)))(x)
        chex.assert_trees_all_close(ours, jax.image.resize(x, (2, 12, 4, 10, 2), "linear"), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "keys", "tokens", "coarse"),
    [
        ((16, 24), {"stride": 2}, (2, 3), [(4, 6), (2, 3)]),
        ((16, 1, 24), {"encoder_input": "stem"}, (2, 3), [(8, 1, 12), (4, 1, 6)]),
        ((16, 16, 6), {"encoder_input": "stem", "delays": (0, 0, 2)}, (3, 2, 2), [(8, 8, 6), (4, 4, 6)]),
    ],
)
def test_slices_and_thick_axes_get_their_own_grids(shape, keys, tokens, coarse):
    model = kireji.StemUNETR(encoder=SMALL, levels=3, features=2, deep_supervision=True, **keys).resolve(shape, None)
    network = hk.transform_with_state(lambda x: model(x, 5, kireji.Mode(train=True)))
    x, key = jnp.zeros((2, *shape, 1)), jax.random.key(0)
    outputs, _ = jax.eval_shape(lambda: network.apply(*network.init(key, x), key, x))
    chex.assert_shape(outputs["main"], (2, *shape, 5))
    assert [logits.shape[1:-1] for logits in outputs["coarse"]] == coarse and model.encoder.grid == tokens


def test_batch_dice_sums_over_all_devices():
    logits, targets = RNG.normal(size=(4, 2, 6, 3)), np.eye(3)[RNG.integers(3, size=(4, 2, 6))]
    loss = jax.pmap(lambda x, t: kireji.BatchDice()(x, {"targets": t, "rows": None}), AXIS)(logits, targets)
    p = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    expected = 1 - np.mean((2 * (p * targets).sum((0, 1, 2)) + 1) / ((p + targets).sum((0, 1, 2)) + 1))
    np.testing.assert_allclose(loss, np.full((4, 2), expected), rtol=1e-5)


def test_deep_supervision_is_the_cross_entropy_of_the_repeated_outputs():
    targets = np.eye(3, dtype=np.float32)[RNG.integers(3, size=(2, 4, 4))]
    targets[:, 0] = 0
    coarse = [RNG.normal(size=(2, side, side, 3)) for side in (2, 1)]
    batch = {"targets": targets, "class_weights": 1.0, "outputs": {"coarse": coarse}}
    each = [kireji.CrossEntropy()(x.repeat(n, 1).repeat(n, 2), batch) for x, n in zip(coarse, (2, 4), strict=True)]
    np.testing.assert_allclose(kireji.DeepSupervision()(targets, batch), each[0] / 2 + each[1] / 4, rtol=1e-5)


def test_blur_gamma_and_low_resolution():
    image = RNG.random((21, 21, 2), np.float32)
    blurred = ndimage.gaussian_filter(image, (1.2, 1.2, 0), truncate=6)
    np.testing.assert_allclose(colour.blurred(image, 1.2)[7:-7, 7:-7], blurred[7:-7, 7:-7], atol=1e-5)
    halved = ndimage.zoom(image[::2, ::2], (21 / 11, 21 / 11, 1), order=1)
    np.testing.assert_allclose(colour.coarsened(image, 0.5), halved, atol=1e-5)
    np.testing.assert_allclose(colour.gamma(jnp.array([-2.0, 0.0, 2.0]), 2), [-2, -1, 2])


def test_thick_slices_are_never_mixed():
    image = np.broadcast_to(np.arange(3, dtype=np.float32)[None, :, None, None], (9, 3, 9, 1))
    sample = kireji.Sample(image, image[..., 0].astype(np.uint8), TARGETS["mask"], False)
    augment = kireji.Augment(rotate=90, zoom=0.2, blur=2, thick_axis=1)
    changed = jax.jit(lambda key: vars(augment.example(key, sample))["image"])(jax.random.key(1))
    np.testing.assert_allclose(changed[3:6, :, 3:6], image[3:6, :, 3:6], atol=1e-5)
    assert not np.allclose(changed, image)
