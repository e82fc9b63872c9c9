"""Scores weights on a split, counting each example once on any number of devices and hosts."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import jax
import numpy as np

from common.console import progress
from data.dataset import Dataset
from data.examples import Batch
from training.hardware.devices import Devices
from training.hardware.prefetch import prefetch
from training.network import Network, Weights
from training.tasks.base import Picture, Stats

PICTURES = 8
EVAL_TRAIN_BATCHES = 16


@dataclass(frozen=True)
class Scores:
    split: str
    metrics: dict[str, float | None]
    """Under their full names, such as `valid/mean_iou`. None where there was nothing to score."""
    confusion: np.ndarray | None
    pictures: list[Picture]


class Interrupted(Exception):
    """The hosts agreed to stop before the split was done."""


class Evaluator:
    def __init__(self, network: Network, dataset: Dataset, devices: Devices) -> None:
        self.experiment, self.devices = network.experiment, devices
        task, source = self.experiment.task, self.experiment.data
        # Whole volumes are large and differ in shape, so each host takes one at a time.
        self.dataset = replace(dataset, eval_batch_size=devices.host.total) if source.windowed else dataset

        def measure(weights: Weights, batch: Batch) -> tuple[dict[str, jax.Array], jax.Array]:
            outputs = network.predict(weights, batch["inputs"])
            batch = batch | {"inputs": network.normalized(batch["inputs"])}  # As a loss has them in training.
            return task.measure(outputs, batch, source), task.decide(outputs)

        self._measure, self._predict = devices.pmap(measure), jax.jit(network.predict)

    def __call__(self, weights: Weights, split: str, stop: Callable[[], bool] = lambda: False) -> Scores:
        """`weights` are replicated. All hosts must call it together."""
        task, source = self.experiment.task, self.experiment.data
        limit = self.experiment.train.eval_batches or (EVAL_TRAIN_BATCHES if split == "eval_train" else None)
        total = len(self.dataset.eval_plan(split, limit))
        shown = set(np.linspace(0, total - 1, PICTURES).astype(int).tolist())
        rows: list[Stats] = []
        pictures: list[Picture] = []
        with contextlib.closing(prefetch(self.dataset.evaluation(split, limit))) as batches:
            results = (self._whole if source.windowed else self._batched)(weights, batches)
            for number, (batch, stats, predictions) in enumerate(progress(results, f"Scoring {split}", total)):
                if self.devices.anywhere(stop()):
                    raise Interrupted
                real = batch["weights"] > 0
                if real.any():
                    rows.append({name: values[real] for name, values in (stats | {"index": batch["index"]}).items()})
                if number in shown:
                    for row in np.flatnonzero(real)[: math.ceil(PICTURES / len(shown))]:
                        example = {key: column[row] for key, column in batch.items()}
                        name = self.dataset.examples(split).name(example["index"])
                        pictures.append(task.picture(example, predictions()[row], source).of(name))
        stats = self.devices.gather({name: np.concatenate([r[name] for r in rows]) for name in rows[0]} if rows else {})
        order = np.argsort(stats.pop("index"))  # Sums then round alike on any number of hosts.
        stats = {name: values[order] for name, values in stats.items()}
        metrics = task.finish(stats, source) | {"examples": len(order)}
        if "loss" in stats:
            metrics["loss"] = float(stats["loss"].mean(dtype=np.float64))
        named = {f"{split}/{name}": value if math.isfinite(value) else None for name, value in metrics.items()}
        return Scores(split, named, task.confusion(stats, source), pictures[:PICTURES])

    def _batched(self, weights: Weights, batches: Iterator[Batch]) -> Iterator[tuple[Batch, Stats, Callable]]:
        def fetched(batch: Batch, stats: Stats, predictions: jax.Array) -> tuple[Batch, Stats, Callable]:
            return batch, self.devices.rows(stats), lambda: self.devices.rows(predictions)

        running = None
        for batch in batches:  # The next batch is under way while the host reads the last.
            running, finished = (batch, *self._measure(weights, self.devices.shard(batch))), running
            if finished:
                yield fetched(*finished)  # type: ignore[arg-type]
        if running:
            yield fetched(*running)  # type: ignore[arg-type]

    def _whole(self, weights: Weights, batches: Iterator[Batch]) -> Iterator[tuple[Batch, Stats, Callable]]:
        task, source = self.experiment.task, self.experiment.data
        local = jax.device_put(self.devices.first(weights), self.devices.local[0])
        for batch in batches:
            targets = batch["targets"][0]
            prediction = task.infer(
                lambda x: np.asarray(self._predict(local, x)), batch["inputs"], targets.shape, source
            )
            stats = {name: value[None] for name, value in task.measure_whole(prediction, targets, source).items()}
            yield batch, stats, lambda prediction=prediction: [prediction]
