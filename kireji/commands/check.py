"""Checks that this machine computes the right numbers and resumes a killed run. It needs no data and no network."""

from collections.abc import Iterator
from dataclasses import dataclass

import jax

from kireji.checkup import Finding, numbers, processes
from kireji.common.config import Count
from kireji.common.console import log
from kireji.training.hardware import cuda, runtime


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
    yield processes.kill_and_resume(options.devices)
    yield processes.beside_the_peers(options.peers)
    if (platforms := jax.config.jax_platforms) and "cpu" not in platforms:  # type: ignore[attr-defined]
        jax.config.update("jax_platforms", f"{platforms},cpu")
    devices = runtime.start(runtime.Hardware(options.devices, num_processes=1))
    trouble = cuda.trouble()
    yield Finding("Devices", "FAILED" if trouble else "ok", trouble or str(devices))
    yield from numbers.steps(devices)
    yield numbers.fused_attention(devices)
