"""The one way from inputs to predictions. Evaluation, `predict`, the Python API, teachers and exports all take it."""

import functools
import itertools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from kireji.data.augment.encoding import network_inputs
from kireji.models.base import Outputs
from kireji.models.encoder import Features
from kireji.models.mode import Mode
from kireji.training.hardware.devices import Devices
from kireji.training.inference.windows import BatchedForward, Observer
from kireji.training.network import Network, Weights


class Predictor:
    def __init__(self, network: Network, devices: Devices | None = None) -> None:
        self.network, self.experiment, self.devices = network, network.experiment, devices or Devices()
        self.source, self.task = self.experiment.data, self.experiment.task
        self.compiled = jax.jit(lambda weights, inputs: self.outputs(weights, inputs)["main"])
        self._alike = jax.jit(self._with_the_same_noise)

    def outputs(self, weights: Weights, inputs: jax.Array, rows: jax.Array | None = None) -> Outputs:
        """Runs the network on a batch as the source gives it, or on one that is normalised already. It is pure.

        With mirroring, the main outputs are the mean over flips, and the others come from the unflipped inputs.
        """
        outputs = self.unflipped(weights, inputs, rows)
        mains = [outputs["main"]]
        for axes in _combinations(self.experiment.mirrored_axes):
            main = self.unflipped(weights, jnp.flip(inputs, axes), rows)["main"]
            main = jnp.flip(main, axes) if self.task.is_dense(self.source) else main
            for axis in axes:
                main = self.task.target_type.flipped_outputs(main, axis - 1)
            mains.append(main)
        return outputs | {"main": mean(mains)}

    def unflipped(self, weights: Weights, inputs: jax.Array, rows: jax.Array | None) -> Outputs:
        return self.network.apply(weights, _fixed_key(), network_inputs(inputs, self.source), self._mode(rows))[0]

    def features(self, weights: Weights, inputs: jax.Array, rows: jax.Array | None = None) -> Features:
        return self.network.features(weights, _fixed_key(), network_inputs(inputs, self.source), self._mode(rows))[0]

    def placed(self, weights: Weights) -> Weights:
        """Puts the weights on the devices that `whole` uses."""
        if self.source.windowed:
            return self.devices.everywhere(weights)
        return jax.device_put(weights, self.devices.local[0])

    def whole(
        self,
        weights: Weights,
        inputs: np.ndarray,
        shape: tuple[int, ...],
        observe: Observer | None = None,
        call: Callable[..., jax.Array] = operator.call,
    ) -> np.ndarray:
        """Predicts one whole example on a grid of `shape`: resized, or by windows. `call` runs the network."""
        forward = BatchedForward(functools.partial(call, self._alike, weights), self.devices, observe)
        return self.task.infer(forward, inputs, shape, self.source)

    def _with_the_same_noise(self, weights: Weights, inputs: jax.Array) -> jax.Array:
        """Gives all rows the same random numbers, so that a window's outputs do not depend on its place in a batch."""
        return self.outputs(weights, inputs, rows=jnp.zeros(len(inputs), int))["main"]

    def _mode(self, rows: jax.Array | None) -> Mode:
        return Mode(bfloat16=self.network.bfloat16, rows=rows, platform=self.devices.platform)


def mean(arrays: list[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, arrays) / len(arrays) if len(arrays) > 1 else arrays[0]


def _combinations(spatial_axes: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Lists each way to flip at least one of the axes, as axes of a batch."""
    axes = sorted({1 + axis for axis in spatial_axes})
    return [chosen for count in range(len(axes)) for chosen in itertools.combinations(axes, count + 1)]


def _fixed_key() -> jax.Array:
    """Returns one key for all inference, so that the scores of a model that draws random numbers repeat."""
    return jax.random.key(0)
