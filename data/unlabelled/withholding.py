"""`data.labelled`: keeps the labels of a few training examples, chosen by name, and withholds the others'."""

from dataclasses import replace

import numpy as np

from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data.examples import IGNORE, Examples
from kireji.data.sampler import InOrder
from kireji.data.source import Splits
from kireji.data.splitting import first_few


def with_few_labels(splits: Splits, count: int | None, at_most: bool = False) -> Splits:
    """`count` is of groups, where there are any. With `at_most` there may be fewer. The other splits stay."""
    if not (count and splits.train):
        return splits
    train, groups = splits.train, splits.groups or {}
    owners = [groups.get(name, name) for name in map(train.name, range(len(train)))]
    noun, available = "groups" if groups else "examples", len(set(owners))
    if count > available and not at_most:
        raise UserError(f"--data.labelled={count}, but training has only {available:,} {noun}.")

    kept = first_few(owners, count, None if train.labels is None else train.labels.tolist())
    log.info("Labelled:   %d of the %s training %s, chosen by name", count, f"{available:,}", noun)
    eval_train = splits.eval_train and splits.eval_train.select(kept)
    counts, lost = None, []
    if splits.counts is not None:
        counts = _pixels_by_class(eval_train or train.select(kept), len(splits.counts))
        lost = np.flatnonzero((counts == 0) & (splits.counts > 0)).tolist()
    elif train.labels is not None:
        lost = sorted(set(train.labels) - set(train.labels[kept]))
    if lost:
        log.warning("%d classes keep no labelled example, such as %s.", len(lost), splits.classes[lost[0]])
    return replace(
        splits,
        train=train.select(kept),
        eval_train=eval_train,
        counts=counts,
        withheld=train.select(~kept).without_targets() or None,
        with_all_labels=splits,
    )


def _pixels_by_class(examples: Examples, classes: int) -> np.ndarray:
    batches = examples.stream(InOrder(np.arange(len(examples)), 1))
    return np.sum([np.bincount(batch["targets"].ravel(), minlength=IGNORE + 1)[:classes] for batch in batches], axis=0)
