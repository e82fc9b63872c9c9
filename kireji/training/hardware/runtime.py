"""Starts JAX: virtual devices, the cluster and the compilation cache."""

import contextlib
import functools
import glob
import importlib.util
import io
import logging
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Annotated, Any

import jax

from kireji.common.config import Count, Natural, Range
from kireji.common.console import log
from kireji.common.errors import UserError, brief
from kireji.training.hardware import cpu, launchers, programs
from kireji.training.hardware.devices import Devices

_SILENT_SECONDS = 5
_REMEDY = (
    "Check that every process has started, that all have the same --coordinator and --num_processes, "
    "and that the port is open. On a slow cluster, raise --connect_timeout. To run alone, add --num_processes=1."
)


@dataclass(frozen=True)
class Hardware:
    devices: Annotated[int, Range(1, 4096)] | None = None
    """How many devices each process uses; on a CPU, virtual ones. By default all."""
    coordinator: str | None = None
    """HOST:PORT of process 0. Slurm, Open MPI 4 and Cloud TPU need none of these three flags."""
    num_processes: Count | None = None
    """With 1, this process runs alone, whatever launched it."""
    process_id: Natural | None = None
    connect_timeout: Count = 300
    """Seconds to wait for the other processes."""


def start(hardware: Hardware = Hardware(), onednn: bool = False) -> Devices:
    """Starts JAX and joins the cluster. Call it before anything else uses a JAX backend.

    `onednn` is for a process that runs only built-in layers: see `cpu.xla_flags`.
    """
    programs.use_cache()
    if hardware.devices and jax.config.jax_num_cpu_devices < hardware.devices:  # type: ignore[attr-defined]
        try:
            jax.config.update("jax_num_cpu_devices", hardware.devices)
        except RuntimeError:
            log.debug("JAX has started already, so the number of virtual devices stays as it is.")
    with cpu.xla_flags(onednn):
        if not jax.distributed.is_initialized() and (options := cluster_options(hardware)) is not None:
            _keep_stdout_for_results()
            _join(options, hardware.connect_timeout)
        start_backend()
        devices = Devices(hardware.devices)
    if not devices.lead:
        log.setLevel(logging.ERROR)
    if devices.host.total > 1:
        programs.agree_on_cache(devices)
    return devices


def cluster_options(hardware: Hardware) -> dict[str, Any] | None:
    """Arguments for `jax.distributed.initialize`, or None alone. Called needlessly, it probes the network."""
    if hardware.num_processes == 1 and not hardware.process_id:
        return None
    launch = launchers.find()
    if (hardware.coordinator, hardware.num_processes, hardware.process_id) != (None, None, None):
        options = _named_cluster(hardware, launch)
    elif launch and launch.names_coordinator:
        options = {"cluster_detection_method": launch.launcher}
    elif launch:
        raise UserError("Open MPI 5 does not say where rank 0 runs. Add --coordinator=HOST:PORT.")
    else:
        return {} if "," in os.environ.get("TPU_WORKER_HOSTNAMES", "") or _on_tpu_vm() else None
    if launch and "JAX_LOCAL_DEVICE_IDS" not in os.environ and (gpus := launchers.own_gpus(launch)) is not None:
        options["local_device_ids"] = gpus
    return options


def _named_cluster(hardware: Hardware, launch: launchers.Launch | None) -> dict[str, Any]:
    """The cluster that the flags name. A launcher fills in the number of processes and this one's."""
    size, rank = hardware.num_processes, hardware.process_id
    if launch and size in (None, launch.size):
        size, rank = launch.size, launch.rank if rank is None else rank
    if hardware.coordinator is None or size is None or rank is None:
        raise UserError("Give --coordinator, --num_processes and --process_id together, or none of them.")
    if rank >= size or ":" not in hardware.coordinator:
        raise UserError("--coordinator takes HOST:PORT, and --process_id runs from 0 to --num_processes − 1.")
    return {
        "coordinator_address": hardware.coordinator,
        "num_processes": size,
        "process_id": rank,
        "cluster_detection_method": "deactivate",
    }


def _on_tpu_vm() -> bool:
    """Whether libtpu is installed and has chips to use, which older TPUs show as `accel` and newer ones as `vfio`."""
    has_chips = glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*")
    return bool(has_chips and importlib.util.find_spec("libtpu")) and os.environ.get("JAX_PLATFORMS") != "cpu"


def _keep_stdout_for_results() -> None:
    """Gloo and NCCL print to descriptor 1. It becomes stderr, and Python's stdout moves to a new descriptor."""
    old = sys.stdout
    if isinstance(old, io.TextIOWrapper) and old is sys.__stdout__:
        old.flush()
        sys.stdout = type(old)(os.fdopen(os.dup(1), "wb"), old.encoding, old.errors, line_buffering=True)
        os.dup2(2, 1)


def _join(options: dict[str, Any], seconds: int) -> None:
    """Connects in a thread, since the call cannot be interrupted and at its own time limit aborts the process."""
    joined: Future[None] = Future()

    def connect() -> None:
        try:
            jax.distributed.initialize(initialization_timeout=seconds + 10, heartbeat_timeout_seconds=60, **options)
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    if options.get("cluster_detection_method") == "slurm":
        os.environ.setdefault("JAX_COORDINATOR_PORT", str(launchers.slurm_port()))
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from the loop.
    threading.Thread(target=connect, name="join", daemon=True).start()
    silent = min(_SILENT_SECONDS, seconds)
    if not wait([joined], silent).done:
        log.info("Waiting up to %d s for the other processes. To run alone, add --num_processes=1.", seconds)
    if not wait([joined], seconds - silent).done:
        raise UserError(f"The processes did not all connect within {seconds} s. {_REMEDY}")
    if error := joined.exception():
        raise UserError(f"Could not join the other processes: {brief(error)}\n{_REMEDY}") from error


_INSTALLS = (
    'pip install "jax[cuda13]" needs driver 580 and a card of compute capability 7.5 or later. '
    'Older ones take "jax[cuda12]" in its place. JAX_PLATFORMS=cpu asks for the CPU.'
)


class _Complaints(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.causes: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        message, error = record.getMessage(), record.exc_info and record.exc_info[1]
        is_about_a_plugin = message.startswith("Jax plugin") or "Unable to initialize backend 'cuda'" in message
        if is_about_a_plugin:
            self.causes.append(str(error or message).strip())


def start_backend() -> None:
    """Starts JAX's backend, and warns if a GPU goes unused. The hosts must have joined."""
    if reason := gpu_trouble():
        log.warning("%s", reason)


def gpu_trouble() -> str | None:
    """Why JAX uses the CPU, if it should not."""
    platform, causes = _started()
    if platform != "cpu" or os.environ.get("JAX_PLATFORMS") == "cpu":
        return None
    if causes:
        return "\n".join(["JAX is using the CPU, since CUDA failed to load:", *causes, _INSTALLS])
    return f"This machine has an NVIDIA GPU, but JAX is using the CPU. {_INSTALLS}" if has_gpu() else None


@functools.cache
def _started() -> tuple[str, list[str]]:
    """JAX's platform, and what it complained of as it started."""
    with _complaints() as causes:
        try:
            return jax.default_backend(), causes
        except (RuntimeError, AssertionError) as error:  # JAX asserts if it is asked for CUDA and sees no GPU.
            reason = str(error) or f"It found no device for JAX_PLATFORMS={os.environ.get('JAX_PLATFORMS')}."
            advice = [_INSTALLS] if "cuda" in reason.lower() else []
            raise UserError("\n".join(["JAX could not start:", *causes, reason, *advice])) from error


def has_gpu(devices: str = "/dev") -> bool:
    """Looks for an NVIDIA GPU. A container may show only the control device, and WSL shows none."""
    if glob.glob(f"{devices}/nvidia[0-9]*") or os.path.exists(f"{devices}/nvidiactl"):
        return True
    return os.path.exists(f"{devices}/dxg") and bool(shutil.which("nvidia-smi"))


@contextlib.contextmanager
def _complaints() -> Iterator[list[str]]:
    # On the logger "jax", JAX's own handler would print each failure with its traceback too.
    logger, handler = logging.getLogger("jax._src.xla_bridge"), _Complaints()
    level, propagates = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield handler.causes
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates
