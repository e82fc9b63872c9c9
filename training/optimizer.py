"""Optax optimizers and schedules.

The learning rate is an input of the step, not a constant in it, so one compiled step serves any
rate and any run length.
"""

import re
from dataclasses import dataclass
from typing import Literal

import jax
import numpy as np
import optax

from common.config import Amount, Fraction, Natural, Rate
from models.base import Tree


@dataclass(frozen=True)
class Optimizer:
    """The update rule and its schedule."""

    name: Literal["adamw", "adam", "sgd"] = "adamw"
    learning_rate: Amount = 1e-3
    encoder_learning_rate: Amount | None = None
    """By default the learning rate. 0 freezes the encoder and skips its backward pass."""
    frozen_blocks: Natural = 0
    """Freeze the encoder's embeddings and this many of its first blocks."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate goes to 0 after the warm-up."""
    warmup: Fraction = 0.05
    """The share of the run over which the rate rises."""
    weight_decay: Amount = 0.0
    """On kernels only. AdamW decouples it; Adam and SGD add it to the gradient."""
    clip: Amount = 0.0
    """The largest global gradient norm; 0 for no limit."""
    momentum: Rate = 0.9
    """SGD's momentum, or Adam's β1."""
    beta2: Rate = 0.999
    nesterov: bool = False

    def direction(self) -> optax.GradientTransformation:
        """From gradients to the update for a learning rate of 1."""
        clip = optax.clip_by_global_norm(self.clip) if self.clip else optax.identity()
        decay = optax.add_decayed_weights(self.weight_decay, _kernels)
        if self.name == "sgd":
            return optax.chain(clip, decay, optax.trace(self.momentum, self.nesterov))
        adam = optax.scale_by_adam(self.momentum, self.beta2, nesterov=self.nesterov)
        return optax.chain(clip, adam, decay) if self.name == "adamw" else optax.chain(clip, decay, adam)

    def rates(self, steps: int) -> np.ndarray:
        """`[steps, 2]`: each step's learning rate, and the encoder's."""
        warmup = min(round(self.warmup * steps), steps - 1)
        decay = {
            "cosine": optax.cosine_decay_schedule(1.0, steps - warmup),
            "linear": optax.linear_schedule(1.0, 0.0, steps - warmup),
            "constant": optax.constant_schedule(1.0),
        }[self.schedule]
        # The first step already has a rate above 0, so that no batch is wasted.
        rise = optax.linear_schedule(1 / (warmup + 1), 1.0, max(warmup, 1))
        factors = np.asarray(jax.jit(optax.join_schedules([rise, decay], [warmup]))(np.arange(steps)))
        encoder = self.learning_rate if self.encoder_learning_rate is None else self.encoder_learning_rate
        return np.outer(factors, [self.learning_rate, encoder]).astype(np.float32)

    def partition(self, params: Tree) -> tuple[Tree, Tree]:
        """The trained parameters and the frozen ones."""
        frozen = {module: leaves for module, leaves in params.items() if self._freezes(module)}
        return {module: leaves for module, leaves in params.items() if module not in frozen}, frozen

    def _freezes(self, module: str) -> bool:
        if not in_encoder(module):
            return False
        if self.encoder_learning_rate == 0:
            return True
        if block := re.match(r"encoder/block_(\d+)/", module):
            return int(block[1]) < self.frozen_blocks
        return self.frozen_blocks > 0 and module != "encoder/norm"


def in_encoder(module: str) -> bool:
    return module.split("/")[0] == "encoder"


def _kernels(params: Tree) -> Tree:
    return {module: {name: name == "w" for name in leaves} for module, leaves in params.items()}
