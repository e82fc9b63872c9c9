import gc
import inspect
import os
import socket
from pathlib import Path

import pytest

import kireji  # noqa: F401  It silences XLA, so it comes before JAX.
from tests import helpers

_MOST_MAPS = 30_000


def pytest_addoption(parser):
    parser.addoption("--samples", help="a folder of real samples, to run the tests that need them")
    parser.addoption("--hub", action="store_true", help="run the tests that need hub models, PyTorch or an install")


def pytest_configure(config):
    import jax

    from kireji.training.hardware import cpu

    config.addinivalue_line("markers", "hub: needs --hub")
    config.addinivalue_line("markers", "same_programs: its patches change no compiled step")
    os.environ["JAX_PLATFORMS"] = "cpu"
    # The models here are tiny, so compiling them well would take longer than running them.
    flags = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
    if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it does not know.
        flags += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
    else:  # Every process gets the same kernels, so that their results can be compared exactly.
        flags += cpu.flags(onednn=True)
    os.environ["XLA_FLAGS"] = " ".join(flags)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    with cpu.xla_flags():
        jax.devices()


def pytest_collection_finish():
    """Spares the garbage collector the imported modules, and the many short-lived objects of each trace."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        needs_a_run_or_files = {"segmenter", "classifier", "trained", "samples"} & set(item.fixturenames)
        if needs_a_run_or_files or item.get_closest_marker("hub"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """One cache for all workers and subprocesses, and none of the user's accounts or cluster."""
    from kireji.training.hardware import runtime

    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    for name in list(os.environ):
        if name.startswith(("WANDB_", "SLURM_", "OMPI_", "TFDS_")):
            del os.environ[name]
    folders = ("KIREJI_CACHE", "HF_DATASETS_CACHE", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR", "NETRC")
    os.environ.update(
        {name: str(shared / name.lower()) for name in folders}, WANDB_MODE="disabled", HF_DATASETS_OFFLINE="1"
    )
    os.environ.update(WANDB_ERROR_REPORTING="false", XDG_STATE_HOME=str(shared / "state"))
    runtime.start()


@pytest.fixture(autouse=True)
def only_loopback(request, monkeypatch):
    if request.node.get_closest_marker("hub"):
        if not request.config.getoption("--hub"):
            pytest.skip("needs --hub")
        return
    look_up = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        assert host in ("127.0.0.1", "localhost", "::1", None), f"a test tried to reach {host}"
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture(scope="session", autouse=True)
def shared_programs():
    from kireji.training.hardware.devices import Devices
    from tests import programs

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Devices, "pmap", programs.pmap)
        yield programs


@pytest.fixture(autouse=True)
def own_programs_for_patched_code(request, shared_programs, monkeypatch):
    """A patch may change what a step computes. The mark `same_programs` says that a test's patches do not."""
    patches = "monkeypatch" in inspect.signature(request.function).parameters
    monkeypatch.setattr(
        shared_programs, "enabled", not patches or bool(request.node.get_closest_marker("same_programs"))
    )


@pytest.fixture(autouse=True)
def room_for_programs(shared_programs):
    """Every compiled kernel is mapped into memory, and XLA crashes at Linux's limit of 65,530 maps a process."""
    import jax

    yield
    if Path("/proc/self/maps").read_bytes().count(b"\n") > _MOST_MAPS:
        shared_programs.compiled.clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def tensorflows_xla(monkeypatch):
    """For tests that run a SavedModel. TensorFlow's own XLA would abort on the flags that are meant for JAX's."""
    monkeypatch.delenv("XLA_FLAGS")


@pytest.fixture(scope="session")
def samples(request):
    if not (folder := request.config.getoption("--samples")):
        pytest.skip("needs --samples=DIR")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def segmenter(tmp_path_factory):
    """The workdir of a finished, tiny segmentation run. Copy it before changing it."""
    workdir = tmp_path_factory.mktemp("segmenter") / "run"
    helpers.ok(*helpers.UNETR, f"--workdir={workdir}")
    return workdir


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("classifier") / "run"
    helpers.ok(*helpers.VIT, "--train.steps=120", "--train.eval_every=60", f"--workdir={workdir}")
    return workdir
