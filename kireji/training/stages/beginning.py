"""How a run begins: what its workdir already holds, what the user is told, and the state that it starts from."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from kireji.common.cache import digest
from kireji.common.console import log
from kireji.common.errors import UserError, bullets
from kireji.training.experiment import Experiment
from kireji.training.hardware.devices import Devices
from kireji.training.idle import warn_of_idle_keys
from kireji.training.network import count
from kireji.training.reporting.meter import Meter
from kireji.training.resolve import Setup
from kireji.training.state import State
from kireji.training.step import Step
from kireji.training.workdir import own_code, resume
from kireji.training.workdir.history import History, Row
from kireji.training.workdir.keeper import Keeper
from kireji.training.workdir.layout import Damaged, Workdir
from kireji.training.workdir.manifest import Manifest

MOST_PARAMETERS = 20_000_000_000


@dataclass(frozen=True)
class StoredRun:
    """What earlier commands left in the workdir. Host 0 reads it for all."""

    manifest: Manifest | None
    summary: Row | None
    has_trained: bool
    """Whether it has logged or saved anything. If not, there is nothing to protect."""
    has_weights: bool

    @classmethod
    def read(cls, workdir: Workdir, devices: Devices) -> "StoredRun":
        found = devices.from_lead(lambda: asdict(cls._read_here(workdir)))
        manifest = found.pop("manifest")
        return cls(manifest and Manifest(**manifest), **found)

    @classmethod
    def _read_here(cls, workdir: Workdir) -> "StoredRun":
        if not workdir.config.exists():
            return cls(None, None, has_trained=False, has_weights=False)
        manifest = Manifest.read(workdir)
        try:
            summary = workdir.read_summary()
        except Damaged as error:
            log.warning("%s The run's best checkpoint is scored again.", error)
            summary = None
        traces = (manifest.has_saved, summary, workdir.saved_steps(), History(workdir).rows, workdir.diverged.exists())
        return cls(manifest, summary, any(traces), bool(workdir.saved_steps()))

    @property
    def is_finished(self) -> bool:
        """Whether its summary covers every held-out example, and nobody has edited its config since."""
        if self.manifest is None or self.summary is None or self.manifest.was_edited:
            return False
        sizes = self.manifest.data
        return all(self.summary.get(f"{split}/examples", 0) >= sizes.get(split, 0) for split in ("valid", "test"))

    def continued(self, requested: Experiment, accept: bool) -> tuple[Experiment, set[str]]:
        """Returns what to run, which is `requested` itself for a new run, and the changed keys that matter."""
        if not (self.manifest and self.has_trained):
            return requested, set()
        experiment, changed_keys = resume.reconcile(self.manifest, requested, accept)
        starts_anew = changed_keys and not self.has_weights  # What was derived from the old keys must not linger.
        return requested if starts_anew else experiment, changed_keys

    def has_same_data_folder(self, experiment: Experiment) -> bool:
        stored = self.manifest.experiment["data"] if self.manifest else {}
        return bool(stored) and (experiment.data.dir, experiment.data.unlabelled) == (
            stored["dir"],
            stored.get("unlabelled"),
        )

    def say_finished(self, workdir: Workdir, experiment: Experiment) -> Row:
        assert self.manifest and self.summary is not None
        log.info("The run in %s has already finished.", workdir)
        if experiment.code and digest(own_code.text_of(experiment.code)) != self.manifest.code.get("own"):
            log.warning(
                "%s has changed since, so these are the old code's scores. Use a new --workdir.", experiment.code
            )
        return self.summary


def check_hosts_agree(now: Manifest, devices: Devices) -> None:
    """Refuses hosts that disagree. They would hang in a collective, or silently train on different things."""
    first, *others = devices.from_all(now.shared_by_hosts())
    for number, other in enumerate(others, 1):
        keys = [key for key in first | other if first.get(key) != other.get(key)]
        if lines := [f"{key}: {first.get(key)} on host 0, {other.get(key)} on host {number}" for key in keys]:
            raise UserError(f"The hosts differ:{bullets(lines)}\nStart them all with the same flags, code and data.")


def check(setup: Setup, requested: Experiment) -> None:
    setup.dataset.examples("valid")  # Without it no checkpoint could be chosen.
    warn_of_idle_keys(requested, setup.network)
    params = setup.network.spec.params
    if count(params) > MOST_PARAMETERS:
        raise UserError(
            f"The model has {count(params):,} parameters, over the limit of {MOST_PARAMETERS:,}. "
            "Lower its --model.encoder.width or depth."
        )
    setup.experiment.optimizer.check(params)


def introduce(setup: Setup, workdir: Workdir) -> None:
    experiment, params = setup.experiment, setup.network.spec.params
    trained, _ = experiment.optimizer.partition(params)
    steps = f"{setup.total_steps:,} steps of batch {experiment.train.batch_size}"
    log.info("Experiment: %s, %s, in %s", experiment.name, steps, workdir)
    log.info("Devices:    %s, %s", setup.devices, experiment.train.precision)
    log.info(f"Model:      {experiment.model.kind}, {count(params):,} parameters, {count(trained):,} trained")
    log.info("Data:       %s%s", setup.sizes(), " (generated)" if experiment.data.fake else "")
    if not setup.unlabelled and (setup.splits.withheld or experiment.data.unlabelled):
        log.warning(
            "The %s objective leaves the unlabelled examples unused. --objective.kind=self_training learns from them.",
            experiment.objective.kind,
        )
    for name, teacher in setup.teachers.items():
        log.info("Frozen:     %s, the %s", name, teacher.origin)


def first_state(setup: Setup, step: Step, keeper: Keeper | None) -> tuple[State, Meter]:
    """Reads the newest intact checkpoint, or else the first weights. Host 0 has the keeper, and reads them for all."""

    def read() -> tuple[State, dict[str, Any]]:
        assert keeper
        return keeper.restore(step.state_spec()) or (step.initial_state(setup.first_weights()), {})

    state, sums = step.devices.arrays_from_lead(read, step.state_spec())
    return state._replace(step=np.int32(state.step)), Meter(sums)
