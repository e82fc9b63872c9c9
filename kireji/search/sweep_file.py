"""Reads a W&B sweep file. What cannot be honoured is refused or warned of."""

import difflib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kireji.common.config import Count, from_dict
from kireji.common.console import log
from kireji.common.errors import UserError, brief
from kireji.flags import split
from kireji.search.distributions import Draw, categorical, number, numeric
from kireji.search.progress import Goal, Hyperband

_WITHOUT_EFFECT = ("program", "project", "entity", "name", "description")
_NEEDS_WANDB = ("controller", "job", "scheduler", "launch_args")
_KEYS = ("method", "parameters", "command", "run_cap", "metric", "early_terminate", *_WITHOUT_EFFECT, *_NEEDS_WANDB)
_ONE_NUMBER = re.compile(r"-?\d+,(\d+([eE][+-]?\d+)?|\d{3}\.\d+)")
_NULL = ("~", "Null", "NULL")


@dataclass(frozen=True)
class Sweep:
    """A parsed sweep file. Values are flag text, since YAML's own types read 1e-3 as a string."""

    grid: dict[str, list[str]]
    """The values of each parameter. In a random search, those of the parameters that have only one."""
    draws: dict[str, Draw] | None = None
    """The other parameters of a random search."""
    run_cap: int | None = None
    flags: dict[str, str] = field(default_factory=dict)
    """The experiment and its keys, where the file's `command` sets them for every trial."""
    is_bayesian: bool = False
    goal: Goal | None = None
    """By default the metric that picks the experiment's best checkpoint."""
    hyperband: Hyperband | None = None

    def is_swept(self, key: str) -> bool:
        return key in (self.draws or ()) or len(self.grid.get(key, ())) > 1

    def trials(self, seed: int) -> Iterator[dict[str, str]]:
        """Yields each trial's values, for ever in a random search. A draw depends only on seed, trial and key."""
        points = (dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values()))
        if self.draws is None:
            yield from points
            return
        constants = next(points)
        for trial in itertools.count():
            streams = {key: np.random.default_rng([seed, trial, *key.encode()]) for key in self.draws}
            yield constants | {key: draw(streams[key]) for key, draw in self.draws.items()}


def read_sweep(path: Path) -> Sweep:
    sweep = _load(path)
    if not isinstance(sweep, dict):
        sweep = {}
    for key in sweep:
        if key not in _KEYS:
            _check_unknown(path, key, sweep[key])
    if not isinstance(sweep.get("parameters"), dict):
        raise UserError(f"{path} has no `parameters`. sweeps/norms.yaml is an example.")
    if (method := sweep.get("method", "grid")) not in ("grid", "random", "bayes"):
        raise UserError(f"{path} has `method: {method}`. The methods are `grid`, `random` and `bayes`.")
    if ignored := [key for key in sweep if key in _NEEDS_WANDB]:
        log.warning("%s: only W&B acts on %s.", path, " and ".join(ignored))
    command = sweep.get("command", [])
    words = command if isinstance(command, list) else str(command).split()
    _, flags = split([word for word in map(str, words) if not word.startswith("${")])
    flags = {key: value for key, value in flags.items() if "." in key or key in ("experiment", "seed", "name")}
    run_cap = from_dict(Count, sweep["run_cap"], "sweep: its run_cap") if "run_cap" in sweep else None
    parameters = sweep["parameters"]
    drawn = [key for key, spec in parameters.items() if isinstance(spec, dict) and "value" not in spec]
    draws = {key: _draw(path, key, parameters[key]) for key in drawn} if method != "grid" else None
    grid = {key: _values(path, key, spec) for key, spec in parameters.items() if key not in (draws or ())}
    hyperband = _hyperband(path, sweep["early_terminate"]) if "early_terminate" in sweep else None
    goal = _goal(path, sweep["metric"]) if "metric" in sweep and (hyperband or method == "bayes") else None
    return Sweep(grid, draws, run_cap, flags, method == "bayes", goal, hyperband)


def _goal(path: Path, spec: Any) -> Goal:
    is_whole = isinstance(spec, dict) and isinstance(spec.get("name"), str)
    if not (is_whole and spec.get("goal") in ("minimize", "maximize")):  # W&B would silently minimise an accuracy.
        raise UserError(f"{path}: `metric` needs a `name`, such as valid/dice, and a `goal`, minimize or maximize.")
    if not spec["name"].startswith(("valid/", "train/", "eval_train/")):
        raise UserError(f"{path}: search by a metric that starts with valid/, not {spec['name']}. Test is for the end.")
    return Goal(spec["name"], spec["goal"] == "maximize")


def _hyperband(path: Path, spec: Any) -> Hyperband:
    given = dict(spec) if isinstance(spec, dict) else {}
    given.pop("strict", None)  # It is always strict here.
    if given.pop("type", None) != "hyperband" or given.keys() - {"eta"} not in ({"min_iter"}, {"max_iter", "s"}):
        raise UserError(f"{path}: `early_terminate` needs `type: hyperband`, and `min_iter`, or `max_iter` with `s`.")
    try:
        values = {"eta": 3.0} | {key: number(key, text) for key, text in given.items()}
    except UserError as error:
        raise UserError(f"{path}, in `early_terminate`: {error}") from None
    if (eta := values["eta"]) <= 1 or min(values.values()) < 1:
        raise UserError(f"{path}: in `early_terminate`, `eta` must be above 1, and the other numbers at least 1.")
    if "min_iter" in values:
        return Hyperband(values["min_iter"], eta)
    return Hyperband(values["max_iter"] / eta ** values["s"], eta, values["max_iter"] / eta)


def _draw(path: Path, key: str, spec: dict[str, Any]) -> Draw:
    values = _values(path, key, spec) if "values" in spec else None
    try:
        return categorical(values, spec.get("probabilities")) if values else numeric(spec)
    except UserError as error:
        raise UserError(f"{path}, in the parameter {key}: {error}") from None


def _check_unknown(path: Path, key: str, value: Any) -> None:
    if close := difflib.get_close_matches(unicodedata.normalize("NFKC", key).lower(), _KEYS, 1, 0.8):
        raise UserError(f"{path}: a sweep has no key {key!r}. Did you mean {close[0]}?")
    if key in ("value", "values") or (isinstance(value, dict) and value.keys() & {"value", "values"}):
        raise UserError(f"{path}: {key} is outside `parameters`. Indent it.")
    log.warning("%s: a sweep has no key %r, so it has no effect.", path, key)


def _load(path: Path) -> Any:
    import yaml

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            keys: list[object] = []
            for key, _ in node.value:
                if key.value in keys:
                    raise UserError(f"{path}, line {key.start_mark.line + 1}: {key.value} comes twice. Remove one.")
                keys.append(key.value)
            return super().construct_mapping(node, deep)

        def construct_sequence(self, node: Any, deep: bool = False) -> Any:
            _refuse_commas_in_numbers(path, node)
            return super().construct_sequence(node, deep)

    try:
        return yaml.load(path.read_bytes(), Loader)
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"--sweep: {path} cannot be read: {' '.join(str(error).split()) or brief(error)}") from error


def _refuse_commas_in_numbers(path: Path, node: Any) -> None:
    """Refuses `[0,5, 0,9]` and `[500, 1,000]`, which YAML reads as four and three values."""
    pairs = list(itertools.pairwise(item for item in node.value if item.id == "scalar"))
    tight = [(left, right) for left, right in pairs if right.start_mark.index == left.end_mark.index + 1]
    for left, right in tight:
        text = f"{left.value},{right.value}"
        stands_out = len(tight) < len(pairs) or re.match(r"0\d", right.value)
        if stands_out and _ONE_NUMBER.fullmatch(text):
            raise UserError(
                f"{path}, line {left.start_mark.line + 1}: {text} may be one number or two. "
                "Write a number as 0.5 or 1000, and put a space after each comma between values."
            )


def _values(path: Path, key: str, spec: Any) -> list[str]:
    given = [name for name in ("value", "values") if isinstance(spec, dict) and name in spec]
    values = None
    if len(given) == 1:
        values = [spec["value"]] if "value" in spec else spec["values"]
    if not (isinstance(values, list) and values):
        raise UserError(f"{path}: the parameter {key} needs `value: X` or `values: [X, Y]`, and only one of them.")
    if others := sorted(spec.keys() - {*given, "distribution", "probabilities"}):
        raise UserError(
            f"{path}: the parameter {key} has `{others[0]}`, which does not go with its values. Check its indent."
        )
    texts = [value if isinstance(value, str) else json.dumps(value) for value in values]
    return ["null" if text in _NULL else text for text in texts]
