"""The optimizer as a part (an Optax rule, a schedule, a rate for each parameter), and the `Updater` that runs it."""

import fnmatch
import functools
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.interpreters.partial_eval import dce_jaxpr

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


Arrays = dict[str, Any]
_RATES_AT_ONCE = 4096


class Updater:
    """Runs an optimizer. It keeps the state as plain arrays by name, so that a checkpoint can hold any."""

    def __init__(self, optimizer: Optimizer, params: Tree) -> None:
        """`params` need only shapes and types."""
        self.optimizer, self._depth = optimizer, encoder_depth(params)
        self._is_whole = optimizer.transformation(1.0) is not None
        if self._is_whole and optimizer.encoder_learning_rate and not optimizer.learning_rate:
            raise UserError(
                "This optimizer scales the encoder's steps from --optimizer.learning_rate, so it cannot be 0."
            )
        trained, _ = optimizer.partition(params)
        self._shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), trained)
        self._init = jax.jit(lambda params: self._rule(jnp.float32(optimizer.learning_rate)).init(params))
        self._template = self._init.eval_shape(self._shapes)
        self._names = _names(self._template)

    def spec(self) -> Arrays:
        """The names and shapes of the state."""
        return jax.eval_shape(self._packed, self._template)

    def initial(self, params: Tree) -> Arrays:
        """The state before the first step, on the host."""
        trained, _ = self.optimizer.partition(params)
        return jax.device_get(self._packed(self._init(trained)))

    def update(
        self, grads: Tree, arrays: Arrays, trained: Tree, rates: jax.Array, loss: jax.Array
    ) -> tuple[Tree, Arrays]:
        """The new parameters and state. `rates` are this step's learning rate and the encoder's."""
        rule = optax.with_extra_args_support(self._rule(rates[0]))
        updates, state = rule.update(grads, self._unpacked(arrays), trained, value=loss)
        if self._is_whole:  # Its updates already hold the learning rate and the minus sign.
            rates = -jnp.where(rates[0] > 0, rates / rates[0], 0)

        def moved(module: str, name: str) -> jax.Array:
            # What trains inside a frozen encoder, such as an adapter, takes the plain rate.
            rate = rates[1] if in_encoder(module) and self.optimizer.encoder_learning_rate != 0 else rates[0]
            factor = self.optimizer.multiplier(f"{module}/{name}", self._depth)
            return trained[module][name] - (rate if factor == 1 else rate * factor) * updates[module][name]

        new = {module: {name: moved(module, name) for name in leaves} for module, leaves in trained.items()}
        return new, self._packed(state)

    def follows_the_rate(self) -> bool:
        """Whether the updates depend on the step's rate. A whole optimizer may have taken another."""
        if not self._is_whole:
            return True

        def updates(rate: jax.Array, state: optax.OptState, params: Tree) -> Any:
            return optax.with_extra_args_support(self._rule(rate)).update(params, state, params, value=1.0)

        traced = jax.make_jaxpr(updates)(np.float32(1), self._template, self._shapes).jaxpr
        _, inputs_used = dce_jaxpr(traced, True)
        return inputs_used[0]

    def _rule(self, learning_rate: Any) -> Any:
        if whole := self.optimizer.transformation(learning_rate):
            return optax.chain(self.optimizer.clipping(), whole)
        return self.optimizer.direction()

    def _packed(self, state: optax.OptState) -> Arrays:
        leaves = zip(self._names, jax.tree.leaves(state), jax.tree.leaves(self._template), strict=True)
        return {
            name: jax.random.key_data(leaf) if _is_key(first) else jnp.asarray(leaf, first.dtype)
            for name, leaf, first in leaves
            if first.size  # Orbax cannot save an empty array.
        }

    def _unpacked(self, arrays: Arrays) -> optax.OptState:
        def leaf(name: str, first: Any) -> jax.Array:
            if not first.size:
                return jnp.zeros(first.shape, first.dtype)
            return jax.random.wrap_key_data(arrays[name]) if _is_key(first) else arrays[name]

        firsts, structure = jax.tree.flatten(self._template)
        return jax.tree.unflatten(structure, map(leaf, self._names, firsts))


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _names(state: optax.OptState) -> list[str]:
    """Names the leaves of a state. Optax's tuples are left out, so that names survive its releases."""
    uses = Counter(["step"])  # A checkpoint keeps the run's own step beside these.
    names = []
    for path, _ in jax.tree.leaves_with_path(state):
        named = tuple(key for key in path if not isinstance(key, jax.tree_util.SequenceKey))
        name = jax.tree_util.keystr(named, simple=True, separator="/") or "state"
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name}~{uses[name]}")
    return names


def rates_by_step(optimizer: Optimizer, steps: int) -> Callable[[int], np.ndarray]:
    """Gives a step's learning rate and the encoder's, for a run of any length."""
    if type(optimizer).rates is not Optimizer.rates:
        return np.asarray(optimizer.rates(steps), np.float32).__getitem__

    @functools.lru_cache(maxsize=2)
    def block(number: int) -> np.ndarray:
        return optimizer.rates(steps, range(number * _RATES_AT_ONCE, (number + 1) * _RATES_AT_ONCE))

    return lambda step: block(step // _RATES_AT_ONCE)[step % _RATES_AT_ONCE]
