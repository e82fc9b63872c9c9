"""What every layer is told about a forward pass."""

from dataclasses import dataclass, field
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Mode:
    """Tells every layer whether a forward pass trains, in which precision, and on what.

    Example:
        >>> kireji.Mode(train=True, bfloat16=True)
    """

    train: bool = False
    bfloat16: bool = False
    axis_name: str | None = None
    """The pmap axis to synchronise over; None outside the train step."""
    rows: jax.Array | None = None
    """Each example's row in the global batch, or its place in a split. Random draws depend on it, not the device."""
    platform: str | None = None
    """What the pass is compiled for: cpu, gpu, tpu, or `plain` for no special kernels. By default JAX's own."""
    first_order: bool = field(default=False, kw_only=True)
    """Whether the only derivative taken is one plain gradient, so that a fused kernel can supply it."""

    def is_on(self, *platforms: str) -> bool:
        return (self.platform or jax.default_backend()) in platforms

    @property
    def dtype(self) -> Any:
        """The type of activations. A CPU is fastest with bfloat16 inside matmuls only."""
        return jnp.bfloat16 if self.bfloat16 and not self.is_on("cpu") else jnp.float32

    def keys(self, x: jax.Array) -> jax.Array:
        """Returns a new random key for each example of `x`. It is the same on any number of devices."""
        rows = jnp.arange(x.shape[0]) if self.rows is None else self.rows
        return jax.vmap(jax.random.fold_in, (None, 0))(hk.next_rng_key(), rows)
