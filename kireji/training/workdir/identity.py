"""Tells the runs of one Slurm job apart, so that a requeued command finds the folder that it began."""

from pathlib import Path

from kireji.common.errors import UserError
from kireji.training.experiment import Experiment
from kireji.training.workdir import resume
from kireji.training.workdir.layout import Workdir
from kireji.training.workdir.manifest import Manifest


def is_run_of(requested: Experiment, folder: Path) -> bool:
    """Whether `folder` holds the run that `requested` asks for: the same settings, on the same data."""
    stored = Manifest.read(Workdir(folder))
    try:
        resume.reconcile(stored, requested, accept=False)
    except UserError:
        return False
    earlier = stored.requested["data"]
    return all(_may_be_the_same(earlier.get(key), getattr(requested.data, key)) for key in ("dir", "unlabelled"))


def _may_be_the_same(earlier: str | None, folder: str | None) -> bool:
    """A job may copy its data to a new scratch folder at each start. The fingerprint then confirms it."""
    return earlier == folder or bool(earlier and "://" not in earlier and not Path(earlier).expanduser().exists())
