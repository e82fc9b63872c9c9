"""Targets: what a network learns to give, how that is encoded and moved, and how outputs become a decision."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from kireji.common.errors import UserError, suggest
from kireji.data.examples import IGNORE
from kireji.data.formats.resample import best_class, resample

Turn = Callable[[jax.Array], jax.Array]
"""Maps vectors `[..., rank]`, with one component for each spatial axis, from an image to the moved image."""


@dataclass(frozen=True)
class Target:
    """Defines a kind of target. A source and a task both name an instance as their `target`.

    Example:
        >>> class Flow(kireji.Target):
        ...     dense = True
        ...
        ...     def warped(self, values, turn):
        ...         return turn(values)
    """

    dense: ClassVar[bool] = False
    """Whether it has a value at each position, which then moves with the image."""
    has_classes: ClassVar[bool] = False
    """Whether it holds class indices. The defaults below are then one-hot, nearest neighbour, softmax and argmax."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def interpolated(self) -> bool:
        """Whether a warp blends neighbouring values. If not, it takes the nearest."""
        return not self.has_classes

    @property
    def outside(self) -> int:
        """The value that a warp fills in where it reaches outside the image."""
        return IGNORE if self.has_classes else 0

    def encode(self, targets: Any, classes: int) -> jax.Array:
        """Turns a batch of stored targets into what a loss gets. An ignored position becomes a row of zeros."""
        return jax.nn.one_hot(targets, classes) if self.has_classes else targets

    def decoded(self, encoded: np.ndarray) -> np.ndarray:
        """Undoes `encode` for a picture of a training batch."""
        return np.where(encoded.sum(-1) > 0, encoded.argmax(-1), IGNORE) if self.has_classes else encoded

    def warped(self, values: jax.Array, turn: Turn) -> jax.Array:
        """Corrects one example's stored values after a warp. Dense ones are in their new places already."""
        return values

    def flipped(self, values: jax.Array, axis: int) -> jax.Array:
        """Corrects them after a flip of a spatial axis. By default as a warp that negates that component."""
        return self.warped(values, lambda vectors: jnp.asarray(vectors).at[..., axis].multiply(-1))

    def flipped_outputs(self, outputs: jax.Array, axis: int) -> jax.Array:
        """Corrects a batch of outputs under test-time mirroring. By default logits stay, and the rest is `flipped`."""
        return outputs if self.has_classes else jax.vmap(lambda values: self.flipped(values, axis))(outputs)

    def probabilities(self, outputs: jax.Array) -> jax.Array:
        """Turns outputs into class probabilities along the last axis."""
        return jax.nn.softmax(jnp.asarray(outputs))

    def decide(self, outputs: jax.Array) -> jax.Array:
        """Turns outputs into a prediction. It may change only the last axis."""
        if not self.has_classes:
            return outputs
        return outputs.argmax(-1).astype(jnp.uint8 if self.dense else jnp.int32)

    def decide_at(self, outputs: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Resizes one example's dense outputs to `shape` on the host, and decides there."""
        return np.asarray(self.decide(jnp.asarray(resample(outputs, shape))))


class Label(Target):
    """One class index for each example."""

    has_classes = True


class Mask(Target):
    """One class index for each position."""

    dense = has_classes = True

    def decide_at(self, outputs: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Resizes one class at a time, to save memory."""
        return best_class(np.moveaxis(outputs, -1, 0), shape)


class Image(Target):
    """Numbers for each position."""

    dense = True


class Values(Target):
    """Numbers for each example."""


class Nothing(Target):
    """No target: the examples are unlabelled."""

    name = "none"


TARGETS = {target.name: target for target in (Label(), Mask(), Image(), Values(), Nothing())}
"""The built-in targets, which may be named by a string."""


def target_of(given: str | Target, owner: str) -> Target:
    """Returns the target that a source or a task names. `owner` describes that part in an error."""
    if isinstance(given, Target):
        return given
    if given not in TARGETS:
        hint = suggest(str(given), TARGETS)
        raise UserError(f"The target of {owner} is {given!r}. {hint} For your own, give an instance of kireji.Target.")
    return TARGETS[given]
