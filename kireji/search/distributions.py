"""The distributions of a sweep's parameters. Each gives a value, as flag text, at random or at a quantile."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from kireji.common.errors import UserError, suggest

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


@dataclass(frozen=True)
class Categorical:
    values: tuple[str, ...]
    chances: tuple[float, ...] = ()

    def __call__(self, rng: np.random.Generator) -> str:
        count, chances = len(self.values), self.chances
        return self.values[rng.choice(count, p=np.divide(chances, sum(chances))) if chances else rng.integers(count)]

    def at(self, value: str) -> str:
        return value


@dataclass(frozen=True)
class Numeric:
    name: str
    first: float
    second: float
    step: float | None

    quantiles = (0.001, 0.999)
    """The range that a search covers, since a normal distribution has no ends."""

    def __call__(self, rng: Any) -> str:
        if self.name == "int_uniform":
            return str(rng.integers(math.ceil(self.first), math.floor(self.second), endpoint=True))
        value = _CONTINUOUS[self.name.removeprefix("q_")](rng, self.first, self.second)
        return f"{round(value / self.step) * self.step:.12g}" if self.step else f"{value:.6g}"

    def at(self, quantile: float) -> str:
        return self(_Quantile(quantile))


@dataclass(frozen=True)
class _Quantile:
    """Stands for a random generator, and always draws at one quantile."""

    share: float

    def uniform(self, low: float, high: float) -> float:
        return low + self.share * (high - low)

    def integers(self, low: int, high: int, endpoint: bool) -> int:
        return math.floor(self.uniform(low, high + endpoint))

    def normal(self, mu: float, sigma: float) -> float:
        return mu + sigma * scipy.special.ndtri(self.share)

    def lognormal(self, mu: float, sigma: float) -> float:
        return math.exp(self.normal(mu, sigma))

    def beta(self, a: float, b: float) -> float:
        return scipy.special.betaincinv(a, b, self.share)


Draw = Categorical | Numeric


def categorical(values: Sequence[str], probabilities: Any) -> Draw:
    if probabilities is None:
        return Categorical(tuple(values))
    chances = [number("probabilities", text) for text in probabilities] if isinstance(probabilities, list) else []
    if len(chances) != len(values) or min(chances) < 0 or not math.isclose(sum(chances), 1, abs_tol=1e-3):
        raise UserError("its `probabilities` must sum to 1, with one for each value.")
    return Categorical(tuple(values), tuple(chances))


def numeric(spec: Mapping[str, Any]) -> Draw:
    """Builds a numeric distribution. Without a `distribution`, whole `min` and `max` mean whole values."""
    are_whole = all(re.fullmatch(r"[+-]?\d+", str(spec.get(end))) for end in ("min", "max"))
    name = spec.get("distribution", "int_uniform" if are_whole else "uniform")
    if name not in _NAMES:
        raise UserError(f"there is no distribution {name!r} without `values`. {suggest(str(name), _NAMES)}")
    draw = Numeric(name, *_arguments(name, spec))
    try:
        draw(np.random.default_rng(0))
    except (ValueError, OverflowError):
        raise UserError(f"{name} cannot be drawn with {draw.first:g} and {draw.second:g}.") from None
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
    first, second, *step = (number(key, spec.get(key, default)) for key, default in defaults.items())
    if "min" in defaults and first > second:
        raise UserError("its `min` is above its `max`.")
    if name.endswith("log_uniform") and 0 < first < second < 1:
        raise UserError(f"{name} takes the logarithms of the bounds. For values between these, use {name}_values.")
    return first, second, step[0] if step else None


def number(key: str, text: Any) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except (TypeError, ValueError):
        pass
    raise UserError(f"it needs a number for `{key}`.")
