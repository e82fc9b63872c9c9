"""Starts JAX: virtual devices, the cluster and the compilation cache."""

import logging
import os
import platform
import shutil
import threading
from dataclasses import dataclass

import jax

from common.cache import cache_root, digest
from common.config import Count, Natural
from common.console import log
from common.errors import UserError, brief
from models.layers.kernels import cpu_flags
from training.hardware import cpu
from training.hardware.devices import Devices


@dataclass(frozen=True)
class Hardware:
    devices: Count | None = None
    """How many devices each process uses; on a CPU, virtual ones. By default all."""
    coordinator: str | None = None
    """HOST:PORT of process 0. Slurm, Open MPI and Cloud TPU need none of these three flags."""
    num_processes: Count | None = None
    process_id: Natural | None = None
    connect_timeout: Count = 300
    """Seconds to wait for the other processes."""


def start(hardware: Hardware = Hardware()) -> Devices:
    """Call it before anything else uses a JAX backend."""
    _use_compilation_cache()
    if hardware.devices and jax.config.jax_num_cpu_devices < hardware.devices:  # type: ignore[attr-defined]
        try:
            jax.config.update("jax_num_cpu_devices", hardware.devices)
        except RuntimeError:
            log.debug("JAX has started already, so the number of virtual devices stays as it is.")
    with cpu.xla_flags():
        if not jax.distributed.is_initialized() and (options := cluster_options(hardware)) is not None:
            _join(options, hardware.connect_timeout)
        devices = Devices(hardware.devices)
    if devices.host.total > 1 and devices.local[0].platform == "cpu":
        # Only process 0 would load its step, and on JAX 0.12 that deadlocks with the steps that the others compile.
        jax.config.update("jax_enable_compilation_cache", False)
    if not devices.lead:
        log.setLevel(logging.ERROR)
    if devices.local[0].platform == "cpu" and _has_gpu() and os.environ.get("JAX_PLATFORMS") != "cpu":
        log.warning('This machine has an NVIDIA GPU, but JAX is using the CPU. Run: pip install "jax[cuda13]"')
    return devices


def _has_gpu() -> bool:
    return os.path.exists("/dev/nvidia0") or (os.path.exists("/dev/dxg") and bool(shutil.which("nvidia-smi")))


def cluster_options(hardware: Hardware) -> dict[str, object] | None:
    """Arguments for `jax.distributed.initialize`, or None alone. Called needlessly, it probes the network."""
    env = os.environ
    given = (hardware.coordinator, hardware.num_processes, hardware.process_id)
    mpi = int(env.get("OMPI_COMM_WORLD_SIZE", 1))
    if mpi > 1 and hardware.coordinator:
        given = (hardware.coordinator, mpi, int(env["OMPI_COMM_WORLD_RANK"]))
    if None not in given:
        if given[2] >= given[1] or ":" not in given[0]:  # type: ignore[operator]
            raise UserError("--coordinator takes HOST:PORT, and --process_id runs from 0 to --num_processes − 1.")
        options: dict[str, object] = dict(
            zip(("coordinator_address", "num_processes", "process_id"), given, strict=True)
        )
        return options | (
            {} if mpi > 1 and "OMPI_MCA_orte_hnp_uri" in env else {"cluster_detection_method": "deactivate"}
        )
    if any(value is not None for value in given):
        raise UserError("Give --coordinator, --num_processes and --process_id together, or none of them.")
    if mpi > 1:
        if "OMPI_MCA_orte_hnp_uri" not in env:
            raise UserError("Open MPI 5 does not say where rank 0 runs. Add --coordinator=HOST:PORT.")
        return {"cluster_detection_method": "ompi"}
    # A batch script has SLURM_NTASKS too, but only `srun` starts that many processes.
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_STEP_NODELIST" in env:
        return {"cluster_detection_method": "slurm"}
    if "," in env.get("TPU_WORKER_HOSTNAMES", "") or _on_tpu_vm():
        return {}
    return None


def _on_tpu_vm() -> bool:
    from jax._src import cloud_tpu_init

    return bool(cloud_tpu_init.running_in_cloud_tpu_vm) and os.environ.get("JAX_PLATFORMS") != "cpu"


def _join(options: dict[str, object], seconds: int) -> None:
    remedy = (
        "Check that every process has started, that all have the same --coordinator and --num_processes, "
        "and that the port is open. On a slow cluster, raise --connect_timeout."
    )

    def give_up() -> None:
        # At its own time limit JAX aborts the process, so ours comes first.
        log.error("Error: The processes did not all connect within %d s. %s", seconds, remedy)
        os._exit(2)

    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from the loop.
    timer = threading.Timer(seconds, give_up)
    timer.start()
    try:
        jax.distributed.initialize(initialization_timeout=seconds + 10, heartbeat_timeout_seconds=60, **options)  # type: ignore[arg-type]
    except (RuntimeError, ValueError) as error:
        raise UserError(f"Could not join the other processes: {brief(error)}\n{remedy}") from error
    finally:
        timer.cancel()


def _use_compilation_cache() -> None:
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        # Nodes that share a home folder may differ in instruction set.
        folder = cache_root() / "xla" / digest(platform.machine(), sorted(cpu_flags()))
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
