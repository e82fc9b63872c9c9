"""What Slurm's and Open MPI's variables make of a process. No real launcher is run."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax._src.clusters import ClusterEnv

import kireji
from kireji.training.hardware import launchers
from kireji.training.hardware.runtime import Hardware, cluster_options
from tests.helpers import ROOT, VIT, finish, spawned

EIGHT = "0,1,2,3,4,5,6,7"
SHELL = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "a", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "4000"}


def srun(tasks, a_node, rank, local_rank, **others):
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_NTASKS": str(tasks),
        "SLURM_STEP_NUM_TASKS": str(tasks),
        "SLURM_STEP_TASKS_PER_NODE": a_node,
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(local_rank),
    } | others


def mpirun(size, local_size, rank):
    places = {"SIZE": size, "LOCAL_SIZE": local_size, "RANK": rank, "LOCAL_RANK": rank % local_size}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in places.items()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def options(monkeypatch):
    def under(variables, **flags):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return cluster_options(Hardware(**flags))

    return under


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, None),
        ({"SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_NODELIST": "a"}, None),
        (SHELL, None),
        (srun(2, "1(x2)", 0, 0) | mpirun(1, 1, 0), None),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NODELIST": "a"}, {"cluster_detection_method": "slurm"}),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_MCA_orte_hnp_uri": "x"}, {"cluster_detection_method": "ompi"}),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, {}),
    ],
)
def test_only_a_real_cluster_is_joined(variables, expected, options):
    assert options(variables) == expected


@pytest.mark.parametrize("variables", [{}, srun(8, "8", 3, 3), mpirun(8, 8, 3), {"TPU_WORKER_HOSTNAMES": "a,b"}])
def test_one_process_means_alone(variables, options):
    assert options(variables, num_processes=1) is None


@pytest.mark.parametrize(
    ("variables", "visible", "expected"),
    [
        (srun(2, "1(x2)", 1, 0), EIGHT, range(8)),
        (srun(16, "8(x2)", 11, 3), EIGHT, [3]),
        (srun(4, "2(x2)", 3, 1), EIGHT, [4, 5, 6, 7]),
        (srun(7, "4,3", 6, 2), EIGHT, [4, 5]),
        (srun(8, "8", 5, 5, SLURM_GPUS_PER_TASK="1"), "0", [0]),
        (srun(2, "2", 1, 1, SLURM_GPUS_PER_TASK="a100:4"), "4,5,6,7", range(4)),
        (srun(8, "8", 5, 5, SLURM_GPUS_PER_TASK="1"), EIGHT, [5]),  # With --gpu-bind=none.
        (srun(2, "2", 1, 1, SLURM_GPUS_ON_NODE="8"), "4,5,6,7", range(4)),
        (srun(8, "8", 5, 5), "5", [0]),
    ],
)
def test_a_slurm_task_takes_its_share_of_the_gpus(variables, visible, expected, options):
    given = options(variables | {"CUDA_VISIBLE_DEVICES": visible})
    # JAX fills in what is left open. Named so, it only reads variables.
    *_, taken = ClusterEnv.auto_detect_unset_distributed_params(None, None, None, given["local_device_ids"], "slurm", 1)
    assert (taken or list(range(len(visible.split(","))))) == list(expected)


def test_an_open_mpi_5_rank_takes_its_share_of_the_gpus(options):
    with pytest.raises(kireji.UserError, match="coordinator=HOST:PORT"):
        options(mpirun(8, 4, 5) | {"CUDA_VISIBLE_DEVICES": EIGHT})
    given = options({}, coordinator="node0:1234")
    assert (given["num_processes"], given["process_id"], given["local_device_ids"]) == (8, 5, [2, 3])
    assert "local_device_ids" not in options({"JAX_LOCAL_DEVICE_IDS": "7"}, coordinator="node0:1234")


def test_an_srun_typed_in_a_slurm_shell_is_a_cluster(options):
    """The task is a shell on a terminal, a script that a second `srun` started, or this very process."""
    terminal, device = pty.openpty()
    for stdin, joins in ((device, False), (subprocess.PIPE, True)):
        with subprocess.Popen(["sleep", "60"], stdin=stdin) as task:
            given = options(SHELL | {"SLURM_TASK_PID": str(task.pid)})
            task.kill()
        assert (given is not None) == joins
    os.close(terminal)
    os.close(device)
    assert options(SHELL | {"SLURM_TASK_PID": str(os.getpid())})


def test_the_steps_of_a_job_meet_on_different_ports(monkeypatch):
    ports = set()
    for step in range(100):
        monkeypatch.setenv("SLURM_STEP_ID", str(step))
        ports.add(launchers.slurm_port())
    assert len(ports) == 100


HOST = """if True:
    import sys
    from kireji.training.hardware import programs, runtime

    devices = runtime.start()
    own = f"{sys.argv[1]}/{devices.host.number}"
    print([devices.host.total, int(programs.is_shared(sys.argv[1], devices)), int(programs.is_shared(own, devices))])
"""


@pytest.mark.slow
def test_slurm_tasks_join_keep_stdout_clean_and_tell_whether_a_folder_is_shared(tmp_path):
    def task(rank):
        environment = os.environ | srun(2, "2", rank, rank, JAX_COORDINATOR_PORT=port)
        return spawned(tmp_path, program=[sys.executable, "-c", HOST], cwd=ROOT, env=environment)

    port = str(free_port())
    with task(0) as lead, task(1) as other:
        outcomes = finish(lead), finish(other)
    assert [json.loads(outcome.out) for outcome in outcomes] == [[2, 1, 0]] * 2, outcomes
    assert not list(tmp_path.rglob("token*"))


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["kireji.common.errors", "jax._src.core"])
def test_slurms_warning_during_the_imports_ends_with_143(moment, tmp_path):
    program = [sys.executable, "-X", "importtime", ROOT / "run.py"]
    with spawned(*VIT, f"--workdir={tmp_path}", program=program) as process:
        assert any(moment in line for line in process.stderr)
        process.send_signal(signal.SIGUSR1)
        assert finish(process).status == 143


@pytest.mark.slow
def test_a_process_says_that_it_waits_and_can_be_stopped_meanwhile(tmp_path):
    cluster = [f"--coordinator=127.0.0.1:{free_port()}", "--num_processes=2", "--process_id=1"]
    with spawned(*VIT, *cluster, f"--workdir={tmp_path}") as process:
        assert "--num_processes=1" in process.stderr.readline()
        process.send_signal(signal.SIGUSR1)
        assert process.wait(60) == 143


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: bytes(len(data)), lambda data: b""])
def test_a_damaged_program_is_compiled_and_stored_again(damage, tmp_path):
    from jax.experimental.compilation_cache import compilation_cache

    from kireji.training.hardware import programs

    def run():
        """Each `jit` is new, so only the cache on disk can spare it the compilation."""
        assert jax.jit(lambda x: x * 3 + 1)(np.float32(2)) == 7
        (path,) = tmp_path.glob("*lambda*")
        return path, path.stat().st_mtime_ns

    settings = {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: getattr(jax.config, name) for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        path, _ = run()
        programs.remove_damaged(tmp_path)
        path.write_bytes(damaged := damage(path.read_bytes()))
        programs.remove_damaged(tmp_path)
        mended = run()
        programs.remove_damaged(tmp_path)
        assert run() == mended and path.read_bytes() != damaged
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
