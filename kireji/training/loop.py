"""The training loop: step, save, evaluate, log. It knows no task and no dataset."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kireji.common import stopwatch
from kireji.common.config import override
from kireji.common.console import log
from kireji.data.examples import Batch
from kireji.data.sampler import Host
from kireji.training import watch
from kireji.training.evaluation import Evaluator, Scores
from kireji.training.hardware import flops
from kireji.training.hardware.prefetch import prefetch
from kireji.training.hardware.signals import Signals, Stopped
from kireji.training.optimizer import rates_by_step
from kireji.training.planning.time_budget import Pace
from kireji.training.reporting.meter import Meter, memory
from kireji.training.reporting.report import Listener
from kireji.training.resolve import Setup
from kireji.training.stages import Diverged, Last
from kireji.training.start import Start
from kireji.training.step import Controls, Requests, Results, Step
from kireji.training.workdir.history import Row
from kireji.training.workdir.layout import Workdir


class Loop:
    """Runs steps, and saves, evaluates and logs when each is due."""

    def __init__(
        self, setup: Setup, step: Step, evaluator: Evaluator, signals: Signals, start: Start, pace: Pace | None
    ) -> None:
        """The state of `start` comes from the host. The loop places it, and each step donates it."""
        self._step, self._evaluator, self._dataset, self._signals = step, evaluator, setup.training_data, signals
        self._train, self._total, self._devices = setup.experiment.train, setup.total_steps, step.devices
        self._state, self._meter, self._epoch_size = step.place(start.state), start.meter, setup.epoch_size
        self._rates = rates_by_step(step.experiment.optimizer, max(self._total, 1))
        self._rate = self._rates(max(int(start.state.step) - 1, 0))
        self._peak_speed = flops.examples_per_second_at_peak(step.network, self._devices)
        self._start = self._done = int(start.state.step)
        self._saved, self._is_unlogged, self._pace = -1 if start.probed else self._done, start.is_unlogged, pace
        self._saved_at = time.monotonic()
        self._running: deque[tuple[int, Results]] = deque()
        self._rows_due: dict[int, np.ndarray] = {}
        """The rates of the running steps that are to be logged once they have finished."""
        self._pictures: dict[str, Any] = {}
        self._stop_agreed = self._save_agreed = False
        self._listener = Listener()
        self._scores: Scores | None = None
        self._thorough: dict[int, Scores] = {}

    def rehearse_step(self) -> None:
        """Traces the step, so that a mistake in it shows before the workdir changes. JAX keeps the trace."""
        with contextlib.closing(prefetch(self._dataset.train(self._done))) as batches:
            self._step.lower(self._state, self._devices.shard(next(batches)))

    def rehearse_evaluation(self) -> None:
        self._evaluator.rehearse(self._step.scored(self._state))

    def run(self, listener: Listener, workdir: Workdir) -> Last:
        self._listener = listener
        # A checkpoint is taken before its step is evaluated and logged, so that may still be due.
        if self._is_unlogged:
            self._do_what_is_due()
        if self._thorough and not self._done:
            self._keep_the_budget()
        sharded = (self._devices.shard(batch) for batch in self._dataset.train(self._done))
        profiler = Profiler(self._train.profile, workdir.profile, wait=self._catch_up)
        with contextlib.closing(prefetch(sharded, self._stopping_alone)) as batches, contextlib.closing(profiler):
            is_stale = self._is_out_of_patience()
            while self._done < self._total and not is_stale:
                with profiler.around(self._done + 1):
                    self._advance(self._next(batches))
                self._keep_the_budget()
                self._do_what_is_due()
                is_stale = self._scores is not None and self._is_out_of_patience()
        del self._state  # The final scoring needs its memory.
        return Last(self._done, self._thorough)

    def _keep_the_budget(self) -> None:
        if not (self._pace and self._pace.is_due(self._done, self._total)):
            return
        self._catch_up()
        if not (revision := self._pace.revised(self._done, self._total)):
            return
        if revision.is_stored:
            self._save()  # A resume then never takes an earlier step under the later schedule.
        self._train = override(self._train, {key.removeprefix("train."): n for key, n in revision.keys.items()})
        self._total, self._evaluator.most_batches = revision.keys["train.steps"], self._train.eval_batches
        self._rates = rates_by_step(self._step.experiment.optimizer, max(self._total, 1))
        self._listener.reschedule(self._done, revision)

    def _is_out_of_patience(self) -> bool:
        """Early stopping. It reads `metrics.jsonl`, so it survives a resume."""
        patience = self._train.patience
        if not patience or self._devices.from_lead(self._listener.evaluations_since_best) < patience:
            return False
        log.info("Ending at step %d: %d evaluations have brought no better score.", self._done, patience)
        return True

    def _next(self, batches: Iterator[Batch]) -> Batch:
        began = time.perf_counter()
        try:
            return next(batches)
        except Exception:
            if self._step.saves_alone:
                self._save()  # Bad data or a dead worker should not cost the steps before it.
            if self._stopping_alone():
                raise Stopped(self._signals.received) from None
            raise
        finally:
            self._meter.waited(time.perf_counter() - began)

    def _advance(self, batch: Batch) -> None:
        taken_here = self._done - self._start
        if taken_here <= 1:
            self._meter.restart_clock()  # The first step's time is compilation.
        requests = Requests(stop=bool(self._signals.received), save=self._devices.lead and self._save_is_overdue())
        self._rate = self._rates(self._done)
        controls = Controls(self._rate, self._done / self._total, requests)
        self._state, results = self._step(self._state, batch, controls)
        self._done, self._scores, self._pictures = self._done + 1, None, results.pictures
        self._running.append((self._done, results))
        self._catch_up(self._devices.lag if taken_here else 0)

    def _catch_up(self, lag: int = 0) -> None:
        """Reads the results of all but the last `lag` steps, waiting for them if need be."""
        while len(self._running) > lag:
            number, results = self._running.popleft()
            arrays, agreed = self._devices.first((results.metrics, results.requests))
            self._stop_agreed |= bool(agreed.stop)
            self._save_agreed |= bool(agreed.save)
            metrics = {name: float(value) for name, value in arrays.items()}
            for name in ("loss", *metrics):
                if not math.isfinite(metrics[name]):
                    raise self._diverged(
                        number, "state" if name.startswith(watch.PREFIX) else name.removesuffix("_norm"), metrics
                    )
            self._meter.add(metrics)
            self._listener.advance(number, metrics["loss"])
            if number in self._rows_due:
                self._write(self._training_row(number, self._rows_due.pop(number)))

    def _do_what_is_due(self) -> None:
        """Saves, stops, evaluates and logs as this step requires. Every host takes the same branches."""
        evaluate = self._is_due(self._train.eval_every or math.ceil(self._total / 5))
        stop = self._stop_agreed or self._stopping_alone()
        if evaluate or stop or self._save_agreed or self._is_due(self._train.checkpoint_every):
            self._save()
        if stop:
            raise Stopped(self._signals.received)
        if evaluate:
            self._evaluate()
        elif self._is_due(self._train.log_every) and self._running:
            self._rows_due[self._done] = self._rate
        elif self._is_due(self._train.log_every):
            self._write(self._training_row(self._done, self._rate))

    def _is_due(self, every: int | None) -> bool:
        return self._done == self._total or bool(every and self._done % every == 0)

    def _save_is_overdue(self) -> bool:
        seconds = 60 * self._train.checkpoint_minutes
        return bool(seconds) and time.monotonic() - self._saved_at > seconds

    def _stopping_alone(self) -> bool:
        """Whether a single host has had a signal. It need not wait for other hosts to agree."""
        return self._devices.host.total == 1 and bool(self._signals.received)

    def _save(self) -> None:
        self._catch_up()
        self._save_agreed, self._saved_at = False, time.monotonic()
        if self._done == self._saved:
            return
        self._saved = self._done
        if not self._step.is_finite(self._state):
            raise self._diverged(self._done, "state", {"loss": 0})
        self._listener.save(self._step.fetch(self._state), self._meter.save())

    def _evaluate(self) -> None:
        row, began = self._training_row(self._done, self._rate), stopwatch.seconds()
        if self._train.eval_train:
            row |= self._evaluator(self._step.scored(self._state), "eval_train").metrics
        thorough = self._done in (0, self._total)  # If one of these is the best, it needs no second scoring.
        self._scores = self._evaluator(self._step.scored(self._state), "valid", thorough=thorough)
        self._thorough |= {self._done: self._scores} if thorough else {}
        if self._pace:
            self._pace.evaluated(stopwatch.seconds() - began, self._train.eval_batches)
        if self._pictures:
            self._listener.draw(self._done, self._devices.first(self._pictures))
        self._write(row | self._scores.metrics, self._scores)

    def _write(self, row: Row, scores: Scores | None = None) -> None:
        self._listener.write(row, scores)
        self._meter = Meter()

    def _training_row(self, step: int, rates: np.ndarray) -> Row:
        if not step:
            return {"step": 0, "epoch": 0}
        batch_size, (rate, encoder_rate) = self._dataset.batch_size, rates.tolist()
        row = {"step": step, "epoch": step * batch_size / self._epoch_size}
        row |= self._meter.row(batch_size) | memory(self._devices.local[0])
        row["train/learning_rate"] = rate
        if self._step.experiment.optimizer.encoder_learning_rate is not None:
            row["train/encoder_learning_rate"] = encoder_rate
        if self._peak_speed and "train/examples_per_second" in row:
            row["train/mfu"] = row["train/examples_per_second"] / self._peak_speed
        return row

    def _diverged(self, step: int, what: str, metrics: dict[str, float]) -> Diverged:
        whole_batch = self._dataset.train_plan(host=Host())[step - 1]
        names = [self._dataset.examples("train").name(index) for index in whole_batch.indices]
        log.debug("The whole batch of step %d: %s", step, ", ".join(names))
        if not self._train.watch:
            return Diverged(what, step, names, "With --train.watch=true, a replay names the layer.")
        weights, inputs = (
            self._step.fetch(self._state).weights,
            next(replace(self._dataset, host=Host()).train(step - 1))["inputs"],
        )
        shares = np.split(inputs, self._devices.count * self._train.accumulate)
        return Diverged(what, step, names, watch.first_fault(self._step.network, weights, shares, metrics))


class Profiler:
    """Traces a span of steps with JAX's profiler."""

    def __init__(self, span: tuple[int, int] | None, folder: Path, wait: Callable[[], None]) -> None:
        """`span` is the first and the last step. `wait` returns once the devices are idle."""
        self._first, self._last = span or (0, 0)
        self._folder, self._wait = folder, wait
        self._tracing = False

    @contextlib.contextmanager
    def around(self, step: int) -> Iterator[None]:
        in_span = self._first <= step <= self._last
        if in_span and not self._tracing:
            self._wait()
            jax.profiler.start_trace(self._folder)
            self._tracing = True
        yield
        if step == self._last:
            self._wait()
            self.close()

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
