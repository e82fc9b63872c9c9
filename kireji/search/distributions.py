"""W&B's distributions for `method: random`."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kireji.common.errors import UserError, suggest

Draw = Callable[[np.random.Generator], str]
"""Gives a value as flag text."""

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
    """`spec` holds text. Without a `distribution`, whole `min` and `max` mean whole values."""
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
