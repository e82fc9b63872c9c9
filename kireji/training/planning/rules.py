"""The rules that all planners share: which encoder, how much of it trains, the batch and the length of a run."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from kireji.models.encoder import Encoder
from kireji.training.planning.fingerprint import Fingerprint
from kireji.training.planning.planner import ComputeBudget, Draft

ENCODERS = {
    "facebook/dinov2-small": (0, Encoder(size="S")),
    "facebook/dinov2-base": (1e16, Encoder(size="B")),
    "facebook/dinov2-large": (3e17, Encoder(size="L")),
}
"""Each with the work from which it is chosen, and its size."""
LAPTOP = 1.2e14
"""A quarter of an hour of two CPU cores. The rules were tuned here, and grow from it by powers of the work."""
TRAINING_SHARE = 0.75
_SHORTEST_FINE_TUNING, _LEAST_WORK = 75, 8e12
"""With fewer seconds or less work, compiling a step would take the time that training needs."""
_OVERHEAD = 11
"""The seconds for compiling, solving and saving in a run that is only a probe."""
_FORWARD_SHARE = 0.7
"""Of the budget's rate, what small batches reach, with the reading and scoring around them."""
_TOKENS, _SMALL_BLOCK = 256, 15e3
_REFERENCE_COST = 2e6
"""The FLOPs of training on one pixel or voxel, for a large plan."""

Size = tuple[int, ...]


class Choice(NamedTuple):
    keys: dict[str, Any]
    reason: str


@dataclass(frozen=True)
class EncoderCost:
    """Counts a pretrained encoder's FLOPs for each pixel. Without one, there are no blocks."""

    block: float = 0
    blocks: int = 0
    trained_blocks: int = 0

    @classmethod
    def of(cls, draft: Draft) -> "EncoderCost":
        """Reads the encoder that the draft names, and how much of it trains."""
        if (name := draft["model.pretrained"]) == "none":
            return cls()
        ours = draft.experiment.model.encoder
        theirs = draft.pretrained or (ENCODERS[name][1] if name in ENCODERS else ours)
        width, depth, _, mlp = theirs.dimensions
        token = 8 * width**2 + (6 if theirs.swiglu else 4) * width * mlp + 4 * _TOKENS * width
        blocks, is_frozen = ours.depth or depth, draft["optimizer.encoder_learning_rate"] == 0
        trained = 0 if is_frozen else max(blocks - draft["optimizer.frozen_blocks"], 0)
        return cls(token / ours.patch**2, blocks, trained)

    @property
    def scoring(self) -> float:
        return self.block * self.blocks

    @property
    def training(self) -> float:
        return self.scoring + 2 * self.block * self.trained_blocks


def growth(budget: ComputeBudget, power: float) -> float:
    """Returns the work as a multiple of a laptop's, to this power, and at least 1."""
    return max(budget.work / LAPTOP, 1) ** power


def useful_positions(data: Fingerprint, passes: float) -> float:
    """Estimates the pixels or voxels to train on until little is left to gain. Large sets need fewer passes."""
    positions = data.train * math.prod(data.shape)
    return min(passes * positions, 2e7 * math.sqrt(positions), 1e12)


def within_use(budget: ComputeBudget, positions: float) -> float:
    """Returns the work of a run without a budget, which ends when the data has no more to give."""
    return min(budget.work, max(positions * _REFERENCE_COST, LAPTOP))


def is_probe_only(draft: Draft, budget: ComputeBudget, least_work: float = 0) -> bool:
    """Tells whether a budget is too small for training steps. A user's own length decides it."""
    if not draft["train.minutes"] or draft.is_given("train.steps") or draft.is_given("train.probe_examples"):
        return draft["train.steps"] == 0
    return budget.seconds < _SHORTEST_FINE_TUNING or budget.work < max(_LEAST_WORK, least_work)


def probe_work(budget: ComputeBudget) -> float:
    """Returns the FLOPs for features and validation, in a run that is only a probe."""
    return min(_FORWARD_SHARE * budget.rate * max(budget.seconds - _OVERHEAD, 5), budget.work)


def encoder(budget: ComputeBudget) -> Choice:
    name = [name for name, (work, _) in ENCODERS.items() if budget.work >= work and budget.seconds > 60 or not work][-1]
    return Choice({"model.pretrained": name}, "a pretrained encoder, as large as the work allows")


def fine_tuning(cost: EncoderCost, budget: ComputeBudget) -> Choice:
    """Chooses how many of the encoder's last blocks train."""
    blocks_worth = budget.work / LAPTOP * _SMALL_BLOCK / cost.block
    trained = min(max(round(4 * math.sqrt(blocks_worth)), 3), cost.blocks)
    keys = {"optimizer.frozen_blocks": cost.blocks - trained}
    return Choice(keys, f"the time allows training the last {trained} of its {cost.blocks} blocks")


def small_transformer(budget: ComputeBudget) -> dict[str, int]:
    """Sizes an encoder that has no pretrained weights."""
    factor = min(growth(budget, 0.15), 4)
    heads = round(3 * factor)
    sizes = {"width": 32 * heads, "depth": round(2 * factor), "heads": heads, "mlp": 64 * heads}
    return {f"model.encoder.{name}": size for name, size in sizes.items()}


def batch(wanted: float, size: Size, budget: ComputeBudget) -> Choice:
    """Rounds the `wanted` batch size to a power of two, that the devices divide and their memory holds."""
    fitting = max(budget.positions_that_fit // math.prod(size), 1)
    each_device = min(math.ceil(2 ** round(math.log2(wanted)) / budget.devices), fitting)
    reason = "it grows with the dataset and the budget" if each_device < fitting else "no more fit in memory"
    return Choice({"train.batch_size": each_device * budget.devices}, reason)


def by_epochs(draft: Draft, seen: float, epoch: float) -> float:
    """Returns the examples of a user's `train.epochs`, with this many in an `epoch`, or else the planned ones."""
    return draft["train.epochs"] * epoch if draft.is_given("train.epochs") and not draft["train.minutes"] else seen


def length(draft: Draft, seen: float) -> float:
    """Gives a run without a budget the steps for `seen` examples. Returns the examples that the run will see."""
    if not any(map(draft.is_given, ("train.minutes", "train.epochs"))):
        steps = max(int(round(seen / draft["train.batch_size"], -2)), 500)
        draft.choose({"train.steps": steps}, "there is no --train.minutes, so it trains until little is left to gain")
    return seen if draft["train.steps"] is None else draft["train.steps"] * draft["train.batch_size"]


def rate(for_short_runs: float, steps: float) -> float:
    """Lowers a learning rate for a run of many steps."""
    return float(f"{for_short_runs * min((500 / max(steps, 1)) ** 0.35, 1):.1g}")


def only_probe(examples: float) -> Choice:
    keys = {"train.steps": 0, "train.probe_examples": max(math.ceil(examples), 1), "optimizer.encoder_learning_rate": 0}
    return Choice(keys, "so little time is best spent on a linear layer over frozen features, with no training step")


def first_probe(examples: float) -> Choice:
    keys = {"train.probe_examples": max(math.ceil(examples), 1)}
    return Choice(keys, "training starts from a linear layer that is fitted to the frozen features")


def whole_image(shape: Size, side: float, least: int, patch: int = 16) -> Size:
    """Keeps the image's aspect, at about `side`² pixels. It is enlarged up to a long side of `least`."""
    factor = min(side / math.sqrt(math.prod(shape)), max(least / max(shape), 1))
    return tuple(multiple(length * factor, patch) for length in shape)


def multiple(length: float, of: int) -> int:
    return max(round(length / of), 1) * of


def about(number: float) -> str:
    return f"{max(float(f'{number:.2g}'), 1):,.0f}"
