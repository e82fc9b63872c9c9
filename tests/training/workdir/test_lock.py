"""Claiming a workdir: its lock, and the default folder of each run in a Slurm job."""

import errno
import fcntl
import functools
import shutil
import sys
from pathlib import Path

import pytest

import kireji
from kireji.common import files
from kireji.common.config import to_dict
from kireji.training.workdir.layout import Workdir
from kireji.training.workdir.lock import claim
from kireji.training.workdir.manifest import Manifest
from kireji.training.workdir.resume import is_run_of
from tests.helpers import ROOT, UNETR, ok, spawned

HOLDER = """if True:
    import errno, fcntl, socket, sys, time
    from pathlib import Path
    from kireji.common import files

    def unsupported(*_):
        raise OSError(int(sys.argv[2]), "No locks here")

    if int(sys.argv[2]):
        fcntl.flock = unsupported
    socket.gethostname = lambda: "another-node"
    files.LEASE_SECONDS = 1.0
    with files.exclusively(Path(sys.argv[1]) / ".kireji.lock"):
        print("held", flush=True)
        time.sleep(400)
"""


@pytest.mark.slow
@pytest.mark.parametrize("flock_error", [0, errno.ENOLCK, errno.ENOSYS], ids=["flock", "nfs", "lustre"])
def test_a_live_run_keeps_its_workdir_and_a_dead_one_does_not(flock_error, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(flock_error, "No locks here")

    if flock_error:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(files, "LEASE_SECONDS", 1.0)
    with spawned(tmp_path, flock_error, program=[sys.executable, "-c", HOLDER], cwd=ROOT) as holder:
        assert holder.stdout.readline() == "held\n"
        with pytest.raises(kireji.UserError, match="Another run"), claim(tmp_path, "a"):
            pass
    with claim(tmp_path, "a") as folder:
        assert folder == tmp_path
    assert not list(tmp_path.iterdir())


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "7")


def claimed(experiment):
    return claim(None, "a", functools.partial(is_run_of, experiment, ()))


def begin(changes):
    """The name of the folder that a run with these keys takes."""
    experiment = kireji.override(kireji.get("vit_fake"), changes)
    with claimed(experiment) as folder:
        Manifest(to_dict(experiment), to_dict(experiment)).write(Workdir(folder))
        (folder / "metrics.jsonl").touch()
    return folder.name


def test_each_run_of_a_job_has_its_own_folder_and_finds_it_after_a_requeue(job):
    assert [begin({"seed": seed}) for seed in (0, 1, 2)] == ["7", "7-2", "7-3"]
    shutil.rmtree("runs/a/7")
    assert [begin({"seed": seed, "train.log_every": 3}) for seed in (2, 1, 3)] == ["7-3", "7-2", "7"]


def test_other_data_is_another_run_unless_the_data_has_moved(job):
    for name in "ab":
        Path(name).mkdir()
    assert [begin({"data.dir": name}) for name in "aba"] == ["7", "7-2", "7"]
    Path("b").rename("c")
    assert begin({"data.dir": "c"}) == "7-2"


def test_runs_that_start_together_do_not_collide(job):
    experiment = kireji.get("vit_fake")
    with claimed(experiment) as first, claimed(experiment) as second:
        assert (first.name, second.name) == ("7", "7-2")


@pytest.mark.slow
def test_the_command_passes_over_another_run_of_its_job(segmenter, job):
    begin({"seed": 1})
    Path("runs/a").rename("runs/unetr_fake")
    shutil.copytree(segmenter, "runs/unetr_fake/7-2")
    assert "runs/unetr_fake/7-2 has already finished" in ok(*UNETR).err
