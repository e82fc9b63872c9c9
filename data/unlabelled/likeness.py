"""Finds copies of an image or a volume, also where they were renamed, rescaled or saved in another format."""

import numpy as np

from kireji.data.examples import Examples
from kireji.data.sampler import InOrder

_CELLS = {2: 16, 3: 8}
_ALIKE = 0.999
"""The correlation from which two signatures are of one picture. Saving as JPEG stays above it."""
_AT_ONCE = 1024


def signature(inputs: np.ndarray) -> np.ndarray:
    """A grey thumbnail with mean 0 and length 1, so that the product of two is their correlation."""
    thumbnail = np.asarray(inputs).mean(-1, dtype=np.float32)
    cells = _CELLS[thumbnail.ndim]
    for axis, side in enumerate(thumbnail.shape):
        thumbnail = np.moveaxis(np.tensordot(_averaging(side, cells), thumbnail, (1, axis)), 0, axis)
    centred = (thumbnail - thumbnail.mean()).ravel()
    return centred / max(float(np.linalg.norm(centred)), 1e-3)


def _averaging(side: int, cells: int) -> np.ndarray:
    """`[cells, side]`: the share of each cell that a pixel covers."""
    edges = np.linspace(0, side, cells + 1)
    covered = np.clip(edges[:, None] - np.arange(side), 0, 1)
    return (np.diff(covered, axis=0) * cells / side).astype(np.float32)


def are_among(signatures: np.ndarray, examples: Examples, batch_size: int) -> np.ndarray:
    """For each signature, whether one of the examples has it too."""
    batches = examples.stream(InOrder(np.arange(len(examples)), batch_size))
    theirs = np.stack([signature(inputs) for batch in batches for inputs in batch["inputs"]])
    chunks = np.array_split(signatures, 1 + len(signatures) // _AT_ONCE)
    return np.concatenate([(chunk @ theirs.T).max(1) > _ALIKE for chunk in chunks])
