"""What a model is, and what it is told about each forward pass."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp

from common.config import Part

Tree = dict[str, dict[str, Any]]
"""Haiku's layout for parameters and state: module name, then leaf name."""


@dataclass(frozen=True)
class Mode:
    """The circumstances of one forward pass."""

    train: bool = False
    bfloat16: bool = False
    axis_name: str | None = None
    """The pmap axis to synchronise over; None outside the train step."""
    rows: jax.Array | None = None
    """Each example's row in the global batch. Random draws depend on it, never on the device."""

    @property
    def dtype(self) -> Any:
        """The type of activations. A CPU is fastest with bfloat16 inside matmuls only."""
        return jnp.bfloat16 if self.bfloat16 and jax.default_backend() != "cpu" else jnp.float32


@dataclass(frozen=True)
class Model(Part):
    """A network's settings, and its forward pass.

    Parameters in a Haiku scope named `encoder` take the encoder's learning rate.
    """

    pretrained: str = "none"
    """Where the first weights come from: a hub name, a local folder, a workdir, an export or `none`."""

    def __call__(self, x: jax.Array, outputs: int, mode: Mode) -> jax.Array:
        """Maps `[batch, *space, channels]` to `outputs` values an example, or a position."""
        raise NotImplementedError

    def check(self, shape: tuple[int, ...]) -> None:
        """Raises `UserError` if the network cannot take inputs of this spatial shape."""

    def resolve(self, shape: tuple[int, ...], origin: Any) -> Self:
        """Fills in what the input shape and the pretrained `Encoder` (or None) decide."""
        return self
