"""Classifies feature vectors by nearest neighbours, by a linear probe, and by linear probes on a few examples."""

from typing import NamedTuple

import numpy as np

from kireji.training.probes.ridge import ridge

NEIGHBOURS, TEMPERATURE = 20, 0.07
"""DINO's (arXiv 2104.14294)."""
SHOTS, DRAWS = (1, 5, 10), 10
FEW_SHOT_PENALTY = 0.1
"""It is fixed, since one example a class leaves none out to choose it by."""
_ROWS_AT_ONCE = 1024


class Labelled(NamedTuple):
    features: np.ndarray
    labels: np.ndarray


def nearest_neighbours(train: Labelled, queries: np.ndarray) -> np.ndarray:
    """Takes a vote among the nearest by cosine, each weighted by exp(cosine / temperature)."""
    known, count = _unit(train.features), min(NEIGHBOURS, len(train.labels))
    answers = []
    for start in range(0, len(queries), _ROWS_AT_ONCE):
        cosines = _unit(queries[start : start + _ROWS_AT_ONCE]) @ known.T
        nearest, rows = np.argpartition(-cosines, count - 1)[:, :count], np.arange(len(cosines))[:, None]
        votes = np.zeros((len(cosines), train.labels.max() + 1))
        np.add.at(votes, (rows, train.labels[nearest]), np.exp(cosines[rows, nearest] / TEMPERATURE))
        answers.append(votes.argmax(1))
    return np.concatenate(answers)


def _unit(features: np.ndarray) -> np.ndarray:
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


def linear(train: Labelled, queries: np.ndarray, penalty: float | None = None) -> np.ndarray:
    """Fits a ridge regression to one-hot labels. By default the training examples choose its penalty."""
    classes, numbers = np.unique(train.labels, return_inverse=True)
    targets = np.eye(len(classes), dtype=np.float32)[numbers]
    fitted = ridge(train.features, targets, penalty)
    return classes[(queries @ fitted.kernel + fitted.bias + targets.mean(0)).argmax(1)]


def few_of_each(train: Labelled, shots: int, draw: int) -> Labelled:
    """Draws examples of each class. The draw ignores the features, so all encoders get the same."""
    rng = np.random.default_rng([shots, draw])
    rows = [rng.permutation(np.flatnonzero(train.labels == label))[:shots] for label in np.unique(train.labels)]
    return Labelled(*(array[np.concatenate(rows)] for array in train))


def accuracies(train: Labelled, held_out: Labelled) -> dict[str, np.ndarray]:
    """Returns each probe's accuracy on each example. Few-shot probes need that many examples of every class."""
    queries, labels = held_out
    right = {
        "linear_probe": linear(train, queries) == labels,
        "nearest_neighbours": nearest_neighbours(train, queries) == labels,
    }
    fewest = np.unique(train.labels, return_counts=True)[1].min()
    for shots in (shots for shots in SHOTS if shots <= fewest):
        draws = (few_of_each(train, shots, draw) for draw in range(DRAWS))
        right[f"{shots}_shot"] = np.mean([linear(few, queries, FEW_SHOT_PENALTY) == labels for few in draws], 0)
    return {name: np.asarray(values, float) for name, values in right.items()}
