"""Splits carved by hashing names, so that they ignore the seed and the order of the files.

Examples that share a name in `groups` stay together, and each stratum gives its share. A stratum with a
single group is never held out, or there would be nothing to learn it from.
"""

import hashlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from kireji.data.examples import Examples

E = TypeVar("E", bound=Examples)


def _pools(groups: Sequence[str], strata: Sequence[int] | None, least: int = 2) -> list[list[list[int]]]:
    """For each stratum its groups in hash order, each as its examples. A group joins its rarest stratum."""
    strata = [0] * len(groups) if strata is None else strata
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    spread = Counter(stratum for _, stratum in set(zip(groups, strata, strict=True)))
    pools = defaultdict(list)
    for group in sorted(members, key=lambda name: hashlib.sha256(name.encode(errors="surrogateescape")).digest()):
        pools[min((spread[strata[i]], strata[i]) for i in members[group])].append(members[group])
    return [pools[stratum] for stratum in sorted(pools) if len(pools[stratum]) >= least]


def held_out(groups: Sequence[str], fraction: float, strata: Sequence[int] | None = None) -> np.ndarray:
    """A mask of `fraction` of each stratum, rounded up."""
    mask = np.zeros(len(groups), bool)
    for pool in _pools(groups, strata):
        for group in pool[: min(math.ceil(round(fraction * len(pool), 6)), len(pool) - 1)]:
            mask[group] = True
    return mask


def deal(groups: Sequence[str], folds: int, strata: Sequence[int]) -> np.ndarray:
    """Each example's fold, dealt like cards from the rarest stratum on; −1 for one that is never held out."""
    dealt = np.full(len(groups), -1)
    for turn, group in enumerate(group for pool in _pools(groups, strata) for group in pool):
        dealt[group] = turn % folds
    return dealt


def first_few(groups: Sequence[str], count: int, strata: Sequence[int] | None) -> np.ndarray:
    """A mask of `count` groups, taken from each stratum in turn. A larger count keeps those of a smaller one."""
    turns = itertools.zip_longest(*_pools(groups, strata, least=1))
    mask = np.zeros(len(groups), bool)
    for group in itertools.islice((group for turn in turns for group in turn if group), count):
        mask[group] = True
    return mask


def carve(examples: E, fraction: float) -> tuple[E, E]:
    """The rest and the held-out part of `examples`, stratified where they have labels."""
    names = [examples.name(index) for index in range(len(examples))]
    mask = held_out(names, fraction, None if examples.labels is None else examples.labels.tolist())
    return examples.select(~mask), examples.select(mask)
