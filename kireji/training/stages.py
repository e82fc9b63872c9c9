"""What comes before and after the loop: reading the stored run, scoring the best checkpoint, and ending."""

import base64
import contextlib
import errno
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import jax

from kireji.common.cache import digest
from kireji.common.config import override
from kireji.common.console import command, log
from kireji.common.errors import Fault, UserError, brief, bullets
from kireji.common.files import write_atomically
from kireji.data.seen import Seen, ids_of
from kireji.training.evaluation import Evaluator, Interrupted, Scores
from kireji.training.experiment import Experiment
from kireji.training.hardware.devices import Devices
from kireji.training.hardware.signals import Signals, Stopped
from kireji.training.idle import warn_of_idle_keys
from kireji.training.inference.loading import Origin, read_checkpoint
from kireji.training.network import Weights, count
from kireji.training.probes.scoring import Probes
from kireji.training.reporting.report import Listener
from kireji.training.resolve import Setup
from kireji.training.workdir import own_code, resume
from kireji.training.workdir.history import History, Row
from kireji.training.workdir.keeper import Keeper
from kireji.training.workdir.layout import Damaged, Workdir
from kireji.training.workdir.manifest import Manifest

MOST_PARAMETERS = 20_000_000_000
_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EACCES)


@dataclass(frozen=True)
class StoredRun:
    """What earlier commands left in the workdir. Host 0 reads it for all."""

    manifest: Manifest | None
    summary: Row | None
    has_trained: bool
    """Whether it has logged or saved anything. If not, there is nothing to protect."""
    has_weights: bool
    record: str = ""
    """The bytes of `seen` in Base64, since hosts exchange JSON."""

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
        seen = Seen.read(workdir.seen) if any(traces) else None
        record = base64.b64encode(seen.to_bytes()).decode() if seen else ""
        return cls(manifest, summary, any(traces), bool(workdir.saved_steps()), record)

    @property
    def seen(self) -> Seen | None:
        return Seen.from_bytes(base64.b64decode(self.record)) if self.record else None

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
    setup.check_held_out()
    setup.dataset.examples("valid")  # Without it no checkpoint could be chosen.
    warn_of_idle_keys(requested, setup.network)
    params = setup.network.spec.params
    if count(params) > MOST_PARAMETERS:
        raise UserError(
            f"The model has {count(params):,} parameters, over the limit of {MOST_PARAMETERS:,}. "
            "Lower its --model.encoder.width or depth."
        )
    setup.experiment.optimizer.check(params)
    if setup.experiment.train.probe_examples and (layer := setup.experiment.model.probe_layer) not in params:
        raise UserError(f"--train.probe_examples fits the layer {layer}, which this model lacks. See --model.probe.")


def introduce(setup: Setup, workdir: Workdir) -> None:
    experiment, params = setup.experiment, setup.network.spec.params
    trained, _ = experiment.optimizer.partition(params)
    length = "timed steps" if experiment.train.is_untimed else f"{setup.total_steps:,} steps"
    log.info("Experiment: %s, %s of batch %d, in %s", experiment.name, length, experiment.train.batch_size, workdir)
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


def record_examples(setup: Setup, workdir: Workdir, probes: Probes | None) -> None:
    """Writes what the weights will have seen. A run that began without a record stays without one."""
    if setup.seen:
        own = Seen.of(setup.splits, setup.unlabelled.examples if setup.unlabelled else None)
        if probes:  # Their labels pick the checkpoint.
            own |= Seen(picked=ids_of(probes.splits.valid))
        write_atomically(workdir.seen, (own | setup.seen).to_bytes())


class Last(NamedTuple):
    """The step at which the loop ended, and by step, the thorough validation scores that this process measured."""

    step: int
    scores: dict[int, Scores]


def score_the_best(setup: Setup, evaluator: Evaluator, keeper: Keeper | None, last: Last) -> tuple[Row, list[Scores]]:
    """Returns the summary, and the scores on all of each held-out split. Only host 0 has a keeper."""
    devices = evaluator.devices

    def read(choice: str) -> tuple[Weights, Origin]:
        def on_lead() -> tuple[Weights, dict[str, Any]]:
            assert keeper
            weights, origin = read_checkpoint(keeper.workdir, setup.experiment, choice)
            return weights, asdict(origin)

        weights, origin = devices.arrays_from_lead(on_lead, setup.network.spec)
        return devices.replicate(weights), Origin(**origin)

    examples = len(setup.dataset.examples("valid"))
    for step in devices.from_lead(lambda: keeper.unranked_contenders(examples) if keeper else []):
        log.info("The checkpoints were not all measured alike, so step %d is scored on all of valid.", step)
        metrics = evaluator(read(str(step))[0], "valid", limited=False).metrics
        if keeper:
            keeper.note(step, metrics)

    best, origin = read("best")
    log.info("Scoring the %s.", origin)
    valid = last.scores.get(origin.step)
    if not (valid and valid.evidence and valid.metrics["valid/examples"] == examples):
        valid = evaluator(best, "valid", limited=False, thorough=True)
    summary: Row = {"best_step": origin.step, "steps": last.step, "weights": "ema" if origin.ema else "plain"}
    tuned = setup.experiment.task.tuned(valid.stats, setup.experiment.data)
    if tuned := tuned | ({} if valid.tally is None else setup.experiment.task.fitted(valid.tally)):
        summary["tuned"] = {f"task.{name}": value for name, value in tuned.items()}
    if tuned.keys() - {"temperature"} or tuned and "confidence" in valid.stats:
        evaluator = evaluator.with_task(override(setup.experiment.task, tuned))
        valid = evaluator(best, "valid", limited=False, thorough=True, again=valid)
    scores = [valid, evaluator(best, "test", limited=False, thorough=True)] if setup.splits.test else [valid]
    for split in scores:
        summary |= split.metrics
    summary["intervals"] = {name: list(ends) for split in scores for name, ends in split.intervals.items()}
    summary["no_interval"] = {name: reason for split in scores for name, reason in split.no_interval.items()}
    return summary, scores


class Diverged(Fault):
    """The loss or the state is no longer finite."""

    status = 3

    def __init__(self, what: str, step: int, examples: list[str], place: str) -> None:
        self.summary = f"The {what} is not finite at step {step}, and nothing non-finite was saved. {place}".strip()
        """It names no example, so it can go to W&B."""
        super().__init__(
            f"{self.summary} The batch held:"
            f"{bullets(examples, 32)}\nTry a lower --optimizer.learning_rate, or --optimizer.clip=1."
        )


@contextlib.contextmanager
def closing(listener: Listener, signals: Signals, devices: Devices) -> Iterator[None]:
    """Finishes any save under way and then closes the logs, however the run ends."""
    status, all_hosts_know = 1, False
    try:
        try:
            yield
        except Interrupted:
            raise Stopped(signals.received) from None
        finally:
            listener.settle()
        status = 0
    except (Stopped, Diverged) as end:
        status, all_hosts_know = end.status, True
        if isinstance(end, Diverged):
            listener.alert(end.summary)
        raise
    finally:
        listener.close(status)
        if all_hosts_know:  # A launcher may kill all processes once one has failed, so they wait for host 0.
            devices.anywhere(False)


@contextlib.contextmanager
def explained(workdir: Workdir, devices: Devices) -> Iterator[None]:
    """Tells the user what to do after a stop, a NaN, a full disk or too little memory."""
    try:
        yield
    except Stopped:
        if workdir.config.exists():
            steps = workdir.saved_steps()
            where = f"Saved step {steps[-1]}" if steps else "Stopped before the first step"
            log.info("%s. To resume:\n  %s", where, _resume_command(workdir, devices))
        raise
    except Diverged as error:
        replay = f"To replay it and find what made a NaN:\n  JAX_DEBUG_NANS=1 {_resume_command(workdir, devices)}"
        error.args = (f"{error.args[0]} {replay}",)
        if devices.lead:
            write_atomically(workdir.diverged, f"{error}\n")
        raise
    except OSError as error:
        if error.errno not in _DISK:
            raise
        raise Fault(
            f"{error}. The disk may be full or read-only. Earlier checkpoints are intact: make room, then resume."
        ) from error
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        exhausted = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
        if not (exhausted or isinstance(error, MemoryError)):
            raise
        raise Fault(
            f"Out of memory: {brief(error)}\n"
            "Lower --train.batch_size (and --train.eval_batch_size), keep it but split it "
            "with --train.accumulate=N, or rematerialise with --model.encoder.remat=true. "
            "On several devices, --train.shard_state=true shares the optimizer's state."
        ) from error


def _resume_command(workdir: Workdir, devices: Devices) -> str:
    hardware = [f"--devices={devices.limit}"] if devices.limit else []
    hosts = f"  # On all {devices.host.total} hosts, launched as before." if devices.host.total > 1 else ""
    return command(f"--workdir={workdir}", *hardware) + hosts
