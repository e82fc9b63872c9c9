"""Which slice of a volume to picture."""

import numpy as np


def fullest_slice(is_marked: np.ndarray) -> tuple[slice | int, ...]:
    """Finds the slice with the most to see. A flat volume is cut in its plane, or it would show as a strip."""
    is_flat = 2 * min(is_marked.shape) < max(is_marked.shape)
    axis = int(np.argmin(is_marked.shape)) if is_flat else 0
    marked = np.moveaxis(is_marked, axis, 0).sum((1, 2))
    at = int(marked.argmax()) if marked.any() else len(marked) // 2
    return (*[slice(None)] * axis, at)
