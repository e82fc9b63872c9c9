"""Compiles a planned step, and makes it fit its device by the compiler's own count of bytes."""

import contextlib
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


def fitted(setup: Setup, step: Step) -> tuple[Setup, Step]:
    """Returns the setup and its compiled step, with as little recomputation and accumulation as fits."""
    limit = step.devices.from_lead(lambda: _USABLE * planner.memory_of(step.devices))
    savings = _savings(setup)
    while (needed := bytes_of(setup, step)) > limit and (keys := next(savings, None)):
        flags = " ".join(f"--{key}={planner.spelled(value)}" for key, value in keys.items())
        log.info("Memory:     a step needs %.1f GB, and %.1f are usable, so %s", needed / 1e9, limit / 1e9, flags)
        setup = setup.with_keys(keys | {"plan.chosen": sorted({*setup.experiment.plan.chosen, *keys})}, network=False)
        step = step_of(setup)
    return setup, step


def bytes_of(setup: Setup, step: Step) -> int:
    """Compiles the step, which JAX then keeps, and returns what it needs of one device."""
    state = step.place(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), step.state_spec()))
    with contextlib.closing(prefetch(setup.training_data.train())) as batches:
        stats = step.lower(state, step.devices.shard(next(batches))).compile().memory_analysis()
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
