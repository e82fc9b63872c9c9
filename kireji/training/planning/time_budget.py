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
"""Under a fifth, to leave room for the error of a short timing."""
_ROUTINE_SHARE = 0.06
"""Evaluations before the last only guard against overfitting, so they get less."""
_FEWEST_STEPS = 10
_LOADING_AND_SAVING = 4.0


@dataclass(frozen=True)
class Costs:
    """In seconds."""

    spent: float
    step: float
    scored_batch: float


@dataclass(frozen=True)
class Batches:
    """How many each split has. `eval_train` counts only if it is scored."""

    valid: int
    test: int
    eval_train: int = 0

    def scored(self, evaluations: int, limit: int | None = None) -> int:
        valid, test, eval_train = (min(count, limit or count) for count in (self.valid, self.test, self.eval_train))
        # Choosing a checkpoint or a clean-up may score the validation split once more.
        return evaluations * (valid + eval_train) + valid * (evaluations > 1) + test


def is_needed(experiment: Experiment, is_new: bool) -> bool:
    """For a budget that has yet to become steps, or to tell how long a plan without one will take."""
    train = experiment.train
    return bool(train.minutes and not train.steps) or (is_new and "train.steps" in experiment.plan.chosen)


def timed(setup: Setup, step: Step, evaluator: Evaluator) -> Setup:
    """The setup with its steps and evaluations fitted to the budget. All hosts take host 0's timings."""
    experiment, train = setup.experiment, setup.experiment.train
    log.info("Compiling a step, and timing it.")
    measured = _measure(setup, step, evaluator, patience=min(0.6 * (train.minutes or 5), 10))
    costs, batches = Costs(**step.devices.from_lead(lambda: asdict(measured))), _batches(setup)
    if train.steps:
        evaluations = math.ceil(train.steps / train.eval_every) if train.eval_every else 5
        seconds = costs.spent + train.steps * costs.step + batches.scored(evaluations) * costs.scored_batch
        log.info("Time:       about %s expected; --train.minutes=N plans for a budget", tqdm.format_interval(seconds))
        return setup
    keys = schedule(experiment, costs, batches)
    flags = " ".join(f"--{key}={value}" for key, value in keys.items())
    log.info(
        "Time:       %.3g s a step and %.0f s to start, so %g minutes give %s",
        costs.step,
        costs.spent,
        train.minutes,
        flags,
    )
    if "train.eval_batches" in keys:
        log.warning(
            "Scoring every example would take over a fifth of the time, so the run scores only some. "
            "For the rest, use `evaluate --train.eval_batches=None`."
        )
    evaluator.most_batches = keys.get("train.eval_batches", train.eval_batches)
    return setup.with_schedule(keys)


def schedule(experiment: Experiment, costs: Costs, batches: Batches) -> dict[str, int]:
    """The keys that fit the run into its budget."""
    train, keys = experiment.train, dict[str, int]()
    assert train.minutes
    budget = 60 * train.minutes

    def seconds_for(evaluations: int, limit: int | None) -> float:
        return batches.scored(evaluations, limit) * costs.scored_batch

    limit = train.eval_batches
    if seconds_for(1, limit) > _SCORING_SHARE * budget and "train.eval_batches" not in experiment.plan.fixed:
        limits = range(max(batches.valid, batches.test), 0, -1)
        limit = next((n for n in limits if seconds_for(1, n) <= _SCORING_SHARE * budget), 1)
        keys["train.eval_batches"] = limit
    allowed = min(seconds_for(1, limit) + _ROUTINE_SHARE * budget, _SCORING_SHARE * budget)
    evaluations = next((count for count in (5, 4, 3, 2) if seconds_for(count, limit) <= allowed), 1)

    left = budget - costs.spent - _LOADING_AND_SAVING
    if train.eval_every and "train.eval_every" in experiment.plan.fixed:
        each = (seconds_for(3, limit) - seconds_for(2, limit)) / train.eval_every
        steps = int((left - seconds_for(1, limit)) / (costs.step + each))
    else:
        steps = int((left - seconds_for(evaluations, limit)) / costs.step)
        keys["train.eval_every"] = max(math.ceil(steps / evaluations), 1)
    if steps < _FEWEST_STEPS:
        needed = 2 * (costs.spent + _LOADING_AND_SAVING + seconds_for(1, limit) + _FEWEST_STEPS * costs.step)
        raise UserError(
            f"--train.minutes={train.minutes:g} leaves no time to train: starting and compiling took "
            f"{costs.spent:.0f} s, and a step takes {costs.step:.2g} s. Try --train.minutes={math.ceil(needed / 60)}."
        )
    return {"train.steps": steps} | keys


def _batches(setup: Setup) -> Batches:
    def count(split: str) -> int:
        return len(setup.dataset.eval_plan(split))

    eval_train = min(count("eval_train"), EVAL_TRAIN_BATCHES) if setup.experiment.train.eval_train else 0
    return Batches(count("valid"), count("test") if setup.splits.test else 0, eval_train)


def _measure(setup: Setup, step: Step, evaluator: Evaluator, patience: float) -> Costs:
    """`patience` is about how many seconds the timing of steps may take."""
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
    return Costs(stopwatch.seconds(), step_seconds, batch_seconds)


def _seconds_each(work: Callable[[int], object], most: int, patience: float, devices: Devices) -> float:
    """`work(n)` does a thing n times. The first time compiles it, and the second tells how often to repeat it."""

    def timing(count: int) -> float:
        began = time.perf_counter()
        work(count)
        return (time.perf_counter() - began) / count

    work(1)
    once = timing(1)
    count = devices.from_lead(lambda: min(int(patience / once), most))
    return timing(count) if count > 1 else once
