"""From a request to a complete experiment, through one entry point: `set_up`."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from kireji.common.config import override
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data.dataset import Dataset
from kireji.data.formats.volumes.spool import decoding_once
from kireji.data.sampler import Host
from kireji.data.seen import Seen, identify
from kireji.data.source import Source, Splits, splits_of
from kireji.data.splitting import keeping
from kireji.data.unlabelled import pool
from kireji.data.unlabelled.pool import with_few_labels
from kireji.models.pretrained.transfer import Pretrained
from kireji.training.checks import LIMITS, checked, devices_for
from kireji.training.experiment import Experiment
from kireji.training.hardware.devices import Devices
from kireji.training.inference import loading
from kireji.training.inference.trained import Trained
from kireji.training.network import Network, Weights
from kireji.training.planning import fingerprint
from kireji.training.planning.planner import ComputeBudget, Draft, measure_budget
from kireji.training.workdir.layout import Workdir


@dataclass(frozen=True)
class Setup:
    """An experiment with everything written out that its weights, its data and the hardware decide."""

    experiment: Experiment
    splits: Splits
    pretrained: Pretrained | None
    devices: Devices | None
    seen: Seen | None = None
    """What the first weights and the teachers have seen. It is None for a stored run that has no record."""
    left_out: Mapping[str, int] = field(default_factory=dict)
    """How many examples each split has lost because the weights have seen them."""

    @functools.cached_property
    def network(self) -> Network:
        return Network(self.experiment)

    @functools.cached_property
    def dataset(self) -> Dataset:
        train = self.experiment.train
        host, devices = (self.devices.host, self.devices.count) if self.devices else (Host(), 1)
        eval_batch_size = train.eval_batch_size or math.ceil(train.batch_size / train.accumulate)
        if self.experiment.scored_whole:  # They are large and differ in shape, so a host takes one at a time.
            eval_batch_size, devices = host.total, 1
        sizes = train.batch_size, eval_batch_size
        return Dataset(self.splits, *sizes, self.experiment.seed, host, train.balanced, eval_multiple=devices)

    @functools.cached_property
    def unlabelled(self) -> pool.Pool | None:
        """The unlabelled examples, if the objective learns from any."""
        objective = self.experiment.objective
        if objective.unlabelled_data == "unused":
            return None
        found = pool.gather(self.experiment.data, self.splits, objective.unlabelled_data)
        if not found and objective.unlabelled_data == "needed":
            raise UserError(
                f"The {objective.kind} objective needs unlabelled examples. "
                "Give --data.unlabelled=FOLDER, or withhold some labels with --data.labelled=N."
            )
        return found

    @functools.cached_property
    def training_data(self) -> Dataset:
        return replace(self.dataset, unlabelled=self.unlabelled.examples) if self.unlabelled else self.dataset

    @functools.cached_property
    def teachers(self) -> dict[str, Trained]:
        experiment, objective = self.experiment, self.experiment.objective
        teachers = {name: loading.load_teacher(name, place, experiment) for name, place in objective.teachers().items()}
        for teacher in teachers.values():
            objective.check_teacher(teacher, experiment.data)
        return teachers

    @property
    def epoch_size(self) -> int:
        """The training examples, or the unlabelled ones if those are used and are more."""
        return max(self.dataset.train_plan().size, len(self.training_data.unlabelled or ()))

    @property
    def total_steps(self) -> int:
        steps = self.experiment.train.total_steps(self.epoch_size)
        if steps > LIMITS["train.steps"]:
            raise UserError(f"--train.epochs makes {steps:,} steps, over the limit of {LIMITS['train.steps']:,}.")
        return steps

    def check_held_out(self, splits: Sequence[str] = ("valid", "test")) -> None:
        """Says what these splits have lost because the weights have seen it, and refuses if that is most of one."""
        for name, lost in ((name, self.left_out[name]) for name in splits if name in self.left_out):
            total = lost + len(getattr(self.splits, name))
            what = f"{lost:,} of the {total:,} {name} examples have shaped these weights or their teachers"
            if 2 * lost > total:
                raise UserError(
                    f"{what}, so a score on them would be too good. Use the splits that they were trained with, or "
                    "new examples. To score them all the same, add --data.score_seen=true."
                )
            log.info(
                "Left out:   %s, so they are not scored. A copy of a training example counts too. "
                "--data.score_seen=true scores them",
                what,
            )

    def for_training(self) -> "Setup":
        """Keeps as many of its devices as the batch allows, and says how to use the rest."""
        assert self.devices
        train, offered, used = self.experiment.train, self.devices, devices_for(self.experiment, self.devices)
        if used.count < offered.count:
            parts = offered.count * train.accumulate
            log.warning(
                "Using %d of the %d devices, since the batch of %d does not divide over more. "
                "--train.batch_size=%d would use all, as another run, which may want a higher learning rate.",
                *(used.count, offered.count, train.batch_size, math.ceil(train.batch_size / parts) * parts),
            )
        return replace(self, devices=used)

    def with_keys(self, keys: Mapping[str, object], network: bool = True) -> "Setup":
        """Changes keys that no example or teacher depends on. Without `network`, it and the batches are rebuilt."""
        changed = replace(self, experiment=override(self.experiment, keys))
        vars(changed).update(teachers=self.teachers, unlabelled=self.unlabelled)
        vars(changed).update({"network": self.network, "dataset": self.dataset} if network else {})
        return changed

    def sizes(self) -> str:
        return self.splits.sizes() + (f", unlabelled {len(self.unlabelled.examples):,}" if self.unlabelled else "")

    def first_weights(self) -> Weights:
        return self.network.initial(self.pretrained or loading.find_pretrained(self.experiment.model.pretrained))


@decoding_once()
def set_up(
    experiment: Experiment,
    devices: Devices | None = None,
    *,
    stored: bool = False,
    read: bool = True,
    seen: Seen | None = None,
) -> Setup:
    """Checks the experiment, then lets the plan, the pretrained weights, the data and the devices fill it in.

    A `stored` one has what the weights decide already, and `seen` is their record if they have one. Without `read`, no
    data is touched and the splits are empty.
    """
    experiment = checked(experiment)
    if experiment.is_unplanned:
        experiment = checked(planned(experiment, devices or Devices()))
    requested = experiment
    pretrained = None if stored else loading.find_pretrained(experiment.model.pretrained)
    if not stored:
        model = experiment.model.resolve(experiment.data.size, pretrained and pretrained.encoder)
        experiment = replace(experiment, model=model)
    data = _with_input_range(experiment.data, requested.data, pretrained)
    with keeping(seen.split if seen else None):
        splits = splits_of(data) if read else Splits(None, classes=data.default_classes() if data.has_classes else ())
    identify(splits)
    splits = with_few_labels(splits, data.labelled, at_most=stored)  # It may be scored on another folder.
    seen = seen if stored else inherited(experiment)
    splits, left_out = seen.held_out(splits) if seen and not data.score_seen else (splits, {})
    data = replace(data, classes=splits.classes or data.classes, **(splits.inferred or {}))  # type: ignore[arg-type]
    if data.channels != requested.data.channels:
        data = _with_input_range(data, requested.data, pretrained)
    if pretrained:
        data = data.named_by(pretrained.class_names)
    _check_resolved(data)
    facts = replace(splits, classes=data.classes, regions=() if stored else splits.regions)
    task = experiment.task.resolve(facts) if read else experiment.task
    train = replace(experiment.train, ema=experiment.train.ema or experiment.objective.ema_decay)
    experiment = replace(experiment, data=data, task=task, train=train)
    experiment = loading.with_precision(experiment) if devices else experiment
    return Setup(experiment, splits, pretrained, devices, seen, left_out)


def inherited(experiment: Experiment) -> Seen:
    """Joins the records of an experiment's pretrained weights and teachers."""
    places = [place for place in (experiment.model.pretrained, *experiment.objective.teachers().values()) if place]
    return seen_by([Workdir.of_weights(place) for place in places if place != "none"])


def seen_by(workdirs: Sequence[Workdir]) -> Seen:
    """Joins the records of runs, exports and ensembles, and names those that have none. The first gives the split."""
    records = {workdir: Seen.read(workdir.seen) for workdir in loading.each_model(workdirs)}
    if lacking := [str(workdir) for workdir, record in records.items() if not record]:
        log.info(
            "No record:  it is not known what %s trained on, so scores may count such examples", ", ".join(lacking)
        )
    first, *others = [record for record in records.values() if record] or [Seen()]
    return functools.reduce(Seen.__or__, others, first)


def planned(requested: Experiment, devices: Devices, budget: ComputeBudget | None = None) -> Experiment:
    """Lets the experiment's planner choose its open keys, and prints them with their reasons.

    Without a `budget`, it measures that of the `devices`.
    """
    planner = requested.plan.planner
    planner.check(Draft(requested))
    named = loading.find_pretrained(requested.model.pretrained)
    draft = Draft(requested, named.encoder, named.model) if named else Draft(requested)
    source, splits = fingerprint.first_look(requested.data)
    data = fingerprint.take(source, splits, requested.task.background_of(source))
    if not budget:
        devices = devices_for(requested, devices) if draft.is_given("train.batch_size") else devices
        precision = loading.with_precision(replace(requested, data=source)).train.precision
        budget = measure_budget(requested.train.minutes, devices, precision)
    planner(draft, data, budget)
    log.info("%s", "\n".join([*fingerprint.described(data, source.classes), *draft.lines, ""]))
    return override(draft.experiment, {"plan.chosen": draft.chosen or ["plan.auto"]})  # Empty would mean unplanned.


def _with_input_range(data: Source, requested: Source, pretrained: Pretrained | None) -> Source:
    """Sets the mean and std that were asked for, or else those that the weights expect."""

    def for_our_channels(theirs: tuple[float, ...]) -> tuple[float, ...]:
        return theirs if len(theirs) in (0, data.channels) else (sum(theirs) / len(theirs),)

    mean, std = (pretrained.mean, pretrained.std) if pretrained else ((), ())
    mean, std = requested.mean or for_our_channels(mean), requested.std or for_our_channels(std)
    return replace(data, mean=mean or (0.5,), std=std or (0.5,))


def _check_resolved(data: Source) -> None:
    if data.has_classes and len(data.classes) < 2:
        raise UserError(f"Training needs at least two classes, but this data has {list(data.classes)}.")
    for name, values in {"mean": data.mean, "std": data.std}.items():
        if len(values) not in (1, data.channels):
            raise UserError(f"--data.{name} takes one value, or one for each of the {data.channels} channels.")
