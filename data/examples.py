"""Random-access examples: the one thing a source has to provide for each split."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import jax
import numpy as np

from kireji.common.background import map_ahead
from kireji.common.processor import usable_cores
from kireji.data.sampler import InOrder, Plan, Rows

Batch = dict[str, Any]
"""`inputs`, `targets`, `weights` (0 marks padding) and `index`, with whatever else a task needs."""

IGNORE = 255
"""The mask value of a position that counts for neither loss nor score."""
_HASHED_BYTES, _HASHED_EXAMPLES = 2**28, 32
_MOST_THREADS = 8
"""Each holds a batch, and more would only wait for the memory bus."""


class Examples:
    """A split's examples, any of which can be read without reading the others."""

    reads_in_threads = False
    """Whether `stream` reads several batches at once, which pays if `read` mostly copies arrays."""

    def __init__(self, names: Sequence[str] | np.ndarray, labels: np.ndarray | None = None) -> None:
        """Takes each example's name, and its class if there are `labels`. Those are then a batch's targets."""
        self.names = np.asarray(names)
        self.labels = labels
        self.stored = np.arange(len(self.names))
        self.ids: np.ndarray | None = None
        """For each of `names`, the `identity.content_id` of its input, where the source knows it."""

    def __len__(self) -> int:
        return len(self.stored)

    def name(self, index: int) -> str:
        name = self.names[self.stored[index]]
        return name.decode(errors="replace") if isinstance(name, bytes) else str(name)

    def select(self, indices: np.ndarray) -> Self:
        """Returns a view of some of the examples, chosen by index or by a boolean mask."""
        view = copy.copy(self)
        view.stored = self.stored[indices]
        view.labels = None if self.labels is None else self.labels[indices]
        return view

    def read(self, rows: Rows) -> Batch:
        """Reads and stacks the examples at `self.stored[rows.indices]`."""
        raise NotImplementedError

    def stream(self, plan: Plan) -> Iterator[Batch]:
        """Reads each batch of `plan`. A subclass can read ahead instead."""
        rows = (plan[batch] for batch in range(len(plan)))
        threads = min(usable_cores(), _MOST_THREADS) if self.reads_in_threads else 1
        return map_ahead(self.read, rows, threads) if threads > 1 else (self.read(batch) for batch in rows)

    def without_targets(self) -> "Examples":
        """Returns the examples as unlabelled ones. A subclass's crops must then not follow the targets."""
        return _InputsOnly(self)

    def some_targets(self) -> list[np.ndarray]:
        """Returns targets other than labels, for the fingerprint: as many as can be had in a moment."""
        return []

    def _spread(self, most: int) -> np.ndarray:
        """Returns the stored places of at most `most` examples from all over the split."""
        return self.stored[:: math.ceil(len(self) / max(most, 1))]


class _InputsOnly(Examples):
    def __init__(self, examples: Examples) -> None:
        super().__init__(examples.names[examples.stored])
        self._examples, self.ids = examples, None if examples.ids is None else examples.ids[examples.stored]

    def stream(self, plan: Plan) -> Iterator[Batch]:
        return ({"inputs": batch["inputs"]} for batch in self._examples.stream(plan))


class InMemory(Examples):
    """Holds examples in arrays.

    Args:
        arrays: Any pytree of arrays, or of memory maps, whose first axis counts examples.
        names: One for each example. By default their numbers.

    Example:
        >>> kireji.InMemory({"inputs": np.zeros((8, 32, 32, 3), np.uint8), "targets": np.arange(8) % 2})
    """

    reads_in_threads = True

    def __init__(self, arrays: Any, names: Sequence[str] | np.ndarray | None = None) -> None:
        sizes = {len(leaf) for leaf in jax.tree.leaves(arrays)}
        if len(sizes) != 1:
            raise ValueError(f"The arrays must hold one number of examples, not {sorted(sizes)}.")
        targets = arrays.get("targets") if isinstance(arrays, dict) else None
        labels = (
            np.array(targets, np.int32)
            if isinstance(targets, np.ndarray) and targets.ndim == 1 and targets.dtype.kind in "iu"
            else None
        )
        super().__init__(np.arange(sizes.pop()) if names is None else names, labels)
        self.arrays = arrays

    def read(self, rows: Rows) -> Any:
        return jax.tree.map(lambda leaf: np.asarray(leaf[self.stored[rows.indices]]), self.arrays)

    def some_targets(self) -> list[np.ndarray]:
        leaves = jax.tree.leaves(self.arrays.get("targets")) if isinstance(self.arrays, dict) else []
        return [np.asarray(leaf[self._spread(_HASHED_BYTES // np.asarray(leaf[0]).nbytes)]) for leaf in leaves]

    def epoch(self, batch_size: int, seed: int | None = None, drop_remainder: bool = False) -> InOrder:
        """Plans one pass, shuffled if there is a seed. `read(epoch[i])` is its i-th batch."""
        order = np.arange(len(self)) if seed is None else np.random.default_rng(seed).permutation(len(self))
        return InOrder(order, batch_size, drop_remainder=drop_remainder)


class Computed(Examples):
    """Makes examples one at a time. Where their shapes differ, a batch holds lists in place of stacks.

    Args:
        make: Returns an example from its index and a random generator, which is None in evaluation.
        names: One for each example.
        labels: Each example's class, if that is its target.

    Example:
        >>> kireji.Computed(lambda index, rng: {"inputs": x[index], "targets": y[index]}, names)
    """

    def __init__(
        self,
        make: Callable[[int, np.random.Generator | None], Batch],
        names: Sequence[str] | np.ndarray,
        labels: np.ndarray | None = None,
    ) -> None:
        super().__init__(names, labels)
        self.make = make

    def one(self, rows: Rows, row: int) -> Batch:
        rng = None if rows.seeds is None else np.random.default_rng(rows.seeds[row])
        return self.make(int(self.stored[rows.indices[row]]), rng)

    def read(self, rows: Rows) -> Batch:
        return stack([self.one(rows, row) for row in range(len(rows.indices))])

    def some_targets(self) -> list[np.ndarray]:
        examples = (self.make(int(index), None) for index in self._spread(_HASHED_EXAMPLES))
        return [np.asarray(leaf) for example in examples for leaf in jax.tree.leaves(example.get("targets"))]


class Generated(Computed):
    """`Computed` examples that follow from their names, which therefore identify them."""

    def some_targets(self) -> list[np.ndarray]:
        return []


class Threaded(Computed):
    """`Computed` for a `make` that waits on files or spends its time outside the interpreter."""

    def read(self, rows: Rows) -> Batch:
        with ThreadPoolExecutor() as pool:
            return stack(list(pool.map(lambda row: self.one(rows, row), range(len(rows.indices)))))


def stack(examples: list[Batch]) -> Batch:
    columns = {key: [example[key] for example in examples] for key in examples[0]}
    return {
        key: np.stack(column) if len({np.shape(item) for item in column}) == 1 else column
        for key, column in columns.items()
    }
