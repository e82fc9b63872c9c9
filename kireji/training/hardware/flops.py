"""Counts a model's arithmetic, for model FLOPs utilisation (MFU)."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from kireji.models.mode import Mode
from kireji.training.hardware.accelerators import ACCELERATORS
from kireji.training.hardware.devices import Devices
from kireji.training.network import Network, Weights, merged


def step_flops(network: Network) -> int:
    """The matmul and convolution FLOPs of one example's forward and backward pass, without recomputation."""
    data, optimizer = network.experiment.data, network.experiment.optimizer
    weights = network.spec.shapes()

    def total(trained: Any, frozen: Any, state: Any) -> jax.Array:
        x = jnp.zeros((1, *data.size, data.channels))
        outputs, _ = network.apply(
            Weights(merged(trained, frozen), state), jax.random.key(0), x, Mode(platform="plain")
        )
        return outputs["main"].sum()

    traced = jax.make_jaxpr(jax.value_and_grad(total))(*optimizer.partition(weights.params), weights.state).jaxpr
    flops = _count(dce_jaxpr(traced, True)[0])  # A custom gradient also traces the image's, which nothing uses.
    # Attention shrinks further with the patches, but it is a small part.
    return round(flops * (1 - getattr(network.experiment.model, "patch_dropout", 0)))


def _count(jaxpr: Any) -> int:
    flops = 0
    for equation in jaxpr.eqns:
        shapes = [getattr(variable.aval, "shape", ()) for variable in (*equation.invars, *equation.outvars)]
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            flops += 2 * math.prod(shapes[2]) * math.prod(shapes[0][axis] for axis in contracted)
        elif equation.primitive.name == "conv_general_dilated":
            features = shapes[1][equation.params["dimension_numbers"].rhs_spec[0]]
            # A strided convolution's input gradient runs over inserted zeros, which are no work.
            flops += (
                2
                * math.prod(shapes[2])
                * math.prod(shapes[1])
                // features
                // math.prod(equation.params["lhs_dilation"])
            )
        for inner in equation.params.values():
            if hasattr(inner := getattr(inner, "jaxpr", inner), "eqns"):
                flops += equation.params.get("length", 1) * _count(inner)
    return flops


def peak_of(kind: str) -> float | None:
    """The FLOP/s of one device, if it is a known accelerator, and the whole of one."""
    known = (tera for name, (tera, _) in ACCELERATORS.items() if re.search(rf"\b{name}\b", kind) and "MIG" not in kind)
    return next((tera * 1e12 for tera in known), None)


def peak(devices: Devices) -> float | None:
    return (one := peak_of(devices.local[0].device_kind)) and one * devices.count


def examples_per_second_at_peak(network: Network, devices: Devices) -> float | None:
    """The speed at an MFU of 1."""
    return rate / step_flops(network) if (rate := peak(devices)) else None
