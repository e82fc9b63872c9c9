"""Splits carved by hashing names, so that they ignore the seed and the order of the files."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from data.examples import Examples

E = TypeVar("E", bound=Examples)


def held_out(groups: Sequence[str], fraction: float, strata: Sequence[int] | None = None, fold: int = 0) -> np.ndarray:
    """A mask of about `fraction` of the examples, from each stratum alike.

    Examples that share a name in `groups` stay together. Folds 0, 1, ... take successive slices.
    A stratum with a single group is never held out, or there would be nothing to learn it from.
    """
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    by_stratum = defaultdict(list)
    for group, indices in members.items():
        stratum = 0 if strata is None else Counter(sorted(strata[i] for i in indices)).most_common(1)[0][0]
        by_stratum[stratum].append(group)
    pools = [pool for pool in by_stratum.values() if len(pool) > 1] or [list(members)]
    mask = np.zeros(len(groups), bool)
    for pool in pools:
        pool.sort(key=lambda name: hashlib.sha256(name.encode(errors="surrogateescape")).digest())
        start, stop = (math.ceil(round(edge * fraction * len(pool), 6)) for edge in (fold, fold + 1))
        for group in pool[start : min(stop, start + len(pool) - 1)]:
            mask[members[group]] = True
    return mask


def carve(examples: E, fraction: float) -> tuple[E, E]:
    """The rest and the held-out part of `examples`, stratified where they have labels."""
    names = [examples.name(index) for index in range(len(examples))]
    mask = held_out(names, fraction, None if examples.labels is None else examples.labels.tolist())
    return examples.select(~mask), examples.select(mask)
