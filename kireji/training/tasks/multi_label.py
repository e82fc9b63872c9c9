"""Any number of labels for each image."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from kireji.common.config import Fraction
from kireji.data.examples import Batch
from kireji.data.source import Source
from kireji.training.inference.certainty import Certainty
from kireji.training.tasks import writing
from kireji.training.tasks.base import Loss, Picture, Stats, Task
from kireji.training.tasks.metrics import mean_of_present, ratio
from kireji.training.tasks.writing import Write

_CAPTION_LINES = 6


@dataclass(frozen=True)
class SigmoidCrossEntropy(Loss, kind="sigmoid_cross_entropy"):
    """Computes the binary cross-entropy of each output's sigmoid, averaged over labels.

    Example:
        >>> kireji.MultiLabelClassification(losses=(kireji.SigmoidCrossEntropy(),))
    """

    def __call__(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(outputs, batch["targets"]).mean(-1)


@dataclass(frozen=True)
class MultiLabelClassification(Task, kind="multi_label_classification"):
    """Learns any number of labels, scored by average precision, AUROC and F1, each averaged over the labels.

    Example:
        >>> kireji.MultiLabelClassification(threshold=0.3)
    """

    losses: tuple[Loss, ...] = (SigmoidCrossEntropy(),)
    threshold: Fraction = 0.5
    """The probability from which a label counts as predicted, in F1, pictures and the `labels` column."""

    target: ClassVar = "values"
    scores: ClassVar = ("mean_average_precision", "auroc", "f1", "loss")
    file_each: ClassVar = False

    def measure(self, outputs: jax.Array, batch: Batch, source: Source) -> dict[str, jax.Array]:
        return {
            "logits": outputs,  # They keep their order where probabilities round to 1.
            "true": batch["targets"] > 0,
            "predicted": self.decide(outputs) >= self.threshold,
            "loss": self.loss(outputs, batch)["loss"],
        }

    def finish(self, stats: Stats, source: Source) -> dict[str, float]:
        true, predicted = stats["true"], stats["predicted"]
        by_label = [ranking_scores(*columns) for columns in zip(true.T, stats["logits"].T, strict=True)]
        average_precision, auroc = np.transpose(by_label)
        f1 = ratio(2 * (true & predicted).sum(0), true.sum(0) + predicted.sum(0))
        metrics = {
            "mean_average_precision": mean_of_present(average_precision),
            "auroc": mean_of_present(auroc),
            "f1": mean_of_present(f1),
        }
        for score, values in {"average_precision": average_precision, "auroc": auroc}.items():
            metrics |= {f"{score}/{name}": value for name, value in zip(source.classes, values, strict=True)}
        return {name: float(value) for name, value in metrics.items()}

    def by_example(self, stats: Stats, source: Source) -> Stats:
        true, predicted, names = stats["true"], stats["predicted"], np.array(source.class_names())
        f1 = ratio(2 * (true & predicted).sum(1), true.sum(1) + predicted.sum(1))
        errors = {"missed": true & ~predicted, "false": predicted & ~true}
        listed = {kind: np.array(["|".join(names[row]) for row in found]) for kind, found in errors.items()}
        return {"f1": f1} | super().by_example(stats, source) | listed

    def decide(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(jnp.asarray(outputs))

    def confidence(self, prediction: np.ndarray, certainty: Certainty | None, source: Source) -> float:
        """Gives the probability of the least certain decision."""
        return float(np.where(prediction >= self.threshold, prediction, 1 - prediction).min())

    def picture(self, example: Batch, prediction: np.ndarray | None, source: Source) -> Picture:
        """Captions each label that is true or predicted, the mistakes first."""
        names, true = source.class_names(), example["targets"] >= 0.5
        if prediction is None:
            lines = [names[label] for label in np.flatnonzero(true)]
        else:
            predicted = prediction >= self.threshold
            verdicts = {"missed": true & ~predicted, "false": predicted & ~true, "right": true & predicted}
            lines = [
                f"{names[label]} ({prediction[label]:.0%}): {verdict}"
                for verdict, labels in verdicts.items()
                for label in np.flatnonzero(labels)
            ]
        if len(lines) > _CAPTION_LINES:
            lines[_CAPTION_LINES - 1 :] = [f"and {len(lines) - _CAPTION_LINES + 1} more"]
        return Picture(example["inputs"], "\n".join(lines) or "no label")

    def exported(self, outputs: jax.Array, source: Source) -> dict[str, jax.Array]:
        return {"probabilities": self.decide(outputs)}

    def writer(self, output: Path, source: Source) -> contextlib.AbstractContextManager[Write]:
        names = source.class_names()

        def cells(probabilities: np.ndarray) -> list[str]:
            labels = "|".join(names[label] for label in np.flatnonzero(probabilities >= self.threshold))
            return [labels, *(f"{probability:.6f}" for probability in probabilities)]

        return writing.table(output, ["labels", *(f"probability_{name}" for name in names)], cells)


def ranking_scores(true: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """Computes one label's average precision, Σ precision × Δ recall, and the area under its ROC curve.

    Equal scores share a threshold. Average precision is NaN without positives, and AUROC also without negatives.
    """
    if not np.isfinite(scores).all():
        return np.nan, np.nan
    _, threshold = np.unique(-scores, return_inverse=True)
    positives, negatives = np.bincount(threshold, true), np.bincount(threshold, ~true)
    found, false_alarms = positives.cumsum(), negatives.cumsum()
    precision = found / (found + false_alarms)
    ordered_pairs = negatives @ (found - positives / 2)
    return float(ratio(positives @ precision, found[-1])), float(ratio(ordered_pairs, found[-1] * false_alarms[-1]))
