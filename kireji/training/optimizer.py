"""The optimizer as a part: an Optax rule, a schedule, and a rate for each parameter."""

import fnmatch
import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import jax
import numpy as np
import optax

from kireji.common.config import Amount, Fraction, Natural, Part, Range, Rate, from_dict
from kireji.common.errors import UserError
from kireji.common.parts import is_own
from kireji.models.layers.initialize import Tree


@dataclass(frozen=True)
class Optimizer(Part, kind="standard"):
    """The update rule and its schedule.

    Example:
        >>> kireji.Optimizer(name="adamw", learning_rate=3e-4, weight_decay=0.05, encoder_learning_rate=3e-5)
    """

    name: Literal["adamw", "adam", "sgd", "muon", "lion", "lamb", "lars"] = "adamw"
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
    """On kernels only. Adam, SGD and LARS add it to the gradient; the others decouple it."""
    clip: Amount = 0.0
    """The largest global gradient norm; 0 for no limit."""
    momentum: Rate = 0.9
    """The momentum of SGD and LARS, or the β1 of the others."""
    beta2: Rate = 0.999
    nesterov: bool = False
    layer_decay: Annotated[float, Range(0.01, 1)] = 1.0
    """Each encoder block's rate is this share of the next one's. The last block has the encoder's rate."""
    multipliers: tuple[str, ...] = ()
    """PATTERN=FACTOR scales the rate of the parameters that match, and 0 freezes them: 'head/*=10,*/b=0'."""
    muon_momentum: Rate = 0.95
    """For Muon's kernels. Its other parameters go by AdamW."""
    muon_encoder: bool = True
    """If not, the encoder's kernels go by AdamW too, which spares Muon its largest matrices."""

    def transformation(self, learning_rate: jax.typing.ArrayLike) -> optax.GradientTransformation | None:
        """A whole Optax optimizer at this step's rate, in place of `direction`. `clip` comes before it."""
        return None

    def direction(self) -> optax.GradientTransformation:
        """Returns the rule that turns gradients into what is subtracted at a learning rate of 1."""
        decay = optax.add_decayed_weights(self.weight_decay, _kernels)
        match self.name:
            case "adamw":
                rule = [self._adam(), decay]
            case "adam":
                rule = [decay, self._adam()]
            case "sgd":
                rule = [decay, optax.trace(self.momentum, self.nesterov)]
            case "muon":
                rule = [self._muon(), decay]
            case "lion":
                rule = [optax.scale_by_lion(self.momentum, self.beta2), decay]
            case "lamb":
                rule = [self._adam(epsilon=1e-6), decay, optax.scale_by_trust_ratio()]
            case "lars":
                trust = optax.masked(optax.scale_by_trust_ratio(trust_coefficient=0.001), _kernels)
                rule = [decay, trust, optax.trace(self.momentum, self.nesterov)]
        return optax.chain(self.clipping(), *rule)

    def clipping(self) -> optax.GradientTransformation:
        return optax.clip_by_global_norm(self.clip) if self.clip else optax.identity()

    def _adam(self, epsilon: float = 1e-8) -> optax.GradientTransformation:
        return optax.scale_by_adam(self.momentum, self.beta2, epsilon, nesterov=self.nesterov)

    def _muon(self) -> optax.GradientTransformation:
        """Orthogonalised momentum, scaled by 0.2 √max(in, out) so that it shares AdamW's rate."""
        return optax.contrib.muon(
            learning_rate=-1.0,  # Optax's update is added, and a direction is subtracted.
            beta=self.muon_momentum,
            adam_b1=self.momentum,
            adam_b2=self.beta2,
            muon_weight_dimension_numbers=functools.partial(_as_matrices, encoder=self.muon_encoder),
            consistent_rms=0.2,
        )

    def curve(self, steps: int) -> optax.Schedule:
        """Returns the schedule, from a step counted from 0 to the factor on every rate."""
        warmup = min(round(self.warmup * steps), steps - 1)
        decay = {
            "cosine": optax.cosine_decay_schedule(1.0, steps - warmup),
            "linear": optax.linear_schedule(1.0, 0.0, steps - warmup),
            "constant": optax.constant_schedule(1.0),
        }[self.schedule]
        # The first step already has a rate above 0, so that no batch is wasted.
        rise = optax.linear_schedule(1 / (warmup + 1), 1.0, max(warmup, 1))
        return optax.join_schedules([rise, decay], [warmup])

    def rates(self, steps: int, span: range | None = None) -> np.ndarray:
        """`[steps, 2]`: each step's learning rate, and the encoder's. `span` picks some of the steps."""
        numbers = np.array(span or range(steps), np.int32)
        factors = np.asarray(jax.jit(jax.vmap(self.curve(steps)))(numbers))
        encoder = self.learning_rate if self.encoder_learning_rate is None else self.encoder_learning_rate
        return np.outer(factors, [self.learning_rate, encoder]).astype(np.float32)

    def multiplier(self, path: str, depth: int) -> float:
        """The factor on the rate of a parameter such as `encoder/block_3/qkv/w`. 0 freezes it.

        `depth` is the number of blocks in the encoder.
        """
        matches = [(pattern, factor) for pattern, factor in self._rules() if fnmatch.fnmatchcase(path, pattern)]
        factor = math.prod(factor for _, factor in matches)
        if not in_encoder(path):
            return factor
        block = _block_of(path, depth)
        frozen = self.encoder_learning_rate == 0 or (self.frozen_blocks and block < min(self.frozen_blocks, depth))
        thawed = any(in_encoder(pattern) for pattern, _ in matches)
        return 0.0 if frozen and not thawed else factor * self.layer_decay ** max(depth - 1 - block, 0)

    def _rules(self) -> list[tuple[str, float]]:
        rules = [rule.rpartition("=") for rule in self.multipliers]
        if not all(pattern for pattern, _, _ in rules):
            raise UserError("--optimizer.multipliers takes PATTERN=FACTOR, as in 'head/*=10,*/b=0'.")
        return [(pattern, from_dict(Amount, factor, "optimizer.multipliers")) for pattern, _, factor in rules]

    def partition(self, params: Tree) -> tuple[Tree, Tree]:
        """The trained parameters and the frozen ones."""
        depth = encoder_depth(params)
        trained: Tree = {}
        frozen: Tree = {}
        for module, leaves in params.items():
            for name, leaf in leaves.items():
                side = trained if self.multiplier(f"{module}/{name}", depth) else frozen
                side.setdefault(module, {})[name] = leaf
        return trained, frozen

    def check(self, params: Tree) -> None:
        paths = [f"{module}/{name}" for module, leaves in params.items() for name in leaves]
        for pattern, _ in self._rules():
            if not any(fnmatch.fnmatchcase(path, pattern) for path in paths):
                examples = ", ".join([paths[0], paths[-1]])
                raise UserError(
                    f"--optimizer.multipliers: no parameter matches {pattern!r}. Paths read like {examples}."
                )
        if not self.partition(params)[0]:
            raise UserError("Every parameter is frozen. Raise --optimizer.encoder_learning_rate.")

    def idle_keys(self, params: Tree) -> dict[str, str]:
        """Returns the keys that can have no effect with the other settings, each with the reason."""
        unused = {"beta2": ("sgd", "lars"), "nesterov": ("muon", "lion")}
        keys = [key for key, names in unused.items() if self.name in names]
        keys += ["muon_momentum", "muon_encoder"] * (self.name != "muon")
        # A subclass may give them another use.
        by_rule = {} if is_own(type(self)) else dict.fromkeys(keys, f"{self.name} does not use it")
        return by_rule | self._idle_encoder_keys(params)

    def _idle_encoder_keys(self, params: Tree) -> dict[str, str]:
        if not any(map(in_encoder, params)):
            keys = ("encoder_learning_rate", "frozen_blocks", "layer_decay")
            return dict.fromkeys(keys, "the model has no parameters in a Haiku scope named encoder")
        if not any(map(in_encoder, self.partition(params)[0])) and self.encoder_learning_rate == 0:
            return dict.fromkeys(("frozen_blocks", "layer_decay"), "the whole encoder is frozen")
        if not encoder_depth(params):
            return dict.fromkeys(
                ("frozen_blocks", "layer_decay"), "the encoder has no scopes named block_0, block_1, ..."
            )
        return {}


def in_encoder(path: str) -> bool:
    return path.split("/")[0] == "encoder"


def encoder_depth(params: Tree) -> int:
    blocks = (re.match(r"encoder/block_(\d+)(/|$)", module) for module in params)
    return max((int(block[1]) + 1 for block in blocks if block), default=0)


def _block_of(path: str, depth: int) -> int:
    """Returns a parameter's block. The embeddings come before block 0, and the final norm after the last."""
    if block := re.match(r"encoder/block_(\d+)/", path):
        return int(block[1])
    return depth if path.startswith("encoder/norm/") or not depth else -1


def _kernels(params: Tree) -> Tree:
    return {module: {name: name == "w" for name in leaves} for module, leaves in params.items()}


def _as_matrices(params: Tree, encoder: bool) -> Tree:
    """Tells Muon which parameters are matrices: each kernel, from all its other axes to its last."""

    def axes(module: str, name: str, leaf: Any) -> Any:
        rank = getattr(leaf, "ndim", 0)  # Optax also asks about leaves that it has masked out.
        is_matrix = name == "w" and rank > 1 and (encoder or not in_encoder(module))
        return optax.contrib.MuonDimensionNumbers(tuple(range(rank - 1)), rank - 1) if is_matrix else None

    return {
        module: {name: axes(module, name, leaf) for name, leaf in leaves.items()} for module, leaves in params.items()
    }


_RATES_AT_ONCE = 4096


def rates_by_step(optimizer: Optimizer, steps: int) -> Callable[[int], np.ndarray]:
    """Gives a step's learning rate and the encoder's, for a run of any length."""
    if type(optimizer).rates is not Optimizer.rates:
        return np.asarray(optimizer.rates(steps), np.float32).__getitem__

    @functools.lru_cache(maxsize=2)
    def block(number: int) -> np.ndarray:
        return optimizer.rates(steps, range(number * _RATES_AT_ONCE, (number + 1) * _RATES_AT_ONCE))

    return lambda step: block(step // _RATES_AT_ONCE)[step % _RATES_AT_ONCE]
