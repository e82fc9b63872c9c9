"""Compiles recipes' train steps for devices that need not be there, and prints the compiler's memory and cost.

    python -m benchmarks.compiler vit_imagenet unetr_pets [--target=v5e-8|cpu-8] [--KEY=VALUE ...]

docs/performance.md has the set-up.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import ShapeDtypeStruct
from jax.experimental import topologies
from tabulate import tabulate

import kireji
from kireji.training.hardware.devices import Devices
from kireji.training.resolve import Setup, set_up
from kireji.training.sharded_step import ShardedStep, step_of
from kireji.training.step import Controls

_WITHOUT_A_TPU = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
}


def step_shapes(setup: Setup) -> tuple[Any, tuple[Any, ...]]:
    """The step's program, and the shapes of its arguments."""
    step, count = step_of(setup), setup.devices.count
    batch = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), next(setup.training_data.train()))
    if isinstance(step, ShardedStep):
        state = jax.tree.map(
            lambda x, at: ShapeDtypeStruct(x.shape, x.dtype, sharding=at), step.state_spec(), step.shardings
        )
    else:
        state = jax.tree.map(lambda x: ShapeDtypeStruct((count, *x.shape), x.dtype), step.state_spec())
    return step.program, step.arguments(state, batch, Controls(np.ones(2)))


def augmentation_shapes(setup: Setup) -> tuple[Any, tuple[Any, ...]]:
    """The same for the augmentation alone."""
    experiment, count = setup.experiment, setup.devices.count
    batch = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), next(setup.dataset.train()))

    def augmented(seed: jax.Array, batch: dict) -> dict:
        return experiment.augment(jax.random.key(seed), batch, batch["index"], experiment.data, "batch")

    return setup.devices.pmap(augmented), (np.zeros(count, np.uint32), batch)


def _devices(target: str) -> Devices:
    if target == "cpu-8":
        jax.config.update("jax_num_cpu_devices", 8)
        return Devices(local=jax.devices("cpu"))
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:  # Below its heading, each line is a route.
        sys.exit("libtpu would ask the cloud's metadata address. Run this command under `unshare -rn`.")
    os.environ.update(_WITHOUT_A_TPU)
    jax.config.update("jax_platforms", "cpu")
    return Devices(local=topologies.get_topology_desc("v5e:2x4", "tpu").devices)


def _row(name: str, part: str, program: Any, arguments: tuple[Any, ...]) -> dict[str, Any]:
    compiled = program.lower(*arguments).compile()
    memory, cost = compiled.memory_analysis(), compiled.cost_analysis()
    return {
        "Recipe": name,
        "Program": part,
        "Arguments, GB": memory.argument_size_in_bytes / 1e9,
        "Temporaries, GB": memory.temp_size_in_bytes / 1e9,
        "Accessed, GB": cost["bytes accessed"] / 1e9,
        "GFLOP": cost["flops"] / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compiler", description=__doc__.splitlines()[0])
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--target", choices=["v5e-8", "cpu-8"], default="v5e-8")
    options, flags = parser.parse_known_args()
    devices, rows = _devices(options.target), []
    keys = {"data.fake": True, "train.precision": "bfloat16"} | dict(flag[2:].split("=", 1) for flag in flags)
    for name in options.recipes:
        setup = set_up(kireji.override(kireji.get(name), keys), devices).for_training()
        title = f"{name}, batch {setup.experiment.train.batch_size} on {setup.devices.count} devices"
        rows += [_row(title, "step", *step_shapes(setup)), _row(title, "augmentation", *augmentation_shapes(setup))]
    print(f"For one device of {options.target}:\n\n{tabulate(rows, 'keys', 'github', floatfmt='.3g')}")


if __name__ == "__main__":
    main()
