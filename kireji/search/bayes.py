"""Proposes trials by Optuna's TPE. All that it knows is in the sweep's folder, so it resumes."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kireji.common.errors import UserError
from kireji.common.files import write_atomically
from kireji.search.distributions import Categorical
from kireji.search.progress import Goal
from kireji.search.sweep_file import Sweep
from kireji.search.trials import Trial
from kireji.training.workdir.layout import Workdir

RECORD = "search.json"
_RANDOM_AT_FIRST, _TRIES = 5, 30
Point = dict[str, Any]
"""For each parameter, a value of its list or a quantile of its distribution."""


class Search:
    def __init__(self, sweep: Sweep, seed: int, root: Path, plan: Callable[[int, dict[str, str]], Trial]) -> None:
        """`plan` makes the trial for a number and settings. The trials so far are made again at once."""
        self._draws, self._seed, self._path, self._plan = sweep.draws or {}, seed, root / RECORD, plan
        self._constants = {key: values[0] for key, values in sweep.grid.items()}
        self._space = {"seed": seed, "parameters": {key: repr(draw) for key, draw in self._draws.items()}}
        try:
            stored: Any = json.loads(self._path.read_bytes()) if self._path.exists() else self._space | {"points": []}
            self._points: list[Point] = stored.pop("points")
        except (ValueError, KeyError) as error:
            raise UserError(f"{self._path} is damaged ({error!r}). Restore it, or use a new --workdir.") from error
        if stored != self._space:
            raise UserError(f"The search in {root} has other parameters or another seed. Use a new --workdir.")
        self.trials = [self._trial(number, point) for number, point in enumerate(self._points)]

    def _trial(self, number: int, point: Point) -> Trial:
        return self._plan(number, self._constants | {key: draw.at(point[key]) for key, draw in self._draws.items()})

    def propose(self, goal: Goal) -> tuple[Trial, Point] | None:
        """Returns a trial that is not among the earlier ones, or None if none can be found."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        space = {
            key: optuna.distributions.CategoricalDistribution(draw.values)
            if isinstance(draw, Categorical)
            else optuna.distributions.FloatDistribution(*draw.quantiles)
            for key, draw in self._draws.items()
        }
        earlier = []
        for point, trial in zip(self._points, self.trials, strict=True):
            workdir = Workdir(trial.folder)
            loss = math.inf if workdir.diverged.exists() else min(goal.losses(trial.folder), default=math.inf)
            has_ended = any(mark.exists() for mark in (workdir.summary, workdir.stopped, workdir.diverged))
            state = {"value": loss} if has_ended else {"state": optuna.trial.TrialState.RUNNING}
            earlier.append(optuna.trial.create_trial(params=point, distributions=space, **state))
        for attempt in range(_TRIES):
            seed = int(np.random.default_rng([self._seed, len(earlier), attempt]).integers(2**31))
            # In a small space the model keeps to its favourite, so after a repeat the draws are random.
            at_first = _RANDOM_AT_FIRST if attempt < 3 else len(earlier) + 1
            sampler = optuna.samplers.TPESampler(n_startup_trials=at_first, seed=seed, constant_liar=True)
            study = optuna.create_study(sampler=sampler)
            study.add_trials(earlier)
            trial = self._trial(len(earlier), point := study.ask(space).params)
            if trial.folder not in {known.folder for known in self.trials}:
                return trial, point
        return None

    def record(self, trial: Trial, point: Point) -> Trial:
        self._points.append(point)
        self.trials.append(trial)
        write_atomically(self._path, json.dumps(self._space | {"points": self._points}, indent=1) + "\n")
        return trial
