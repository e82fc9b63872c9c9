"""Matches `data.classes` to the names that a dataset gives its mask values, for images and volumes alike."""

from collections.abc import Mapping, Sequence

from kireji.data import files


def values_in_order(classes: Sequence[str], named: Mapping[int, str]) -> tuple[int, ...]:
    """The value of each of `classes`, which are as many as the `named` values.

    A name that the dataset has keeps its value. The other names rename the remaining values in order.
    """
    if [files.folded(name) for name in classes] == [files.folded(name) for name in named.values()]:
        return tuple(named)
    unclaimed = {files.folded(name): value for value, name in named.items()}
    kept = [unclaimed.pop(files.folded(name), None) for name in classes]
    remaining = (value for value in named if value not in kept)
    return tuple(next(remaining) if value is None else value for value in kept)
