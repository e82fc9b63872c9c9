"""Plans a ViT for images or volumes that each have a class, several labels, or numbers."""

import math
from dataclasses import dataclass, replace

from kireji.common.errors import UserError
from kireji.models.vit import ViT
from kireji.training.planning import rules
from kireji.training.planning.fingerprint import Fingerprint
from kireji.training.planning.planner import ComputeBudget, Draft, Planner
from kireji.training.planning.rules import Choice, EncoderCost, Size
from kireji.training.tasks.classification import Classification
from kireji.training.tasks.multi_label import MultiLabelClassification
from kireji.training.tasks.regression import ValueRegression

_TINY, _LEAST_SIDE, _USUAL_SIDE = 64, 64, 256
_PROBED, _EXAMPLES = 1000, 2400
"""The examples that come before a higher resolution: on a laptop, for a minute's probe and five of training."""
_MOST_PROBED, _PROBE_SHARE = 4000, 0.35
_SMALL_TRANSFORMER = EncoderCost(block=2e3, blocks=1, trained_blocks=1)
_RARE = 3
"""A class is rare if the commonest has this many times its examples."""


@dataclass(frozen=True)
class ClassifierPlanner(Planner, kind="classifier"):
    """Plans a `vit` for classification, multi-label classification or regression.

    Example:
        >>> kireji.Plan(auto=True, planner=kireji.ClassifierPlanner())
    """

    def check(self, draft: Draft) -> None:
        tasks = Classification | MultiLabelClassification | ValueRegression
        if not (isinstance(draft.experiment.model, ViT) and isinstance(draft.experiment.task, tasks)):
            raise UserError(
                "This planner plans a vit for classes, labels or numbers. "
                "For other parts, give --plan.auto=false or another --plan.planner.kind."
            )

    def __call__(self, draft: Draft, data: Fingerprint, budget: ComputeBudget) -> None:
        useful = rules.useful_positions(replace(data, shape=(_USUAL_SIDE, _USUAL_SIDE)), passes=30)
        if not draft["train.minutes"]:
            budget = replace(budget, work=rules.within_use(budget, useful))
        only_probes = _choose_encoder(draft, data, budget)
        cost = EncoderCost.of(draft) if draft["model.pretrained"] != "none" else _SMALL_TRANSFORMER
        if only_probes:
            positions = rules.probe_work(budget) / cost.scoring / (data.valid + _probed(data, budget))
        else:
            examples = min(_EXAMPLES * math.sqrt(3 * budget.work / rules.LAPTOP), 30 * data.train)
            positions = rules.TRAINING_SHARE * budget.work / (examples * cost.training + 2 * data.valid * cost.scoring)
        patch, positions = draft.experiment.model.encoder.patch, min(positions, budget.positions_that_fit / 4)
        if data.rank == 2:
            size = plane(data, data.shape, positions, budget, patch)
            draft.choose({"data.size": size}, "the median aspect, as large as the time allows")
        elif draft["model.pretrained"] == "none" or draft.pretrained and len(draft.pretrained.grid) == 3:
            draft.choose(*block(data, positions, patch))
        else:
            draft.choose(*slices(data, positions, budget, patch, draft["data.size"] * draft.is_given("data.size")))
        size = draft["data.size"]
        if isinstance(draft.experiment.task, Classification):
            draft.choose(*rare_classes(data))

        scored = math.prod(size) * cost.scoring
        if only_probes:
            draft.choose(*rules.batch(max(2**18 * rules.growth(budget, 0.5) / math.prod(size), 1), size, budget))
            draft.choose(*rules.only_probe(data.train))
            return
        seen = rules.TRAINING_SHARE * budget.work / (math.prod(size) * cost.training) / draft.experiment.objective.cost
        seen = rules.by_epochs(draft, seen if draft["train.minutes"] else min(seen, 30 * data.train), data.train)
        draft.choose(*rules.batch(max(min(math.sqrt(seen) / 6, data.train / 4, 1024), 2), size, budget))
        seen = rules.length(draft, seen)
        if draft["model.pretrained"] != "none":
            draft.choose(*rules.first_probe(min(_PROBE_SHARE * budget.work / scored, data.train, _MOST_PROBED)))
        draft.choose(*learning_rates(draft, seen / draft["train.batch_size"]))
        if not isinstance(draft.experiment.task, ValueRegression):  # A flip, a crop or a tint may change a quantity.
            draft.choose(*augmentation(data, seen / data.train, isinstance(draft.experiment.task, Classification)))


def _choose_encoder(draft: Draft, data: Fingerprint, budget: ComputeBudget) -> bool:
    """Chooses the encoder and what trains of it. Returns whether the run is only a probe."""
    draft.choose(*rules.encoder(budget))
    if draft["model.pretrained"] == "none":
        draft.choose(
            rules.small_transformer(budget), "without pretraining, a small transformer learns more in the time"
        )
        return False
    if _is_strokes(data) and EncoderCost.of(draft).blocks > 6:
        draft.choose({"model.encoder.depth": 6}, "tiny grey images hold strokes, which the first blocks describe")
    side = _TINY if _is_strokes(data) else 224
    probe_work = (data.valid + min(data.train, _MOST_PROBED)) * side**2 * EncoderCost.of(draft).scoring
    # A probe on all the examples beats a probe on some with a few steps after it.
    if not (only_probes := rules.is_probe_only(draft, budget, least_work=probe_work / _PROBE_SHARE)):
        draft.choose(*rules.fine_tuning(EncoderCost.of(draft), budget))
    return only_probes


def _probed(data: Fingerprint, budget: ComputeBudget) -> float:
    """Returns the examples that a probe should have before its resolution grows. More work goes half to each."""
    return min(data.train, _PROBED * math.sqrt(max(budget.work / 1.5e13, 1)))


def _is_strokes(data: Fingerprint) -> bool:
    return data.rank == 2 and data.is_grey and max(data.shape) <= _TINY


def plane(data: Fingerprint, shape: Size, positions: float, budget: ComputeBudget, patch: int) -> Size:
    """Sizes an image or a slice of this `shape`: with its aspect, and at most about this many `positions`."""
    most = min(_USUAL_SIDE * rules.growth(budget, 0.15), 512)
    enlarged = _TINY if _is_strokes(data) else min(4 * max(shape), 224)
    return rules.whole_image(shape, min(max(math.sqrt(positions), _LEAST_SIDE), most), enlarged, patch)


def slices(data: Fingerprint, positions: float, budget: ComputeBudget, patch: int, given: Size) -> Choice:
    """Cuts a volume across its thick or shortest axis, or across the shortest side of a `given` size."""
    across = data.thick_axis if data.thick_axis is not None else min((2, 1, 0), key=(given or data.shape).__getitem__)
    count = max(min(data.shape[across], round(positions ** (1 / 3) / 6)), 2)
    size = list(plane(data, data.shape[:across] + data.shape[across + 1 :], positions / count, budget, patch))
    size.insert(across, count)
    return Choice({"data.size": size, "model.slice_axis": across}, "a pretrained encoder is 2-D, so it takes slices")


def block(data: Fingerprint, positions: float, patch: int) -> Choice:
    factor = min((positions / math.prod(data.shape)) ** (1 / 3), 1)
    size = [rules.multiple(factor * length, patch) for length in data.shape]
    return Choice({"data.size": size}, "the median volume, as large as the time allows")


def rare_classes(data: Fingerprint) -> Choice:
    shares = [stats.share for stats in data.classes.values()] or [1]
    keys = (
        {"train.balanced": True, "train.best_metric": "balanced_accuracy"} if max(shares) > _RARE * min(shares) else {}
    )
    return Choice(keys, f"the commonest class has {max(shares) / min(shares):.0f} times the examples of the rarest")


def learning_rates(draft: Draft, steps: float) -> Choice:
    if draft["model.pretrained"] == "none":
        return Choice(
            {"optimizer.learning_rate": rules.rate(1e-3, steps)}, f"it suits about {rules.about(steps)} steps"
        )
    keys = {"optimizer.learning_rate": rules.rate(1.5e-5, steps)}
    return Choice(keys, f"a low rate keeps what the encoder and the probe know, over about {rules.about(steps)} steps")


def augmentation(data: Fingerprint, passes: float, has_one_class: bool) -> Choice:
    """Chooses it by the `passes` over the data. Only a photograph's one class is likely to survive a crop."""
    flips = [axis for axis in data.symmetric_axes if data.is_grey or axis == 1]
    strength = 0.06 if passes < 3 else 0.12 if passes < 10 else 0.2
    # A crop never leaves the image. The black corners of a rotation would be new to the probe.
    crop = 1.0 if passes < 3 else 0.6 if has_one_class and not data.is_grey else 0.85
    keys: dict[str, object] = {"augment.crop_area": crop, "augment.brightness": strength, "augment.contrast": strength}
    if data.thick_axis is not None:
        keys["augment.thick_axis"] = data.thick_axis
    reason = f"the run will see each example about {rules.about(passes)} times"
    return Choice({"augment.flip": flips} | keys, f"{reason}, and flips only where no target shows a side")
