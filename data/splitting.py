"""Carves splits by hashing names, so that they ignore the seed and the order of the files.

Examples that share a name in `groups` stay together, and each stratum gives its share. A stratum with a
single group is never held out, or there would be nothing to learn it from.
"""

import contextlib
import hashlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kireji.common.console import log
from kireji.data.examples import Examples

E = TypeVar("E", bound=Examples)


class StoredSplit(NamedTuple):
    """The content id, the name and the split of each example of a run."""

    ids: Sequence[int]
    names: Sequence[str]
    splits: Sequence[str]

    def apply(self, split: np.ndarray, entries: Sequence[Any], ids: Sequence[int]) -> np.ndarray:
        """Writes the stored split of each entry that has one into `split`, and returns a mask of those.

        A renamed file is known by its content, and an edited one by its name. A folder of other data is left alone.
        """
        shared = len(set(ids) & set(self.ids))
        is_a_part = 2 * shared >= len(set(ids)) and not any(entry.split for entry in entries)
        if 2 * shared < len(set(self.ids)) and not is_a_part:
            return np.zeros(len(ids), bool)
        by_id, by_name = (dict(zip(keys, self.splits, strict=True)) for keys in (self.ids, self.names))
        by_both = dict(zip(zip(self.ids, self.names, strict=True), self.splits, strict=True))
        named = zip(ids, (entry.case or entry.name for entry in entries), strict=True)
        stored = np.array([by_both.get(key) or by_id.get(key[0]) or by_name.get(key[1], "") for key in named], object)
        known = stored != ""
        split[known] = stored[known]
        log.info("Splits:     as the run stored them, for %d of the %d examples", known.sum(), len(known))
        return known


STORED_SPLIT = ContextVar[StoredSplit | None]("stored split", default=None)
"""The split that a folder must keep while it loads. `Source.load` takes no arguments, so it travels here."""


@contextlib.contextmanager
def keeping(split: StoredSplit | None) -> Iterator[None]:
    token = STORED_SPLIT.set(split)
    try:
        yield
    finally:
        STORED_SPLIT.reset(token)


def _pools(groups: Sequence[str], strata: Sequence[int] | None, least: int = 2) -> list[list[list[int]]]:
    """Lists for each stratum its groups in hash order, each as its examples. A group joins its rarest stratum."""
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
    """Returns a mask of `fraction` of each stratum, rounded up."""
    mask = np.zeros(len(groups), bool)
    for pool in _pools(groups, strata):
        for group in pool[: min(math.ceil(round(fraction * len(pool), 6)), len(pool) - 1)]:
            mask[group] = True
    return mask


def deal(groups: Sequence[str], folds: int, strata: Sequence[int]) -> np.ndarray:
    """Deals the groups to folds in turn, from the rarest stratum on. One that is never held out gets −1."""
    dealt = np.full(len(groups), -1)
    for turn, group in enumerate(group for pool in _pools(groups, strata) for group in pool):
        dealt[group] = turn % folds
    return dealt


def first_few(groups: Sequence[str], count: int, strata: Sequence[int] | None) -> np.ndarray:
    """Returns a mask of `count` groups, taken from each stratum in turn. A larger count only adds more."""
    turns = itertools.zip_longest(*_pools(groups, strata, least=1))
    mask = np.zeros(len(groups), bool)
    for group in itertools.islice((group for turn in turns for group in turn if group), count):
        mask[group] = True
    return mask


def carve(examples: E, fraction: float) -> tuple[E, E]:
    """Returns the rest and the held-out part of `examples`, stratified where they have labels."""
    names = [examples.name(index) for index in range(len(examples))]
    mask = held_out(names, fraction, None if examples.labels is None else examples.labels.tolist())
    return examples.select(~mask), examples.select(mask)
