"""The training loop: step, save, evaluate, log. It knows no task and no dataset."""

import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from common.console import command, log
from common.errors import Fault, bullets
from data.dataset import Dataset
from data.examples import Batch
from data.sampler import Host
from training.evaluation import Evaluator, Interrupted, Scores
from training.hardware import flops
from training.hardware.devices import AXIS, Devices
from training.hardware.prefetch import prefetch
from training.hardware.signals import Signals, Stopped
from training.network import Network, Weights
from training.reporting.meter import Meter, memory
from training.reporting.report import Silence
from training.step import Controls, Metrics, State, train_step
from training.workdir.checkpoints import Checkpoints
from training.workdir.history import Record


class Diverged(Fault):
    """The loss or the state is no longer finite."""

    status = 3


def compile_step(network: Network, devices: Devices) -> Any:
    return devices.pmap(functools.partial(train_step, network, axis_name=AXIS), donate=0)


def controls(devices: Devices, seed: int, rates: np.ndarray, flags: tuple[bool, bool] = (False, False)) -> Controls:
    values = (np.uint32(seed), rates, np.array(flags, np.int32))
    return Controls(*(np.broadcast_to(value, (len(devices.local), *value.shape)) for value in values))


class Loop:
    def __init__(self, network: Network, dataset: Dataset, devices: Devices, workdir: Path, signals: Signals) -> None:
        self.network, self.dataset, self.devices, self.workdir = network, dataset, devices, workdir
        self.experiment, self.signals = network.experiment, signals
        self.total = self.experiment.train.total_steps(dataset.train_plan().size)
        dataset.examples("valid")  # Without it no checkpoint could be chosen.
        self.checkpoints, self.record, self.report = Checkpoints(workdir), Record(workdir), Silence()
        self._train_step, self._evaluator = compile_step(network, devices), Evaluator(network, dataset, devices)
        self._running: deque[tuple[int, Metrics]] = deque()
        self._stop = self._save_soon = False

    def begin(self, state: State, meter: Meter) -> None:
        """From here on `self.state` is replicated, and each step donates it."""
        self.step, self.state, self.meter = int(state.step), self.devices.replicate(state), meter
        self._start, self._saved, self._saved_at = self.step, self.step, time.monotonic()
        self._rates = self.experiment.optimizer.rates(self.total)
        self._peak = flops.examples_per_second_at_peak(self.network, self.devices)

    def run(self) -> None:
        # A checkpoint is taken before its step is evaluated and logged, so that may still be due.
        if self.meter.steps:
            self._after_step()
        sharded = (self.devices.shard(batch) for batch in self.dataset.train(self.step))
        with contextlib.closing(prefetch(sharded, self._stopping_alone)) as batches, contextlib.ExitStack() as trace:
            while self.step < self.total:
                first, last = self.experiment.train.profile or (0, 0)
                if self.step + 1 == max(first, self._start + 1) <= last:
                    self._catch_up()
                    trace.enter_context(jax.profiler.trace(self.workdir / "profile"))
                self._advance(self._next(batches))
                if self.step == last:
                    self._catch_up()
                    trace.close()
                self._after_step()
        self.checkpoints.wait()

    def evaluate(self, weights: Weights, split: str) -> Scores:
        try:
            return self._evaluator(weights, split, lambda: bool(self.signals.received))
        except Interrupted:
            raise Stopped(self.signals.received) from None

    def _stopping_alone(self) -> bool:
        """A single host has no one to agree with, so it need not wait for its flag to come back."""
        return self.devices.host.total == 1 and bool(self.signals.received)

    def _next(self, batches: Iterator[Batch]) -> Batch:
        began = time.perf_counter()
        try:
            return next(batches)
        except Exception:
            self._save()  # Bad data or a dead worker should not cost the steps before it.
            if self._stopping_alone():
                raise Stopped(self.signals.received) from None
            raise
        finally:
            self.meter.waited(time.perf_counter() - began)

    def _advance(self, batch: Batch) -> None:
        minutes = self.experiment.train.checkpoint_minutes
        flags = (
            bool(self.signals.received),
            self.devices.lead and 0 < minutes * 60 < time.monotonic() - self._saved_at,
        )
        if self.step <= self._start + 1:
            self.meter.restart_clock()  # The first step's time is compilation.
        inputs = controls(self.devices, self.experiment.seed, self._rates[self.step], flags)
        self.state, metrics = self._train_step(self.state, batch, inputs)
        self.step += 1
        self._running.append((self.step, metrics))
        self._catch_up(0 if self.step == self._start + 1 else self.devices.lag)

    def _catch_up(self, lag: int = 0) -> None:
        """Reads the results of all but the last `lag` steps, waiting for them if need be."""
        while len(self._running) > lag:
            step, results = self._running.popleft()
            results = self.devices.first(results)
            stop, save = results.pop("flags")
            self._stop, self._save_soon = self._stop or bool(stop), self._save_soon or bool(save)
            metrics = {name: float(value) for name, value in results.items()}
            if not all(map(math.isfinite, metrics.values())):
                raise self._diverged(step, "The gradient" if math.isfinite(metrics["loss"]) else "The loss")
            self.meter.add(metrics)
            self.report.advance(step, metrics["loss"])

    def _after_step(self) -> None:
        """Does what is due. Every host takes the same branches."""
        train = self.experiment.train

        def due(every: int | None) -> bool:
            return self.step == self.total or bool(every and self.step % every == 0)

        evaluate = due(train.eval_every or math.ceil(self.total / 5))
        stop = self._stop or self._stopping_alone()
        if evaluate or stop or self._save_soon or due(train.checkpoint_every):
            self._save()
        if stop:
            raise Stopped(self.signals.received)
        if evaluate or due(train.log_every):
            self._log(evaluate)

    def _save(self) -> None:
        self._catch_up()
        train, saving = self.experiment.train, self.step > self._saved
        self._save_soon, self._saved, self._saved_at = False, self.step, time.monotonic()
        if not saving:
            return
        state = self.devices.first(self.state)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
            raise self._diverged(self.step, "The state")

        def keep(steps: list[int]) -> list[int]:
            best = [row["step"] for row in self.record.ranked(self.experiment) if row["step"] in steps]
            return steps[-train.keep_latest :] + best[: train.keep_best]

        if self.devices.lead:
            self.checkpoints.save(state, {"meter": self.meter.save()}, keep)

    def _log(self, evaluate: bool) -> None:
        self._catch_up()
        self.checkpoints.poll()
        batch_size, (rate, encoder_rate) = self.dataset.batch_size, self._rates[self.step - 1].tolist()
        row = {"step": self.step, "epoch": self.step * batch_size / len(self.dataset.examples("train"))}
        row |= self.meter.row(batch_size) | memory(self.devices.local[0]) | {"train/learning_rate": rate}
        if self.experiment.optimizer.encoder_learning_rate is not None:
            row["train/encoder_learning_rate"] = encoder_rate
        if self._peak and "train/examples_per_second" in row:
            row["train/mfu"] = row["train/examples_per_second"] / self._peak
        scores = None
        for split in (["eval_train"] * self.experiment.train.eval_train + ["valid"]) * evaluate:
            scores = self.evaluate(self.state.scored, split)
            row |= scores.metrics  # type: ignore[arg-type]
        self.report.write(row, scores)
        self.meter = Meter()

    def _diverged(self, step: int, what: str) -> Diverged:
        examples, rows = self.dataset.examples("train"), self.dataset.train_plan(host=Host())[step - 1]
        log.debug("The whole batch of step %d: %s", step, ", ".join(map(examples.name, rows.indices)))
        return Diverged(
            f"{what} is not finite at step {step}, and nothing non-finite was saved. The batch held:"
            f"{bullets([examples.name(index) for index in rows.indices], 32)}\n"
            "Try a lower --optimizer.learning_rate, or --optimizer.clip=1. To replay it and find what made a NaN:\n"
            f"  JAX_DEBUG_NANS=1 {command(f'--workdir={self.workdir}')}"
        )
