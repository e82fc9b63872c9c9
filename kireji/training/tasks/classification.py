"""A class for each image."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from kireji.common.config import Amount, Range, setting
from kireji.common.errors import UserError
from kireji.data.augment import encode
from kireji.data.examples import Batch
from kireji.data.source import Source, Splits
from kireji.training.inference.certainty import Certainty
from kireji.training.tasks import writing
from kireji.training.tasks.base import Loss, Picture, Stats, Task, displayed
from kireji.training.tasks.losses import CrossEntropy, Dice, Jaccard
from kireji.training.tasks.metrics import calibration_error, mean_of_present, ratio
from kireji.training.tasks.writing import Write

_MOST_DENSE_CLASSES = 2000


@dataclass(frozen=True)
class ClassTask(Task, abstract=True):
    """Adds a weight for each class, for classification and segmentation."""

    losses: tuple[Loss, ...] = (CrossEntropy(),)
    class_weights: tuple[Amount, ...] = ()
    """One weight a class, for cross-entropy and focal loss."""
    balance_classes: bool = False
    """Without class weights, take them as the inverse of each class's frequency in training."""
    temperature: Annotated[float, Range(0.01)] | None = setting(None, role="cosmetic", kw_only=True)
    """Divides the logits before they become probabilities. By default it is fitted on validation, if that helps."""

    @property
    def is_tuned(self) -> bool:
        return self.temperature is None and self.target in ("label", "mask")

    def probabilities(self, outputs: jax.Array) -> jax.Array:
        return self.target_type.probabilities(outputs / self.temperature if self.temperature else outputs)

    def resolve(self, splits: Splits) -> Self:
        classes, counts = len(splits.classes), splits.counts
        if self.class_weights and len(self.class_weights) != classes:
            raise UserError(f"--task.class_weights needs {classes} values, for {', '.join(splits.classes[:20])}.")
        if self.class_weights or not self.balance_classes or not splits.train:
            return self
        if counts is None and splits.train.labels is not None:
            counts = np.bincount(splits.train.labels, minlength=classes)
        if counts is None:
            raise UserError("This data does not count its classes. Give --task.class_weights instead.")
        weights = counts.sum() / (np.count_nonzero(counts) * np.where(counts, counts, np.inf))
        return replace(self, class_weights=tuple(weights.round(6).tolist()))

    def idle_keys(self, source: Source) -> dict[str, str]:
        if all(isinstance(term, Dice | Jaccard) for term in self.losses if term.weight):
            return dict.fromkeys(("class_weights", "balance_classes"), "Dice and Jaccard losses take no class weights")
        return {}

    def loss(self, outputs: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        return super().loss(outputs, batch | {"class_weights": jnp.array(self.class_weights or 1.0)})


@dataclass(frozen=True)
class Classification(ClassTask, kind="classification"):
    """Learns one class for each example, scored by top-1, top-5 and balanced accuracy, and calibration.

    Example:
        >>> kireji.Classification(balance_classes=True)
    """

    target: ClassVar = "label"
    scores: ClassVar = ("accuracy", "balanced_accuracy", "top5_accuracy", "loss")
    file_each: ClassVar = False
    served_as: ClassVar = "label"

    def measure(self, outputs: jax.Array, batch: Batch, source: Source) -> dict[str, jax.Array]:
        labels, (_, top) = batch["targets"], jax.lax.top_k(outputs, min(5, outputs.shape[-1]))
        loss = self.loss(outputs, batch | {"targets": encode(labels, source)})["loss"]
        probabilities = self.probabilities(outputs)
        guesses = {"prediction": probabilities.argmax(-1), "in_top5": (top == labels[:, None]).any(-1)}
        return {"label": labels, **guesses, "confidence": probabilities.max(-1), "loss": loss}

    def confusion(self, stats: Stats, source: Source) -> Any:
        from scipy import sparse

        classes, ones = len(source.classes), np.ones(len(stats["label"]), np.int32)
        counts = sparse.csr_array((ones, (stats["label"], stats["prediction"])), (classes, classes))
        return counts.toarray() if classes <= _MOST_DENSE_CLASSES else counts

    def finish(self, stats: Stats, source: Source) -> dict[str, float]:
        labels, is_right = stats["label"], stats["label"] == stats["prediction"]
        metrics = {
            "accuracy": float(is_right.mean()),
            "top5_accuracy": float(stats["in_top5"].mean()),
            "balanced_accuracy": float(mean_of_present(ratio(np.bincount(labels, is_right), np.bincount(labels)))),
        }
        if "confidence" in stats:  # A subclass's own `measure` may not give it.
            metrics["calibration_error"] = calibration_error(stats["confidence"], is_right)
        return metrics

    def by_example(self, stats: Stats, source: Source) -> Stats:
        numbers = super().by_example(stats, source)
        if not {"label", "prediction"} <= numbers.keys():
            return numbers
        names, is_right = np.array(source.class_names()), stats["label"] == stats["prediction"]
        answers = {"label": names[stats["label"]], "prediction": names[stats["prediction"]]}
        return {"accuracy": is_right.astype(int)} | numbers | answers

    def shortfall(self, scores: Stats) -> np.ndarray | float:
        """Ranks confident mistakes first, and then right answers that were close."""
        if not {"accuracy", "confidence"} <= scores.keys():
            return super().shortfall(scores)
        return np.where(scores["accuracy"], -scores["confidence"], scores["confidence"])

    def decide(self, outputs: jax.Array) -> jax.Array:
        return self.probabilities(outputs)

    def confidence(self, prediction: np.ndarray, certainty: Certainty | None, source: Source) -> float:
        return float(prediction.max())

    def picture(self, example: Batch, prediction: np.ndarray | None, source: Source) -> Picture:
        names = source.class_names()
        caption = f"true: {names[example['targets']]}"
        if prediction is not None:
            caption += f"\npredicted: {names[prediction.argmax()]} ({prediction.max():.0%})"
        return Picture(displayed(example["inputs"]), caption)

    def exported(self, outputs: jax.Array, source: Source) -> dict[str, jax.Array]:
        return {"probabilities": self.probabilities(outputs)}

    def writer(self, output: Path, source: Source) -> contextlib.AbstractContextManager[Write]:
        names = source.class_names()
        later = [f"{column}_{rank}" for rank in range(2, min(5, len(names)) + 1) for column in ("label", "probability")]

        def cells(probabilities: np.ndarray) -> Iterator[str]:
            for label in np.argsort(-probabilities, kind="stable")[:5]:
                yield from (names[label], f"{probabilities[label]:.6f}")

        return writing.table(output, ["label", "probability", *later], cells)
