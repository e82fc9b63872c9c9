"""Simulates how often 95% intervals cover the truth, and how often equal methods get a verdict.

    python -m benchmarks.coverage [TRIALS]

A problem draws a split, and gives its metric as a function of how often each group was resampled. That takes all 1,000
resamples in one matrix product, where a task's `finish` would take them one by one.
"""

import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special
from tabulate import tabulate

from kireji.training.evidence import bootstrap
from kireji.training.evidence.bootstrap import Bootstrap, Variance
from kireji.training.tasks.metrics import mean_of_present, ratio

GROUPS = (6, 10, 20, 50, 200)
NORMAL = special.ndtri(np.linspace(0.00005, 0.99995, 10_000))
Rng = np.random.Generator


class Split(NamedTuple):
    metric: Callable[[np.ndarray], np.ndarray]
    """From `[resamples, groups]` counts to a score for each resample."""
    counts: np.ndarray
    """As `Bootstrap.of` takes them."""
    truth: float

    def bootstrap(self) -> Bootstrap:
        return Bootstrap.of(self.metric(drawn(len(self.counts))), self.counts)

    def score(self) -> float:
        return self.metric(np.ones((1, len(self.counts))))[0]


@functools.cache
def drawn(groups: int) -> np.ndarray:
    """Counts how often each of Kireji's resamples draws each group."""
    return np.array(
        [np.bincount(rows, minlength=groups) for rows, _ in bootstrap.resamples(np.arange(groups), 1000)], float
    )


def pooled(top: np.ndarray, bottom: np.ndarray, truth: float) -> Split:
    """Averages Σ top / Σ bottom over the classes, which are the columns."""
    top, bottom = (np.reshape(each, (len(each), -1)).astype(float) for each in (top, bottom))
    return Split(lambda times: mean_of_present(ratio(times @ top, times @ bottom), 1), bottom, truth)


def mean(values: np.ndarray, truth: float) -> Split:
    return pooled(values, np.ones(len(values)), truth)


def dice(rng: Rng, n: int, failures: float) -> Split:
    return mean(rng.beta(18, 2, n) * (rng.random(n) > failures), 0.9 * (1 - failures))


def accuracy(rng: Rng, n: int, rate: float) -> Split:
    return mean(rng.random(n) < rate, rate)


def unequal(rng: Rng, n: int) -> Split:
    sizes = np.ceil(rng.lognormal(2, 1, n)).astype(int)
    return pooled(rng.binomial(sizes, rng.beta(4, 1, n)), sizes, 0.8)


def pooled_iou(rng: Rng, n: int) -> Split:
    """Small objects score worse. Weighting by area shifts the normal by σ, which gives the truth."""
    z = rng.normal(size=n)
    union, iou = np.exp(z), special.ndtr(0.5 + 0.5 * z + 0.5 * rng.normal(size=n))
    return pooled(union * iou, union, special.ndtr(1 / 1.5**0.5))._replace(counts=(union * (1 + iou))[:, None])


def balanced(rng: Rng, n: int, frequencies: np.ndarray, recalls: np.ndarray) -> Split:
    """The truth is the mean over the classes that the split holds."""
    has = rng.multinomial(1, frequencies / frequencies.sum(), n)
    return pooled(has * (rng.random(has.shape) < recalls), has, recalls[has.any(0)].mean())


def organs(rng: Rng, n: int) -> Split:
    has, means = rng.random((n, 3)) < [1, 0.7, 0.1], np.array([0.9, 0.8, 0.4])
    return pooled(has * rng.beta(4 * means, 4 * (1 - means), has.shape), has, means[has.any(0)].mean())


def ranking(rng: Rng, n: int, metric: str) -> Split:
    """A fifth are positive, and score 1.5 standard deviations higher."""
    true = rng.random(n) < 0.2
    order = np.argsort(-(rng.normal(size=n) + 1.5 * true))

    def score(times: np.ndarray) -> np.ndarray:
        hits, misses = (times[:, order] * kind[order] for kind in (true, ~true))
        found, alarms = hits.cumsum(1), misses.cumsum(1)
        if metric == "auroc":
            return ratio((misses * found).sum(1), found[:, -1] * alarms[:, -1])
        return ratio((hits * found / np.maximum(found + alarms, 1)).sum(1), found[:, -1])

    recall = np.linspace(0.0005, 0.9995, 1000)
    precision = recall / (recall + 4 * special.ndtr(special.ndtri(recall) - 1.5))
    return Split(score, true[:, None] * 1.0, special.ndtr(1.5 / 2**0.5) if metric == "auroc" else precision.mean())


def rmse(rng: Rng, n: int) -> Split:
    squares = rng.laplace(size=n) ** 2
    return Split(lambda times: np.sqrt(times @ squares / n), np.ones((n, 1)), 2**0.5)


def r2(rng: Rng, n: int) -> Split:
    true, squares = rng.normal(size=n), (0.3 * rng.laplace(size=n)) ** 2
    return Split(lambda t: 1 - ratio(t @ squares, t @ true**2 - (t @ true) ** 2 / n), np.ones((n, 1)), 0.82)


def cross_entropy(rng: Rng, n: int, rate: float) -> Split:
    """The classifier's margins are normal, and positive at this rate."""
    margins = 3 * (special.ndtri(rate) + NORMAL)
    return mean(np.logaddexp(0, -rng.choice(margins, n)), np.logaddexp(0, -margins).mean())


def outliers(rng: Rng, n: int) -> Split:
    """A stray component puts 5% of the distances at 50 mm, and the rest are near 3."""
    return mean(np.where(rng.random(n) < 0.05, 50, 3) * rng.gamma(4, 0.25, n), 5.35)


INTERVALS: dict[str, tuple[str, Callable[[Rng, int], Split]]] = {
    "Dice, skewed": ("dice", lambda rng, n: mean(rng.beta(5, 1, n), 5 / 6)),
    "Dice, 3% failures": ("dice", lambda rng, n: dice(rng, n, 0.03)),
    "Dice, 15% failures": ("dice", lambda rng, n: dice(rng, n, 0.15)),
    "Dice of three organs, one rare": ("dice", organs),
    "Accuracy 0.5": ("accuracy", lambda rng, n: accuracy(rng, n, 0.5)),
    "Accuracy 0.87": ("accuracy", lambda rng, n: accuracy(rng, n, 0.87)),
    "Accuracy 0.98": ("accuracy", lambda rng, n: accuracy(rng, n, 0.98)),
    "Accuracy, unequal groups": ("accuracy", unequal),
    "Pooled IoU, unequal areas": ("mean_iou", pooled_iou),
    "Balanced accuracy, rare classes": (
        "balanced_accuracy",
        lambda rng, n: balanced(rng, n, np.array([60, 25, 10, 3, 2]), np.array([0.98, 0.95, 0.8, 0.5, 0.4])),
    ),
    "Balanced accuracy, 30 classes": (
        "balanced_accuracy",
        lambda rng, n: balanced(rng, n, np.ones(30), np.full(30, 0.6)),
    ),
    "AUROC": ("auroc", lambda rng, n: ranking(rng, n, "auroc")),
    "Average precision": ("mean_average_precision", lambda rng, n: ranking(rng, n, "precision")),
    "PSNR, normal": ("psnr", lambda rng, n: mean(rng.normal(30, 3, n), 30)),
    "MAE, log-normal": ("mae", lambda rng, n: mean(rng.lognormal(size=n), np.exp(0.5))),
    "RMSE, Laplace": ("rmse", rmse),
    "R², Laplace": ("r2", r2),
    "Cross-entropy at accuracy 0.9": ("loss", lambda rng, n: cross_entropy(rng, n, 0.9)),
    "Cross-entropy at accuracy 0.99": ("loss", lambda rng, n: cross_entropy(rng, n, 0.99)),
    "HD95, 5% outliers": ("hd95", outliers),
}


def coverage(name: str, n: int, trials: int) -> tuple[int, int]:
    """Counts the trials that get an interval, and those whose interval holds the truth."""
    (metric, problem), rng, given, covered = INTERVALS[name], np.random.default_rng(n), 0, 0
    for _ in range(trials):
        split = problem(rng, n)
        if not isinstance(ends := split.bootstrap().interval(metric), str):
            given, covered = given + 1, covered + (ends[0] <= split.truth <= ends[1])
    return given, covered


def paired(first: Split, second: Split, seeds: tuple[Variance, ...] = ()) -> float | None:
    ours, theirs = first.bootstrap(), second.bootstrap()
    if min(ours.groups, theirs.groups) < bootstrap.MIN_GROUPS:
        return None
    return bootstrap.p_value(first.score() - second.score(), ours.difference(theirs), seeds)


def same_groups(rng: Rng, counts: np.ndarray, rates: np.ndarray | float) -> float | None:
    return paired(
        *(pooled(rng.binomial(counts, rng.beta(4 * rates, 4 - 4 * rates, counts.shape)), counts, 0) for _ in "ab")
    )


def with_seeds(rng: Rng, n: int, rows: int) -> float | None:
    """Returns the smallest adjusted p of the rows against the best. Each has three seeds, which vary as much as it."""
    scores = rng.normal(size=n) + rng.normal(size=(rows, 1, n)) + rng.normal(size=(rows, 3, 1)) * (3 / n) ** 0.5
    seeds = [Variance(runs.mean(1).var(ddof=1) / 3, 2) for runs in scores]
    best, *others = np.argsort(-scores.mean((1, 2)))
    found = [
        paired(mean(scores[row].mean(0), 0), mean(scores[best].mean(0), 0), (seeds[row], seeds[best])) for row in others
    ]
    return None if None in found else min(bootstrap.holm(found, rows * (rows - 1) // 2))


VERDICTS: dict[str, Callable[[Rng, int], float | None]] = {
    "Dice, skewed": lambda rng, n: paired(mean(rng.beta(5, 1, n), 0), mean(rng.beta(5, 1, n), 0)),
    "Accuracy 0.5": lambda rng, n: paired(accuracy(rng, n, 0.5), accuracy(rng, n, 0.5)),
    "Accuracy 0.9": lambda rng, n: paired(accuracy(rng, n, 0.9), accuracy(rng, n, 0.9)),
    "Accuracy, unequal groups": lambda rng, n: same_groups(rng, np.ceil(rng.lognormal(2, 1, n)).astype(int), 0.8),
    "Balanced accuracy, rare classes": lambda rng, n: same_groups(
        rng, rng.multinomial(1, [0.6, 0.25, 0.1, 0.03, 0.02], n), 0.6
    ),
    "Three seeds": lambda rng, n: with_seeds(rng, n, 2),
    "Three seeds, best of 8 rows": lambda rng, n: with_seeds(rng, n, 8),
    "Equal means, but one fails on 5%": lambda rng, n: paired(dice(rng, n, 0.05), mean(0.95 * rng.beta(18, 2, n), 0)),
}


def false_verdicts(name: str, n: int, trials: int) -> tuple[int, int]:
    """Counts the trials that get a test, and those in which it tells equal methods apart."""
    rng = np.random.default_rng(n)
    found = [p for _ in range(trials) if (p := VERDICTS[name](rng, n)) is not None]
    return len(found), sum(p < 0.05 for p in found)


def main(trials: int) -> None:
    """Prints both tables. A cell is empty where fewer than a fifth of the trials get a result."""
    for title, names, count in (("Coverage, %", INTERVALS, coverage), ("False verdicts, %", VERDICTS, false_verdicts)):
        rows = []
        for name in names:
            cells = (count(name, n, trials) for n in GROUPS)
            rows.append([name, *(f"{100 * hits / given:.1f}" if given >= trials / 5 else "-" for given, hits in cells)])
        print(tabulate(rows, [title, *map(str, GROUPS)], "github", disable_numparse=True), end="\n\n", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
