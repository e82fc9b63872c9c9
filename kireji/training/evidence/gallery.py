"""Chooses which examples get a picture, as a split's batches go by."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from PIL import Image

from kireji.data.examples import IGNORE
from kireji.data.formats.images import resize, resize_mask
from kireji.training.tasks.base import Picture, Stats

PICTURES = 8
_ALBUM, _ALBUM_SIDE = 200, 320
_WRONG = np.array([255, 40, 40], np.uint8)

Draw = Callable[[np.ndarray], list[Picture]]
"""The pictures of some rows of the present batch."""


class Gallery:
    """Collects this host's pictures: fixed examples, the worst cases and an album."""

    def __init__(self, batches: int, examples: int, has_album: bool) -> None:
        self.fixed: list[Picture] = []
        """The same examples at every evaluation."""
        self.album: dict[int, Picture] = {}
        """Small pictures of many examples by index, for `compare` to pick from."""
        self._worst: list[tuple[float, Picture]] = []
        self._fixed_batches = set(np.linspace(0, batches - 1, PICTURES).astype(int).tolist())
        self._album_every = math.ceil(examples / _ALBUM) if has_album else 0

    @property
    def worst(self) -> list[Picture]:
        return [picture for _, picture in self._worst]

    def see(self, number: int, rows: np.ndarray, draw: Draw) -> None:
        """Keeps the fixed examples of the batch with this number."""
        if number in self._fixed_batches:
            self.fixed = (self.fixed + draw(rows[: math.ceil(PICTURES / len(self._fixed_batches))]))[:PICTURES]

    def study(self, rows: np.ndarray, indices: np.ndarray, scores: Stats, shortfall: np.ndarray, draw: Draw) -> None:
        """Keeps a batch's worst cases and album pictures. All the arrays are about the batch's `rows`."""
        bar = self._worst[-1][0] if len(self._worst) == PICTURES else -np.inf
        worst = [at for at in np.argsort(-shortfall, kind="stable")[:PICTURES] if shortfall[at] > bar]
        kept = np.flatnonzero(indices % self._album_every == 0).tolist() if self._album_every else []
        places = sorted({*worst, *kept})
        for at, picture in zip(places, draw(rows[places]) if places else (), strict=True):
            if at in worst:
                self._worst.append((shortfall[at], _with_errors(_with_score(picture, scores, at))))
            if at in kept:
                self.album[int(indices[at])] = _with_errors(_shrunk(picture))
        self._worst = sorted(self._worst, key=lambda entry: -entry[0])[:PICTURES]


def _with_score(picture: Picture, scores: Stats, at: int) -> Picture:
    shown = [f"{name} {column[at]:.3g}" for name, column in scores.items() if column.dtype.kind == "f"][:1]
    return replace(picture, caption="\n".join([*shown, picture.caption]))


def _with_errors(picture: Picture) -> Picture:
    if not {"truth", "prediction"} <= picture.masks.keys():
        return picture
    truth, prediction = (resize_mask(picture.masks[name], picture.image.shape[:2]) for name in ("truth", "prediction"))
    is_wrong = (truth != prediction) & (truth != IGNORE)
    dimmed = picture.image.max(-1, keepdims=True) // 2
    return replace(picture, maps=picture.maps | {"errors": np.where(is_wrong[..., None], _WRONG, dimmed)})


def _shrunk(picture: Picture) -> Picture:
    image = Image.fromarray(picture.image)
    image.thumbnail((3 * _ALBUM_SIDE, _ALBUM_SIDE))
    masks = {name: resize_mask(np.asarray(mask), image.size[::-1]) for name, mask in picture.masks.items()}
    drawings = {name: array for name, array in picture.maps.items() if array.shape == picture.image.shape}
    maps = {name: resize(array, image.size[::-1]) for name, array in drawings.items() if array.dtype == np.uint8}
    return Picture(np.asarray(image), picture.caption, masks, maps)
