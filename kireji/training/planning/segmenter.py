"""The built-in planner. It applies the rules in order, and each sees what was chosen or given before it."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from kireji.common.errors import UserError
from kireji.models.stem_unetr import StemUNETR
from kireji.training.planning import rules
from kireji.training.planning import segmenter_rules as dense
from kireji.training.planning.fingerprint import Fingerprint
from kireji.training.planning.planner import ComputeBudget, Draft, Planner
from kireji.training.planning.rules import EncoderCost, Size
from kireji.training.planning.segmenter_rules import CostModel
from kireji.training.tasks.instances import Instances
from kireji.training.tasks.segmentation import Segmentation


@dataclass(frozen=True)
class SegmentationPlanner(Planner, kind="segmentation"):
    """Plans a `stem_unetr` for images or volumes with masks.

    Example:
        >>> kireji.Plan(auto=True, planner=kireji.SegmentationPlanner())
    """

    plans: ClassVar[type] = Segmentation

    def check(self, draft: Draft) -> None:
        if not (isinstance(draft.experiment.model, StemUNETR) and isinstance(draft.experiment.task, self.plans)):
            raise UserError(
                "--plan.auto plans a stem_unetr for segmentation. "
                "For other parts, give --plan.auto=false or another --plan.planner.kind."
            )

    def __call__(self, draft: Draft, data: Fingerprint, budget: ComputeBudget) -> None:
        if not data.classes.keys() - {data.background}:
            raise UserError("No training mask marks anything, so there is nothing to learn. Check them with `show`.")
        if not draft["train.minutes"]:
            useful = rules.useful_positions(data, passes=3000)
            budget = replace(budget, work=rules.within_use(budget, useful))
        only_probes = rules.is_probe_only(draft, budget)
        draft.choose(*dense.encoder(data, budget, only_probes))
        if isinstance(draft.origin, StemUNETR):
            kept = {f"model.{name}": getattr(draft.origin, name) for name in ("stride", "features", "levels", "probe")}
            draft.settle(kept, "the decoder goes on from the pretrained run's")
        has_probe = dense.suits_a_probe(data) and _allows_a_probe(draft)
        if data.ct_range:
            draft.choose(*dense.ct_window(*data.ct_range))
        if has_probe and only_probes and data.rank == 2:
            return _plan_probe(draft, data, budget)
        if _is_pretrained(draft):
            draft.choose(*dense.fine_tuning(data, EncoderCost.of(draft), budget))
        else:
            draft.choose(*dense.small_transformer(budget))

        shape = _grid_of_volumes(draft, data, budget) if data.rank == 3 else _grid_of_images(draft, data, budget)
        size = draft.experiment.data.size
        rank = sum(side > 1 for side in size)
        thickness = data.thickness * max(shape) / max(data.shape)
        draft.choose(*dense.decoder(thickness, rank, _is_slim(draft, data), budget))
        draft.choose(*dense.levels(size, draft["model.delays"] or (0,) * len(size), _is_pretrained(draft)))

        cost = CostModel(rank, draft["model.stride"], draft["model.features"], EncoderCost.of(draft))
        seen = dense.examples_seen(size, cost, budget) / draft.experiment.objective.cost
        if not draft["train.minutes"]:
            useful = rules.useful_positions(replace(data, shape=shape), 300 if _is_pretrained(draft) else 3000)
            seen = min(seen, useful / math.prod(size))
        is_windowed = draft.experiment.data.windowed
        epoch = dense.patches_in(replace(data, shape=shape), size) if is_windowed else data.train
        seen = rules.by_epochs(draft, seen, epoch)
        draft.choose(*dense.batch(data, size, rank, seen, budget))
        seen = rules.length(draft, seen)
        draft.choose(*dense.learning_rate(bool(cost.encoder.trained_blocks), seen / draft["train.batch_size"]))
        if has_probe:
            draft.choose(*dense.probe_cells(data))
            draft.choose(*rules.first_probe(dense.probe_examples(replace(data, shape=shape), size, cost, budget)))

        draft.choose(*dense.dice_loss(data, not is_windowed))
        passes = seen * min(math.prod(size) / math.prod(shape), 1) / data.train
        draft.choose(*dense.flips(data, size, passes))
        draft.choose(*dense.augmentation(data, size, passes, draft["augment.flip"]))
        draft.choose(*dense.other_scales(data, is_windowed))

        tiled = sum(1 < side < length for side, length in zip(size, shape, strict=True)) if is_windowed else 0
        draft.choose(*dense.scoring(data, math.prod(shape), cost, budget, len(draft["augment.flip"]), tiled))
        draft.choose(*dense.components(data))
        if data.rank == 3:
            draft.choose({"task.surface": True}, "volumes have a physical size, so distances are scored too")


@dataclass(frozen=True)
class ObjectPlanner(SegmentationPlanner, kind="objects"):
    """Plans a `stem_unetr` for objects, whose size decides the scale.

    Example:
        >>> kireji.Plan(auto=True, planner=kireji.ObjectPlanner())
    """

    plans: ClassVar[type] = Instances

    def __call__(self, draft: Draft, data: Fingerprint, budget: ComputeBudget) -> None:
        draft.settle({"data.tiles": True}, "objects keep their size in pixels, whatever the image's")
        if data.rank == 2 and data.object_radius:
            draft.settle(*dense.object_scale(data.object_radius))
        super().__call__(draft, data, budget)


def _is_pretrained(draft: Draft) -> bool:
    return draft["model.pretrained"] != "none"


def _allows_a_probe(draft: Draft) -> bool:
    """Tells whether there are pretrained tokens to fit one to, and no trained decoder that it would silence."""
    is_refused = draft.is_given("model.probe") and not draft["model.probe"]
    has_tokens = _is_pretrained(draft) and draft["model.encoder_input"] == "image"
    return has_tokens and not (is_refused or isinstance(draft.origin, StemUNETR))


def _is_slim(draft: Draft, data: Fingerprint) -> bool:
    return _is_pretrained(draft) and not data.object_radius


def _plan_probe(draft: Draft, data: Fingerprint, budget: ComputeBudget) -> None:
    """Plans a run without training steps. It reads examples for as long as the clock lets it."""
    draft.choose({"model.stride": 4, "model.features": 8}, "the decoder will not train, so it is as small as can be")
    if draft.is_given("data.scale") or draft.experiment.data.windowed:
        draft.choose({"data.tiles": True, "data.size": (320, 320)}, "the images are cut into tiles, as was asked")
    else:
        draft.choose(*dense.probe_grid(data, CostModel(2, 4, 8, EncoderCost.of(draft)), budget))
    source = draft.experiment.data
    draft.choose(*dense.probe_cells(data))
    draft.choose(*dense.dice_loss(data, not source.windowed))
    draft.choose(*rules.batch(2, source.size, budget))
    draft.choose(*rules.only_probe(dense.patches_in(data, source.size) if source.windowed else data.train))
    if source.windowed:
        draft.choose({"task.overlap": 0.1}, "scoring must take only a small share of the time")


def _grid_of_images(draft: Draft, data: Fingerprint, budget: ComputeBudget) -> Size:
    """Chooses resizing or tiles, and returns the shape of a typical image as the network meets it."""
    cost = _likely_cost(draft, data, budget, rank=2)
    side = dense.affordable_side(cost, budget)
    scale, reason = dense.scale(data, cost, budget, axes=2)
    needed = math.prod(draft["data.size"]) if draft.is_given("data.size") else side**2
    fits_whole = math.prod(data.shape) * scale**2 <= 1.3 * needed and not draft.is_given("data.scale")
    draft.choose({"data.tiles": not fits_whole}, reason)
    if not draft.experiment.data.windowed:
        size = rules.whole_image(data.shape, side, least=dense.SIDES[0])
        draft.choose({"data.size": size}, "the largest input that the time allows")
        draft.choose({"data.original_masks": True}, "scores use the masks' own size")
        return draft.experiment.data.size
    draft.choose({"data.scale": scale}, reason)
    shape = tuple(max(round(length * draft.experiment.data.tile_scale), 1) for length in data.shape)
    draft.choose({"data.size": dense.tile(shape, side)}, "tiles that the time allows, and that fit the images")
    return shape


def _grid_of_volumes(draft: Draft, data: Fingerprint, budget: ComputeBudget) -> Size:
    """Chooses the spacing and the patch, and returns the shape of a typical volume at that spacing."""
    in_slices = _is_pretrained(draft) or dense.takes_slices(data)
    if draft.is_given("data.size"):
        in_slices = 1 in draft["data.size"]
    cost = _likely_cost(draft, data, budget, rank=2 if in_slices else 3)
    spacing = _spacing(draft, data, cost, budget)
    shape = tuple(max(round(n * old / new), 1) for n, old, new in zip(data.shape, data.spacing, spacing, strict=True))
    positions = dense.affordable_positions(cost, budget)
    if in_slices:
        draft.choose(*dense.slices(data, shape, spacing, positions, _is_pretrained(draft)))
        return shape
    if any(delays := dense.delays(spacing)):
        draft.choose({"model.delays": delays}, "a coarse axis is halved only once the others have caught up")
    draft.choose(*dense.block(shape, spacing, draft["model.delays"] or (0, 0, 0), positions))
    return shape


def _spacing(draft: Draft, data: Fingerprint, cost: CostModel, budget: ComputeBudget) -> tuple[float, ...]:
    if draft.is_given("data.spacing") or not draft.can_set("data.spacing"):
        return data.spacing
    scale, reason = dense.scale(data, cost, budget, axes=3 if data.thick_axis is None else 2)
    if scale == 1:
        return data.spacing
    coarser = tuple(float(f"{max(side, min(data.spacing) / scale):.4g}") for side in data.spacing)
    draft.choose({"data.spacing": coarser}, reason)
    return coarser


def _likely_cost(draft: Draft, data: Fingerprint, budget: ComputeBudget, rank: int) -> CostModel:
    """Estimates the cost at full resolution, since the decoder, the resolution and the cost depend on each other."""
    likely = dense.decoder(data.thickness, rank, _is_slim(draft, data), budget).keys
    likely |= {key: draft[key] for key in likely if draft.is_given(key)}
    return CostModel(rank, likely["model.stride"], likely["model.features"], EncoderCost.of(draft))
