"""Objects: each is counted, outlined and measured."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image

from kireji.common.config import Amount, Natural, Range
from kireji.common.console import log
from kireji.data import objects
from kireji.data.examples import Batch
from kireji.data.formats import geojson
from kireji.data.formats.images import PALETTE, resize_mask
from kireji.data.formats.resample import interpolate, positions, resample
from kireji.data.objects import Maps
from kireji.data.source import Case, Source
from kireji.training.inference.certainty import Certainty
from kireji.training.inference.windows import sliding_window
from kireji.training.tasks import calibration, object_table, overlays, sizes, writing
from kireji.training.tasks.base import Forward, Loss, Picture, Stats, displayed, fullest_slice
from kireji.training.tasks.classification import ClassTask
from kireji.training.tasks.losses import CrossEntropy
from kireji.training.tasks.matching import COLOURS, Matching, outlined
from kireji.training.tasks.metrics import mean_of_present, ratio
from kireji.training.tasks.writing import Write

Threshold = Annotated[float, Range(0.01, 0.99)]
_CANDIDATES = {"foreground": (0.5, 0.35, 0.65), "prominence": (0.2, 0.1, 0.35), "smallest": (0, 4, 8, 16, 32, 64)}
"""What validation chooses from. The first of each is the default, which wins a tie."""
_MOST_TUNED = 2**20


@dataclass(frozen=True)
class Instances(ClassTask, kind="instances"):
    """Learns objects and their classes. A predicted object is right if its IoU with a true one is a half or more.

    Example:
        >>> kireji.Instances(prominence=0.3, smallest=10)
    """

    losses: tuple[Loss, ...] = (CrossEntropy(),)
    depth_weight: Amount = 3.0
    """The weight of the loss on each position's depth within its object."""
    overlap: Annotated[float, Range(0, 0.9)] = 0.5
    """The share by which sliding windows overlap."""
    foreground: Threshold | None = None
    """The least probability of an object's positions. This and the next two are by default tuned on validation."""
    prominence: Threshold | None = None
    """How far a peak of the depth must rise above a dip to be an object of its own. A lower one splits more."""
    smallest: Natural | None = None
    """The fewest pixels or voxels of an object."""

    target: ClassVar = objects.Objects()
    scores: ClassVar = ("object_accuracy", "object_f1", "panoptic_quality", "mean_object_accuracy", "count_error")
    lower_is_better: ClassVar = ("count_error",)
    served_as: ClassVar = "maps"
    tables: ClassVar = ("objects.csv",)
    beside_masks: ClassVar = (".geojson",)

    @property
    def thresholds(self) -> dict[str, Any]:
        return {key: values[0] for key, values in self._candidates.items()}

    @property
    def _candidates(self) -> dict[str, tuple[Any, ...]]:
        return {
            key: values if getattr(self, key) is None else (getattr(self, key),) for key, values in _CANDIDATES.items()
        }

    def outputs(self, source: Source) -> int:
        return len(source.classes) + 1

    def background_of(self, source: Source) -> int:
        return 0

    def loss(self, outputs: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        labels, depth = batch["targets"][..., :-1], batch["targets"][..., -1]
        coarse = [logits[..., :-1] for logits in batch["outputs"].get("coarse", ())]
        terms = super().loss(
            outputs[..., :-1], batch | {"targets": labels, "outputs": batch["outputs"] | {"coarse": coarse}}
        )
        counted, axes = labels.sum(-1), tuple(range(1, depth.ndim))
        errors = optax.sigmoid_binary_cross_entropy(outputs[..., -1], depth) * counted * _emphasis(depth)
        terms["depth"] = errors.sum(axes) / jnp.maximum(counted.sum(axes), 1e-6)
        return terms | {"loss": terms["loss"] + self.depth_weight * terms["depth"]}

    def infer(self, forward: Forward, inputs: np.ndarray, shape: tuple[int, ...], source: Source) -> np.ndarray:
        observe, slabs = getattr(forward, "observe", None), []
        for slab in sliding_window(forward, inputs[0], source.size, self.overlap):
            if len(slab):
                slabs.append(objects.maps_of(slab))
            if observe and len(slab):
                observe(slab)
        return objects.separated(_joined(slabs, shape), **self.thresholds)

    def exported(self, outputs: jax.Array, source: Source) -> dict[str, jax.Array]:
        return {"outputs": outputs}

    def measure_whole(self, prediction: np.ndarray, targets: np.ndarray, source: Source) -> Stats:
        matching, classes = Matching.of(targets, prediction), len(source.classes)
        true, predicted, pairs = matching.true & 255, matching.predicted & 255, matching.pairs[matching.matches]
        agreeing = true[pairs[:, 0]][true[pairs[:, 0]] == predicted[pairs[:, 1]]]
        return {
            "counts": matching.counts(),
            "matched_iou": matching.ious[matching.matches].sum(),
            "by_class": np.array([np.bincount(labels, minlength=classes) for labels in (true, predicted, agreeing)]),
        }

    def _by_image(self, stats: Stats, source: Source) -> Stats:
        true, predicted, matched = stats["counts"][:, 0], stats["counts"][:, 1], stats["counts"][:, 2:]
        accuracies = ratio(matched, (true + predicted)[:, None] - matched)
        scores = {
            "object_accuracy": accuracies[:, 0],
            "object_f1": ratio(2 * matched[:, 0], true + predicted),
            "panoptic_quality": ratio(2 * stats["matched_iou"], true + predicted),
            "mean_object_accuracy": accuracies.mean(1),
            "count_error": np.abs(predicted - true).astype(float),
        }
        if len(source.classes) > 2:
            true, predicted, right = np.moveaxis(stats["by_class"], 1, 0)
            scores["object_class_accuracy"] = ratio(right.sum(1), matched[:, 0])
            each = enumerate(ratio(right, true + predicted - right).T)
            scores |= {f"object_accuracy/{source.classes[label]}": values for label, values in each if label}
        return scores

    def finish(self, stats: Stats, source: Source) -> dict[str, float]:
        return {name: float(mean_of_present(values)) for name, values in self._by_image(stats, source).items()}

    def by_example(self, stats: Stats, source: Source) -> Stats:
        counts = dict(zip(("true_objects", "predicted_objects", "matched_objects"), stats["counts"].T, strict=False))
        return self._by_image(stats, source) | counts

    def shortfall(self, scores: Stats) -> np.ndarray | float:
        return 1 - scores["object_accuracy"]

    @property
    def is_tuned(self) -> bool:
        return any(len(values) > 1 for values in self._candidates.values())

    def sampler(self, shape: tuple[int, ...]) -> calibration.Sampler:
        return _FirstRows(shape)

    def tally(self, outputs: np.ndarray, targets: np.ndarray, source: Source) -> np.ndarray:
        """Returns each candidate's object accuracy on one example, and whether that exists."""
        foregrounds, prominences, smallests = self._candidates.values()
        maps, counts = _joined([objects.maps_of(outputs[0])], targets.shape[1:]), []
        for thresholds in itertools.product(foregrounds, prominences):
            mask = objects.separated(maps, *thresholds)
            matching = Matching.of(targets[0], mask)
            sizes = np.bincount(mask[mask > 0] >> 8)[matching.predicted >> 8]
            matched = sizes[matching.pairs[matching.matches, 1]]
            counts += [(len(matching.true), (sizes >= n).sum(), (matched >= n).sum()) for n in smallests]
        true, predicted, matched = np.transpose(counts)
        accuracies = ratio(matched, true + predicted - matched)
        return np.stack([np.nan_to_num(accuracies), np.isfinite(accuracies)], -1)

    def fitted(self, sums: np.ndarray) -> dict[str, Any]:
        accuracies, candidates = np.nan_to_num(ratio(*sums.T)), list(itertools.product(*self._candidates.values()))
        chosen = dict(zip(self._candidates, candidates[accuracies.argmax()], strict=True))
        flags = " ".join(f"--task.{key}={value}" for key, value in chosen.items())
        log.info("%s take the validation object accuracy from %.4f to %.4f.", flags, accuracies[0], accuracies.max())
        return chosen if accuracies.argmax() else {}

    def picture(self, example: Batch, prediction: np.ndarray | None, source: Source) -> Picture:
        image, masks = example["inputs"], {"truth": example["targets"]}
        matching = Matching.of(example["targets"], example["targets"] if prediction is None else prediction)
        verdicts, caption = matching.verdicts(), f"{len(matching.true)} objects"
        if prediction is not None:
            masks["prediction"], caption = prediction, f"{caption}, {len(matching.predicted)} found"
        masks = {name: resize_mask(mask, image.shape[:-1]) for name, mask in masks.items()}
        if source.rank == 3:
            cut = fullest_slice(masks["truth"] > 255)
            image, masks = np.rot90(image[cut]), {name: np.rot90(mask[cut]) for name, mask in masks.items()}
        image, colours = displayed(image), np.array(list(COLOURS.values()), np.uint8)
        titles = (
            ("truth",) if prediction is None else ("truth: blue missed, pink split", "found: red false, yellow merged")
        )
        sides = zip(titles, masks.values(), (matching.true, matching.predicted), verdicts, strict=False)
        return Picture(
            image, caption, maps={t: outlined(image, mask, codes, colours[v]) for t, mask, codes, v in sides}
        )

    def certainty(self, source: Source, keep: bool) -> Certainty | None:
        return Certainty(len(source.classes), self.temperature or 1, keep)

    def confidence(self, prediction: np.ndarray, certainty: Certainty | None, source: Source) -> float:
        return certainty.overall(list(range(1, len(source.classes)))) if certainty else np.nan

    def measurements(
        self, prediction: np.ndarray, case: Case, certainty: Certainty | None, source: Source
    ) -> list[dict]:
        counts = np.bincount(_labels(prediction), minlength=len(source.classes)).tolist()
        rows = sizes.measurements(prediction, case.original, certainty, source.classes)
        return [row | {"objects": counts[label] if label else None} for label, row in enumerate(rows)]

    @contextlib.contextmanager
    def writer(self, output: Path, source: Source) -> Iterator[Write]:
        with writing.rows(output / self.tables[0], ("file", "id", "pixels", "class")) as add_row:

            def write(case: Case, mask: np.ndarray, name: Path, saved: Path) -> None:
                case.save(ids := source.in_own_values(mask), writing.placed(output / saved))
                labels = _labels(mask)
                if mask.ndim == 2:
                    geojson.save(
                        ids, labels.tolist(), source.classes, output / writing.renamed(saved, ".geojson"), case.original
                    )
                del ids
                for row in object_table.rows(mask, case.original, source.classes):
                    add_row({"file": name.as_posix()} | row)
                codes = np.arange(len(labels)) << 8 | labels

                def draw(image: np.ndarray, plane: np.ndarray) -> np.ndarray:
                    return outlined(image, plane, codes[1:], PALETTE[labels[1:]])

                overlay: Image.Image | None = overlays.of(case, mask, 0, draw)
                if overlay:
                    overlay.save(writing.placed(output / writing.overlay_name(saved)), compress_level=1)

            yield write


class _FirstRows(calibration.Sampler):
    """Keeps all of an example's outputs, or of a large one the first rows."""

    def __call__(self, logits: np.ndarray) -> None:
        room = max(_MOST_TUNED // logits[0, ..., 0].size, 64) - sum(map(len, self._logits))
        self._logits.append(logits[: max(room, 0)].copy())

    def sample(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits = np.concatenate(self._logits)
        return logits[None], targets[None, : max(len(logits) * len(targets) // self._shape[0], 1)]


def _emphasis(depth: jax.Array) -> jax.Array:
    """Weighs positions by how steep the depth is, so that small objects and contacts count for more than their area."""
    window = (1, *(3,) * (depth.ndim - 1))
    rise = sum(jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, (1,) * x.ndim, "SAME") for x in (depth, -depth))
    return 1 + 4 * jnp.square(rise)


def _labels(mask: np.ndarray) -> np.ndarray:
    """Returns the class of each id."""
    labels = np.zeros(1 + (int(mask.max()) >> 8), np.uint8)
    for rows in objects.chunks(mask):
        codes = mask[rows][mask[rows] > 0]
        labels[codes >> 8] = codes & 255
    return labels


def _joined(slabs: list[Maps], shape: tuple[int, ...]) -> Maps:
    """Empties the slabs into maps on a grid of `shape`, with few rows in floats at a time."""
    foreground, depth, labels = (
        None if found[0] is None else np.concatenate(found) for found in zip(*slabs, strict=True)
    )
    slabs.clear()

    def resized(plane: Any) -> np.ndarray:
        if plane.shape == shape:
            return plane
        places, result = positions(len(plane), shape[0]), np.empty(shape, np.int8)
        for rows in objects.chunks(result):
            at, first = places[rows], int(places[rows][0])
            block = interpolate(plane[first : int(at[-1]) + 2].astype(np.float32), at - first, 0)
            result[rows] = np.rint(resample(block, (len(at), *shape[1:])))
        return result

    return Maps(resized(foreground), resized(depth), None if labels is None else resize_mask(labels, shape))
