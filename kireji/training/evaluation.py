"""Scores weights on a split, counting each example once on any number of devices and hosts."""

import contextlib
import copy
import functools
import math
import operator
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kireji.common.console import progress
from kireji.common.parts import is_own
from kireji.data.augment.encoding import network_inputs
from kireji.data.dataset import Dataset
from kireji.data.examples import Batch
from kireji.models.base import Outputs
from kireji.training.evidence.gallery import Gallery
from kireji.training.evidence.record import Evidence
from kireji.training.hardware.devices import Devices
from kireji.training.hardware.prefetch import prefetch
from kireji.training.inference.predictor import Predictor
from kireji.training.network import Weights, by_example, logged
from kireji.training.probes.scoring import Probes
from kireji.training.tasks import calibration
from kireji.training.tasks.base import Picture, Stats, Task, assert_row_each

EVAL_TRAIN_BATCHES = 16
_RECORDED_BYTES = 2**28
_LOGGED, _TALLY = "model output: ", "tally of candidates"


@dataclass(frozen=True)
class Scores:
    split: str
    metrics: dict[str, float | None]
    """Under their full names, such as `valid/mean_iou`. None where there was nothing to score."""
    confusion: Any
    """An array, which is sparse for very many classes, or None for a task without classes."""
    pictures: list[Picture]
    stats: Stats = field(default_factory=dict)
    """What the task measured, with a row for each example."""
    evidence: Evidence | None = None
    worst: list[Picture] = field(default_factory=list)
    album: dict[int, Picture] = field(default_factory=dict)
    """These three are only in a `thorough` scoring. The album goes by the example's row."""
    tally: np.ndarray | None = None
    """The sum of `Task.tally`, from a `thorough` scoring of the validation split."""
    outputs: Sequence[Any] = ()
    """From such a scoring too: what the network gave in its first calls, so that a tuned task need not run it again."""

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        found = self.evidence.intervals() if self.evidence else {}
        return {f"{self.split}/{name}": ends for name, ends in found.items()}

    @property
    def no_interval(self) -> dict[str, str]:
        found = self.evidence.no_interval() if self.evidence else {}
        return {f"{self.split}/{name}": reason for name, reason in found.items()}


@dataclass(frozen=True)
class _Measured:
    """This host's share of a batch. All but `batch` may still be on the devices."""

    batch: Batch
    stats: Any
    predictions: Any
    outputs: Outputs = field(default_factory=dict)
    fetch: Callable[[Any], Any] = lambda tree: tree
    sample: Any = None
    """Some logits and their labels."""


class _Recorder:
    """Runs the network and keeps its outputs while there is room, or gives those of an `earlier` scoring in turn."""

    def __init__(self, earlier: Sequence[Any], room: int) -> None:
        self._earlier, self._room = iter(earlier), room
        self.outputs: list[Any] = []

    def __call__(self, network: Callable[..., Any], *arguments: Any) -> Any:
        outputs = network(*arguments) if (recorded := next(self._earlier, None)) is None else recorded
        self._room -= sum(leaf.nbytes for leaf in jax.tree.leaves(outputs))
        if self._room > 0:
            self.outputs.append(outputs)
        return outputs


class Interrupted(Exception):
    """The hosts agreed to stop before the split was done."""


class Evaluator:
    def __init__(
        self,
        predictor: Predictor,
        dataset: Dataset,
        should_stop: Callable[[], bool] = lambda: False,
        probes: Probes | None = None,
    ) -> None:
        self.probes = probes
        self.experiment, self.task, self.source = predictor.experiment, predictor.task, predictor.source
        self.dataset, self.devices, self._should_stop = dataset, predictor.devices, should_stop
        self.most_batches = self.experiment.train.eval_batches
        """The limit of a `limited` scoring, which is for the evaluations during training."""
        self._predictor, self._forward = predictor, self.devices.pmap(self._forward_on_device)
        self._measure = self.devices.pmap(self._measure_on_device)

    def with_task(self, task: Task) -> "Evaluator":
        """Swaps in a task that differs only in what it makes of the outputs. The network is not compiled again."""
        changed = copy.copy(self)
        changed.task, changed._predictor = task, copy.copy(self._predictor)
        changed.experiment = replace(self.experiment, task=task)
        changed._predictor.task = task
        changed._measure = self.devices.pmap(changed._measure_on_device)
        return changed

    def __call__(
        self, weights: Weights, split: str, *, limited: bool = True, thorough: bool = False, again: Scores | None = None
    ) -> Scores:
        """Scores replicated `weights`. All hosts must call it together.

        `limited` obeys `train.eval_batches`, and `thorough` adds the intervals and the worst cases. `again` is a
        scoring of the same weights on all of this split, whose outputs are then reused.
        """
        limit = self._limit(split) if limited else None
        plan = self.dataset.eval_plan(split, limit)
        tally, gallery = _Tally(), Gallery(len(plan), len(plan.indices), has_album=split == "valid")
        tunes = thorough and split == "valid" and self.task.is_tuned
        earlier = again.outputs if again and not is_own(type(self.task)) else ()  # A user's may cut other windows.
        recorder = _Recorder(earlier, _RECORDED_BYTES * (thorough and split == "valid" and not again))
        with contextlib.closing(self._measured(weights, split, limit, tunes, recorder)) as results:
            for number, measured in enumerate(progress(results, f"Scoring {split}", len(plan))):
                if self.devices.anywhere(self._should_stop()):
                    raise Interrupted
                if not len(real := np.flatnonzero(measured.batch["weights"] > 0)):
                    continue
                indices, draw = measured.batch["index"][real], functools.partial(self._pictures, measured, split)
                rows, sums = self.task.condense({k: v[real] for k, v in measured.fetch(measured.stats).items()})
                if tunes and measured.sample is not None:
                    outputs, targets = measured.fetch(measured.sample)
                    sums = sums | {_TALLY: self.task.tally(outputs[real], targets[real], self.source)}
                tally.add(indices, rows, sums)
                gallery.see(number, real, draw)
                if thorough:
                    each = self.task.by_example(rows, self.source)
                    shortfall = np.broadcast_to(self.task.shortfall(each), real.shape)
                    gallery.study(real, np.searchsorted(plan.indices, indices), each, shortfall, draw)
        rows, sums, examples = tally.gathered(self.devices)
        by_candidate = sums.pop(_TALLY).sum(0) if _TALLY in sums else None
        scores = self._scores(split, rows, sums, examples, gallery.fixed)
        if self.probes and split != "eval_train":
            found = self.probes(self.devices.first(weights), (split,)).get(split, {})
            scores.metrics.update({f"{split}/{name}": float(values.mean()) for name, values in found.items()})
        if not thorough:
            return scores
        scores, evidence = replace(scores, outputs=recorder.outputs), self._evidence(split, plan.indices, scores.stats)
        return replace(scores, evidence=evidence, worst=gallery.worst, album=gallery.album, tally=by_candidate)

    def sample(self, weights: Weights, batches: int) -> None:
        """Does the work of some validation batches, for it to be timed."""
        with contextlib.closing(self._measured(weights, "valid", batches)) as results:
            for measured in results:
                measured.fetch(measured.stats)

    def _measured(
        self, weights: Weights, split: str, limit: int | None, sample: bool = False, call: Callable = operator.call
    ) -> Generator[_Measured]:
        with contextlib.closing(prefetch(self.dataset.evaluation(split, limit))) as batches:
            if self.experiment.scored_whole:
                yield from self._whole(weights, batches, sample, call)
            else:
                yield from self._batched(weights, batches, call)

    def rehearse(self, weights: Weights) -> None:
        """Measures the first validation batch, so that whatever would be refused is refused now."""
        batch = next(self.dataset.evaluation("valid", limit=1))
        if not self.experiment.scored_whole:
            next(self._batched(weights, iter([batch]), operator.call))

    def _limit(self, split: str) -> int | None:
        return self.most_batches or (EVAL_TRAIN_BATCHES if split == "eval_train" else None)

    def _forward_on_device(self, weights: Weights, batch: Batch) -> Outputs:
        return by_example(self._predictor.outputs(weights, batch["inputs"], rows=batch["index"]))

    def _measure_on_device(self, outputs: Outputs, batch: Batch) -> tuple[Any, jax.Array, Outputs, Any]:
        as_in_training = batch | {"inputs": network_inputs(batch["inputs"], self.source), "outputs": outputs}
        stats = self.task.measure(outputs["main"], as_in_training, self.source)
        assert_row_each(stats, len(batch["weights"]), f"The {self.task.kind} task's `measure`")
        stats = dict(stats) | {_LOGGED + name: values for name, values in logged(outputs).items()}
        main = outputs.pop("main")
        arrays = {name: value for name, value in outputs.items() if getattr(value, "shape", ())[:1] == main.shape[:1]}
        can_sample = self.task.is_tuned and main.shape[:-1] == jnp.shape(batch["targets"])
        sample = calibration.sample_of(main, batch["targets"]) if can_sample else None
        return stats, self.task.decide(main), arrays, sample

    def _batched(self, weights: Weights, batches: Iterator[Batch], call: Callable) -> Iterator[_Measured]:
        """Measures batches on the devices, with the next one under way while the host reads the last."""
        previous = None
        for batch in batches:
            sharded = self.devices.shard(batch)
            stats, predictions, outputs, sample = self._measure(call(self._forward, weights, sharded), sharded)
            if previous:
                yield previous
            previous = _Measured(batch, stats, predictions, outputs, self.devices.rows, sample)
        if previous:
            yield previous

    def _whole(self, weights: Weights, batches: Iterator[Batch], sample: bool, call: Callable) -> Iterator[_Measured]:
        local = self._predictor.placed(self.devices.first(weights))
        for batch in batches:
            example = {key: column[0] for key, column in batch.items()}
            sampler = self.task.sampler(example["inputs"].shape[:-1]) if sample else None
            prediction = self._predictor.whole(local, batch["inputs"], example["targets"].shape, sampler, call)
            stats = self.task.measure_example(prediction, example, self.source)
            rows = {name: value[None] for name, value in stats.items()}
            yield _Measured(batch, rows, [prediction], sample=sampler.sample(example["targets"]) if sampler else None)

    def _pictures(self, measured: _Measured, split: str, rows: np.ndarray) -> list[Picture]:
        predictions, outputs = measured.fetch((measured.predictions, measured.outputs))
        pictures = []
        for row in rows:
            example = {key: column[row] for key, column in measured.batch.items()}
            example["outputs"] = {name: column[row] for name, column in outputs.items()}
            picture = self.task.picture(example, predictions[row], self.source)
            maps = {name: value for name, value in example["outputs"].items() if name in self.experiment.model.pictured}
            name = self.dataset.examples(split).name(example["index"])
            pictures.append(replace(picture, maps=picture.maps | maps).of(name))
        return pictures

    def _evidence(self, split: str, indices: np.ndarray, stats: Stats) -> Evidence:
        names = [self.dataset.examples(split).name(index) for index in indices]
        groups = self.dataset.splits.groups or {}
        return Evidence.of(names, [groups.get(name, name) for name in names], stats, self.task, self.source)

    def _scores(self, split: str, rows: Stats, sums: Stats, examples: int, pictures: list[Picture]) -> Scores:
        averaged = {name.removeprefix(_LOGGED): rows.pop(name) for name in list(rows) if name.startswith(_LOGGED)}
        stats = rows | sums
        if "loss" in stats:
            averaged["loss"] = stats["loss"]
        metrics = {name: float(value) for name, value in self.task.finish(stats, self.source).items()}
        metrics["examples"] = examples
        for name, values in averaged.items():
            if name == "loss" or name not in metrics:
                metrics[name] = float(values.mean(dtype=np.float64))
        named = {f"{split}/{name}": value if math.isfinite(value) else None for name, value in metrics.items()}
        return Scores(split, named, self.task.confusion(stats, self.source), pictures, rows)


class _Tally:
    """A split's statistics as they arrive: those kept for each example, and those that are only summed."""

    def __init__(self) -> None:
        self._batches: list[Stats] = []
        self._sums: Stats = {}

    def add(self, indices: np.ndarray, rows: Stats, sums: Stats) -> None:
        self._batches.append(rows | {"index": indices})
        self._sums = {name: self._sums.get(name, 0) + total for name, total in sums.items()}

    def gathered(self, devices: Devices) -> tuple[Stats, Stats, int]:
        """Returns all hosts' rows and sums, and the number of examples. A sum has one row for each host."""
        names = self._batches[0] if self._batches else ()
        rows = devices.gather({name: np.concatenate([batch[name] for batch in self._batches]) for name in names})
        order = np.argsort(rows.pop("index"))  # Sums then round alike on any number of hosts.
        sums = devices.gather({name: total[None] for name, total in self._sums.items()})
        return {name: values[order] for name, values in rows.items()}, sums, len(order)
