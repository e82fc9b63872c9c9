"""Turns `train.minutes` into steps, by timing the run's own step and scoring on weights that are then dropped."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import jax
import numpy as np
from tqdm import tqdm

from kireji.common import stopwatch
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.training.evaluation import EVAL_TRAIN_BATCHES, Evaluator
from kireji.training.experiment import Experiment
from kireji.training.hardware.devices import Devices
from kireji.training.hardware.prefetch import prefetch
from kireji.training.resolve import Setup
from kireji.training.step import Controls, Step

_SCORING_SHARE = 0.18
"""The most of the budget that scoring takes. It is under a fifth, to leave room for the error of a short timing."""
_ROUTINE_SHARE = 0.06
"""The share for the evaluations before the last, which only guard against overfitting."""
_FEWEST_STEPS = 10
_LOADING_AND_SAVING = 4.0


@dataclass(frozen=True)
class Timings:
    """Seconds: those spent on starting, and those of a step and of a scored batch."""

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


def is_needed(experiment: Experiment, is_new: bool) -> bool:
    """Tells whether to time the run: its budget is not yet steps, or it is a new plan without a budget."""
    train = experiment.train
    return bool(train.minutes and not train.steps) or (is_new and "train.steps" in experiment.plan.chosen)


def timed(setup: Setup, step: Step, evaluator: Evaluator) -> Setup:
    """Fits the setup's steps and evaluations to its budget. All hosts take host 0's timings."""
    experiment, train = setup.experiment, setup.experiment.train
    log.info("Compiling a step, and timing it.")
    measured = _measure(setup, step, evaluator, patience=min(0.6 * (train.minutes or 5), 10))
    times, batches = Timings(**step.devices.from_lead(lambda: asdict(measured))), _batches(setup)
    if train.steps:
        evaluations = math.ceil(train.steps / train.eval_every) if train.eval_every else 5
        scored = evaluations * batches.in_evaluation(train.eval_batches) + batches.valid + batches.test
        seconds = times.spent + train.steps * times.step + scored * times.scored_batch
        log.info("Time:       about %s expected; --train.minutes=N plans for a budget", tqdm.format_interval(seconds))
        return setup
    keys, beyond = schedule(experiment, times, batches)
    flags = " ".join(f"--{key}={value}" for key, value in keys.items())
    start = f"{times.step:.3g} s a step and {times.spent:.0f} s to start"
    log.info("Time:       %s, so %g minutes give %s", start, train.minutes, flags)
    final = (batches.valid + batches.test) * times.scored_batch
    log.info(
        "            Final scores cover every example, in about %.0f s, %.0f s of it beyond the budget", final, beyond
    )
    evaluator.most_batches = keys.get("train.eval_batches", train.eval_batches)
    return setup.with_schedule(keys)


def schedule(experiment: Experiment, times: Timings, batches: Batches) -> tuple[dict[str, int], float]:
    """Returns the keys that fit the run into its budget, and the seconds of final scoring that lie beyond it.

    Those are the test split's, and what the validation split takes over its share.
    """
    train, keys = experiment.train, dict[str, int]()
    assert train.minutes
    budget, limit = 60 * train.minutes, train.eval_batches
    share, final = _SCORING_SHARE * budget, batches.valid * times.scored_batch
    every = train.eval_every if "train.eval_every" in experiment.plan.fixed else None
    if every and final > share and "train.eval_batches" not in experiment.plan.fixed:
        limit = keys["train.eval_batches"] = max(int(_ROUTINE_SHARE * budget / 5 / times.scored_batch), 1)
    each = batches.in_evaluation(limit) * times.scored_batch

    def seconds_for(evaluations: int) -> float:
        """A single evaluation of every example serves as the final scoring too."""
        return evaluations * each + final * bool(evaluations > 1 or limit)

    allowed = min(seconds_for(1) + _ROUTINE_SHARE * budget, share)
    evaluations = 1 if every else next((count for count in (5, 4, 3, 2) if seconds_for(count) <= allowed), 1)
    within = min(seconds_for(evaluations), share)
    left = budget - times.spent - _LOADING_AND_SAVING - within
    steps = int(left / (times.step + (each / every if every else 0)))
    if not every:
        keys["train.eval_every"] = max(math.ceil(steps / evaluations), 1)
    if steps < _FEWEST_STEPS:
        needed = 2 * (times.spent + _LOADING_AND_SAVING + within + _FEWEST_STEPS * times.step)
        raise UserError(
            f"--train.minutes={train.minutes:g} leaves no time to train: starting and compiling took "
            f"{times.spent:.0f} s, and a step takes {times.step:.2g} s. Try --train.minutes={math.ceil(needed / 60)}."
        )
    return {"train.steps": steps} | keys, seconds_for(evaluations) - within + batches.test * times.scored_batch


def _batches(setup: Setup) -> Batches:
    def count(split: str) -> int:
        return len(setup.dataset.eval_plan(split))

    eval_train = min(count("eval_train"), EVAL_TRAIN_BATCHES) if setup.experiment.train.eval_train else 0
    return Batches(count("valid"), count("test") if setup.splits.test else 0, eval_train)


def _measure(setup: Setup, step: Step, evaluator: Evaluator, patience: float) -> Timings:
    """Times steps for about `patience` seconds, and then scoring."""
    devices = step.devices
    states = [step.place(step.initial_state(setup.network.initial(None)))]

    def take_steps(count: int) -> None:
        for batch in itertools.islice(batches, count):
            state, results = step(states.pop(), batch, Controls(rates=np.zeros(2)))
            states.append(state)
            if not devices.lag:
                devices.first(results.metrics)
        jax.block_until_ready(states)

    with contextlib.closing(prefetch(devices.shard(batch) for batch in setup.training_data.train())) as batches:
        step_seconds = _seconds_each(take_steps, 200, patience, devices)
    # Random weights would predict noise, whose components and surfaces take far longer to score than real ones.
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), setup.network.spec)
    score = functools.partial(evaluator.sample, devices.replicate(zeros))
    batch_seconds = _seconds_each(score, len(setup.dataset.eval_plan("valid")), patience / 3, devices)
    return Timings(stopwatch.seconds(), step_seconds, batch_seconds)


def _seconds_each(work: Callable[[int], object], most: int, patience: float, devices: Devices) -> float:
    """Times `work(n)`, which does a thing n times. The first call compiles, and the second sets the repeats."""

    def timing(count: int) -> float:
        began = time.perf_counter()
        work(count)
        return (time.perf_counter() - began) / count

    work(1)
    once = timing(1)
    count = devices.from_lead(lambda: min(int(patience / once), most))
    return timing(count) if count > 1 else once
