"""All that a step changes, and so all that a checkpoint holds."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kireji.training.network import Weights


class State(NamedTuple):
    step: Any
    weights: Weights
    optimizer: dict[str, Any]
    ema: Weights | None

    @property
    def scored(self) -> Weights:
        """The weights that selection, `evaluate`, `predict` and `export` use."""
        return self.ema or self.weights

    def is_finite(self, xp: Any = jnp) -> jax.Array:
        """Whether every array is finite. A scalar of the optimizer may be infinite, as a best loss is at first."""
        numbers = [leaf for leaf in self.optimizer.values() if not leaf.ndim]
        arrays = jax.tree.leaves((self.weights, self.ema)) + [leaf for leaf in self.optimizer.values() if leaf.ndim]
        verdicts = [xp.isfinite(leaf).all() for leaf in arrays] + [~xp.isnan(number) for number in numbers]
        return xp.stack(verdicts).all()
