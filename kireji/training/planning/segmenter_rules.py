"""The segmenter's rules: pure functions of a fingerprint and a budget. docs/auto.md has their ablations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kireji.training.planning import rules
from kireji.training.planning.fingerprint import Fingerprint
from kireji.training.planning.planner import ComputeBudget
from kireji.training.planning.rules import LAPTOP, TRAINING_SHARE, Choice, EncoderCost, Size, about, growth, multiple

_THIN, _BROAD = 4, 24
"""Thicknesses in pixels. Below the first, outputs need every pixel, and from the second, every fourth."""
_ENOUGH_THICKNESS, _ENOUGH_FOR_A_PROBE = 10, 40
SIDES = (128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768)
_EXAMPLES = 3600
"""A laptop's run sees this many images or patches. More work goes half to their number and half to their size."""
_PROBED = 120
_SCORING_SHARE, _PROBE_SHARE = 0.14, 0.03
_RICH = 1e15
_CONVOLUTION_SHARE = 0.4
"""The share of a transformer's rate that narrow convolutions with their norms reach."""
_AUGMENTATION_AND_LOSS = 30e3


@dataclass(frozen=True)
class CostModel:
    """Estimates a network's FLOPs for each pixel or voxel, from the settings that decide them."""

    rank: int
    stride: int
    features: int
    encoder: EncoderCost = EncoderCost()
    """A small one on the stem costs next to nothing."""

    @property
    def _convolutions(self) -> float:
        levels = 3.5 if self.rank == 2 else 2  # In 3-D each level costs half of the one before.
        return 4 * 3**self.rank * self.features**2 / self.stride**self.rank * levels / _CONVOLUTION_SHARE

    @property
    def scoring(self) -> float:
        return self._convolutions + self.encoder.scoring

    @property
    def training(self) -> float:
        return 3 * self._convolutions + self.encoder.training + _AUGMENTATION_AND_LOSS


def suits_a_probe(data: Fingerprint) -> bool:
    """Tells whether tokens can show the classes. Thin structures and outlines are the stem's work."""
    return data.thickness >= _THIN and not data.object_radius


def encoder(data: Fingerprint, budget: ComputeBudget, only_probes: bool) -> Choice:
    if data.rank == 3:
        return Choice(
            {"model.pretrained": "none"}, "on volumes, a small transformer on the stem learns more in the time"
        )
    if only_probes and not suits_a_probe(data):
        return Choice({"model.pretrained": "none"}, "fine structures are the stem's work, and it needs all the time")
    return rules.encoder(budget)


def fine_tuning(data: Fingerprint, cost: EncoderCost, budget: ComputeBudget) -> Choice:
    if not suits_a_probe(data) and budget.work < _RICH:
        keys = {"model.encoder.depth": max(cost.blocks // 2, 1), "optimizer.encoder_learning_rate": 0.0}
        return Choice(keys, "thin structures and outlines are the stem's work, so half of the encoder serves, frozen")
    return rules.fine_tuning(cost, budget)


def small_transformer(budget: ComputeBudget) -> Choice:
    rest = {"model.encoder_input": "stem", "optimizer.encoder_learning_rate": 1e-3}
    reason = "without pretraining, the transformer reads the stem's last level"
    return Choice(rules.small_transformer(budget) | rest, reason)


def decoder(thickness: float, rank: int, is_slim: bool, budget: ComputeBudget) -> Choice:
    """Chooses the stride and width, from the classes' `thickness` in pixels of the network's input.

    It `is_slim` where a pretrained encoder does most of the work.
    """
    felt = thickness / growth(budget, 0.3)
    thin, broad = (_THIN, _BROAD) if rank == 2 else (_THIN / 2, math.inf)  # In 3-D, stride 1 costs eight times 2.
    stride = 1 if felt < thin else 2 if felt < broad else 4
    wider = min(max(budget.work / _RICH, 1) ** 0.15, 2)
    features = multiple({1: 16, 2: 16 if is_slim else 24, 4: 32}[stride] * wider, 8)
    reason = f"the classes are about {thickness:.1f} pixels thick in the network's input"
    return Choice({"model.stride": stride, "model.features": features}, reason)


def affordable_positions(cost: CostModel, budget: ComputeBudget) -> float:
    """Returns the pixels or voxels of one example. From scratch in 2-D, more and smaller examples do better."""
    examples = _EXAMPLES * math.sqrt(budget.work / LAPTOP)
    if cost.rank == 2 and not cost.encoder.trained_blocks:
        examples *= 6
    return min(TRAINING_SHARE * budget.work / (examples * cost.training), budget.positions_that_fit / 2)


def affordable_side(cost: CostModel, budget: ComputeBudget) -> int:
    positions = affordable_positions(cost, budget)
    return max((side for side in SIDES if side**2 <= 1.1 * positions), default=SIDES[0])


def scale(data: Fingerprint, cost: CostModel, budget: ComputeBudget, axes: int) -> tuple[float, str]:
    """Returns the factor on the resolution of the `axes` finest axes, and its reason."""
    enough = _ENOUGH_THICKNESS * growth(budget, 0.3) / data.thickness
    scored = 2 * data.valid * math.prod(data.shape) * 1.2
    by_scoring = (_SCORING_SHARE * budget.work / (max(scored, 1) * cost.scoring)) ** (1 / axes)
    if min(enough, by_scoring) > 0.9:  # Resampling blurs, so a small saving is not worth it.
        return 1.0, f"with this much work, classes {data.thickness:.1f} pixels thick keep the full resolution"
    if by_scoring < enough:
        return round(by_scoring, 2) or 0.01, "at a higher resolution, validation would take too much of the time"
    return round(enough, 2) or 0.01, f"classes {data.thickness:.0f} pixels thick lose little by shrinking"


def probe_grid(data: Fingerprint, cost: CostModel, budget: ComputeBudget) -> Choice:
    """Chooses the resolution of a run that is only a probe. It has to pay for validation and for its examples."""
    positions = rules.probe_work(budget) / cost.scoring / (data.valid + min(data.train, _PROBED))
    factor = min(math.sqrt(positions / math.prod(data.shape)), _ENOUGH_FOR_A_PROBE / data.thickness, 2)
    side = max(factor * math.sqrt(math.prod(data.shape)), SIDES[0])
    reason = "the resolution at which the time reaches for validation and for the probe's examples"
    if side <= 448:
        size = rules.whole_image(data.shape, side, least=2 * max(data.shape))
        return Choice({"data.tiles": False, "data.size": size, "data.original_masks": True}, reason)
    scaled = tuple(round(length * factor) for length in data.shape)
    return Choice({"data.tiles": True, "data.scale": round(factor, 2) or 0.01, "data.size": tile(scaled, 320)}, reason)


def probe_cells(data: Fingerprint) -> Choice:
    """Adds the probe's layer. The decoder's last layer then starts at zero, so it gets a higher rate."""
    keys = {"model.probe": 4 if len(data.classes) <= 4 else 2, "optimizer.multipliers": ["head/*=8", "probe/*=0.3"]}
    return Choice(keys, "a linear layer on the tokens gives a coarse mask, which the decoder only has to correct")


def probe_examples(data: Fingerprint, size: Size, cost: CostModel, budget: ComputeBudget) -> float:
    return min(_PROBE_SHARE * budget.work / (math.prod(size) * cost.scoring), patches_in(data, size))


def object_scale(radius: float) -> Choice:
    """Resizes only if the smaller objects are too small to part, or so large that their pixels waste the time."""
    factor = float(f"{min(max(radius, _THIN), _ENOUGH_THICKNESS) / radius:.2g}")
    scale = 1.0 if 0.8 < factor < 1.25 else min(max(factor, 0.01), 4.0)
    return Choice({"data.scale": scale}, f"the smaller objects are then {2 * radius * scale:.0f} pixels across")


def tile(shape: Size, side: int) -> Size:
    """Sizes tiles near `side`², such that a few cover the image with little waste."""

    def along(length: int) -> int:
        count = max(math.ceil(length / side - 0.2), 1)
        return 16 * math.ceil(length / count * (1.06 if count > 1 else 1) / 16)

    return tuple(map(along, shape))


def delays(spacing: tuple[float, ...]) -> Size:
    """Counts, for each axis, the levels that pass before the others are as coarse and it is halved too."""
    return tuple(min(int(math.log2(side / min(spacing)) + 0.25), 3) for side in spacing)


def slices(data: Fingerprint, shape: Size, spacing: tuple[float, ...], positions: float, is_pretrained: bool) -> Choice:
    across = 2 if data.thick_axis is None else data.thick_axis
    one_slice = tuple(1 if axis == across else length for axis, length in enumerate(shape))
    size = _patch(one_slice, spacing, tuple(1 if axis == across else 16 for axis in range(3)), max(positions, 96**2))
    why = "a pretrained encoder is 2-D" if is_pretrained else "the slices are thick and few"
    return Choice({"data.size": size}, f"{why}, so the network takes one slice at a time")


def block(shape: Size, spacing: tuple[float, ...], delays: Sequence[int], positions: float) -> Choice:
    is_small = sorted(shape)[1] < 64 or positions < 64**3
    multiples = tuple(max((8 if is_small else 16) >> delay, 1) for delay in delays)
    size = _patch(shape, spacing, multiples, positions)
    return Choice({"data.size": size}, "as much of the median volume as the time and the memory allow")


def levels(size: Size, delays: Sequence[int], is_pretrained: bool) -> Choice:
    if is_pretrained:
        return Choice({"model.levels": 4}, "the encoder's patches have 16 pixels a side")
    divides = all(side % max(16 >> delay, 1) == 0 for side, delay in zip(size, delays, strict=True) if side > 1)
    count = 4 if divides and sorted(size)[-2] >= 64 else 3
    return Choice({"model.levels": count}, "the transformer needs several tokens along an axis")


def takes_slices(data: Fingerprint) -> bool:
    """Tells whether to train in 2-D: thick slices say little of their neighbours, and few leave nothing to halve.

    Objects are the exception, since they also touch across slices.
    """
    return not data.object_radius and data.thick_axis is not None and data.shape[data.thick_axis] < 24


def examples_seen(size: Size, cost: CostModel, budget: ComputeBudget) -> float:
    return TRAINING_SHARE * budget.work / (math.prod(size) * cost.training)


def batch(data: Fingerprint, size: Size, rank: int, seen: float, budget: ComputeBudget) -> Choice:
    """Chooses the batch size. A step's positions grow as the root of the run's, but batch norm needs a few examples."""
    useful = min(4 * math.sqrt(seen / math.prod(size)), patches_in(data, size) / 20, 256)
    return rules.batch(max(useful, 4 if rank == 2 else 2), size, budget)


def flips(data: Fingerprint, size: Size, passes: float) -> Choice:
    """Chooses the axes to flip. Masks may not show that images have an up, so only many passes risk that flip."""
    axes = [axis for axis in data.symmetric_axes if size[axis] > 1]
    if data.rank == 2 and passes < 20 and 0 in axes:
        axes.remove(0)
    reason = "no class keeps to one side along these axes" if axes else "a flip could put a class on the wrong side"
    return Choice({"augment.flip": axes}, reason)


def augmentation(data: Fingerprint, size: Size, passes: float, flipped: list[int]) -> Choice:
    """Chooses its strength by the `passes` over the data. With few there is no overfitting, and it only slows."""
    strength = 1.0 if passes < 10 else 1.5 if passes < 100 else 2.0
    flat_axis = size.index(1) if 1 in size else data.thick_axis
    has_no_up = 0 in flipped if data.rank == 2 else flat_axis is not None
    rotate = 20 if has_no_up else 8
    amounts = {"rotate": rotate, "zoom": 0.12, "shift": 0.05, "brightness": 0.12, "contrast": 0.12}
    keys: dict[str, Any] = {f"augment.{name}": round(amount * strength, 2) for name, amount in amounts.items()}
    if flat_axis is not None:
        keys["augment.thick_axis"] = flat_axis
    return Choice(keys, f"the run will see each pixel about {about(passes)} times")


def other_scales(data: Fingerprint, is_windowed: bool) -> Choice:
    """Prepares a network for files whose header, or lack of one, hides their scale. Resizing does that for the rest."""
    keys = {"augment.rescale": 2.2} if is_windowed and suits_a_probe(data) else {}
    return Choice(keys, "a new file may be at another scale than it says")


def learning_rate(is_fine_tuned: bool, steps: float) -> Choice:
    keys = {"optimizer.learning_rate": rules.rate(7e-3 if is_fine_tuned else 1.5e-2, steps)}
    keys |= {"optimizer.encoder_learning_rate": rules.rate(5e-5, steps)} if is_fine_tuned else {}
    reason = f"the rate suits about {about(steps)} steps, and Muon is slow on an encoder's matrices"
    return Choice(keys | {"optimizer.muon_encoder": False}, reason)


def dice_loss(data: Fingerprint, is_whole: bool) -> Choice:
    if is_whole and len(data.classes) <= 3:
        return Choice({"task.losses.dice.weight": 1.0}, "each image is whole, so a small object counts as a large one")
    return Choice({"task.losses.batch_dice.weight": 1.0}, "an example may lack a class, so Dice is taken by batch")


def scoring(
    data: Fingerprint, positions: float, cost: CostModel, budget: ComputeBudget, flipped: int, tiled: int
) -> Choice:
    """Chooses mirroring and overlap, for examples of this many `positions` with windows along `tiled` axes."""
    once = max(3 * data.valid, 1) * positions * cost.scoring
    room = _SCORING_SHARE / 2 * budget.work / once
    keys: dict[str, Any] = {"train.mirror": bool(flipped) and room >= 2**flipped * 1.33**tiled}
    if keys["train.mirror"]:
        room /= 2**flipped
    if tiled:
        keys["task.overlap"] = next((share for share in (0.5, 0.25) if room >= (1 - share) ** -tiled), 0.1)
    return Choice(keys, "scoring must take only a small share of the time")


def components(data: Fingerprint) -> Choice:
    whole = [label for label, shape in data.classes.items() if label != data.background and shape.in_one_piece >= 0.9]
    labels = whole if data.background >= 0 else []
    reason = "these classes come in one piece, so validation will tell" if labels else "no class comes in one piece"
    return Choice({"task.try_largest_component": labels}, reason)


def ct_window(low: float, high: float) -> Choice:
    margin = max(100 - (high - low), 0) / 2
    return Choice({"data.window": (low - margin, high + margin)}, "99% of the foreground lies in this range of CT")


def patches_in(data: Fingerprint, size: Size) -> float:
    """Counts the inputs of this size that the training split would make."""
    return data.train * max(math.prod(data.shape) / math.prod(size), 1)


def _patch(shape: Size, spacing: tuple[float, ...], multiples: Size, positions: float) -> Size:
    """Trims the median shape along the axis that is longest in mm, until it has few enough `positions`."""
    size = [multiple(length, step) for length, step in zip(shape, multiples, strict=True)]
    while math.prod(size) > positions:
        shrinkable = [axis for axis, step in enumerate(multiples) if size[axis] > 2 * step]
        if not shrinkable:
            break
        longest = max(shrinkable, key=lambda axis: size[axis] * spacing[axis])
        size[longest] -= multiples[longest]
    return tuple(size)
