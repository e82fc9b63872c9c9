"""Compiles a planned step, and makes it fit its device by the compiler's own count of bytes."""

import contextlib
import math
from collections.abc import Iterator

import jax
import numpy as np

from kireji.common.console import log
from kireji.training.hardware.prefetch import prefetch
from kireji.training.planning import planner
from kireji.training.resolve import Setup
from kireji.training.sharded_step import step_of
from kireji.training.step import Step

_USABLE = 0.85
"""The rest is for batches under way, scoring and fragmentation."""


def within_limit(setup: Setup, step: Step) -> tuple[Setup, Step]:
    """Returns the setup and its compiled step, with as little recomputation and accumulation as fits."""
    limit = step.devices.from_lead(lambda: _USABLE * planner.memory_of(step.devices))
    savings = _savings(setup)
    while (needed := bytes_of(setup, step)) > limit and (keys := next(savings, None)):
        flags = " ".join(f"--{key}={planner.spelled(value)}" for key, value in keys.items())
        log.info("Memory:     a step needs %.1f GB, and %.1f are usable, so %s", needed / 1e9, limit / 1e9, flags)
        setup = setup.with_keys(keys | {"plan.chosen": sorted({*setup.experiment.plan.chosen, *keys})}, network=False)
        step = step_of(setup)
    return setup, step


def bytes_of(setup: Setup, step: Step) -> float:
    """Compiles the step, which JAX then keeps, and returns what it needs of one device."""
    state = step.place(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), step.state_spec()))
    with contextlib.closing(prefetch(setup.training_data.train())) as batches:
        lowered = step.lower(state, step.devices.shard(next(batches)))
    try:
        stats = lowered.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return math.inf  # A TPU's compiler refuses what does not fit.
    if stats is None:  # Not every backend counts.
        return 0
    held = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    return held + stats.temp_size_in_bytes


def _savings(setup: Setup) -> Iterator[dict[str, object]]:
    """Yields ever leaner settings, of the keys that the user left open. Recomputation changes no result."""
    experiment, train = setup.experiment, setup.experiment.train
    encoder = experiment.model.encoders().get("encoder")
    if encoder and not encoder.remat and "model.encoder.remat" not in experiment.plan.fixed:
        yield {"model.encoder.remat": True}
    if train.accumulate == 1 and "train.accumulate" not in experiment.plan.fixed and setup.devices:
        each_device, parts = train.batch_size // setup.devices.count, 1
        while larger := [count for count in range(2 * parts, each_device + 1) if each_device % count == 0]:
            yield {"train.accumulate": (parts := larger[0])}
