"""A class for each image."""

import contextlib
import csv
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from common.text import csv_text
from data.augment.pipeline import encode
from data.examples import Batch
from data.source import Case, Source
from training.tasks.base import Forward, Picture, Stats, Write, displayed, made
from training.tasks.by_class import ClassTask, class_scores, mean_of_present


@dataclass(frozen=True)
class Classification(ClassTask, kind="classification"):
    """Cross-entropy on soft targets; top-1, top-5 and balanced accuracy."""

    target: ClassVar = "label"
    scores: ClassVar = ("accuracy", "balanced_accuracy", "top5_accuracy", "loss")
    file_each: ClassVar = False

    def measure(self, outputs: jax.Array, batch: Batch, source: Source) -> dict[str, jax.Array]:
        labels, (_, top) = batch["targets"], jax.lax.top_k(outputs, min(5, outputs.shape[-1]))
        loss = self.loss(outputs, batch | {"targets": encode(labels, source)})["loss"]
        return {"label": labels, "prediction": top[:, 0], "in_top5": (top == labels[:, None]).any(-1), "loss": loss}

    def confusion(self, stats: Stats, source: Source) -> np.ndarray:
        counts = np.zeros((len(source.classes),) * 2, np.int32)
        np.add.at(counts, (stats["label"], stats["prediction"]), 1)
        return counts

    def finish(self, stats: Stats, source: Source) -> dict[str, float]:
        return {
            "accuracy": float(np.mean(stats["label"] == stats["prediction"])),
            "top5_accuracy": float(stats["in_top5"].mean()),
            "balanced_accuracy": float(mean_of_present(class_scores(self.confusion(stats, source))["recall"])),
        }

    def decide(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.softmax(jnp.asarray(outputs))

    def picture(self, example: Batch, prediction: np.ndarray | None, source: Source) -> Picture:
        names = source.class_names()
        caption = f"true: {names[example['targets']]}"
        if prediction is not None:
            caption += f"\npredicted: {names[prediction.argmax()]} ({prediction.max():.0%})"
        return Picture(displayed(example["inputs"]), caption)

    def infer(self, forward: Forward, inputs: np.ndarray, shape: tuple[int, ...], source: Source) -> np.ndarray:
        return np.asarray(self.decide(jnp.asarray(forward(inputs)[0])))

    @contextlib.contextmanager
    def writer(self, output: Path, source: Source) -> Iterator[Write]:
        names, ranks = source.class_names(), range(2, min(5, len(source.classes)) + 1)
        with made(output / "predictions.csv").open("w", 1, "utf-8", "surrogateescape", newline="") as file:
            table = csv.writer(file)
            table.writerow(
                ["file", "label", "probability", *(f"{c}_{r}" for r in ranks for c in ("label", "probability"))]
            )

            def write(case: Case, probabilities: np.ndarray, name: Path, saved: Path) -> None:
                top = np.argsort(-probabilities, kind="stable")[:5]
                guesses = (cell for i in top for cell in (csv_text(names[i]), f"{probabilities[i]:.6f}"))
                table.writerow([csv_text(name.as_posix()), *guesses])

            yield write
