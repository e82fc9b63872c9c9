"""Runs a W&B sweep file without W&B, as a grid, a random or a Bayesian search.

Each trial has its own process and workdir. Run it again to resume. It goes on past a failed trial, and exits with 1.
"""

import functools
import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from kireji import experiments, flags
from kireji.common.cache import digest
from kireji.common.config import Count, Natural, flatten, to_dict
from kireji.common.console import command, log
from kireji.common.errors import UserError
from kireji.search.bayes import Search
from kireji.search.progress import Goal, Hyperband
from kireji.search.sweep_file import Sweep, read_sweep
from kireji.search.trials import Trial, run_all
from kireji.training.workdir.history import History
from kireji.training.workdir.layout import Workdir
from kireji.training.workdir.manifest import Manifest


@dataclass(frozen=True)
class Options:
    sweep: str
    """A W&B sweep file with the `method` grid, random or bayes."""
    workdir: str
    """The folder for the trials."""
    experiment: str | None = None
    """By default the sweep file's `experiment` parameter."""
    count: Count | None = None
    """How many trials to draw; by default the file's `run_cap`. A larger count keeps the earlier trials."""
    sweep_seed: Natural = 0
    """Decides the draws of a search."""
    dry_run: bool = False
    """Check the trials and list them, numbered, without running any."""
    trial: Natural | None = None
    """Run only this trial, counted from 0, as in a job array."""
    parallel: Count = 1
    """Run this many trials at once, each on its own share of the GPUs, or of the CPU's cores."""
    devices: Count | None = None


OPTIONS, TAKES = (Options,), "keys"
MOST_TRIALS = 10_000
_CHECKED_DRAWS = 20
"""A Bayesian search checks this many random settings, so that a mistake shows before its first trial."""


def main(options: Options, keys: dict[str, str]) -> int:
    sweep = read_sweep(Path(options.sweep).expanduser())
    if both := [key for key in [*keys, options.experiment and "experiment"] if sweep.is_swept(key or "")]:
        raise UserError(f"--{both[0]} is swept by {options.sweep}, so it cannot be a flag too.")
    keys = {key: value for key, value in sweep.flags.items() if key not in (*sweep.grid, *(sweep.draws or ()))} | keys
    named = keys.pop("experiment", None)
    options = replace(options, experiment=options.experiment or named)

    def plan(number: int, settings: dict[str, str]) -> Trial:
        trial = _plan(settings | ({"experiment": options.experiment} if options.experiment else {}), keys, options)
        workdir = Workdir(trial.folder)
        is_given_up = (sweep.hyperband and workdir.stopped.exists()) or (
            sweep.is_bayesian and workdir.diverged.exists()
        )
        return replace(trial, number=number, finished=trial.finished or bool(is_given_up))

    drawn = _settings(sweep, options)
    planned = (plan(0, settings) for settings in (drawn[:_CHECKED_DRAWS] if sweep.is_bayesian else drawn))
    distinct = {trial.folder: trial for trial in planned}.values()
    trials = [replace(trial, number=number) for number, trial in enumerate(distinct)]
    goal, further = sweep.goal or trials[0].goal, iter(list[Trial]())
    if (sweep.is_bayesian or sweep.hyperband) and any((sweep.goal or trial.goal) != goal for trial in trials):
        raise UserError(f"These trials have different main metrics. Name one under `metric` in {options.sweep}.")
    if sweep.is_bayesian:
        if options.trial is not None:
            raise UserError("In a Bayesian search each trial depends on those before it. Use --parallel, not --trial.")
        search = Search(sweep, options.sweep_seed, Workdir.at(options.workdir).path, plan)
        trials, further = search.trials, _proposals(search, goal, len(drawn))
        if options.dry_run and len(trials) < len(drawn) and (proposal := search.propose(goal)):
            trials = [*trials, proposal[0]]  # Later ones depend on its result.
    should_stop = functools.partial(_has_fallen_behind, sweep.hyperband, goal, trials) if sweep.hyperband else None
    if options.trial is not None:
        if options.trial >= len(trials):
            raise UserError(f"--trial runs from 0 to {len(trials) - 1}.")
        trials = [trials[options.trial]]
    if options.dry_run:
        for trial in trials:
            print(f"{trial.number}\t{'finished' if trial.finished else 'to run'}\t{command(*trial.arguments)}")
        return 0
    succeeded = run_all(list(trials), options.parallel, further, should_stop)
    log.info("\nNext:\n  %s\n  %s", command("compare", options.workdir), command("dashboard", options.workdir))
    return int(not succeeded)


def _proposals(search: Search, goal: Goal, count: int) -> Iterator[Trial]:
    while len(search.trials) < count:
        if not (proposal := search.propose(goal)):
            return log.info("The search ends, since it finds no settings that it has not tried.")
        yield search.record(*proposal)


def _has_fallen_behind(rule: Hyperband, goal: Goal, trials: list[Trial], trial: Trial) -> bool:
    workdir, losses = Workdir(trial.folder), goal.losses(trial.folder)
    if not losses or History(workdir).rows[-1]["step"] >= Manifest.read(workdir).total_steps:
        return False  # Only its final scoring is left.
    return rule.stops(losses, [goal.losses(other.folder) for other in trials if other.folder != trial.folder])


def _settings(sweep: Sweep, options: Options) -> list[dict[str, str]]:
    """Lists each trial's settings, its `experiment` included."""
    count = options.count or (None if sweep.draws is None else sweep.run_cap)
    if sweep.draws is None and sweep.run_cap and not count:
        log.warning("%s: in a grid, only W&B acts on run_cap. Here --count limits the trials.", options.sweep)
    if sweep.draws is not None and not count:
        raise UserError("A search has no end of its own. Give --count=N, or `run_cap` in the sweep file.")
    if (count := count or math.prod(map(len, sweep.grid.values()))) > MOST_TRIALS:
        raise UserError(f"--sweep: the `parameters` make {count:,} trials, over the limit of {MOST_TRIALS:,}.")
    named = {"experiment": options.experiment} if options.experiment else {}
    trials = [settings | named for settings in itertools.islice(sweep.trials(options.sweep_seed), count)]
    if "experiment" not in trials[0]:
        raise UserError("Give --experiment=NAME, or an `experiment` parameter in the sweep file.")
    names = {settings["experiment"] for settings in trials}
    if len({Path(name).stem for name in names}) < len(names):
        raise UserError(f"Two experiment files in {options.sweep} have one name, so their trials would too.")
    return trials


def _plan(settings: dict[str, str], keys: dict[str, str], options: Options) -> Trial:
    settings = dict(settings)
    name, root = settings.pop("experiment"), Workdir.at(options.workdir).path
    group = {} if os.environ.get("WANDB_RUN_GROUP") else {"wandb.group": root.absolute().name}
    changes = group | settings | keys
    parsed = flatten(to_dict(flags.apply(experiments.get(name), changes)))
    label = ",".join([Path(name).stem, *(f"{key}={_spelled(parsed[key])}" for key in sorted(settings))])
    folder = root / (label if len(label) <= 200 else f"{label[:170]}-{digest(label)}")
    return Trial.of(0, name, changes, folder, options.devices)


def _spelled(value: Any) -> str:
    return quote("+".join(map(str, value)) if isinstance(value, list) else str(value), safe="+")
