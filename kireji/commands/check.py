"""Checks that this machine computes the right numbers and resumes a killed run. It needs no data and no network."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import kireji
from kireji import experiments
from kireji.common.config import Count, override
from kireji.common.console import log
from kireji.models.layers import kernels
from kireji.models.mode import Mode
from kireji.training.experiment import Experiment
from kireji.training.hardware import runtime
from kireji.training.hardware.devices import Devices
from kireji.training.optimizer import Optimizer
from kireji.training.resolve import set_up
from kireji.training.sharded_step import step_of
from kireji.training.step import Controls
from kireji.training.workdir.history import History
from kireji.training.workdir.layout import Workdir


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "FAILED", "not run"]
    detail: str

    @classmethod
    def within(cls, check: str, error: float, limit: float) -> "Finding":
        return cls(check, "ok" if error <= limit else "FAILED", f"off by {error:.1e}, of {limit:.0e} allowed")


_ROOT = Path(kireji.__file__).parents[1]
_RUN = [
    *(sys.executable, "-m", "kireji", "--experiment=unetr_fake", "--wandb.mode=disabled", "--num_processes=1"),
    *("--train.steps=100", "--train.checkpoint_every=10", "--train.eval_every=100", "--train.log_every=10"),
    *("--optimizer.name=sgd", "--train.precision=float32"),
]
_RESUME_LIMIT = 1e-3
"""A GPU may add in another order each time, which SGD in float32 does not magnify."""
_PATIENCE = 300


def kill_and_resume(devices: int | None) -> Finding:
    check = "A run that is killed, then resumed"
    flags = [f"--devices={devices}", f"--train.batch_size={4 * devices}"] if devices else []
    with tempfile.TemporaryDirectory() as folder:
        whole, killed = Workdir(Path(folder, "whole")), Workdir(Path(folder, "killed"))
        commands = [[*_RUN, *flags, f"--workdir={workdir.path}"] for workdir in (whole, killed)]
        _kill_once_saved(commands[1], killed)
        for command in commands:
            try:
                ended = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True, timeout=_PATIENCE)
            except subprocess.TimeoutExpired:
                return Finding(check, "FAILED", f"it hung for {_PATIENCE} s. On several GPUs, try NCCL_DEBUG=INFO.")
            if ended.returncode:
                return Finding(check, "FAILED", ended.stderr[-2000:])
        if "Resuming from step" not in ended.stderr:
            return Finding(check, "FAILED", "the run did not resume from a checkpoint")
        expected, found = ([row["train/loss"] for row in History(workdir).rows] for workdir in (whole, killed))
    if len(found) != len(expected):
        return Finding(check, "FAILED", f"it logged {len(found)} rows, not {len(expected)}")
    return Finding.within(check, max(abs(a / b - 1) for a, b in zip(found, expected, strict=True)), _RESUME_LIMIT)


def _kill_once_saved(command: list[str], workdir: Workdir) -> None:
    with subprocess.Popen(command, cwd=_ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + _PATIENCE
        try:
            while process.poll() is None and not workdir.saved_steps() and time.monotonic() < deadline:
                time.sleep(0.01)
        finally:
            process.kill()


def beside_the_peers(python: str | None) -> Finding:
    """Runs the speed benchmark, which prints its own table."""
    check = "Speed beside MONAI and timm"
    if not python or not (_ROOT / "benchmarks/speed").is_dir():
        return Finding(check, "not run", "it needs a checkout and --peers=PYTHON; see docs/performance.md")
    options = [f"--peers={os.path.abspath(python)}", "--rounds=2", "--networks", "vit_b", "unetr_small"]
    status = subprocess.run([sys.executable, "-m", "benchmarks.speed", "steps", *options], cwd=_ROOT).returncode
    return Finding(check, "FAILED" if status else "ok", "see above")


LIMITS = {"float32": 2e-3, "tf32": 5e-2, "bfloat16": 2e-1}
"""Of a gradient's relative error. Rounding that flips a ReLU counts far more than its size."""
_DRAWS = 2
"""Of the weights. Such a flip does not come again with others, and a wrong kernel does."""
# The encoder is just wide enough to get the kernels of a large one.
_SMALL = {"data.fake": True, "model.pretrained": "none", "data.size": 32, "model.encoder.patch": 8}
_SMALL |= {"model.encoder.size": None, "model.encoder.width": 256, "model.encoder.depth": 2, "model.encoder.heads": 2}
_RECIPES = {
    "vit_imagenet": _SMALL,
    "unetr_pets": _SMALL | {"model.features": 8, "optimizer.frozen_blocks": 0},
    "unetr_msd": _SMALL | {"model.features": 8, "model.stride": 2, "data.size": 16},
}
_VIT_B_ATTENTION = (2, 197, 12, 64)


def steps(devices: Devices) -> Iterator[Finding]:
    """Compares the gradient of each recipe's whole step, on a small network, with that of one CPU's plain kernels."""
    one_cpu = Devices(1, local=jax.devices("cpu"), platform="plain")
    precisions = [name for name in LIMITS if name != "tf32" or devices.platform == "gpu"]
    for name, keys in _RECIPES.items():
        experiment = override(experiments.get(name), keys | {"train.batch_size": 4 * devices.count})
        expected = functools.cache(functools.partial(_gradient, experiment, "float32", one_cpu))
        ways = {f"in {precision}": (experiment, precision) for precision in precisions}
        if devices.count > 1:
            ways["with a sharded state"] = override(experiment, {"train.shard_state": True}), "float32"
        for way, (variant, precision) in ways.items():
            for seed in range(_DRAWS):
                error = _worst_error(_gradient(variant, precision, devices, seed), expected(seed))
                if error <= LIMITS[precision]:
                    break
            yield Finding.within(f"{name}'s gradient {way}", error, LIMITS[precision])


def _worst_error(found: dict[str, Any], expected: dict[str, Any]) -> float:
    """Returns the larger error of encoder and rest, so that the encoder's cannot hide behind a larger gradient."""
    in_encoder = [name for name in expected if "encoder/" in name]
    parts = in_encoder, [name for name in expected if name not in in_encoder]
    return max(_relative_error([found[name] for name in part], [expected[name] for name in part]) for part in parts)


def _gradient(experiment: Experiment, precision: str, devices: Devices, seed: int) -> Any:
    """Computes a step's gradient, as SGD's momentum after that one step."""
    experiment = override(replace(experiment, optimizer=Optimizer(name="sgd")), {"train.precision": precision})
    setup, rng = set_up(experiment, devices), np.random.default_rng(seed)
    weights, step = setup.first_weights(), step_of(setup)
    # A head that starts at zero would pass no gradient on.
    params = jax.tree.map(lambda x: x + rng.normal(0, 0.02, x.shape).astype(x.dtype), weights.params)
    state = step.place(step.initial_state(weights._replace(params=params)))
    batch, program = devices.shard(next(setup.dataset.train())), step.program
    if devices.platform == "plain" and kernels.has_onednn():
        program = step.lower(state, batch).compile({"xla_cpu_experimental_onednn_custom_call": False})
    state, _ = program(*step.arguments(state, batch, Controls(rates=np.zeros(2))))
    return step.fetch(state).optimizer


def fused_attention(devices: Devices) -> Finding:
    check = "Fused attention and its gradient"
    if devices.platform != "gpu" or not kernels.cudnn_takes(_VIT_B_ATTENTION[1:]):
        return Finding(check, "not run", "it needs a GPU for which cuDNN compiles it; the plain form serves here")
    *inputs, cotangent = np.random.default_rng(0).normal(size=(4, *_VIT_B_ATTENTION)).astype(np.float32)

    def attended(device: Any, dtype: Any, platform: str) -> Any:
        def total(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
            values = kernels.attention(q, k, v, Mode(platform=platform, first_order=True))
            return (values * cotangent).sum(), values

        placed = (jax.device_put(x.astype(dtype), device) for x in inputs)
        return jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(*placed)

    fused, plain = attended(devices.local[0], jnp.bfloat16, "gpu"), attended(jax.devices("cpu")[0], np.float32, "plain")
    return Finding.within(check, _relative_error(fused, plain), 2e-2)


def _relative_error(found: Any, expected: Any) -> float:
    def joined(tree: Any) -> np.ndarray:
        return np.concatenate([np.asarray(leaf, np.float32).ravel() for leaf in jax.tree.leaves(tree)])

    return float(np.linalg.norm(joined(found) - joined(expected)) / np.linalg.norm(joined(expected)))


@dataclass(frozen=True)
class Options:
    devices: Count | None = None
    """How many devices to use. By default all."""
    peers: str | None = None
    """The Python of an environment with benchmarks/speed/requirements.txt, to time steps beside MONAI and timm."""


OPTIONS = (Options,)


def main(options: Options) -> int:
    verdicts = []
    for finding in _findings(options):
        print(f"{finding.verdict:9}{finding.check}: {finding.detail}", flush=True)
        verdicts.append(finding.verdict)
    return int("FAILED" in verdicts)


def _findings(options: Options) -> Iterator[Finding]:
    log.info("Training a short run twice, and then comparing with the CPU. It takes a few minutes.")
    # Other processes come first, since a TPU serves one at a time.
    yield kill_and_resume(options.devices)
    yield beside_the_peers(options.peers)
    if (platforms := jax.config.jax_platforms) and "cpu" not in platforms:  # type: ignore[attr-defined]
        jax.config.update("jax_platforms", f"{platforms},cpu")
    devices = runtime.start(runtime.Hardware(options.devices, num_processes=1), onednn=True)
    trouble = runtime.gpu_trouble()
    yield Finding("Devices", "FAILED" if trouble else "ok", trouble or str(devices))
    yield from steps(devices)
    yield fused_attention(devices)
