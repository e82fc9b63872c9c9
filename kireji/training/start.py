"""Gives the loop its step and its first state: a checkpoint's, or else the first weights with their probe."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from kireji.training.planning import memory
from kireji.training.planning.time_budget import Pace
from kireji.training.probes import head
from kireji.training.reporting.meter import Meter
from kireji.training.resolve import Setup
from kireji.training.sharded_step import step_of
from kireji.training.state import State
from kireji.training.step import Step
from kireji.training.workdir.keeper import Keeper


class Start(NamedTuple):
    state: State
    meter: Meter
    is_unlogged: bool
    """Whether its step has yet to be evaluated or logged."""
    probed: int
    """The examples that a probe was just fitted to, which makes this a state to save."""


def prepare(setup: Setup, keeper: Keeper | None, pace: Pace | None, is_new: bool) -> tuple[Setup, Step, Start]:
    """Also returns the setup, with what the device's memory and the clock have changed in it."""
    step, deadline = step_of(setup), pace.probe_deadline if pace else math.inf
    if not (is_new and setup.experiment.plan.auto and setup.total_steps):
        start = _first_state(setup, step, keeper, deadline)
    elif step.devices.host.total > 1:  # Hosts must compile and exchange in one order.
        setup, step = memory.within_limit(setup, step)
        start = _first_state(setup, step, keeper, deadline)
    else:
        with ThreadPoolExecutor(1, "compile") as background:
            compiled = background.submit(memory.within_limit, setup, step)
            start = _first_state(setup, step, keeper, deadline)
            setup, step = compiled.result()
    if start.probed and start.probed != setup.experiment.train.probe_examples:
        setup = setup.with_keys({"train.probe_examples": start.probed})
    return setup, step, start


def _first_state(setup: Setup, step: Step, keeper: Keeper | None, deadline: float) -> Start:
    """Host 0 has the keeper, and makes the state for all."""

    def read() -> tuple[State, tuple[dict[str, Any], int]]:
        assert keeper
        if restored := keeper.restore(step.state_spec()):
            return restored[0], (restored[1], 0)
        weights, probed = setup.first_weights(), 0
        if setup.experiment.train.probe_examples:
            weights, probed = head.fit(setup, weights, deadline)
        return step.initial_state(weights), ({}, probed)

    state, facts = step.devices.arrays_from_lead(read, step.state_spec())
    sums, probed = facts
    return Start(state._replace(step=np.int32(state.step)), Meter(sums), bool(sums or probed), probed)
