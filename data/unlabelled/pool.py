"""Gathers a run's unlabelled examples: those whose labels `data.labelled` withholds, and a folder's files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kireji.common.cache import digest
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data import identity
from kireji.data.examples import IGNORE, Batch, Examples
from kireji.data.sampler import InOrder, Plan, Rows, Shuffled
from kireji.data.seen import ids_of
from kireji.data.source import Source, Splits
from kireji.data.splitting import first_few
from kireji.data.unlabelled import folder


@dataclass(frozen=True)
class Pool:
    examples: Examples
    content: str = ""
    """A hash of those that came from the folder."""

    def fingerprint(self) -> dict[str, object]:
        return {"examples": len(self.examples), "hash": self.content}


def gather(source: Source, splits: Splits, use: str) -> Pool | None:
    """Gathers the examples. `source` holds what its files decided, and `use` is the objective's `unlabelled_data`."""
    assert splits.train
    from_files = (
        _from_folder(source, splits, Path(source.unlabelled)) if source.unlabelled and not source.fake else None
    )
    own = splits.withheld
    is_pretended = source.fake and not own and (use == "needed" or source.unlabelled)
    # With nothing to add, the training examples serve as they come, unless masks choose their patches.
    takes_training = use == "all" and (from_files or own or (source.windowed and source.has_classes))
    if is_pretended or takes_training:
        every_example = (splits.with_all_labels or splits).train
        own = every_example and every_example.without_targets()
    if own and from_files:
        return Pool(Joined(own, from_files.examples), from_files.content)
    return Pool(own) if own else from_files


def _from_folder(source: Source, splits: Splits, root: Path) -> Pool:
    _refuse_as_a_class(source, root)
    decoded = folder.decode(source, root, folder.list_inputs(source, root, "data.unlabelled"))
    held_out = [split for split in (splits.valid, splits.test) if split]

    batch_size = 1 if source.scored_whole else 64
    batches = (batch for split in held_out for batch in split.stream(InOrder(np.arange(len(split)), batch_size)))
    theirs = np.stack([identity.signature(inputs) for batch in batches for inputs in batch["inputs"]])
    is_copy = identity.are_among(decoded.signatures(), theirs)
    groups = splits.groups or {}
    names = (split.name(index) for split in held_out for index in range(len(split)))
    scored = {groups[name] for name in names if name in groups}
    is_related = (source.are_in_groups(decoded.names, scored) | np.isin(decoded.subjects, list(scored))) & ~is_copy
    kept = ~(is_copy | is_related)
    log.info(
        "Unlabelled: %d files in %s; left out: %d copies of validation or test examples, %d more of their groups",
        *(kept.sum(), root, is_copy.sum(), is_related.sum()),
    )
    if not kept.any():
        raise UserError(f"--data.unlabelled: every file in {root} belongs to the validation or test examples.")
    content = digest([entry["hash"] for entry, is_kept in zip(decoded.store.index, kept, strict=True) if is_kept])
    return Pool(decoded.for_training(source).select(kept), content)


def _refuse_as_a_class(source: Source, root: Path) -> None:
    if source.dir and root.name in source.classes and root.is_relative_to(os.path.abspath(source.dir)):
        raise UserError(f"{root} lies in --data.dir, where it was read as a class. Move it out of there.")


class Joined(Examples):
    """One set of examples after another, for training."""

    def __init__(self, first: Examples, second: Examples) -> None:
        super().__init__([part.name(index) for part in (first, second) for index in range(len(part))])
        self._first, self._second, self.ids = first, second, np.concatenate([ids_of(first), ids_of(second)])

    def stream(self, plan: Plan) -> Iterator[Batch]:
        """Has each part read a whole batch in its own way, and takes each row from the part that has it."""
        assert isinstance(plan, Shuffled)
        border, fields = len(self._first), vars(plan)
        firsts = self._first.stream(_Within(**fields, span=range(border)))
        seconds = self._second.stream(_Within(**fields, span=range(border, len(self))))
        for number, (first, second) in enumerate(zip(firsts, seconds, strict=False)):
            is_first = plan[number].indices < border
            yield {key: np.where(is_first, first[key].T, second[key].T).T for key in first.keys() & second.keys()}


@dataclass(frozen=True, eq=False)
class _Within(Shuffled):
    """The plan as one part sees it. A row outside its `span` reads the nearest example inside."""

    span: range = range(0)

    def __getitem__(self, batch: int) -> Rows:
        rows = super().__getitem__(batch)
        return rows._replace(indices=np.clip(rows.indices - self.span.start, 0, len(self.span) - 1))


def with_few_labels(splits: Splits, count: int | None, at_most: bool = False) -> Splits:
    """Keeps the labels of `count` training groups or examples, chosen by name. With `at_most`, maybe fewer."""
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
