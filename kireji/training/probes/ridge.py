"""Solves a ridge regression on the host, and chooses its penalty by the leave-one-out error."""

from typing import NamedTuple

import numpy as np
import scipy

PENALTIES = np.logspace(-2, 2, 9, dtype=np.float32)
"""Relative to the features' mean variance."""


class Ridge(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray
    """`x @ kernel + bias` predicts the targets less their mean."""
    predictions: np.ndarray
    """Those for the rows themselves. If the penalty was chosen, each is made without its own row."""
    penalty: float


def ridge(x: np.ndarray, y: np.ndarray, penalty: float | None = None) -> Ridge:
    """Fits `[rows, targets]` from `[rows, features]`. One eigendecomposition serves every penalty."""
    mean, y = x.mean(0), y - y.mean(0)
    x = x - mean
    x /= (spread := np.sqrt(np.einsum("nf,nf->n", x, x).mean() / x.shape[1]) or 1)
    variances, axes = _principal_axes(x)
    moments = axes.T @ (x.T @ y) / len(x)
    if penalty is None:
        rotated = x @ axes
        squares = np.square(rotated)

        def residuals(penalty: float) -> np.ndarray:
            leverage = (1 + squares @ (1 / (variances + penalty))) / len(x)
            errors = y - rotated @ (moments / (variances + penalty)[:, None])
            return errors / np.maximum(1 - leverage, 1e-6)[:, None]

        penalty = min(map(float, PENALTIES), key=lambda penalty: np.square(residuals(penalty)).mean())
        predictions = y - residuals(penalty)
        kernel = axes @ (moments / (variances + penalty)[:, None])
    else:
        kernel = axes @ (moments / (variances + penalty)[:, None])
        predictions = x @ kernel
    return Ridge(kernel / spread, -mean @ kernel / spread, predictions, float(penalty))


def _principal_axes(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the variances of centred rows along their principal axes, and those axes as columns."""
    is_wide = len(x) < x.shape[1]
    variances, vectors = scipy.linalg.eigh((x @ x.T if is_wide else x.T @ x) / len(x), driver="evd")
    kept = variances > 1e-4
    variances, vectors = variances[kept], vectors[:, kept]
    return variances, x.T @ vectors / np.sqrt(variances * len(x)) if is_wide else vectors
