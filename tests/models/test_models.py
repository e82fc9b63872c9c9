import functools
from dataclasses import replace
from unittest import mock

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from scipy import ndimage, special

import kireji
from kireji.models.base import Mode
from kireji.models.layers import kernels, norms
from kireji.models.layers import linear as layers
from kireji.models.layers.initialize import blanks, draw
from kireji.models.layers.positions import sincos
from kireji.models.resnet import ResNet
from kireji.models.stem_unetr import StemUNETR
from kireji.models.unetr import UNETR
from kireji.models.vit import Encoder, ViT
from kireji.training.network import count

SMALL = Encoder(patch=4, width=8, depth=2, heads=2, mlp=8)
TRAIN = Mode(train=True)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def build(function, x):
    """The weights of `function(x)`, and its pure form."""
    params, state, _ = blanks(function, x.shape)
    return draw(params, 0), draw(state, 0), hk.transform_with_state(function).apply


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "shape", "classes", "parameters"),
    [
        # MONAI's UNETRs train 87.71M, 6.57M and 92.78M parameters.
        (kireji.get("unetr_pets_scratch").model, (256, 256, 3), 3, 87_708_947),
        (UNETR(encoder=Encoder(size="Ti", qkv_bias=False), norm="instance"), (128, 128, 3), 3, 6_574_163),
        (kireji.get("unetr_msd").model, (96, 96, 96, 1), 14, 92_784_046),
        # The published ViT-B/16 and ResNet-50, less the class token's position, which is folded into the token.
        (ViT(encoder=Encoder(size="B")), (224, 224, 3), 1000, 86_567_656 - 768),
        (ResNet(), (224, 224, 3), 1000, 25_557_032),
    ],
)
def test_parameter_counts(model, shape, classes, parameters):
    assert count(blanks(lambda x: model(x, classes, TRAIN), (1, *shape))[0]) == parameters


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["batch", "group", "instance"])
@pytest.mark.parametrize("space", [(8, 20), (8, 4, 12)])
def test_unetr_keeps_any_shape_that_the_patch_divides(norm, space):
    params, state, shape = blanks(lambda x: UNETR(encoder=SMALL, features=2, norm=norm)(x, 5, TRAIN), (2, *space, 1))
    assert shape == (2, *space, 5)
    assert bool(state) == (norm == "batch")
    assert params["encoder/positions"]["embedding"].shape == (*(n // 4 for n in space), 8)


class BatchNormTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_three_modes_and_evaluation(self):
        x = 3 * noise(6, 4, 2) + 2
        fresh, running = (x - x.mean((0, 1))) / np.sqrt(x.var((0, 1)) + 1e-5), x / np.sqrt(1 + 1e-5)
        cases = [
            ("update", TRAIN, fresh, True),
            ("batch", TRAIN, fresh, False),
            ("frozen", TRAIN, running, False),
            ("update", Mode(), running, False),
        ]
        for statistics, mode, expected, updates in cases:
            params, state, apply = build(lambda x, s=statistics, m=mode: norms.BatchNorm(statistics=s)(x, m), x)
            y, new = self.variant(apply)(params, state, None, x)
            chex.assert_trees_all_close(y, expected, atol=1e-5)
            moved = {"~": {"mean": 0.1 * x.mean((0, 1)), "variance": 0.9 + 0.1 * x.var((0, 1))}}
            chex.assert_trees_all_close(dict(new), moved if updates else state, atol=1e-5)


@pytest.mark.parametrize(("dtype", "mean"), [(jnp.float32, 1e4), (jnp.bfloat16, 100.0)])
def test_batch_norm_variance_survives_a_large_mean(dtype, mean):
    x = jnp.asarray(noise(512, 2) + mean, dtype)
    params, state, apply = build(lambda x: norms.BatchNorm(momentum=0)(x, TRAIN), x)
    y, state = jax.jit(apply)(params, state, None, x)
    chex.assert_type(y, dtype)
    np.testing.assert_allclose(state["~"]["variance"], np.asarray(x, np.float64).var(0), rtol=1e-3)


@pytest.mark.parametrize("sync", [True, False])
def test_batch_norm_across_four_devices(sync):
    x = noise(4, 3, 2) + np.arange(4, dtype=np.float32)[:, None, None]
    params, state, _ = build(lambda x: norms.BatchNorm()(x, TRAIN), x[0])
    apply = hk.transform_with_state(lambda x: norms.BatchNorm(sync=sync)(x, replace(TRAIN, axis_name="i"))).apply
    y, _ = jax.pmap(lambda x: apply(params, state, None, x), "i")(x)
    axes = (0, 1) if sync else 1
    np.testing.assert_allclose(
        y, (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5), atol=1e-4
    )


def plain_norm(x, axes):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + 1e-5)


def test_a_norms_first_and_second_gradients_equal_the_plain_formulas():
    x, g, direction = noise(2, 5, 3) + 1, noise(2, 5, 3, seed=1), noise(2, 5, 3, seed=2)

    def gradients(norm):
        first = jax.grad(lambda x: (jnp.sin(norm(x)) * g).sum())
        second = jax.grad(lambda x: (first(x) * direction).sum())
        return jax.jit(lambda x: (first(x), second(x)))(x)

    ours = gradients(lambda x: norms.instance_norm(x, 1e-5))
    chex.assert_trees_all_close(ours, gradients(lambda x: plain_norm(x, 1)), atol=1e-4)


def test_batch_norms_gradient_on_four_devices_is_that_of_the_whole_batch():
    x, g = noise(4, 3, 2) + np.arange(4, dtype=np.float32)[:, None, None], noise(4, 3, 2, seed=1)
    params, state, _ = build(lambda x: norms.BatchNorm()(x, TRAIN), x[0])
    apply = hk.transform_with_state(lambda x: norms.BatchNorm()(x, replace(TRAIN, axis_name="i"))).apply
    ours = jax.pmap(jax.grad(lambda x, g: (apply(params, state, None, x)[0] * g).sum()), "i")(x, g)
    np.testing.assert_allclose(ours, jax.grad(lambda x: (plain_norm(x, (0, 1)) * g).sum())(x), atol=1e-5)


@pytest.mark.parametrize(("channels", "groups"), [(8, 8), (64, 32), (48, 24)])
def test_group_norm(channels, groups):
    x = noise(2, 3, 3, channels)
    params, state, apply = build(lambda x: norms.group_norm(x, 0.0), x)
    split = x.reshape(2, 9, groups, -1)
    expected = (split - split.mean((1, 3), keepdims=True)) / split.std((1, 3), keepdims=True)
    np.testing.assert_allclose(jax.jit(apply)(params, state, None, x)[0], expected.reshape(x.shape), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("space", [(4, 6), (2, 4, 6)])
def test_matmul_forms_equal_their_convolutions(space):
    x, rank = noise(2, *space, 3), len(space)
    layout = tuple(part.replace("S", "DHW"[-rank:]) for part in ("NSC", "SIO", "NSC"))
    params, state, apply = build(lambda x: layers.upsample(x, 5, Mode(), "up"), x)
    kernel = np.flip(np.moveaxis(params["up"]["w"], 0, -2), range(rank))
    expected = jax.lax.conv_transpose(x, kernel, (2,) * rank, "VALID", dimension_numbers=layout)
    chex.assert_trees_all_close(apply(params, state, None, x)[0], expected, atol=1e-5)
    params, state, apply = build(lambda x: layers.embed_patches(x, 2, 5, Mode(), "patches"), x)
    expected = jax.lax.conv_general_dilated(x, params["patches"]["w"], (2,) * rank, "VALID", dimension_numbers=layout)
    chex.assert_trees_all_close(apply(params, state, None, x)[0], expected, atol=1e-5)


def value_and_gradients(function, *arguments):
    def both(*arguments):
        y, pull = jax.vjp(function, *arguments)
        return y, pull(noise(*y.shape, seed=9))

    return jax.jit(both)(*arguments)


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize(
    "space, taps",
    [((5, 6), (3, 3)), ((24, 5), (4, 3)), ((4, 5, 6), (3, 3, 3)), ((2, 16, 3), (3, 3, 3)), ((4, 5, 6), (2, 4, 1))],
)
def test_fast_convolution_equals_scipy_and_the_plain_gradient(space, taps, onednn, monkeypatch):
    monkeypatch.setattr(kernels, "has_onednn", lambda: onednn)
    x, w = noise(2, *space, 3), noise(*taps, 3, 4, seed=1)
    ours = value_and_gradients(lambda x, w: kernels.conv(x, w, Mode()), x, w)
    chex.assert_trees_all_close(ours, value_and_gradients(kernels.plain_conv, x, w), atol=1e-4, rtol=1e-4)
    origin = [size % 2 - 1 for size in taps]
    expected = sum(ndimage.correlate(x[1, ..., c], w[..., c, 2], mode="constant", origin=origin) for c in range(3))
    np.testing.assert_allclose(ours[0][1, ..., 2], expected, atol=1e-4)


def rounding(dtype=jnp.bfloat16):
    """The relative error of a product of exact inputs. oneDNN rounds its result to their type."""
    return 2**-8 if dtype == jnp.bfloat16 and kernels.has_onednn() else 1e-7


@pytest.mark.parametrize("space", [(24, 20), (6, 16, 10)])
def test_a_bfloat16_convolution_and_its_gradients_are_the_exact_ones_rounded_once(space):
    if not kernels.has_onednn():
        pytest.skip("only oneDNN convolves in bfloat16")
    shapes = [(2, *space, 16), (*[3] * len(space), 16, 32), (2, *space, 32)]
    x, w, g = (noise(*shape, seed=n).astype(jnp.bfloat16).astype(np.float32) for n, shape in enumerate(shapes))

    def with_gradients(conv):
        y, backward = jax.vjp(conv, x, w)
        return y, *backward(g)

    ours = jax.jit(lambda: with_gradients(lambda x, w: kernels.conv(x, w, Mode(bfloat16=True))))()
    chex.assert_type(ours, jnp.float32)
    chex.assert_trees_all_close(ours, with_gradients(kernels.plain_conv), rtol=rounding(), atol=1e-3)


def test_fast_matmul_equals_the_plain_one_and_in_bfloat16_comes_close():
    x, w = noise(2, 5, 16), noise(16, 7, seed=1)
    with jax.default_matmul_precision("highest"):
        exact = value_and_gradients(lambda x, w: kernels.matmul(x, w, Mode()), x, w)
        chex.assert_trees_all_close(exact, value_and_gradients(jnp.matmul, x, w), atol=1e-5)
    mixed = value_and_gradients(lambda x, w: kernels.matmul(x, w, Mode(bfloat16=True)), x, w)
    chex.assert_trees_all_close(mixed, value_and_gradients(jnp.matmul, x, w), atol=0.06)
    assert mixed[0].dtype == jnp.float32 and not np.allclose(mixed[0], x @ w, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_matmul_whose_rows_are_whole_pages_equals_numpys(dtype):
    shapes = [(96, 128), (128, 1024), (96, 1024)]
    x, w, g = (np.asarray(noise(*shape, seed=n).astype(dtype), np.float32) for n, shape in enumerate(shapes))
    y, pull = jax.vjp(jax.jit(lambda x, w: kernels.matmul(x, w, Mode(bfloat16=dtype != np.float32))), x, w)
    chex.assert_trees_all_close((y, *pull(g)), (x @ w, g @ w.T, x.T @ g), atol=1e-3, rtol=rounding(dtype))


def test_a_single_row_takes_a_bias_after_a_wide_matmul():
    x, w, b = noise(1, 8), noise(8, 1024, seed=1), noise(1024, seed=2)
    chex.assert_trees_all_close(
        jax.jit(lambda *a: kernels.matmul(*a[:2], Mode()) + a[2])(x, w, b), x @ w + b, atol=1e-4
    )


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("width", [768, 1024])
def test_a_gelu_leaves_its_input_alone_for_other_readers(exact, width):
    x, w = noise(128, 128), noise(128, width, seed=1) / 11

    def both(x, w):
        y = kernels.matmul(x, w, Mode())
        return kernels.gelu(y, exact, Mode()), y * y

    chex.assert_trees_all_close(jax.jit(both)(x, w), (jax.nn.gelu(x @ w, not exact), (x @ w) ** 2), atol=1e-3)


@pytest.mark.parametrize("queries, keys", [(5, 5), (4, 7), (6, 6)])
def test_padding_for_fused_attention_changes_no_value_and_no_gradient(queries, keys):
    qkv = [noise(2, tokens, 3, 4, seed=seed) for seed, tokens in enumerate((queries, keys, keys))]
    chex.assert_trees_all_close(
        value_and_gradients(lambda *qkv: kernels.fused_attention(*qkv, implementation="xla"), *qkv),
        value_and_gradients(lambda *qkv: kernels.attention(*qkv, Mode()), *qkv),
        atol=1e-5,
    )


@pytest.mark.parametrize("widths", [(128, 160), (160, 128), (128, 128)])
def test_a_wide_kernel_gradient_in_bfloat16_is_that_of_the_rounded_values(widths):
    def rounded(x):
        return np.asarray(x.astype(jnp.bfloat16), np.float64)

    x, w = noise(10, widths[0]), noise(*widths, seed=1)
    y, (_, gradient) = value_and_gradients(lambda x, w: kernels.matmul(x, w, Mode(bfloat16=True)), x, w)
    np.testing.assert_allclose(gradient, rounded(x).T @ rounded(noise(*y.shape, seed=9)), rounding(), atol=1e-4)


@pytest.mark.parametrize("mode", [Mode(), TRAIN])
def test_attention_and_gelu(mode):
    q, k, v = (noise(2, 5, 3, 4, seed=seed) for seed in range(3))
    chex.assert_trees_all_close(
        value_and_gradients(lambda *qkv: kernels.attention(*qkv, mode), q, k, v),
        value_and_gradients(jax.nn.dot_product_attention, q, k, v),
        atol=1e-5,
    )
    np.testing.assert_allclose(kernels.gelu(q, True, mode), q * special.ndtr(q), atol=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        UNETR(encoder=replace(SMALL, layer_scale=1.0, class_token=True, dropout=0.1)),
        ViT(encoder=SMALL),
        ResNet(blocks=(1, 1, 1, 1)),
    ],
)
def test_on_an_accelerator_activations_are_bfloat16_and_weights_float32(model):
    transformed = hk.transform_with_state(lambda x: model(x, 3, Mode(train=True, bfloat16=True, platform="tpu")))
    key, x = jax.random.key(0), jnp.zeros((2, 32, 32, 3))
    weights = jax.eval_shape(transformed.init, key, x)
    assert {leaf.dtype for leaf in jax.tree.leaves(weights)} == {np.dtype("float32")}
    equations = jax.make_jaxpr(transformed.apply)(*weights, key, x).eqns
    heavy = [e for e in equations if e.primitive.name in ("dot_general", "conv_general_dilated")]
    if isinstance(model, ViT):
        assert heavy.pop().outvars[0].aval.dtype == jnp.float32  # Its head.
    assert heavy and {v.aval.dtype for e in heavy for v in e.invars} == {np.dtype(jnp.bfloat16)}


@pytest.mark.slow
def test_dropout_depends_on_the_row_alone():
    def run(rows, **options):
        mode = Mode(train=True, rows=jnp.array(rows))
        return hk.transform(lambda: layers.dropout(jnp.ones((len(rows), 2000)), 0.25, mode, **options)).apply(
            {}, jax.random.key(0)
        )

    whole = run([0, 1, 2, 3])
    np.testing.assert_array_equal(whole[2:], run([2, 3]))
    assert (whole[0] != whole[1]).any() and whole.mean() == pytest.approx(1, abs=0.03)
    skipped = np.asarray(run(list(range(64)), whole_example=True))
    assert (skipped == skipped[:, :1]).all() and 4 < (skipped[:, 0] == 0).sum() < 30


@pytest.mark.slow
def test_rematerialisation_changes_nothing():
    x, results, matmuls = noise(2, 4, 4, 1), [], []
    for remat in (False, True):
        model = UNETR(encoder=replace(SMALL, patch=2, depth=1, dropout=0.2, remat=remat), features=2)
        params, state, apply = build(lambda x, model=model: model(x, 2, TRAIN), x)

        def loss(params, state=state, apply=apply):
            y, state = apply(params, state, jax.random.key(1), x)
            return (y**2).mean(), state

        traced = jax.jit(jax.grad(loss, has_aux=True)).trace(params)
        matmuls.append(str(traced.jaxpr).count("dot_general"))
        results.append(traced.lower().compile()(params))
    assert matmuls[1] > matmuls[0]
    chex.assert_trees_all_close(*results, atol=1e-6)


def test_sincos_positions():
    table = sincos((3, 5), 10)
    chex.assert_shape(table, (3, 5, 10))
    x, y = np.array([4, 4e-4]), np.array([2, 2e-4])
    np.testing.assert_allclose(table[2, 4], [*np.sin(x), *np.cos(x), *np.sin(y), *np.cos(y), 0, 0], atol=1e-6)


def test_first_weights_follow_the_seed_and_any_haiku_initializer():
    params, _, _ = blanks(lambda x: hk.Linear(50)(layers.dense(x, 400, Mode(), "ours", std=0.02)), (1, 100))
    first, again, other = (draw(params, seed) for seed in (0, 0, 1))
    chex.assert_trees_all_equal(first, again)
    assert all((first[name]["w"] != other[name]["w"]).any() for name in params)
    assert first["ours"]["w"].std() == pytest.approx(0.02, rel=0.03)
    assert first["linear"]["w"].std() == pytest.approx(0.88 / 20, rel=0.05)


MODELS = {
    "vit": ViT(encoder=SMALL),
    "unetr": UNETR(encoder=replace(SMALL, patch=2, depth=1), features=2),
    "stem_unetr": StemUNETR(encoder=replace(SMALL, patch=2, depth=1), features=2, levels=1, stride=1),
    "resnet": ResNet(blocks=(1, 1, 1, 1)),
}


class NarrowResNet(hk.nets.ResNet):
    """The same layers with few channels. The published widths are counted above."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, channels_per_group=(16, 16, 16, 16), **options)


@functools.cache
def built_and_reversed(model):
    """A model's pure form, its arguments, and its results for the batch in reverse. All variants share them."""
    x = noise(2, 4, 4, 3)
    params, state, apply = build(lambda x: (model(x, 5, Mode()), model.represent(x, Mode()).pooled), x)
    params = jax.tree.map(lambda leaf: leaf + 0.02 * noise(*leaf.shape), params)  # Heads start at zero.
    return apply, (params, state, None, x), jax.jit(apply)(params, state, None, x[::-1])[0]


@pytest.mark.slow
class ModelTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_pmap=True)
    @parameterized.named_parameters(*MODELS.items())
    def test_an_example_does_not_depend_on_its_place(self, model):
        self.enter_context(mock.patch.object(hk.nets, "ResNet", NarrowResNet))
        apply, arguments, reversed_ = built_and_reversed(model)
        (outputs, pooled), _ = self.variant(apply, n_devices=2)(*arguments)
        main = outputs["main"] if isinstance(outputs, dict) else outputs
        chex.assert_shape([main, pooled], (2, ...))
        assert main.shape[-1] == 5 and not np.allclose(main[0], main[1])
        expected = jax.tree.map(lambda rows: rows[::-1], (outputs, pooled))
        chex.assert_trees_all_close(expected, reversed_, atol=1e-4, rtol=1e-4)


def test_every_model_runs_under_variants():
    assert {kind for kind, cls in kireji.Model.family.items() if cls.__module__.startswith("kireji.")} == {
        *MODELS,
        "mae",  # In test_mae.py, since its masks do depend on the place.
    }


@pytest.mark.slow
def test_an_encoder_on_some_tokens_does_not_see_the_others():
    encoder, x, visible = replace(SMALL, class_token=True, depth=1), noise(1, 8, 8, 1), np.array([[3, 0]])
    params, state, apply = build(lambda x, visible=None: encoder.features(x, Mode(), visible), x)
    run = jax.jit(lambda x, visible: apply(params, state, None, x, visible)[0])
    some, altered = run(x, visible), x.copy()
    altered[:, :4, 4:] = 0  # Patch 1.
    chex.assert_trees_all_equal(some, run(altered, visible))
    chex.assert_shape(some.final, (1, 2, 8))
    shuffled, whole = run(x, np.array([[3, 2, 1, 0]])), run(x, None)
    chex.assert_trees_all_close(shuffled.final[:, ::-1], whole.final.reshape(1, 4, 8), atol=1e-5)


@pytest.mark.slow
def test_a_classifier_skips_only_what_cannot_reach_its_class_token():
    encoder, x = replace(SMALL, class_token=True, dropout=0.2, stochastic_depth=0.3), noise(4, 8, 8, 1)
    results = []
    for pooled in (lambda x: encoder.pooled(x, TRAIN), lambda x: encoder.features(x, TRAIN).pooled):
        params, state, apply = build(pooled, x)

        def total(params, state=state, apply=apply):
            return (apply(params, state, jax.random.key(0), x)[0] * noise(4, 8, seed=1)).sum()

        results.append(jax.jit(jax.value_and_grad(total))(params))
    chex.assert_trees_all_close(*results, atol=1e-5)


def test_patch_dropout_shows_each_example_its_own_half_in_training_and_all_of_it_otherwise():
    model, x = ViT(encoder=SMALL, patch_dropout=0.5), noise(8, 16, 16, 1)

    def patches_seen(mode):
        params, state, apply = build(lambda x: model.represent(x, mode).pooled[:, 0], x)
        gradient = jax.jit(jax.grad(lambda x: apply(params, state, jax.random.key(0), x)[0].sum()))(x)
        return np.asarray(layers.patchify(gradient, 4)).any(-1).reshape(8, 16)

    seen = patches_seen(TRAIN)
    assert (seen.sum(1) == 8).all() and len(np.unique(seen, axis=0)) == 8 and patches_seen(Mode()).all()
