"""The bootstrap of any task's metrics, and what follows from its replicates."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from kireji.training.tasks.base import Stats

_REPLICATES, _FOR_LARGE_SPLITS = 1000, 200
_LARGE = 500_000
"""The number of values in a split's statistics."""


def replicates(stats: Stats, groups: np.ndarray, finish: Callable[[Stats], dict[str, float]]) -> Stats:
    """Each metric on resamples of whole groups. Runs with the same groups get the same resamples, and so pair up."""
    count = _REPLICATES if sum(column.size for column in stats.values()) <= _LARGE else _FOR_LARGE_SPLITS
    results = []
    for rows, draw_numbers in _resamples(groups, count):
        resample = {name: column[rows] for name, column in stats.items()}
        # A task that averages by `group` must count a group that is drawn twice as two.
        results.append(finish(resample | ({"group": draw_numbers} if "group" in stats else {})))
    return {name: np.array([result.get(name, np.nan) for result in results], np.float32) for name in results[0]}


def _resamples(groups: np.ndarray, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows of each resample, and for each row the number of the draw that brought it."""
    order, rng = np.argsort(groups, kind="stable"), np.random.default_rng(0)
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    for _ in range(count):
        drawn = rng.integers(len(sizes), size=len(sizes))
        draw_numbers = np.repeat(np.arange(len(drawn)), sizes[drawn])
        within = np.arange(len(draw_numbers)) - (sizes[drawn].cumsum() - sizes[drawn])[draw_numbers]
        yield order[starts[drawn][draw_numbers] + within], draw_numbers


def interval(values: np.ndarray, groups: int) -> tuple[float, float] | None:
    """95% percentiles of replicates, widened by Student's t, since the plain ones are too narrow for few groups."""
    values = values[np.isfinite(values)]
    if groups < 2 or not len(values):
        return None
    tail = special.ndtr(-math.sqrt(groups / (groups - 1)) * special.stdtrit(groups - 1, 0.975))
    low, high = np.quantile(values, [tail, 1 - tail])
    return float(low), float(high)


class Variance(NamedTuple):
    """One independent part of the variance of a difference."""

    value: float
    degrees_of_freedom: float


def over_examples(differences: np.ndarray, groups: int) -> Variance:
    """From the differences between two runs' replicates."""
    return Variance(float(np.nanvar(differences)) * groups / (groups - 1), groups - 1)


def p_value(difference: float, parts: Sequence[Variance]) -> float:
    """Two-sided, from Student's t with the Welch–Satterthwaite degrees of freedom."""
    total = sum(part.value for part in parts)
    if not total:
        return float(difference == 0)
    freedom = total**2 / sum(part.value**2 / part.degrees_of_freedom for part in parts)
    return float(2 * special.stdtr(freedom, -abs(difference) / math.sqrt(total)))
