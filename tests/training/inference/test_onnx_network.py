"""The translation of networks into ONNX, against JAX itself."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import kireji
from kireji.training.inference.exports import onnx_model
from kireji.training.inference.exports.onnx_network import translate
from kireji.training.resolve import set_up
from tests.helpers import TINY

SMALL = dict(flag[2:].split("=") for flag in TINY) | {"data.size": 16, "model.encoder.patch": 4}
STEM = SMALL | {"plan.auto": False, "model.levels": 2, "model.features": 4}
MODELS = {
    "vit": ("vit_fake", SMALL | {"model.encoder.swiglu": True, "model.encoder.registers": 2, "model.mlp_head": True}),
    "unetr": ("unetr_pets", SMALL | {"train.mirror": True, "model.norm": "group", "model.features": 4}),
    "volumes": ("unetr_msd", SMALL | {"data.size": 8, "model.features": 2, "model.stride": 1}),
    "stem": ("unetr_auto", STEM | {"model.probe": 2, "model.stride": 2}),
    "resnet": ("resnet_mlperf", {"data.size": 32, "model.blocks": "1,1,1,1"}),
    "mae": ("vit_mae", SMALL | {"model.decoder_depth": 1, "model.decoder_width": 32}),
}


def agree(function, shape, tmp_path):
    graph = onnx_model.Graph()
    inputs = graph.input(np.float32, ["batch", *shape])
    onnx_model.save(graph, {"y": translate(graph, function, inputs, shape)}, path := tmp_path / "model.onnx", {})
    assert not {"Scan", "Loop"} & {node.op_type for node in onnx.load(path).graph.node}
    x = np.random.default_rng(0).normal(size=(3, *shape)).astype(np.float32)
    session, compiled = onnxruntime.InferenceSession(path), jax.jit(function)
    expected = np.concatenate([compiled(row[None]) for row in x])
    assert expected.std(0).max() > 1e-3
    for rows in (1, 3):
        np.testing.assert_allclose(session.run(None, {"inputs": x[:rows]})[0], expected[:rows], atol=2e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_every_built_in_model_takes_a_real_batch(kind, tmp_path):
    name, keys = MODELS[kind]
    keys = {"data.fake": True, "model.pretrained": "none", "train.precision": "float32"} | keys
    setup, rng = set_up(kireji.override(kireji.get(name), keys), read=False), np.random.default_rng(0)
    weights = jax.tree.map(lambda x: x + rng.normal(0, 0.03, x.shape).astype(x.dtype), setup.first_weights())
    predictor = kireji.Trained(setup.experiment, weights, "").predictor_on(onnx_model.Devices(platform="plain"))
    data = setup.experiment.data
    agree(lambda x: predictor.outputs(weights, x)["main"], (*data.size, data.channels), tmp_path)


LAYERS = {
    "strided": lambda x: hk.Conv2D(4, 3, stride=2)(x) + hk.Conv2D(4, 3, rate=2)(x)[:, ::2, ::2],
    "transposed": lambda x: hk.Conv2DTranspose(2, 3, stride=2)(x),
    "depthwise": lambda x: hk.DepthwiseConv2D(2, 3, data_format="NCHW")(x),
    "pooled": lambda x: (
        hk.avg_pool(x, (1, 3, 3, 1), (1, 2, 2, 1), "SAME") + hk.max_pool(x, (2, 2, 1), (2, 2, 1), "VALID")
    ),
    "normed": lambda x: hk.GroupNorm(2)(hk.LayerNorm(-1, True, True)(x)),
    "attention": lambda x: hk.MultiHeadAttention(2, 4, w_init=hk.initializers.VarianceScaling())(x, x, x),
    "activations": lambda x: sum(
        f(x) for f in (jax.nn.softplus, jax.nn.elu, jax.nn.relu6, jax.nn.log_softmax, jnp.sin)
    ),
    "gelu": lambda x: jax.nn.gelu(x, approximate=False) + jax.nn.gelu(x),
    "moved": lambda x: jnp.roll(x, 2, 1) + jnp.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)], "edge")[:, 2:] + x[..., ::-1],
    "gathered": lambda x: (
        jnp.tile(x[:, np.array([3, 0, 3])], (1, 2, 1, 1)) + jax.image.resize(x[:, :2], x.shape, "nearest")
    ),
    "filled": lambda x: jnp.take(x, np.array([1, 9]), 1, fill_value=7.0) + x.at[:, 0].set(0)[:, :2] % 0.7,
    "rounded": lambda x: x + jax.lax.round(jnp.floor(4 * x) / 2) + jnp.round(jnp.floor(4 * x) / 2),
    "scattered": lambda x: x.at[..., 1].multiply(-1).at[:, 2].add(3),
    "stacked": lambda x: jnp.stack([x, x.cumsum(2), 0 * x + x.max()], 1),
    "decided": lambda x: x.argmax(-1) + x.argmin(1)[..., :1] + (x > 1).any(-1),
    "scanned": lambda x: jax.lax.scan(lambda h, row: (jnp.tanh(h + row),) * 2, x[0, 0], x[0], reverse=True)[1][None],
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_layers_of_a_users_model_translate(name, tmp_path):
    layer = hk.without_apply_rng(hk.transform(LAYERS[name]))
    params = layer.init(jax.random.key(0), jnp.zeros((1, 6, 6, 4)))
    agree(lambda x: layer.apply(params, x), (6, 6, 4), tmp_path)


def test_a_step_that_onnx_lacks_is_named(tmp_path):
    with pytest.raises(kireji.UserError, match="`fft` step.*saved_model"):
        agree(lambda x: jnp.abs(jnp.fft.rfft(x)), (8,), tmp_path)
