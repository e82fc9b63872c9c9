"""A class for each pixel or voxel."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from kireji.common.config import Amount, Natural, Range
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.common.parts import is_own
from kireji.data.augment import encode
from kireji.data.examples import IGNORE, Batch
from kireji.data.formats import images
from kireji.data.formats.resample import best_class, resample
from kireji.data.source import Case, Source, Splits
from kireji.data.targets import Target
from kireji.training.inference.certainty import Certainty
from kireji.training.inference.windows import sliding_window
from kireji.training.tasks import overlays, regions, sizes, writing
from kireji.training.tasks.base import Forward, Loss, Picture, Stats, displayed, fullest_slice
from kireji.training.tasks.classification import ClassTask
from kireji.training.tasks.losses import CrossEntropy, Jaccard
from kireji.training.tasks.metrics import margins, mean_of_present, ratio, scores_from, strays, surface_scores
from kireji.training.tasks.writing import Write

_LEAST_GAIN = 1e-3


@dataclass(frozen=True)
class Segmentation(ClassTask, kind="segmentation"):
    """Learns a class for each pixel or voxel. IoU is taken over the whole split, and Dice by case.

    Example:
        >>> kireji.Segmentation(background=0, largest_component=(1,))
    """

    losses: tuple[Loss, ...] = (CrossEntropy(), Jaccard())
    background: Natural | None = None
    """The class that the mean Dice leaves out. By default the one named background, or else the first."""
    overlap: Annotated[float, Range(0, 0.9)] = 0.5
    """The share by which sliding windows overlap."""
    largest_component: tuple[Natural, ...] = field(default=(), kw_only=True)
    """The classes of which a prediction keeps only the largest component. The rest becomes background."""
    try_largest_component: tuple[Natural, ...] = field(default=(), kw_only=True)
    """At the end of the run, each of these joins `largest_component` if that raises its validation Dice."""
    surface: bool = field(default=False, kw_only=True)
    """Also score surface Dice and HD95, in mm for volumes and in pixels for images."""
    surface_tolerance: Amount = field(default=2.0, kw_only=True)
    """The distance up to which surface Dice counts a point as right."""
    regions: tuple[str, ...] = field(default=(), kw_only=True)
    """Named unions of mask values or classes, such as heart=1+2+3,left=2+3, to learn and score in their place."""
    regions_class_order: tuple[int, ...] = field(default=(), kw_only=True)
    """The mask value that each region paints, where it holds several that no other region tells apart."""
    region_classes: tuple[str, ...] = field(default=(), kw_only=True)
    """Each region's class numbers, and then those of that order. It is filled in."""

    target: ClassVar = "mask"
    scores: ClassVar = ("mean_iou", "dice", "pixel_accuracy", "balanced_accuracy", "loss")
    served_as: ClassVar = "mask"

    def __post_init__(self) -> None:
        if self.regions and (self.class_weights or self.balance_classes):
            raise UserError("Regions are learned one by one, so they take no class weights; see --data.regions.")

    @property
    def scored_whole(self) -> bool:
        return bool(self.surface or self.largest_component or self.try_largest_component)

    @property
    def keeps_matrices(self) -> bool:
        """Whether `finish` gets each example's confusion matrix, not just their sum. A user's subclass may read it."""
        return is_own(type(self))

    def resolve(self, splits: Splits) -> Self:
        for key in ("background", "largest_component", "try_largest_component"):
            if (label := np.max(getattr(self, key) or 0)) >= len(splits.classes):
                names = ", ".join(f"{number} is {name}" for number, name in enumerate(splits.classes[:20]))
                raise UserError(f"--task.{key}={label} is not a class: {names}.")
        if splits.regions and not self.regions:
            log.info("Regions:    %s; --task.regions sets them", ", ".join(splits.regions))
            return replace(self, regions=splits.regions, regions_class_order=splits.regions_class_order).resolve(splits)
        values: Any = (splits.inferred or {}).get("mask_values", ())
        order = "+".join(
            str(regions.class_of(str(value), splits.classes, values)) for value in self.regions_class_order
        )
        found = (*regions.classes_in(self.regions, splits.classes, values), order) if self.regions else ()
        return replace(super().resolve(splits), region_classes=found)

    def outputs(self, source: Source) -> int:
        return len(self.regions or source.classes)

    def _members(self, classes: int) -> np.ndarray:
        return regions.membership(self.region_classes[:-1], classes)

    def completed(self, outputs: dict[str, Any], source: Source) -> dict[str, Any]:
        if not self.region_classes:
            return outputs
        preferred = [max(self.background_of(source), 0), *map(int, filter(None, self.region_classes[-1].split("+")))]
        logits = regions.class_logits(outputs["main"], self._members(len(source.classes)), preferred)
        return outputs | {"main": logits, "regions": outputs["main"]}

    def loss(self, outputs: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        if not self.regions:
            return super().loss(outputs, batch)
        return regions.mean_loss(super().loss, batch, self._members(outputs.shape[-1]))

    def idle_keys(self, source: Source) -> dict[str, str]:
        windows = {} if source.windowed else {"overlap": "this data is not predicted by sliding window"}
        surfaces = {} if self.surface else {"surface_tolerance": "surfaces are scored only with --task.surface=true"}
        return super().idle_keys(source) | windows | surfaces

    def measure(self, outputs: jax.Array, batch: Batch, source: Source) -> dict[str, jax.Array]:
        targets, classes = batch["targets"], outputs.shape[-1]
        outputs = jax.image.resize(outputs, (*targets.shape, classes), "linear", antialias=False)
        cells = jnp.where(
            targets == IGNORE, classes**2, targets.astype(int) * classes + self.target_type.decide(outputs)
        )
        counts = jax.vmap(lambda cell: jnp.bincount(cell.ravel(), length=classes**2))(cells)
        if self.regions:
            on_grid = jax.image.resize(
                batch["outputs"]["regions"], (*targets.shape, len(self.regions)), "linear", False
            )
            batch = batch | {"outputs": batch["outputs"] | {"regions": on_grid}}
        loss = self.loss(outputs, batch | {"targets": encode(targets, source)})["loss"]
        return {"confusion": counts.reshape(-1, classes, classes), "loss": loss} | sizes.of_positions(batch)

    def measure_whole(self, prediction: np.ndarray, targets: np.ndarray, source: Source) -> Stats:
        classes = len(source.classes)
        cells = (targets.astype(np.uint16) * classes + prediction)[targets != IGNORE]
        chunks = np.array_split(cells, 1 + len(cells) // 2**22)  # `bincount` widens its input to 64 bits.
        return {"confusion": np.sum([np.bincount(c, minlength=classes**2) for c in chunks], 0).reshape(classes, -1)}

    def measure_example(self, prediction: np.ndarray, example: Batch, source: Source) -> Stats:
        targets = example["targets"]
        stats = self.measure_whole(prediction, targets, source) | sizes.of_positions(example)
        if self.try_largest_component:
            tidied = self._keep_largest(prediction, self.try_largest_component, source)
            stats["tidied"] = self._margins(Segmentation.measure_whole(self, tidied, targets, source))
        if self.surface:
            stats["surface"] = self._surface_scores(prediction, example, source)
        return stats

    def _surface_scores(self, prediction: np.ndarray, example: Batch, source: Source) -> np.ndarray:
        """Returns each class's surface Dice and HD95, with NaN for the background."""
        targets, spacing = example["targets"], example.get("spacing", np.ones(source.rank))
        classes = len(source.classes)
        scores, counted = np.full((classes + len(self.regions), 2), np.nan), targets != IGNORE
        for label in self.scored(source):
            members = np.flatnonzero(self._members(classes)[:, label - classes]) if self.regions else [label]
            pair = np.isin(prediction, members) & counted, np.isin(targets, members)
            scores[label] = surface_scores(*pair, spacing, self.surface_tolerance)
        return scores

    def tuned(self, stats: Stats, source: Source) -> dict[str, Any]:
        if not (self.try_largest_component and "tidied" in stats):
            return {}
        before, after = (
            mean_of_present(scores_from(m)["dice"], axis=0) for m in (self._margins(stats), stats["tidied"])
        )
        gaining = [label for label in self.try_largest_component if after[label] > before[label] + _LEAST_GAIN]
        if self.regions and not np.nansum((after - before)[len(source.classes) :]) > 0:
            gaining = []  # A class's strays may lie within a wider region, which dropping them would hollow out.
        for label in self.try_largest_component:
            verdict = "so it is kept alone" if label in gaining else "so all components stay"
            change = f"from {before[label]:.4f} to {after[label]:.4f}"
            log.info(
                "The largest component of %s takes its validation Dice %s, %s.", source.classes[label], change, verdict
            )
        if not gaining:
            return {}
        return {"largest_component": sorted({*self.largest_component, *gaining}), "try_largest_component": []}

    def condense(self, stats: Stats) -> tuple[Stats, Stats]:
        """Keeps each example's margins, which are all that Dice needs, and sums the confusion matrices."""
        if self.keeps_matrices:
            return stats, {}
        rows = dict(stats)
        matrices = rows.pop("confusion")
        return rows | {"margins": self._margins(stats)}, {"confusion": matrices.sum(0, np.int64)}

    def confusion(self, stats: Stats, source: Source) -> np.ndarray:
        return stats["confusion"].sum(0, np.int64)

    def _margins(self, stats: Stats) -> np.ndarray:
        """Returns `[examples, 3, classes and then regions]`."""
        if "margins" in stats:
            return stats["margins"]
        matrices = stats["confusion"]
        of_regions = [regions.margins(matrices, self._members(matrices.shape[-1]))] if self.regions else []
        return np.concatenate([margins(matrices), *of_regions], -1)

    def finish(self, stats: Stats, source: Source) -> dict[str, float]:
        by_example, scored, listed = self._margins(stats), self.scored(source), self._listed(source)
        totals = by_example.sum(0, np.int64)
        (right, true, _), overall = totals[:, : len(source.classes)], scores_from(totals)
        by_case = {"dice": mean_of_present(scores_from(by_example)["dice"], axis=0)}
        if "surface" in stats:
            by_case["surface_dice"], by_case["hd95"] = mean_of_present(stats["surface"], axis=0).T
        metrics = {
            "mean_iou": mean_of_present(overall["iou"][list(listed)]),
            **{score: mean_of_present(values[list(scored)]) for score, values in by_case.items()},
            "pixel_accuracy": ratio(right.sum(), true.sum()),
            "balanced_accuracy": mean_of_present(overall["recall"][list(listed)]),
        }
        for score, values in {"iou": overall["iou"], **by_case}.items():
            names = listed if score in ("iou", "dice") else scored
            metrics |= {f"{score}/{name}": values[label] for label, name in names.items()}
        metrics |= sizes.errors(by_example, stats, scored)
        return {name: float(value) for name, value in metrics.items()}

    def by_example(self, stats: Stats, source: Source) -> Stats:
        if not stats.keys() & {"margins", "confusion"}:  # A subclass measures something else.
            return super().by_example(stats, source)
        counts, scored, listed = self._margins(stats), self.scored(source), self._listed(source)
        by_class = {score: scores_from(counts)[score] for score in ("dice", "iou")}
        if "surface" in stats:
            by_class["surface_dice"], by_class["hd95"] = np.moveaxis(stats["surface"], -1, 0)
        averages = {s: mean_of_present(values[:, list(scored)], 1) for s, values in by_class.items() if s != "iou"}
        averages["mean_iou"] = mean_of_present(by_class["iou"][:, list(listed)], 1)
        averages["pixel_accuracy"] = ratio(*counts[:, :2, : len(source.classes)].sum(-1).T)
        each = {f"{s}/{name}": values[:, i] for s, values in by_class.items() for i, name in listed.items()}
        others = {name: column for name, column in super().by_example(stats, source).items() if name not in sizes.NAMES}
        return averages | others | each | sizes.by_example(counts, stats, scored)

    def shortfall(self, scores: Stats) -> np.ndarray | float:
        return 1 - scores["dice"] if "dice" in scores else super().shortfall(scores)

    def _foreground(self, source: Source) -> list[int]:
        background = self.background_of(source)
        return [label for label in range(len(source.classes)) if label != background]

    def scored(self, source: Source) -> dict[int, str]:
        """Names what the mean Dice is over, by its column of the margins: the regions, or the foreground's classes."""
        named = enumerate(map(regions.name_of, self.regions), len(source.classes))
        return dict(named) or {label: source.classes[label] for label in self._foreground(source)}

    def _listed(self, source: Source) -> dict[int, str]:
        """Adds the background to those."""
        background = {label: name for label, name in enumerate(source.classes) if label == self.background_of(source)}
        return dict(sorted((background | self.scored(source)).items()))

    def background_of(self, source: Source) -> int:
        """Returns the class that the mean Dice leaves out, or −1."""
        named = (label for label, name in enumerate(source.classes) if name.casefold() == "background")
        # Where the masks' 0 is ignored, the first class is a real one, and there is no background.
        first = -1 if "0" in map(str, getattr(source, "ignore_values", ())) else 0
        return next(named, first) if self.background is None else self.background

    def decide(self, outputs: jax.Array) -> jax.Array:
        return self.target_type.decide(outputs)

    def exported(self, outputs: jax.Array, source: Source) -> dict[str, jax.Array]:
        """Gives only the logits, since an export blends and resizes them before it decides."""
        return {"outputs": outputs}

    def picture(self, example: Batch, prediction: np.ndarray | None, source: Source) -> Picture:
        image = example["inputs"]
        masks = {"truth": example["targets"]} | ({} if prediction is None else {"prediction": prediction})
        masks = {name: images.resize_mask(mask, image.shape[:-1]) for name, mask in masks.items()}
        if source.rank == 3:
            cut = fullest_slice((masks["truth"] != self.background_of(source)) & (masks["truth"] != IGNORE))
            image, masks = np.rot90(image[cut]), {name: np.rot90(mask[cut]) for name, mask in masks.items()}
        return Picture(displayed(image), masks=masks)

    def infer(self, forward: Forward, inputs: np.ndarray, shape: tuple[int, ...], source: Source) -> np.ndarray:
        return self._keep_largest(self._labels(forward, inputs, shape, source), self.largest_component, source)

    def _labels(self, forward: Forward, inputs: np.ndarray, shape: tuple[int, ...], source: Source) -> np.ndarray:
        observe = getattr(forward, "observe", None)
        if not source.windowed:
            logits = forward(inputs)[0]
            if observe:
                observe(resample(logits, inputs.shape[1:-1]))
            return self.target_type.decide_at(logits, shape)
        decide = _WithLogits(self.target_type) if observe else self.target_type.decide
        slabs = []
        for slab in sliding_window(forward, inputs[0], source.size, self.overlap, decide):
            slabs.append(slab[..., 0].astype(np.uint8) if observe else slab)
            if observe and len(slab):
                observe(slab[..., 1:])
        labels = np.concatenate(slabs)
        return labels if labels.shape == shape else best_class((labels == c for c in range(labels.max() + 1)), shape)

    def certainty(self, source: Source, keep: bool) -> Certainty | None:
        classes = len(source.classes)
        unions = self._members(classes) if self.regions else None
        return Certainty(classes, self.temperature or 1, keep, unions) if self.target == "mask" else None

    def confidence(self, prediction: np.ndarray, certainty: Certainty | None, source: Source) -> float:
        rated = [len(source.classes) + at for at in range(len(self.regions))] or self._foreground(source)
        return certainty.overall(rated) if certainty else np.nan

    def measurements(
        self, prediction: np.ndarray, case: Case, certainty: Certainty | None, source: Source
    ) -> list[dict]:
        rows = sizes.measurements(prediction, case.original, certainty, source.classes)
        names = list(map(regions.name_of, self.regions))
        return sizes.with_regions(rows, names, self._members(len(rows)), certainty) if names else rows

    def _keep_largest(self, mask: np.ndarray, labels: tuple[int, ...], source: Source) -> np.ndarray:
        for label in labels:
            mask = np.where(strays(mask == label), np.uint8(max(self.background_of(source), 0)), mask)
        return mask

    @contextlib.contextmanager
    def writer(self, output: Path, source: Source) -> Iterator[Write]:
        write_mask = writing.files(output, source)

        def write(case: Case, mask: np.ndarray, name: Path, saved: Path) -> None:
            write_mask(case, mask, name, saved)
            if (overlay := overlays.of(case, mask, self.background_of(source))) is not None:
                overlay.save(writing.placed(output / writing.overlay_name(saved)), compress_level=1)

        yield write


@dataclass(frozen=True)
class _WithLogits:
    """Decides on the device, and appends the logits in half precision. The highest is made 0, where that is finest."""

    target: Target

    def __call__(self, logits: jax.Array) -> jax.Array:
        relative = jnp.maximum(logits - logits.max(-1, keepdims=True), -1e4)
        return jnp.concatenate([self.target.decide(logits)[..., None], relative], -1).astype(jnp.float16)
