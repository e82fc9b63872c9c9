"""What can be known of GPUs and TPUs without one: every kind of step lowers for them, in the shape that they want."""

import math
import os
import re
from types import SimpleNamespace

import jax
import pytest

import kireji
from benchmarks.compiler import augmentation_shapes, step_shapes
from kireji.models.layers import kernels
from kireji.training.hardware import flops, runtime
from kireji.training.hardware.devices import Devices
from kireji.training.resolve import set_up
from tests.helpers import TINY, in_process_of_its_own

SMALL = dict(flag[2:].split("=") for flag in TINY) | {"data.size": 16, "train.batch_size": 8}
DENSE = SMALL | {"model.encoder.patch": 4, "model.stride": 2, "model.features": 2}
KINDS = {
    "vit": ("vit_imagenet", SMALL | {"model.encoder.patch": 8, "train.accumulate": 2, "model.encoder.remat": True}),
    "unetr": ("unetr_pets", DENSE | {"train.precision": "tf32", "optimizer.name": "adamw"}),
    "volumes": ("unetr_msd", DENSE | {"train.shard_state": True, "train.ema": 0.9}),
    "fastmri": ("unetr_fastmri", DENSE | {"train.precision": "float32"}),
    "resnet": ("resnet_mlperf", {"data.size": 16, "train.batch_size": 8, "model.blocks": "1,1,1,1"}),
    "masked": ("vit_mae", SMALL | {"model.encoder.patch": 4, "model.decoder_depth": 1}),
    "self_training": ("unetr_auto", SMALL | {"plan.auto": False, "model.stride": 4, "objective.kind": "self_training"}),
    "distillation": ("unetr_fake", DENSE | {"objective.kind": "distillation"}),
}


def lowered(shapes, name, keys, platform):
    keys = {"data.fake": True, "model.pretrained": "none", "train.precision": "bfloat16"} | keys
    devices = Devices(2, platform={"cuda": "gpu"}.get(platform, platform))
    program, arguments = shapes(set_up(kireji.override(kireji.get(name), keys), devices))
    return jax.jit(program).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_step_lowers_with_the_platforms_own_kernels(kind, platform, request):
    name, keys = KINDS[kind]
    if kind == "distillation":
        keys = keys | {"objective.teacher": str(request.getfixturevalue("segmenter"))}
    text = lowered(step_shapes, name, keys, platform)
    heavy = [line for line in text.splitlines() if re.search(r"stablehlo\.(dot_general|convolution)", line)]
    mark = {"bfloat16": "xbf16>", "tf32": r"\bHIGH\b", "float32": "HIGHEST"}[keys.get("train.precision", "bfloat16")]
    assert sum(bool(re.search(mark, line)) for line in heavy) > len(heavy) / 2 and "all_reduce" in text
    if kind == "volumes":  # A CPU would take 2-D convolutions.
        assert "[b, 0, 1, 2, f]" in text and "reduce_scatter" in text


@pytest.fixture
def cudnn(monkeypatch):
    """Lets JAX lower cuDNN's attention for an H100, with its own checks of shapes."""
    from jax._src.cudnn import fused_attention_stablehlo as fused

    monkeypatch.setattr(fused, "cuda_versions", SimpleNamespace(cudnn_get_version=lambda: 91300))
    monkeypatch.setattr(fused, "check_compute_capability", lambda capability: float(capability) <= 9)
    monkeypatch.setattr(kernels, "cudnn_takes", lambda shape: True)


def fused_calls(text):
    return set(re.findall(r"__cudnn\$fmha\w*", text))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vit", "unetr", "volumes", "fastmri", "masked", "self_training"])
def test_each_recipes_step_holds_fused_attention_and_its_gradient(kind, cudnn):
    name, keys = KINDS[kind]
    keys = keys | {"train.precision": "bfloat16", "model.encoder.class_token": True, "optimizer.frozen_blocks": 0}
    assert fused_calls(lowered(step_shapes, name, keys, "cuda")) == {
        "__cudnn$fmhaSoftmax",
        "__cudnn$fmhaSoftmaxBackward",
    }


@pytest.mark.slow
def test_higher_derivatives_and_gradients_by_example_take_the_plain_kernel(cudnn):
    class GradientPenalty(kireji.Objective):
        def __call__(self, batch, keys, networks):
            def score(x):
                return networks.trained(x[None])["main"].sum()

            x = batch["inputs"]
            penalty = jax.vmap(jax.grad(score))(x).sum((1, 2, 3)) ** 2 + jax.jvp(score, [x[0]], [x[0]])[1]
            return {"loss": networks.task_loss(networks.trained(x), batch)["loss"] + penalty}

    keys = SMALL | {"model.encoder.patch": 8, "objective": GradientPenalty()}
    assert len(fused_calls(lowered(step_shapes, "vit_fake", keys, "cuda"))) == 2

    def total(x):
        return kernels.attention(x, x, x, kireji.Mode(platform="gpu")).sum()

    for function, calls in ((total, 1), (jax.hessian(total), 0)):
        traced = jax.jit(function).trace(jax.ShapeDtypeStruct((1, 3, 1, 8), "bfloat16"))
        assert len(fused_calls(traced.lower(lowering_platforms=("cuda",)).as_text())) == calls


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_muon_lowers_with_its_state_sharded(platform):
    keys = DENSE | {"optimizer.name": "muon", "train.shard_state": True}
    assert "reduce_scatter" in lowered(step_shapes, "unetr_fake", keys, platform)


@pytest.mark.parametrize("name", ["vit_imagenet", "unetr_pets"])
def test_augmentation_fetches_each_pixel_by_one_index_and_scatters_none(name):
    text = lowered(augmentation_shapes, name, {"data.size": 32, "train.batch_size": 4}, "tpu")
    indexings = re.findall(r'"stablehlo\.(gather|scatter)".*?: \(tensor<\S+>, tensor<(\S+)x\d+x\w+>', text, re.DOTALL)
    indices = [(kind, math.prod(map(int, shape.split("x")))) for kind, shape in indexings]
    assert [(kind, count) for kind, count in indices if count >= 32 * 32] == [("gather", 2 * 32 * 32)]


@pytest.mark.hub
def test_a_float32_residual_stream_keeps_dinov2_as_close_in_bfloat16_as_pytorch_does():
    import numpy as np
    import torch
    import transformers

    from kireji.data.shapes import draw
    from kireji.models.pretrained.hub import REVISIONS

    name = "facebook/dinov2-small"
    model = kireji.load(name, changes={"train.precision": "bfloat16"})
    x = np.asarray(model.normalize(draw(np.random.default_rng(0), (112, 112), 3, ("a", "b"))["inputs"][None]))
    # oneDNN would fuse the residual sum into a bfloat16 matmul, which a CPU's own kernels never ask of it.
    stock = {"xla_cpu_experimental_onednn_custom_call": False}
    features = jax.jit(model.predictor_on(Devices(platform="tpu")).features, compiler_options=stock)
    ours = features(model.weights, x).final.reshape(64, -1)
    theirs, pixels = transformers.AutoModel.from_pretrained(name, revision=REVISIONS[name]), torch.tensor(x)
    with torch.no_grad():
        exact = theirs(pixels.permute(0, 3, 1, 2)).last_hidden_state[0, 1:].numpy()
        with torch.autocast("cpu", torch.bfloat16):
            autocast = theirs(pixels.permute(0, 3, 1, 2)).last_hidden_state[0, 1:].float().numpy()
    our_error, their_error = (np.linalg.norm(found - exact) / np.linalg.norm(exact) for found in (ours, autocast))
    assert 1e-3 < our_error < 1.25 * their_error


@pytest.mark.parametrize(
    ("kind", "tera"),
    [
        *[("TPU v5e", 197), ("TPU v5 lite", 197), ("TPU v5", 459), ("TPU v5p", 459), ("TPU v6e", 918)],
        *[("NVIDIA A100-SXM4-80GB", 312), ("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756)],
        *[("NVIDIA B200", 2250), ("NVIDIA RTX A1000", None), ("NVIDIA L40", None), ("cpu", None)],
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_a_device_gets_its_own_peak_or_none(kind, tera):
    assert flops.peak_of(kind) == (tera and tera * 1e12)


@pytest.mark.parametrize(("device", "is_gpu"), [("nvidiactl", True), ("nvidia3", True), ("nvidia-caps", False)])
def test_a_gpu_is_noticed_in_a_container(device, is_gpu, tmp_path):
    (tmp_path / device).touch()
    assert runtime.has_gpu(str(tmp_path)) == is_gpu


@pytest.mark.slow
def test_the_cause_of_a_cuda_failure_is_shown(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/xla_cuda13.py").write_text("def initialize():\n    raise RuntimeError('Driver too old')\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "JAX_PLATFORMS": ""}
    outcome = in_process_of_its_own("show", "--experiment=vit_fake", env=environment)
    assert (
        outcome.status == 0 and "CUDA failed to load:\nDriver too old" in outcome.err and "jax[cuda12]" in outcome.err
    )
    outcome = in_process_of_its_own("show", "--experiment=vit_fake", env=environment | {"JAX_PLATFORMS": "cuda"})
    assert outcome.status == 2 and "Driver too old" in outcome.err and "Traceback" not in outcome.err
