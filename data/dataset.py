"""The four splits of every source, as one host's share of global batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kireji.common.errors import UserError, suggest
from kireji.data.examples import Batch, Examples
from kireji.data.sampler import Host, InOrder, Plan, Shuffled
from kireji.data.source import Splits

SPLITS = ("train", "eval_train", "valid", "test")
_UNLABELLED_SEEDS = 2**31


@dataclass(frozen=True)
class Dataset:
    """An endless, shuffled `train`, and finite, padded `eval_train`, `valid` and `test`.

    Batch sizes are global. With `keys`, a batch also names the file of each row.
    """

    splits: Splits
    batch_size: int
    eval_batch_size: int
    seed: int = 0
    host: Host = Host()
    balanced: bool = False
    keys: bool = False
    unlabelled: Examples | None = None
    """A training batch then holds as many of these under `unlabelled`, in an order of their own."""
    eval_multiple: int = 1
    """Evaluation batches grow to a multiple of this, the number of devices. The examples that are scored stay."""

    def examples(self, split: str) -> Examples:
        if split not in SPLITS:
            raise UserError(f"There is no split {split!r}. {suggest(split, SPLITS)}")
        splits = self.splits
        found = (splits.eval_train or splits.train) if split == "eval_train" else getattr(splits, split)
        if not found:
            raise UserError(f"This data has no {split.removeprefix('eval_')} examples. Check --data.dir.")
        return found

    def train_plan(self, start: int = 0, host: Host | None = None) -> Shuffled:
        examples, chances = self.examples("train"), None
        if self.balanced:
            if examples.labels is None:
                raise UserError("--train.balanced needs one label an example, which this data does not list.")
            chances = 1 / np.bincount(examples.labels)[examples.labels]
            chances /= chances.sum()
        return Shuffled(len(examples), self.batch_size, self.seed, host or self.host, start, chances)

    def eval_plan(self, split: str, limit: int | None = None) -> InOrder:
        indices = np.arange(len(self.examples(split)))
        if limit is not None and limit * self.eval_batch_size < len(indices):
            # Files are often sorted by class, so a limit takes examples from all over the split.
            indices = np.linspace(0, len(indices), limit * self.eval_batch_size, endpoint=False).astype(int)
        return InOrder(indices, math.ceil(self.eval_batch_size / self.eval_multiple) * self.eval_multiple, self.host)

    def train(self, start: int = 0) -> Iterator[Batch]:
        """Yields the batches of steps `start`, `start + 1`, ... Nothing before them is read."""
        batches = self._batches(self.examples("train"), self.train_plan(start))
        if not self.unlabelled:
            return batches
        plan = Shuffled(len(self.unlabelled), self.batch_size, _UNLABELLED_SEEDS + self.seed, self.host, start)
        return (batch | {"unlabelled": more} for batch, more in zip(batches, self.unlabelled.stream(plan), strict=True))

    def evaluation(self, split: str, limit: int | None = None) -> Iterator[Batch]:
        """Yields each example of `split` once, or at most `limit` batches of them."""
        split = "eval_train" if split == "train" else split
        return self._batches(self.examples(split), self.eval_plan(split, limit))

    def in_order(self, indices: np.ndarray, batch_size: int) -> Iterator[Batch]:
        """Yields these training examples, in the form that training takes them."""
        return self._batches(self.examples("train"), InOrder(indices, batch_size, self.host, seed=self.seed))

    def _batches(self, examples: Examples, plan: Plan) -> Iterator[Batch]:
        for number, batch in enumerate(examples.stream(plan)):
            rows = plan[number]
            keys = {"keys": [examples.name(i) for i in rows.indices]} if self.keys else {}
            labels = {} if examples.labels is None else {"targets": examples.labels[rows.indices]}
            yield batch | keys | labels | {"weights": rows.weights, "index": rows.indices.astype(np.int32)}
