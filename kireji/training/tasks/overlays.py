"""Draws a predicted mask over its image, or over three planes through its volume."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from kireji.data.formats import images
from kireji.data.source import Case
from kireji.training.tasks.base import displayed

_SIDE, _GAP = 384, 4


def of(case: Case, mask: np.ndarray, background: int, draw: Callable = images.overlay) -> Image.Image | None:
    if case.picture is not None:
        return Image.fromarray(draw(case.picture, mask))
    if case.original is None or mask.ndim != 3:
        return None
    marked, lengths = mask != background, np.multiply(mask.shape, case.original.spacing or 1)
    sides = np.maximum(np.rint(lengths * _SIDE / lengths.max()), 1).astype(int)
    sheet = Image.new("RGB", (3 * (_SIDE + _GAP) - _GAP, 2 * _SIDE + _GAP))
    for column, axis in enumerate((2, 1, 0)):  # Axial, coronal and sagittal, each where it shows the most.
        counts = marked.sum(tuple({0, 1, 2} - {axis}))
        at, shape = counts.argmax() if counts.any() else len(counts) // 2, tuple(np.delete(sides, axis).tolist())
        # The network's input is windowed as the run has it.
        inputs = case.inputs[0].take((2 * at + 1) * case.inputs.shape[1 + axis] // (2 * len(counts)), axis)
        image = images.resize(displayed(inputs[..., :1]), shape)
        for row, panel in enumerate([image, draw(image, images.resize_mask(mask.take(at, axis), shape))]):
            corner = np.array([column, row]) * (_SIDE + _GAP) + (_SIDE - np.array(shape)) // 2
            sheet.paste(Image.fromarray(np.rot90(panel)), tuple(corner.tolist()))
    return sheet
