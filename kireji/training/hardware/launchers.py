"""Reads from a launcher's variables which processes form a cluster, and which GPUs are this one's."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

_PORTS = range(61440, 65536)
"""Where JAX looks for a coordinator's port."""


@dataclass(frozen=True)
class Launch:
    """This process's place among those that a launcher started."""

    launcher: Literal["slurm", "ompi"]
    size: int
    rank: int
    local_size: int | None
    local_rank: int | None
    """The last two count only the processes on this node."""
    names_coordinator: bool = True
    """Whether JAX can tell from the variables where process 0 runs."""


def find() -> Launch | None:
    """Reads the launcher's variables, or returns None if this process was started alone."""
    # Inside a Slurm job, `mpirun` passes on the variables of the step that runs its own daemons.
    launch = _open_mpi() if "OMPI_COMM_WORLD_SIZE" in os.environ else _slurm()
    return launch if launch and launch.size > 1 else None


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdigit() else None


def _open_mpi() -> Launch:
    return Launch(
        "ompi",
        size=_number("OMPI_COMM_WORLD_SIZE") or 1,
        rank=_number("OMPI_COMM_WORLD_RANK") or 0,
        local_size=_number("OMPI_COMM_WORLD_LOCAL_SIZE"),
        local_rank=_number("OMPI_COMM_WORLD_LOCAL_RANK"),
        names_coordinator="OMPI_MCA_orte_hnp_uri" in os.environ,  # Open MPI 5 has dropped it.
    )


def _slurm() -> Launch | None:
    # A batch script has SLURM_NTASKS too, but only `srun` starts that many processes.
    size = _number("SLURM_STEP_NUM_TASKS")
    if not size or "SLURM_STEP_NODELIST" not in os.environ or _typed_in_a_slurm_shell():
        return None
    rank = _number("SLURM_PROCID") or 0
    return Launch("slurm", size, rank, _slurm_tasks_a_node(size), _number("SLURM_LOCALID"))


def _slurm_tasks_a_node(size: int) -> int | None:
    """Returns the most tasks on any node, so that each gets as many GPUs. Slurm writes 4, 4 and 3 as `4(x2),3`."""
    if counts := re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        return max(map(int, counts))
    nodes = _number("SLURM_STEP_NUM_NODES")
    return math.ceil(size / nodes) if nodes else None


def _typed_in_a_slurm_shell() -> bool:
    """Whether this was typed in `srun --pty bash`, which may have several tasks but runs it only in the first."""
    task = _number("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in os.environ or _number("SLURM_PROCID") or task == os.getpid():
        return False
    try:  # An `srun` typed in that shell inherits the variable, but its tasks read from no terminal.
        return os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except OSError:
        return True


def slurm_port() -> int:
    """Chooses a port by job and step. JAX goes by the job alone, so two of its steps would collide."""
    job, step = _number("SLURM_JOB_ID") or 0, _number("SLURM_STEP_ID") or 0
    return _PORTS[(job + 257 * step) % len(_PORTS)]


def own_gpus(launch: Launch) -> list[int] | None:
    """This process's share of the GPUs that it sees. As for JAX, an empty list is all of them, and None is unknown."""
    visible = _visible_gpus()
    if launch.local_size == 1 or _bound_to_task(visible):
        return []
    if launch.local_rank is None:
        return None
    if not visible:
        return [launch.local_rank]
    share = max(visible // (launch.local_size or visible), 1)
    first = launch.local_rank * share % visible
    return list(range(first, first + share))


def _visible_gpus() -> int:
    for variable in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if listed := os.environ.get(variable):
            return len(listed.split(","))
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def _bound_to_task(visible: int) -> bool:
    """Whether the launcher shows this process only its own GPUs, as `--gpus-per-task` and `--gpu-bind` do."""
    asked = re.search(r"\d+$", os.environ.get("SLURM_GPUS_PER_TASK", ""))  # Such as `2` or `a100:2`.
    if asked:
        return visible <= int(asked[0])
    return 0 < visible < (_number("SLURM_GPUS_ON_NODE") or 0) and "OMPI_COMM_WORLD_SIZE" not in os.environ
