"""Applies the rules in order. Each sees what was chosen before it, or what the user gave in its place."""

import math
import shlex
from dataclasses import replace
from typing import Any

from kireji.common.config import flatten, override, to_dict
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.common.parts import keys_set
from kireji.models.layers.kernels import bfloat16_is_faster
from kireji.models.stem_unetr import StemUNETR
from kireji.training.checks import devices_for
from kireji.training.experiment import Experiment
from kireji.training.hardware.devices import Devices
from kireji.training.planning import costs, fingerprint, rules
from kireji.training.planning.costs import ComputeBudget, CostModel
from kireji.training.planning.fingerprint import Fingerprint
from kireji.training.planning.rules import Choice, Size
from kireji.training.tasks.segmentation import Segmentation

_BLOCKS = 12


def planned(requested: Experiment, devices: Devices) -> Experiment:
    """The experiment with its open keys chosen. It says what they are, and why."""
    if not (isinstance(requested.model, StemUNETR) and isinstance(requested.task, Segmentation)):
        raise UserError("--plan.auto plans a stem_unetr for segmentation. For other parts, give --plan.auto=false.")
    source, splits = fingerprint.first_look(requested.data)
    data = fingerprint.take(source, splits, requested.task.background_of(source))
    if not data.classes.keys() - {data.background}:
        raise UserError("No training mask marks anything, so there is nothing to learn. Check the masks with `show`.")
    precision = requested.train.precision
    bfloat16 = bfloat16_is_faster() if precision == "auto" else precision == "bfloat16"
    draft = Draft(requested)
    if draft.is_given("train.batch_size"):
        devices = devices_for(requested, devices)
    fill(draft, data, costs.measure(requested.train.minutes, devices, bfloat16))
    log.info("%s", "\n".join([*_described(data, source.classes), *draft.lines, ""]))
    return override(draft.experiment, {"plan.chosen": draft.chosen})


class Draft:
    def __init__(self, requested: Experiment) -> None:
        self.experiment = requested
        self.lines = ["Plan:       each choice with its reason; a flag wins over it"]
        self.chosen: list[str] = []
        self._given = {*requested.plan.fixed, *keys_set(requested)}
        self._source_keys = flatten(to_dict(requested.data), "data.")

    def __getitem__(self, key: str) -> Any:
        return flatten(to_dict(self.experiment))[key]

    @property
    def is_pretrained(self) -> bool:
        return self.experiment.model.pretrained != "none"

    @property
    def blocks(self) -> int:
        """Of a pretrained encoder."""
        return self["model.encoder.depth"] or _BLOCKS

    def is_given(self, key: str) -> bool:
        return key in self._given

    def can_set(self, key: str) -> bool:
        """Sources differ in their keys, and generated data has no files to resample."""
        return not key.startswith("data.") or (key in self._source_keys and not self.experiment.data.fake)

    def choose(self, choice: Choice) -> None:
        keys = {key: value for key, value in choice.keys.items() if self.can_set(key) and not self.is_given(key)}
        self.experiment = override(self.experiment, keys)
        self.chosen += keys
        if keys:
            flags = " ".join(shlex.quote(f"--{key}={spelled(value)}") for key, value in keys.items())
            self.lines += [f"  {flags}", f"      {choice.reason}"]


def spelled(value: Any) -> str:
    """A value as its flag takes it."""
    if isinstance(value, tuple | list):
        return ",".join(map(spelled, value))
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")


def fill(draft: Draft, data: Fingerprint, means: ComputeBudget) -> None:
    draft.choose(rules.encoder(data))
    draft.choose(
        rules.fine_tuning(data, means, draft.blocks) if draft.is_pretrained else rules.small_transformer(means)
    )
    if data.ct_range:
        draft.choose(rules.ct_window(*data.ct_range))

    shape = _grid_of_volumes(draft, data, means) if data.rank == 3 else _grid_of_images(draft, data, means)
    size = draft.experiment.data.size
    rank = sum(side > 1 for side in size)
    draft.choose(rules.decoder(data.thickness * max(shape) / max(data.shape), rank, draft.is_pretrained, means))
    draft.choose(rules.levels(size, draft["model.delays"] or (0,) * len(size), draft.is_pretrained))

    build = _build(draft, draft["model.stride"], draft["model.features"], rank)
    seen = rules.examples_seen(size, build, means) / draft.experiment.objective.cost
    draft.choose(rules.batch(data, size, rank, seen, means))
    if not any(map(draft.is_given, ("train.minutes", "train.epochs"))):
        draft.choose(rules.steps_for_quality(data, size, seen, draft["train.batch_size"]))
    if steps := draft["train.steps"]:
        seen = steps * draft["train.batch_size"]
    draft.choose(rules.learning_rate(bool(build.trained_blocks), seen / draft["train.batch_size"]))

    is_windowed = draft.experiment.data.windowed
    draft.choose(rules.dice_loss(data, not is_windowed))
    passes = seen * min(math.prod(size) / math.prod(shape), 1) / data.train
    draft.choose(rules.flips(data, size, passes))
    draft.choose(rules.augmentation(data, size, passes, draft["augment.flip"]))

    tiled = sum(1 < side < length for side, length in zip(size, shape, strict=True)) if is_windowed else 0
    draft.choose(rules.scoring(data, math.prod(shape), build, means, len(draft["augment.flip"]), tiled))
    draft.choose(rules.components(data))
    if data.rank == 3:
        draft.choose(Choice({"task.surface": True}, "volumes have a physical size, so distances are scored too"))


def _grid_of_images(draft: Draft, data: Fingerprint, means: ComputeBudget) -> Size:
    """Chooses resizing or tiles, and returns the shape of a typical image as the network meets it."""
    build = _likely_build(draft, data, means, rank=2)
    side = rules.affordable_side(build, means)
    scale, reason = rules.scale(data, build, means, axes=2)
    needed = math.prod(draft["data.size"]) if draft.is_given("data.size") else side**2
    fits_whole = math.prod(data.shape) * scale**2 <= 1.3 * needed and not draft.is_given("data.scale")
    draft.choose(Choice({"data.tiles": not fits_whole}, reason))
    if not draft.experiment.data.windowed:
        size = rules.whole_image(data.shape, side)
        draft.choose(Choice({"data.size": size}, "the largest input that the time allows"))
        draft.choose(Choice({"data.original_masks": True}, "scores use the masks' own size"))
        return draft.experiment.data.size
    draft.choose(Choice({"data.scale": scale}, reason))
    shape = tuple(max(round(length * draft.experiment.data.tile_scale), 1) for length in data.shape)
    draft.choose(Choice({"data.size": rules.tile(shape, side)}, "tiles that the time allows, and that fit the images"))
    return shape


def _grid_of_volumes(draft: Draft, data: Fingerprint, means: ComputeBudget) -> Size:
    """Chooses the spacing and the patch, and returns the shape of a typical volume at that spacing."""
    in_slices = draft.is_pretrained or rules.takes_slices(data)
    if draft.is_given("data.size"):
        in_slices = 1 in draft["data.size"]
    build = _likely_build(draft, data, means, rank=2 if in_slices else 3)
    spacing = _spacing(draft, data, build, means)
    shape = tuple(max(round(n * old / new), 1) for n, old, new in zip(data.shape, data.spacing, spacing, strict=True))
    positions = rules.affordable_positions(build, means)
    if in_slices:
        draft.choose(rules.slices(data, shape, spacing, positions, draft.is_pretrained))
        return shape
    if any(delays := rules.delays(spacing)):
        draft.choose(Choice({"model.delays": delays}, "a coarse axis is halved only once the others have caught up"))
    draft.choose(rules.block(shape, spacing, draft["model.delays"] or (0, 0, 0), positions))
    return shape


def _spacing(draft: Draft, data: Fingerprint, build: CostModel, means: ComputeBudget) -> tuple[float, ...]:
    if draft.is_given("data.spacing") or not draft.can_set("data.spacing"):
        return data.spacing
    scale, reason = rules.scale(data, build, means, axes=3 if data.thick_axis is None else 2)
    if scale == 1:
        return data.spacing
    coarser = tuple(float(f"{max(side, min(data.spacing) / scale):.4g}") for side in data.spacing)
    draft.choose(Choice({"data.spacing": coarser}, reason))
    return coarser


def _likely_build(draft: Draft, data: Fingerprint, means: ComputeBudget, rank: int) -> CostModel:
    """The decoder follows from the resolution, which follows from the cost, so this breaks the circle."""
    likely = rules.decoder(data.thickness, rank, draft.is_pretrained, means).keys
    likely |= {key: draft[key] for key in likely if draft.is_given(key)}
    return _build(draft, likely["model.stride"], likely["model.features"], rank)


def _build(draft: Draft, stride: int, features: int, rank: int) -> CostModel:
    build = CostModel(rank, stride, features)
    if not draft.is_pretrained:
        return build
    is_frozen = draft["optimizer.encoder_learning_rate"] == 0
    trained_blocks = 0 if is_frozen else max(draft.blocks - draft["optimizer.frozen_blocks"], 0)
    return replace(build, blocks=draft.blocks, trained_blocks=trained_blocks)


def _described(data: Fingerprint, names: tuple[str, ...]) -> list[str]:
    spacing = f" of {'×'.join(f'{side:.3g}' for side in data.spacing)} mm" if data.rank == 3 else ""
    lines = [f"Measured:   {data.train:,} training examples, at the median {'×'.join(map(str, data.shape))}{spacing}"]
    for label, shape in data.classes.items():
        lines.append(f"  {names[label]}: {100 * shape.share:.2g}% of all, {shape.thickness:.1f} pixels thick")
    return lines
