"""Position embeddings on a grid of any rank."""

from typing import Any

import numpy as np


def sincos(grid: tuple[int, ...], width: int) -> np.ndarray:
    """Returns fixed positions `[*grid, width]`: sines and cosines of each coordinate, last axis first."""
    bands = width // (2 * len(grid))
    frequencies = 10_000.0 ** -np.linspace(0, 1, bands)
    angles = [axis[..., None] * frequencies for axis in np.indices(grid)[::-1]]
    waves = [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
    unused = np.zeros((*grid, width - 2 * len(grid) * bands))
    return np.concatenate([*waves, unused], axis=-1).astype(np.float32)


def cubic_matrix(old: int, new: int) -> np.ndarray:
    """Returns the `[new, old]` matrix of PyTorch's bicubic resize, with which published ViTs were trained.

    `jax.image.resize` uses another kernel (a = −0.5) and other edges, which changes their outputs.
    """
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    weights = _cubic(np.abs(taps - centres[:, None]), a=-0.75)
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix


def antialiased_matrix(old: int, new: int) -> np.ndarray:
    """Returns the `[new, old]` matrix of PyTorch's bicubic resize with `antialias=True`."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    weights = _cubic(np.abs(np.arange(old) - centres[:, None]) / max(old / new, 1), a=-0.5)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _cubic(d: np.ndarray, a: float) -> np.ndarray:
    """Evaluates Keys' kernel at the distances `d`."""
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4)) * (d <= 2)


def along(array: Any, axis: int, matrix: np.ndarray) -> Any:
    """Applies `matrix` to one axis of a NumPy or JAX array."""
    return (array.swapaxes(axis, -1) @ matrix.T).swapaxes(axis, -1)


def resize_grid(positions: Any, grid: tuple[int, ...], antialias: bool = False) -> Any:
    """Resizes `[*old_grid, width]` to `[*grid, width]`."""
    matrix = antialiased_matrix if antialias else cubic_matrix
    for axis, size in enumerate(grid):
        if positions.shape[axis] != size:
            positions = along(positions, axis, matrix(positions.shape[axis], size))
    return positions
