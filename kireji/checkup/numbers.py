"""Whether the devices compute what one CPU computes in float32, with no special kernel."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kireji import experiments
from kireji.checkup import Finding
from kireji.common.config import override
from kireji.models.layers import kernels
from kireji.models.mode import Mode
from kireji.training.experiment import Experiment
from kireji.training.hardware.devices import Devices
from kireji.training.optimizer import Optimizer
from kireji.training.resolve import set_up
from kireji.training.sharded_step import step_of
from kireji.training.step import Controls

LIMITS = {"float32": 2e-3, "tf32": 5e-2, "bfloat16": 2e-1}
"""Of a gradient's relative error. Rounding that flips a ReLU counts far more than its size."""
_SMALL = {"data.fake": True, "model.pretrained": "none", "data.size": 32, "model.encoder.patch": 8}
_SMALL |= {"model.encoder.size": None, "model.encoder.width": 64, "model.encoder.depth": 2, "model.encoder.heads": 2}
_RECIPES = {
    "vit_imagenet": _SMALL,
    "unetr_pets": _SMALL | {"model.features": 8},
    "unetr_msd": _SMALL | {"model.features": 8, "model.stride": 2, "data.size": 16},
}
_VIT_B_ATTENTION = (2, 197, 12, 64)


def steps(devices: Devices) -> Iterator[Finding]:
    """The gradient of a recipe's whole step, augmentation included, with a small network."""
    one_cpu = Devices(1, local=jax.devices("cpu"), platform="plain")
    precisions = [name for name in LIMITS if name != "tf32" or devices.platform == "gpu"]
    for name, keys in _RECIPES.items():
        experiment = override(experiments.get(name), keys | {"train.batch_size": 4 * devices.count})
        expected = _gradient(experiment, "float32", one_cpu)
        ways = {f"in {precision}": (experiment, precision) for precision in precisions}
        if devices.count > 1:
            ways["with a sharded state"] = override(experiment, {"train.shard_state": True}), "float32"
        for way, (variant, precision) in ways.items():
            error = _worst_error(_gradient(variant, precision, devices), expected)
            yield Finding.within(f"{name}'s gradient {way}", error, LIMITS[precision])


def _worst_error(found: dict[str, Any], expected: dict[str, Any]) -> float:
    """The encoder's gradient could hide behind a larger one."""
    in_encoder = [name for name in expected if "encoder/" in name]
    parts = in_encoder, [name for name in expected if name not in in_encoder]
    return max(_relative_error([found[name] for name in part], [expected[name] for name in part]) for part in parts)


def _gradient(experiment: Experiment, precision: str, devices: Devices) -> Any:
    """After one step, SGD's momentum is the gradient."""
    experiment = override(replace(experiment, optimizer=Optimizer(name="sgd")), {"train.precision": precision})
    setup, rng = set_up(experiment, devices), np.random.default_rng(0)
    weights, step = setup.first_weights(), step_of(setup)
    # A head that starts at zero would pass no gradient on.
    params = jax.tree.map(lambda x: x + rng.normal(0, 0.02, x.shape).astype(x.dtype), weights.params)
    state = step.place(step.initial_state(weights._replace(params=params)))
    state, _ = step(state, devices.shard(next(setup.dataset.train())), Controls(rates=np.zeros(2)))
    return step.fetch(state).optimizer


def fused_attention(devices: Devices) -> Finding:
    check = "Fused attention and its gradient"
    if devices.platform != "gpu" or not kernels.cudnn_takes(_VIT_B_ATTENTION[1:]):
        return Finding(check, "not run", "it needs a GPU for which cuDNN compiles it; the plain form serves here")
    *inputs, slope = np.random.default_rng(0).normal(size=(4, *_VIT_B_ATTENTION)).astype(np.float32)

    def attended(device: Any, dtype: Any, platform: str) -> Any:
        def total(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
            values = kernels.attention(q, k, v, Mode(platform=platform))
            return (values * slope).sum(), values

        placed = (jax.device_put(x.astype(dtype), device) for x in inputs)
        return jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(*placed)

    fused, plain = attended(devices.local[0], jnp.bfloat16, "gpu"), attended(jax.devices("cpu")[0], np.float32, "plain")
    return Finding.within(check, _relative_error(fused, plain), 2e-2)


def _relative_error(found: Any, expected: Any) -> float:
    def joined(tree: Any) -> np.ndarray:
        return np.concatenate([np.asarray(leaf, np.float32).ravel() for leaf in jax.tree.leaves(tree)])

    return float(np.linalg.norm(joined(found) - joined(expected)) / np.linalg.norm(joined(expected)))
