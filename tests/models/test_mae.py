import chex
import jax
import numpy as np
import pytest
from absl.testing import parameterized

from kireji.models.mae import MaskedAutoencoder
from tests.models.test_models import SMALL, TRAIN, build, noise

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)


def patches_of(x):
    """`[patches, values]` of one example, by slicing."""
    corners = np.ndindex(*(side // 4 for side in x.shape[:-1]))
    return np.stack([x[tuple(slice(4 * at, 4 * at + 4) for at in corner)].ravel() for corner in corners])


class MaskedAutoencoderTest(chex.TestCase):
    @chex.variants(with_jit=True, with_pmap=True)
    @parameterized.named_parameters(("image", (8, 16, 3)), ("volume", (8, 8, 8, 1)))
    def test_it_predicts_hidden_patches_from_the_visible_ones_alone(self, shape):
        model, x = MaskedAutoencoder(encoder=SMALL, decoder_width=12, decoder_depth=1), noise(2, *shape)
        params, state, apply = build(lambda x: model(x, shape[-1], TRAIN), x)
        run = self.variant(lambda x: apply(params, state, KEY, x)[0])
        outputs = jax.device_get(run(x))
        hidden = outputs["hidden"]
        assert hidden.reshape(2, -1).mean(1).tolist() == [0.75, 0.75] and (hidden[0] != hidden[1]).any()
        np.testing.assert_array_equal(outputs["main"][~hidden], x[~hidden])

        def predictions_and_targets(x, rebuilt):
            truth, rebuilt = (patches_of(array[0])[patches_of(hidden[0]).all(1)] for array in (x, rebuilt))
            mean, std = truth.mean(1, keepdims=True), np.sqrt(truth.var(1, keepdims=True) + 1e-6)
            return (rebuilt - mean) / std, (truth - mean) / std

        predicted, wanted = predictions_and_targets(x, outputs["main"])
        assert outputs["patch_error"][0] == pytest.approx(np.square(predicted - wanted).mean(), rel=1e-4)
        for changed, has_effect in ((hidden, False), (~hidden, True)):
            other = np.where(changed, noise(*x.shape, seed=1), x)
            again, _ = predictions_and_targets(other, np.asarray(run(other)["main"]))
            assert np.allclose(again, predicted, atol=1e-5) != has_effect
