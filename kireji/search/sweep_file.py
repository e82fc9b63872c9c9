"""Reads a W&B sweep file, and draws from its distributions. What cannot be honoured is refused or warned of."""

import difflib
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kireji.common.config import Count, from_dict
from kireji.common.console import log
from kireji.common.errors import UserError, brief, suggest
from kireji.flags import split

Draw = Callable[[np.random.Generator], str]
"""Draws a value, as flag text."""

_WITHOUT_EFFECT = ("program", "project", "entity", "name", "description", "metric")
_NEEDS_WANDB = ("early_terminate", "controller", "job", "scheduler", "launch_args")
_KEYS = ("method", "parameters", "command", "run_cap", *_WITHOUT_EFFECT, *_NEEDS_WANDB)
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

    def is_swept(self, key: str) -> bool:
        return key in (self.draws or ()) or len(self.grid.get(key, ())) > 1

    def trials(self, seed: int) -> Iterator[dict[str, str]]:
        """Yields each trial's values, for ever in a random search. A draw depends only on seed, trial and key."""
        points = (dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values()))
        if self.draws is None:
            yield from points
            return
        constants = next(points)
        for number in itertools.count():
            streams = {key: np.random.default_rng([seed, number, *key.encode()]) for key in self.draws}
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
    if (method := sweep.get("method", "grid")) not in ("grid", "random"):
        raise UserError(
            f"{path} has `method: {method}`. Only `grid` and `random` run here; use `wandb agent` for others."
        )
    if ignored := [key for key in sweep if key in _NEEDS_WANDB]:
        log.warning("%s: only W&B acts on %s. Here every trial runs to its end.", path, " and ".join(ignored))
    command = sweep.get("command", [])
    words = command if isinstance(command, list) else str(command).split()
    _, flags = split([word for word in map(str, words) if not word.startswith("${")])
    flags = {key: value for key, value in flags.items() if "." in key or key in ("experiment", "seed", "name")}
    run_cap = from_dict(Count, sweep["run_cap"], "sweep: its run_cap") if "run_cap" in sweep else None
    parameters = sweep["parameters"]
    drawn = [key for key, spec in parameters.items() if isinstance(spec, dict) and "value" not in spec]
    draws = {key: _draw(path, key, parameters[key]) for key in drawn} if method == "random" else None
    grid = {key: _values(path, key, spec) for key, spec in parameters.items() if key not in (draws or ())}
    return Sweep(grid, draws, run_cap, flags)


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


_CONTINUOUS: dict[str, Callable[..., float]] = {
    "uniform": lambda rng, low, high: rng.uniform(low, high),
    "log_uniform": lambda rng, low, high: math.exp(rng.uniform(low, high)),
    "log_uniform_values": lambda rng, low, high: math.exp(rng.uniform(math.log(low), math.log(high))),
    "inv_log_uniform": lambda rng, low, high: math.exp(-rng.uniform(low, high)),
    "inv_log_uniform_values": lambda rng, low, high: math.exp(rng.uniform(math.log(low), math.log(high))),
    "normal": lambda rng, mu, sigma: rng.normal(mu, sigma),
    "log_normal": lambda rng, mu, sigma: rng.lognormal(mu, sigma),
    "beta": lambda rng, a, b: rng.beta(a, b),
}
_NAMES = ("int_uniform", *_CONTINUOUS, *(f"q_{name}" for name in _CONTINUOUS if not name.startswith("inv")))


def categorical(values: Sequence[str], probabilities: Any) -> Draw:
    if probabilities is None:
        return lambda rng: values[int(rng.integers(len(values)))]
    chances = [_number("probabilities", text) for text in probabilities] if isinstance(probabilities, list) else []
    if len(chances) != len(values) or min(chances) < 0 or not math.isclose(sum(chances), 1, abs_tol=1e-3):
        raise UserError("its `probabilities` must sum to 1, with one for each value.")
    return lambda rng: values[rng.choice(len(values), p=np.divide(chances, sum(chances)))]


def numeric(spec: Mapping[str, Any]) -> Draw:
    """Builds a numeric distribution. Without a `distribution`, whole `min` and `max` mean whole values."""
    are_whole = all(re.fullmatch(r"[+-]?\d+", str(spec.get(end))) for end in ("min", "max"))
    name = spec.get("distribution", "int_uniform" if are_whole else "uniform")
    if name not in _NAMES:
        raise UserError(f"there is no distribution {name!r} without `values`. {suggest(str(name), _NAMES)}")
    first, second, step = _arguments(name, spec)

    def draw(rng: np.random.Generator) -> str:
        if name == "int_uniform":
            return str(rng.integers(math.ceil(first), math.floor(second), endpoint=True))
        value = _CONTINUOUS[name.removeprefix("q_")](rng, first, second)
        return f"{round(value / step) * step:.12g}" if step else f"{value:.6g}"

    try:
        draw(np.random.default_rng(0))
    except (ValueError, OverflowError):
        raise UserError(f"{name} cannot be drawn with {first:g} and {second:g}.") from None
    return draw


def _arguments(name: str, spec: Mapping[str, Any]) -> tuple[float, float, float | None]:
    """The distribution's two numbers, and the step that it rounds to."""
    defaults: dict[str, float | None] = {"min": None, "max": None}
    if name.endswith(("normal", "beta")):
        defaults = {"mu": 0, "sigma": 1} if name.endswith("normal") else {"a": 1, "b": 1}
    if name.startswith("q_"):
        defaults["q"] = 1
    if unused := sorted(spec.keys() - {"distribution", *defaults}):
        raise UserError(f"{name} takes {', '.join(defaults)}, but not `{unused[0]}`.")
    first, second, *step = (_number(key, spec.get(key, default)) for key, default in defaults.items())
    if "min" in defaults and first > second:
        raise UserError("its `min` is above its `max`.")
    if name.endswith("log_uniform") and 0 < first < second < 1:
        raise UserError(f"{name} takes the logarithms of the bounds. For values between these, use {name}_values.")
    return first, second, step[0] if step else None


def _number(key: str, text: Any) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except (TypeError, ValueError):
        pass
    raise UserError(f"it needs a number for `{key}`.")
