"""Keeps a run within `train.minutes`: it times the run's own steps, and sets and revises their number."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from kireji.common import stopwatch
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.training.evaluation import EVAL_TRAIN_BATCHES, Evaluator
from kireji.training.experiment import Experiment
from kireji.training.resolve import Setup

_LEAST_SECONDS, _LEAST_PLANNED_SECONDS = 10, 30
"""Importing, reading the data and compiling take about this long."""
_SCORING_SHARE = 0.5
"""The most of the budget that the final validation takes. The rest of a larger split is scored beyond it."""
_ROUTINE_SHARE = 0.05
"""The share for the evaluations before the last, which only guard against overfitting."""
_PROBE_SHARE = 0.25
_SAVING, _SOLVING = 1.5, 5.0
"""The seconds kept back for the last checkpoint, and for solving a probe."""
_LATE, _EARLY = 0.03, 0.05
"""The steps change when the end would miss the budget by these shares of it."""
_CHECKPOINT = 4
"""The seconds for which the checkpoint of a change slows the steps. No smaller miss is worth one, nor a look."""
_CHECK_SHARE, _LOOKS = 0.015, 9
"""The share of the budget between two looks at the clock, and how many of those give a step's time."""


@dataclass(frozen=True)
class Timings:
    """Seconds: those spent so far, and those of a step and of a scored batch."""

    spent: float
    step: float
    scored_batch: float


@dataclass(frozen=True)
class Batches:
    """Counts each split's batches. `eval_train` counts only if it is scored."""

    valid: int
    test: int
    eval_train: int = 0

    def in_evaluation(self, limit: int | None) -> int:
        """Counts those of one evaluation during training."""
        return sum(min(count, limit or count) for count in (self.valid, self.eval_train))


@dataclass(frozen=True)
class Revision:
    """New values of `train.` keys for the rest of the run."""

    keys: dict[str, int]
    is_stored: bool
    """The first estimates only set the warm-up's rates, and are not stored."""


class _Look(NamedTuple):
    """What host 0 makes of a look at the clock."""

    keys: dict[str, int]
    is_settled: bool
    """Whether enough steps have been timed for the keys to be stored."""
    next_step: float


def check(experiment: Experiment) -> None:
    """Refuses a budget that starting alone would use up."""
    least = _LEAST_PLANNED_SECONDS if experiment.is_unplanned else _LEAST_SECONDS
    if experiment.train.is_untimed and 60 * (minutes := experiment.train.minutes or 0) < least:
        raise UserError(
            f"--train.minutes={minutes:g} leaves no time to learn: starting takes about {least} s. "
            "Try --train.minutes=1."
        )


def is_needed(experiment: Experiment, is_new: bool) -> bool:
    """Tells whether to time the run: its budget is not yet steps, or it is a new plan that chose its own."""
    return experiment.train.is_untimed or (is_new and "train.steps" in experiment.plan.chosen)


def schedule(experiment: Experiment, times: Timings, batches: Batches, done: int = 0) -> dict[str, int]:
    """Returns the keys that end the run at its budget, from step `done` on. Without time left, it ends there."""
    train, keys = experiment.train, dict[str, int]()
    assert train.minutes
    budget, limit, final = 60 * train.minutes, train.eval_batches, batches.valid * times.scored_batch
    every = train.eval_every if "train.eval_every" in experiment.plan.fixed else None
    if every and final > budget / 5 and "train.eval_batches" not in experiment.plan.fixed:
        limit = keys["train.eval_batches"] = max(int(_ROUTINE_SHARE * budget / 5 / times.scored_batch), 1)
    each = batches.in_evaluation(limit) * times.scored_batch
    # The last evaluation serves as the final scoring too, unless it is limited.
    left = budget - times.spent - _SAVING - min(each + final * bool(limit), _SCORING_SHARE * budget)
    if every:
        return {"train.steps": done + max(int(left / (times.step + each / every)), 0)} | keys
    routine = min(max(int(_ROUTINE_SHARE * budget / max(each, 1e-9)) - bool(train.probe_examples), 0), 4)
    to_come = routine - int((routine + 1) * done / (done + max(left / times.step, 1)))
    steps = done + max(int((left - to_come * each) / times.step), 0)
    return {"train.steps": steps, "train.eval_every": max(math.ceil(steps / (routine + 1)), 1)}


class Pace:
    """Watches the clock for a run. All hosts call it together, and take host 0's answers."""

    def __init__(self, setup: Setup, evaluator: Evaluator) -> None:
        self._experiment, self._devices, self._batches = setup.experiment, evaluator.devices, _batches(setup)
        self._budget = 60 * (setup.experiment.train.minutes or 5)
        self._scored_batch = self._time_scoring(setup, evaluator)
        self._marks: list[tuple[int, float]] = []
        """Steps, each with the seconds until then that were not spent on evaluations."""
        self._evaluating, self._next_look, self._is_settled = 0.0, 0.0, False
        final = (self._batches.valid + self._batches.test) * self._scored_batch
        if setup.experiment.train.minutes:
            log.info(
                "Time:       final scores cover every example, in about %.0f s, %.0f s of it beyond the budget",
                *(final, final - self._scoring),
            )

    @property
    def probe_deadline(self) -> float:
        """The stopwatch's seconds at which the probe must stop reading examples."""
        if not self._experiment.train.minutes:
            return math.inf
        if self._experiment.train.steps != 0:
            return stopwatch.seconds() + _PROBE_SHARE * self._budget
        return self._budget - self._scoring - _SOLVING - _SAVING

    def evaluated(self, seconds: float, limit: int | None) -> None:
        """Notes an evaluation's time, which is no step's, and tells what the next will take."""
        self._evaluating += seconds
        self._scored_batch = seconds / self._batches.in_evaluation(limit)

    def is_due(self, done: int, total: int) -> bool:
        """Tells whether to call `revised`, once `done` of the `total` steps have run."""
        return self._next_look < math.inf and done >= min(self._next_look, total)

    def revised(self, done: int, total: int) -> Revision | None:
        """Looks at the clock, and returns other keys if it calls for them."""
        look = _Look(**self._devices.from_lead(lambda: self._look(done, total)._asdict()))
        self._is_settled, self._next_look = look.is_settled, look.next_step
        return Revision(look.keys, look.is_settled) if look.keys else None

    def _look(self, done: int, total: int) -> _Look:
        is_budgeted = self._experiment.train.is_untimed
        if not done:  # The probe has been scored. A step would need another scoring, for which there may be no time.
            is_over = is_budgeted and stopwatch.seconds() + self._scoring + _SAVING > self._budget
            return _Look({"train.steps": 0} if is_over else {}, is_over, 1)
        now = stopwatch.seconds() - self._evaluating
        self._marks.append((done, now))
        first_step, first_time = self._marks[0]
        if done == first_step:  # Its time is compilation.
            return _Look({}, False, done + 1)
        taken, seconds = np.diff(self._marks[-_LOOKS - 1 :], axis=0).T
        # A median passes over a checkpoint's or another program's burst, whose cost is in the time spent already.
        step, interval = max(float(np.median(seconds / taken)), 1e-6), min(_CHECK_SHARE * self._budget, 30)
        is_timed, ahead = now - first_time >= interval, max(int(interval / step), 1)
        next_step = done + (ahead if is_timed else min(ahead, 3 * (done - first_step)))
        if not is_budgeted:
            if is_timed:
                self._say_expected(step, total - done)
            return _Look({}, is_timed, math.inf if is_timed else next_step)

        spent = stopwatch.seconds() + (first_step - 1) * step  # A resumed run's earlier steps count toward its budget.
        keys = schedule(self._experiment, Timings(spent, step, self._scored_batch), self._batches, done)
        steps = keys["train.steps"]
        if self._is_settled:
            late = (total - steps) * step
            if -_EARLY < late / self._budget < _LATE or abs(late) < _CHECKPOINT or done == total:
                return _Look({}, True, next_step)
            log.info("Time:       a step now takes %.3g s, so the run ends at step %d, not %d", step, steps, total)
        elif is_timed or steps <= next_step:
            flags = " ".join(f"--{key}={value}" for key, value in keys.items())
            log.info("Time:       %.3g s a step, so the budget gives %s", step, flags)
        else:
            return _Look(keys, False, next_step)
        return _Look(keys, True, max(next_step, done + int(_CHECKPOINT / step)))

    @property
    def _scoring(self) -> float:
        """The seconds of the final validation that count toward the budget."""
        return min(self._batches.valid * self._scored_batch, _SCORING_SHARE * self._budget)

    def _say_expected(self, step: float, steps: int) -> None:
        scored = 5 * self._batches.in_evaluation(self._experiment.train.eval_batches) + self._batches.test
        expected = tqdm.format_interval(stopwatch.seconds() + steps * step + scored * self._scored_batch)
        log.info("Time:       about %s expected; --train.minutes=N plans for a budget", expected)

    def _time_scoring(self, setup: Setup, evaluator: Evaluator) -> float:
        """Compiles the scoring, and times it for a second or so."""
        # Random weights would predict noise, whose components and surfaces take far longer to score than real ones.
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), setup.network.spec)
        weights = self._devices.replicate(zeros)

        def timing(count: int) -> float:
            began = time.perf_counter()
            evaluator.sample(weights, count)
            return (time.perf_counter() - began) / count

        timing(1)
        once = timing(1)
        count = self._devices.from_lead(lambda: min(int(min(self._budget / 80, 3) / once), self._batches.valid))
        return timing(count) if count > 1 else once


def _batches(setup: Setup) -> Batches:
    def count(split: str) -> int:
        return len(setup.dataset.eval_plan(split))

    eval_train = min(count("eval_train"), EVAL_TRAIN_BATCHES) if setup.experiment.train.eval_train else 0
    return Batches(count("valid"), count("test") if setup.splits.test else 0, eval_train)
