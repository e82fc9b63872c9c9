"""Turns a segmenter's logits, as they come slab by slab, into confidences and probabilities on the input's grid."""

import math
import tempfile
from collections.abc import Iterator

import numpy as np

from kireji.data.formats.resample import interpolate, positions, resample

_BLOCK = 2**22
"""How many values are handled at once."""


class Certainty:
    """Observes one prediction. With `keep`, the logits wait in a temporary file for `probabilities`."""

    def __init__(self, classes: int, temperature: float, keep: bool, unions: np.ndarray | None = None) -> None:
        """`unions` is `[classes, regions]`. The ratings of those regions follow the classes' own."""
        self._classes, self._unions = classes, np.zeros((0, classes)) if unions is None else unions.T
        self._temperature, self._file = temperature, tempfile.TemporaryFile() if keep else None  # noqa: SIM115
        self._mass, self._own, self._count, self._highest = np.zeros((4, classes + len(self._unions)))
        self.shape: tuple[int, ...] = ()
        """The grid of the logits so far."""

    def __call__(self, logits: np.ndarray) -> None:
        """Takes the next rows of `[*space, outputs]`, of which the first are the classes'."""
        logits = logits[..., : self._classes]
        self.shape = (sum(self.shape[:1]) + len(logits), *logits.shape[1:-1])
        for block in np.array_split(logits, min(1 + logits.size // _BLOCK, len(logits))):
            flat = block.reshape(-1, block.shape[-1]).T.astype(np.float32, order="C")
            if self._file:
                self._file.write(block.astype(np.float32).tobytes())
            chances, labels = _softmax(flat / np.float32(self._temperature), axis=0), flat.argmax(0)
            joint, inside = self._unions @ chances, self._unions[:, labels]
            self._mass += np.r_[chances.sum(1), joint.sum(1)]
            self._own += np.r_[np.bincount(labels, chances.max(0), len(flat)), (joint * inside).sum(1)]
            self._count += np.r_[np.bincount(labels, minlength=len(flat)), inside.sum(1)]
            self._highest = np.maximum(self._highest, np.r_[chances.max(1), joint.max(1)])

    @property
    def confidence(self) -> np.ndarray:
        """Each class's mean probability where it is predicted. For one that is not, 1 less its highest."""
        return np.where(self._count, self._own / np.maximum(self._count, 1), 1 - self._highest)

    @property
    def expected_dice(self) -> np.ndarray:
        """The soft Dice between each class's probabilities and its mask, or NaN for one that is not predicted."""
        return np.where(self._count, 2 * self._own / np.maximum(self._count + self._mass, 1), np.nan)

    def overall(self, foreground: list[int]) -> float:
        """Rates the whole mask: by the mean expected Dice, or if it is empty, by the confidence in that."""
        found = [label for label in foreground if self._count[label]]
        return float(self.expected_dice[found].mean() if found else self.confidence[foreground].min())

    def probabilities(self, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """Yields `[rows, *shape[1:], classes]` in blocks of one height, which for an image is a multiple of 16."""
        assert self._file
        classes = self._classes
        row = math.prod(self.shape[1:]) * classes
        fitting = _BLOCK // max(math.prod(shape[1:]) * classes, row * self.shape[0] // shape[0])
        height = 16 * min(max(fitting // 16, 1), 16) if len(shape) == 2 else max(fitting, 1)
        places = positions(self.shape[0], shape[0])
        with self._file as file:
            for at in np.split(places, range(height, shape[0], height)):
                first, last = int(at[0]), math.ceil(at[-1])
                file.seek(4 * row * first)
                logits = np.frombuffer(file.read(4 * row * (last + 1 - first)), np.float32)
                logits = interpolate(logits.reshape(-1, *self.shape[1:], classes), at - first, 0)
                yield _softmax(resample(logits, (len(at), *shape[1:])) / np.float32(self._temperature), axis=-1)


def _softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    """Equals SciPy's, whose import would be a tenth of the time to the first prediction."""
    powers = np.exp(logits - logits.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)
