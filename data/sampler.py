"""A batch is a function of (seed, step): this module says which examples each host reads."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Host(NamedTuple):
    number: int = 0
    total: int = 1


class Rows(NamedTuple):
    """One host's share of a batch."""

    indices: np.ndarray
    weights: np.ndarray
    """1 for a real example, 0 for padding."""
    seeds: np.ndarray | None
    """Two int32 an example for random crops and masks; None in evaluation."""


def _share(batch_size: int, host: Host) -> slice:
    rows = batch_size // host.total
    return slice(host.number * rows, (host.number + 1) * rows)


@dataclass(frozen=True, eq=False)
class Shuffled:
    """Training batches from step `start` on: one new permutation after another, cut into batches.

    A batch may span two epochs, so no example is dropped and a tiny dataset still fills it.
    With `chances`, an epoch draws with replacement by those probabilities.
    """

    size: int
    batch_size: int
    seed: int
    host: Host = Host()
    start: int = 0
    chances: np.ndarray | None = None

    def __len__(self) -> int:
        return 2**31 - 1 - self.start

    def __getitem__(self, batch: int) -> Rows:
        step, share = self.start + batch, _share(self.batch_size, self.host)
        epochs, places = np.divmod(step * self.batch_size + np.arange(self.batch_size)[share], self.size)
        indices = np.empty(len(places), np.int64)
        for epoch in np.unique(epochs):
            indices[epochs == epoch] = _order(self, int(epoch))[places[epochs == epoch]]
        seeds = np.random.default_rng([self.seed, 1, step]).integers(2**31, size=(self.batch_size, 2), dtype=np.int32)
        return Rows(indices, np.ones(len(indices), np.float32), seeds[share])


@functools.lru_cache(maxsize=16)  # A step may draw on several plans, and on several epochs of a small one.
def _order(plan: Shuffled, epoch: int) -> np.ndarray:
    rng = np.random.default_rng([plan.seed, 0, epoch])
    return rng.permutation(plan.size) if plan.chances is None else rng.choice(plan.size, plan.size, p=plan.chances)


@dataclass(frozen=True, eq=False)
class InOrder:
    """Each of `indices` once. Every host gets the same number of batches, padded where it runs out."""

    indices: np.ndarray
    batch_size: int
    host: Host = Host()
    drop_remainder: bool = False
    seed: int | None = None
    """Training examples need one, for their random crops."""

    def __len__(self) -> int:
        full, rest = divmod(len(self.indices), self.batch_size)
        return full + bool(rest and not self.drop_remainder)

    def __getitem__(self, batch: int) -> Rows:
        if not 0 <= batch < len(self):
            raise IndexError(f"There are {len(self)} batches, so there is no batch {batch}.")
        places = batch * self.batch_size + np.arange(self.batch_size)[_share(self.batch_size, self.host)]
        real = places < len(self.indices)
        seeds = None if self.seed is None else np.stack([np.full_like(places, self.seed), places], 1).astype(np.int32)
        return Rows(self.indices[np.where(real, places, 0)], real.astype(np.float32), seeds)


Plan = Shuffled | InOrder
