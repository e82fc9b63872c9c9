"""An experiment is a value: everything that decides a run, and nothing that does work."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal

from kireji.common.config import Amount, Count, Natural, Range, Rate, setting
from kireji.data.augment import Augment
from kireji.data.source import Source
from kireji.models.base import Model
from kireji.training.objectives.base import Objective
from kireji.training.objectives.supervised import Supervised
from kireji.training.optimizer import Optimizer
from kireji.training.planning.planner import Planner
from kireji.training.planning.segmenter import SegmentationPlanner
from kireji.training.tasks.base import Task

_UNTIL_TIMED = 1_000_000
"""The length that a run with a budget assumes for its first two steps, which so get the warm-up's lowest rates."""


@dataclass(frozen=True)
class Train:
    """How long to train, and how often to log, evaluate and save. Batch sizes are global, over all hosts.

    Example:
        >>> kireji.Train(steps=1000, batch_size=16, eval_every=200)
    """

    epochs: Amount = 10
    steps: Annotated[int, Range(0)] | None = None
    """Wins over epochs. With 0, the probe is the whole run."""
    batch_size: Count = 32
    eval_batch_size: Count | None = setting(None, role="cosmetic")
    """By default the batch size."""
    accumulate: Count = 1
    """Split each batch into this many micro-batches, to save memory."""
    balanced: bool = False
    """Draw every class equally often."""
    ema: Rate = 0.0
    """The decay of an average of weights and norm statistics. If set, every score and export uses it."""
    precision: Literal["auto", "float32", "tf32", "bfloat16"] = setting("auto", role="scores")
    """`auto` takes bfloat16 on hardware that has it. `tf32` is float32 with faster matmuls on an accelerator."""
    log_every: Count = setting(20, role="cosmetic")
    eval_every: Count | None = setting(None, role="cosmetic")
    """In steps; by default five times a run. The last step is always evaluated."""
    eval_batches: Count | None = setting(None, role="cosmetic")
    """Limits the evaluations during training. Without it only eval_train is, to 16. Final scores cover all."""
    eval_train: bool = setting(False, role="cosmetic")
    """Also score training examples at each evaluation."""
    best_metric: str | None = None
    """The validation metric that picks the best checkpoint; by default the task's first."""
    checkpoint_every: Count | None = setting(None, role="cosmetic")
    """In steps. Each evaluation saves a checkpoint too."""
    checkpoint_minutes: Amount = setting(10.0, role="cosmetic")
    """Save when this long has passed since the last checkpoint; 0 for never."""
    keep_latest: Annotated[int, Range(2)] = setting(2, role="cosmetic")
    keep_best: Count = setting(1, role="cosmetic")
    profile: tuple[Count, Count] | None = setting(None, role="cosmetic")
    """The first and last step of a JAX profiler trace, written to the workdir's profile/."""
    minutes: Annotated[float, Range(0.001, 1e6)] | None = None
    """A budget of wall time for the whole command. It becomes `steps`, and so wins over epochs."""
    patience: Count | None = None
    """End the run after this many evaluations without a better score."""
    mirror: bool = False
    """Average every prediction over flips of the axes in `augment.flip`."""
    shard_state: bool = setting(False, role="cosmetic")
    """Give each device a share of the optimizer's state and the EMA, in place of a copy. The run stays the same."""
    probe_examples: Natural = field(default=0, kw_only=True)
    """First fit the model's linear layer to the frozen features of this many examples, and score that as step 0."""
    watch: bool = setting(False, role="cosmetic", kw_only=True)
    """Log each block's norms and batch-norm statistics, and name the layer in which a divergence begins."""
    eval_probe: str | None = setting(None, role="scores", kw_only=True)
    """Also probe the frozen features at each evaluation: on this folder of classes, or on the data's `own` labels."""

    @property
    def is_untimed(self) -> bool:
        """Whether `minutes` has yet to become `steps`."""
        return bool(self.minutes) and self.steps is None

    def total_steps(self, examples: int) -> int:
        if self.steps is not None:
            return self.steps
        return _UNTIL_TIMED if self.minutes else max(math.ceil(self.epochs * examples / self.batch_size), 1)


@dataclass(frozen=True)
class Wandb:
    """Weights & Biases."""

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` is online with an API key and offline without."""
    project: str = "kireji"
    entity: str | None = None
    name: str | None = None
    """By default the experiment's name, and the keys that were changed or else the workdir's name."""
    group: str | None = None
    """By default the experiment's name."""
    tags: tuple[str, ...] = ()
    job_type: str = "train"
    pictures: bool = False
    """Also upload pictures, file names and paths of your own data. Public and generated data always are."""
    artifact: bool = False
    """Upload the best weights, as a new version of an artifact that has the experiment's name."""


@dataclass(frozen=True)
class Plan:
    """Says whether, and by which planner, settings are chosen from the data and the device.

    Example:
        >>> kireji.Plan(auto=True, fixed=("data.size",))
    """

    auto: bool = False
    """Let the planner choose keys that are at their default and not in `fixed`."""
    fixed: tuple[str, ...] = setting((), role="local")
    """The keys to leave alone. Each flag joins them."""
    chosen: tuple[str, ...] = setting((), role="cosmetic")
    """The keys that were chosen. It is filled in."""
    planner: Planner = SegmentationPlanner()


@dataclass(frozen=True)
class Experiment:
    """Everything that decides a run: its data, model, task, augmentation, optimizer and length.

    Example:
        >>> kireji.Experiment(kireji.FakeLabels(), kireji.ViT(), kireji.Classification(), train=kireji.Train(steps=100))
    """

    data: Source = setting(role="scores")
    model: Model = setting(role="scores")
    task: Task = setting(role="scores")
    augment: Augment = Augment()
    optimizer: Optimizer = Optimizer()
    train: Train = Train()
    wandb: Wandb = setting(Wandb(), role="local")
    seed: Natural = 0
    """Decides first weights, the order of examples and augmentation, but never the splits."""
    name: str = setting("custom", role="local")
    """Names the default workdir and the W&B group."""
    code: str | None = setting(None, role="local")
    """A Python file that defines the experiment's own parts. It is copied into the workdir."""
    objective: Objective = Supervised()
    plan: Plan = Plan()
    recipe: str | None = setting(None, role="local")
    """The registered experiment that this one was made from. `get` fills it in."""

    @property
    def scored_whole(self) -> bool:
        """Whether evaluation predicts one example at a time, on the grid of its own targets."""
        return self.data.scored_whole or self.task.scored_whole

    @property
    def is_unplanned(self) -> bool:
        return self.plan.auto and not self.plan.chosen

    @property
    def mirrored_axes(self) -> tuple[int, ...]:
        return self.augment.flip if self.train.mirror else ()

    @property
    def scores(self) -> tuple[str, ...]:
        """The metrics that can pick the best checkpoint. For a task without a target, a probe comes first."""
        probes = ("linear_probe", "nearest_neighbours") if self.train.eval_probe else ()
        return (*probes, *self.task.scores) if self.task.target == "any" else (*self.task.scores, *probes)

    @property
    def best_metric(self) -> str:
        return "valid/" + (self.train.best_metric or self.scores[0]).removeprefix("valid/")

    def ranking(self, value: float | None) -> float:
        """A sort key for values of the best metric: the best first, a missing one last."""
        if value is None:
            return math.inf
        return value if self.goal == "minimize" else -value

    @property
    def goal(self) -> Literal["minimize", "maximize"]:
        return "minimize" if self.best_metric.removeprefix("valid/") in self.task.lower_is_better else "maximize"


REGISTRY: dict[str, Callable[[], Experiment]] = {}
"""The recipes by name. `kireji.experiments` fills it."""
