"""The segmenter's rules: pure functions of a fingerprint and a budget. docs/auto.md has their ablations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kireji.training.planning.fingerprint import Fingerprint
from kireji.training.planning.planner import ComputeBudget

PRETRAINED = "facebook/dinov2-small"
_THIN, _BROAD = 4, 24
"""Thicknesses in pixels. Below the first, outputs need every pixel, and from the second, every fourth."""
_ENOUGH_THICKNESS = 10
_SIDES = (128, 160, 192, 224, 256, 320, 384, 448, 512)
_EXAMPLES, _AT_WORK = 3600, 1.2e14
"""A run of that work sees this many images or patches. More work goes half to their number and half to their size."""
_TRAINING_SHARE, _SCORING_SHARE = 0.75, 0.14
_RICH = 1e15
_BLOCK = 15e3
"""One block of a ViT-S, forward, for each pixel of its 16×16 patches."""
_CONVOLUTION_SHARE = 0.4
"""The share of a transformer's rate that narrow convolutions with their norms reach."""
_AUGMENTATION_AND_LOSS = 30e3

Size = tuple[int, ...]


class Choice(NamedTuple):
    keys: dict[str, Any]
    reason: str


@dataclass(frozen=True)
class CostModel:
    """Estimates a network's FLOPs for each pixel or voxel, from the settings that decide them."""

    rank: int
    stride: int
    features: int
    blocks: int = 0
    """Of a pretrained encoder. A small one on the stem costs next to nothing."""
    trained_blocks: int = 0

    @property
    def _convolutions(self) -> float:
        levels = 3.5 if self.rank == 2 else 2  # In 3-D each level costs half of the one before.
        return 4 * 3**self.rank * self.features**2 / self.stride**self.rank * levels / _CONVOLUTION_SHARE

    @property
    def scoring(self) -> float:
        return self._convolutions + _BLOCK * self.blocks

    @property
    def training(self) -> float:
        return self.scoring + 2 * (self._convolutions + _BLOCK * self.trained_blocks) + _AUGMENTATION_AND_LOSS


def encoder(data: Fingerprint) -> Choice:
    if data.rank == 2:
        return Choice({"model.pretrained": PRETRAINED}, "images gain from a pretrained encoder")
    return Choice({"model.pretrained": "none"}, "on volumes, a small transformer on the stem learns more in the time")


def fine_tuning(data: Fingerprint, budget: ComputeBudget, blocks: int) -> Choice:
    """Chooses how much trains of a pretrained encoder with this many `blocks`."""
    if data.thickness < _THIN or data.object_radius and budget.work < _RICH:
        keys = {"model.encoder.depth": 6, "optimizer.encoder_learning_rate": 0.0}
        return Choice(keys, "thin structures and outlines are the stem's work, so half of the encoder serves, frozen")
    trained = min(blocks if budget.work >= _RICH else 4 if budget.work >= 6e13 else 3, blocks)
    frozen = blocks - trained
    keys = {"optimizer.encoder_learning_rate": 5e-5, "optimizer.frozen_blocks": frozen, "optimizer.layer_decay": 0.8}
    return Choice(keys, f"the time allows training the last {trained} of its {blocks} blocks")


def small_transformer(budget: ComputeBudget) -> Choice:
    """Sizes an encoder that has no pretrained weights."""
    width, depth = (192, 4) if budget.work >= _RICH else (96, 2)
    sizes = {"width": width, "depth": depth, "heads": width // 32, "mlp": 2 * width}
    keys = {f"model.encoder.{name}": size for name, size in sizes.items()}
    rest = {"model.encoder_input": "stem", "optimizer.encoder_learning_rate": 1e-3}
    return Choice(keys | rest, "without pretraining, the transformer reads the stem's last level")


def decoder(thickness: float, rank: int, is_slim: bool, budget: ComputeBudget) -> Choice:
    """Chooses the stride and width, from the classes' `thickness` in pixels of the network's input.

    It `is_slim` where a pretrained encoder does most of the work.
    """
    if rank == 3:  # A stride of 1 costs eight times what 2 does.
        stride = 1 if thickness < _THIN / 2 else 2
    else:
        stride = 1 if thickness < _THIN else 2 if thickness < _BROAD else 4
    if budget.work >= _RICH:
        stride = max(stride // 2, 1)
    features = {1: 16, 2: 16 if is_slim else 24, 4: 32}[stride] * (2 if budget.work >= 10 * _RICH else 1)
    reason = f"the classes are about {thickness:.1f} pixels thick in the network's input"
    return Choice({"model.stride": stride, "model.features": features}, reason)


def affordable_positions(cost: CostModel, budget: ComputeBudget) -> float:
    """Returns the pixels or voxels of one example. From scratch in 2-D, more and smaller examples do better."""
    examples = _EXAMPLES * math.sqrt(budget.work / _AT_WORK)
    if cost.rank == 2 and not cost.trained_blocks:
        examples *= 6
    return min(_TRAINING_SHARE * budget.work / (examples * cost.training), budget.positions_that_fit / 2)


def affordable_side(cost: CostModel, budget: ComputeBudget) -> int:
    positions = affordable_positions(cost, budget)
    return max((side for side in _SIDES if side**2 <= 1.1 * positions), default=_SIDES[0])


def scale(data: Fingerprint, cost: CostModel, budget: ComputeBudget, axes: int) -> tuple[float, str]:
    """Returns the factor on the resolution of the `axes` finest axes, and its reason."""
    enough = _ENOUGH_THICKNESS * (2 if budget.work >= _RICH else 1) / data.thickness
    scored = (2 * data.valid + data.test) * math.prod(data.shape) * 1.2
    by_scoring = (_SCORING_SHARE * budget.work / (scored * cost.scoring)) ** (1 / axes)
    if min(enough, by_scoring) > 0.9:  # Resampling blurs, so a small saving is not worth it.
        return 1.0, f"classes {data.thickness:.1f} pixels thick need the full resolution"
    if by_scoring < enough:
        return round(by_scoring, 2) or 0.01, "at a higher resolution, scoring would take over a fifth of the time"
    return round(enough, 2) or 0.01, f"classes {data.thickness:.0f} pixels thick lose little by shrinking"


def object_scale(radius: float) -> Choice:
    """Resizes only if the smaller objects are too small to part, or so large that their pixels waste the time."""
    factor = float(f"{min(max(radius, _THIN), _ENOUGH_THICKNESS) / radius:.2g}")
    scale = 1.0 if 0.8 < factor < 1.25 else min(max(factor, 0.01), 4.0)
    return Choice({"data.scale": scale}, f"the smaller objects are then {2 * radius * scale:.0f} pixels across")


def whole_image(shape: Size, side: int) -> Size:
    """Keeps the image's aspect, at about `side`² pixels. A small image is enlarged, since a token covers 16."""
    factor = min(side / math.sqrt(math.prod(shape)), max(_SIDES[0] / max(shape), 1))
    return tuple(_multiple(length * factor, 16) for length in shape)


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
    return _TRAINING_SHARE * budget.work / (math.prod(size) * cost.training)


def batch(data: Fingerprint, size: Size, rank: int, seen: float, budget: ComputeBudget) -> Choice:
    """Chooses the batch size. Short runs gain more from steps, but batch norm needs a few examples."""
    useful = min(seen / 2000, _patches_in(data, size) / 20, 64)
    wanted = max(2 ** int(math.log2(max(useful, 1))), 4 if rank == 2 else 2)
    fitting = max(budget.positions_that_fit // math.prod(size), 1)
    each_device = min(math.ceil(wanted / budget.devices), fitting)
    reason = f"the run will see about {_about(seen)} examples" if each_device < fitting else "no more fit in memory"
    return Choice({"train.batch_size": each_device * budget.devices}, reason)


def steps_for_quality(data: Fingerprint, size: Size, seen: float, batch_size: int) -> Choice:
    steps = max(int(round(min(seen, 300 * _patches_in(data, size)) / batch_size, -2)), 500)
    return Choice({"train.steps": steps}, "there is no --train.minutes, so it trains until little is left to gain")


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
    return Choice(keys, f"the run will see each pixel about {_about(passes)} times")


def learning_rate(is_fine_tuned: bool, steps: float) -> Choice:
    rate = (7e-3 if is_fine_tuned else 1.5e-2) * min((500 / max(steps, 1)) ** 0.35, 1)
    keys = {"optimizer.learning_rate": float(f"{rate:.1g}"), "optimizer.muon_encoder": False}
    return Choice(keys, f"the rate suits about {_about(steps)} steps, and Muon is slow on an encoder's matrices")


def dice_loss(data: Fingerprint, is_whole: bool) -> Choice:
    if is_whole and len(data.classes) <= 3:
        return Choice({"task.losses.dice.weight": 1.0}, "each image is whole, so a small object counts as a large one")
    return Choice({"task.losses.batch_dice.weight": 1.0}, "an example may lack a class, so Dice is taken by batch")


def scoring(
    data: Fingerprint, positions: float, cost: CostModel, budget: ComputeBudget, flipped: int, tiled: int
) -> Choice:
    """Chooses mirroring and overlap, for examples of this many `positions` with windows along `tiled` axes."""
    once = (3 * data.valid + data.test) * positions * cost.scoring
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


def _patches_in(data: Fingerprint, size: Size) -> float:
    """Counts the inputs of this size that the training split would make."""
    return data.train * max(math.prod(data.shape) / math.prod(size), 1)


def _patch(shape: Size, spacing: tuple[float, ...], multiples: Size, positions: float) -> Size:
    """Trims the median shape along the axis that is longest in mm, until it has few enough `positions`."""
    size = [_multiple(length, multiple) for length, multiple in zip(shape, multiples, strict=True)]
    while math.prod(size) > positions:
        shrinkable = [axis for axis, multiple in enumerate(multiples) if size[axis] > 2 * multiple]
        if not shrinkable:
            break
        longest = max(shrinkable, key=lambda axis: size[axis] * spacing[axis])
        size[longest] -= multiples[longest]
    return tuple(size)


def _multiple(length: float, of: int) -> int:
    return max(round(length / of), 1) * of


def _about(number: float) -> str:
    return f"{max(float(f'{number:.2g}'), 1):,.0f}"
