"""Bootstraps any task's metrics, for intervals and tests. `benchmarks/coverage.py` calibrates their constants."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy

from kireji.training.tasks.base import Stats

MIN_GROUPS, TOO_FEW = 6, "too few groups"
"""The effective groups that a test needs, and an interval of a score between 0 and 1."""
_UNBOUNDED = {"psnr": (10, 0), "r2": (20, -7), "hd95": (200, 7), "loss": (200, 20)}
_UNBOUNDED |= dict.fromkeys(("mae", "mse", "count_error"), (20, 7))
"""By the end of a metric's name, the groups that its interval needs and the side and length of its tail."""
_REPLICATES, _FOR_LARGE_SPLITS = 1000, 200
_LARGE = 500_000
"""The number of values in a split's statistics."""


def replicates(stats: Stats, groups: np.ndarray, finish: Callable[[Stats], dict[str, float]]) -> Stats:
    """Computes each metric on resamples of whole groups. Equal groups give equal resamples, so runs pair up."""
    count = _REPLICATES if sum(column.size for column in stats.values()) <= _LARGE else _FOR_LARGE_SPLITS
    results = []
    for rows, draw_numbers in resamples(groups, count):
        resample = {name: column[rows] for name, column in stats.items()}
        # A task that averages by `group` must count a group that is drawn twice as two.
        results.append(finish(resample | ({"group": draw_numbers} if "group" in stats else {})))
    return {name: np.array([result.get(name, np.nan) for result in results], np.float32) for name in results[0]}


def resamples(groups: np.ndarray, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the rows of each resample, and for each row the number of the draw that brought it."""
    order, rng = np.argsort(groups, kind="stable"), np.random.default_rng(0)
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    for _ in range(count):
        drawn = rng.integers(len(sizes), size=len(sizes))
        draw_numbers = np.repeat(np.arange(len(drawn)), sizes[drawn])
        within = np.arange(len(draw_numbers)) - (sizes[drawn].cumsum() - sizes[drawn])[draw_numbers]
        yield order[starts[drawn][draw_numbers] + within], draw_numbers


class Variance(NamedTuple):
    """One independent part of the variance of a difference."""

    value: float
    degrees_of_freedom: float


class Bootstrap(NamedTuple):
    """One metric's replicates, and the effective number of groups behind them."""

    values: np.ndarray
    groups: float

    @classmethod
    def of(cls, values: np.ndarray, counts: np.ndarray) -> Self:
        """Counts effective groups by Kish's formula, and widens the replicates, which vary too little for few.

        `counts[group, class]` is the group's weight in that class's score, dense or sparse. The metric is the mean
        over the classes, and one that is not by class has one column.
        """
        totals = counts.sum(0)
        if not (classes := np.count_nonzero(totals)) or not np.isfinite(values).any():
            return cls(values, 0)
        shares = counts * (1 / np.where(totals, totals, np.inf))
        centre, widening = values[np.isfinite(values)].mean(), math.sqrt(1 + (shares**2).sum() / classes)
        return cls(centre + widening * (values - centre), round(classes**2 / (shares.sum(1) ** 2).sum(), 6))

    def interval(self, metric: str) -> tuple[float, float] | str:
        """Returns a 95% interval, or the reason why none would hold."""
        if metric.endswith("calibration_error"):  # Noise only ever adds to it, and more so in a resample.
            return "biased estimate"
        known = next((rule for end, rule in _UNBOUNDED.items() if metric.endswith(end)), None)
        values = self.values[np.isfinite(self.values)].astype(float)
        is_fraction = not known and len(values) > 0 and 0 <= values.mean() <= 1
        needed, tail = known or (MIN_GROUPS if is_fraction else 20, 7)
        if self.groups < needed:
            return TOO_FEW
        centre = values.mean()
        deviations = (values - centre) * scipy.special.stdtrit(self.groups - 1, 0.975) / scipy.special.ndtri(0.975)
        if is_fraction:
            # A split can miss a rare failure. As in Clopper and Pearson's, each end allows for an unseen extreme.
            scores, unseen = np.clip(centre + deviations, 0, 1), _unseen_share(int(self.groups), len(values))
            return _quantile(scores * (1 - unseen), 0.025), _quantile(scores * (1 - unseen) + unseen, 0.975)
        # A sample that misses a long tail has both too good a mean and too small a spread.
        in_tail = deviations * tail > 0 if known else True
        scores = centre + deviations * (1 + in_tail * abs(tail) / math.sqrt(self.groups))
        return (_quantile(scores, 0.025), _quantile(scores, 0.975)) if np.ptp(values) else "no spread"

    def difference(self, other: Self) -> Variance:
        """Returns the variance of the difference from a metric that was resampled alike."""
        count, groups = min(len(self.values), len(other.values)), min(self.groups, other.groups)
        return Variance(float(np.nanvar(self.values[:count] - other.values[:count])), groups - 1)


@functools.cache
def _unseen_share(groups: int, count: int) -> np.ndarray:
    """Returns quantiles of an unseen group's share. Its weight lies between Jeffreys's 0.5 and the exact 1."""
    return scipy.special.betaincinv(0.75, groups, (np.arange(count) + 0.5) / count)


def _quantile(values: np.ndarray, level: float) -> float:
    return float(np.quantile(values, level, method="weibull"))


def p_value(difference: float, examples: Variance | None, seeds: Sequence[Variance]) -> float:
    """Tests a difference, two-sided, by Student's t with the Welch–Satterthwaite degrees of freedom."""
    parts = [*seeds, examples] if examples else seeds
    # Groups that all differ alike have no variance, but are no more unlikely than that many heads in a row.
    least = 0.5**examples.degrees_of_freedom if examples and difference else 1.0
    if not (total := sum(part.value for part in parts)):
        return least
    freedom = total**2 / sum(part.value**2 / part.degrees_of_freedom for part in parts)
    p = float(2 * scipy.special.stdtr(freedom, -abs(difference) / math.sqrt(total)))
    return max(p, least) if examples else p


def holm(p_values: Sequence[float], tests: int) -> list[float]:
    """Adjusts p-values by Holm's method, as the smallest among `tests` tests."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.array(p_values)[order] * (tests - np.arange(len(order))))
    return np.minimum(adjusted, 1)[np.argsort(order)].tolist()
