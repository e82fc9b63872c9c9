"""Decodes checked pairs into the cache: resized, or whole for tiles to be cut from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kireji.common.console import log
from kireji.common.errors import bullets
from kireji.data.cache.decoded import decode_once, hashed
from kireji.data.cache.patches import Store
from kireji.data.examples import Batch, Examples, InMemory, Threaded
from kireji.data.folders.entries import Entry
from kireji.data.folders.segmentation.checking import Checked
from kireji.data.formats import images

if TYPE_CHECKING:
    from kireji.data.folders.masks import MaskFolder


@dataclass(frozen=True)
class Decoded:
    training: Examples
    whole: Examples
    """The same examples, in their form for evaluation."""
    pixels: np.ndarray
    """`[examples, 256]`: the pixels of each class, at the mask's own resolution."""
    kept: np.ndarray
    """The same after resizing."""

    def warn_of_erased(self, entries: Sequence[Entry], classes: Sequence[str], scored_on_originals: bool) -> None:
        had = self.pixels[:, : len(classes)] > 0
        erased = had & (self.kept[:, : len(classes)] == 0)
        lines = [
            f"{name}: from {lost.sum()} of its {present.sum()} masks, such as that of {entries[lost.argmax()].name}"
            for name, lost, present in zip(classes, erased.T, had.T, strict=True)
            if lost.any()
        ]
        if lines:
            where = "from training" if scored_on_originals else "from training and from scores"
            remedy = "--data.tiles=true at --data.scale=1 keeps every pixel, and a larger --data.size keeps more."
            log.warning("Resizing erases these classes, %s:%s\n%s", where, bullets(lines), remedy)


def decode(
    source: "MaskFolder",
    key: object,
    pairs: Sequence[Checked],
    image_files: Mapping[str, Path],
    read_mask: Callable[[Checked], np.ndarray],
) -> Decoded:
    """`key` must cover all that shapes the pixels and the masks, but for `source.size` and `source.scale`."""
    names = [pair.entry.name for pair in pairs]

    def example(pair: Checked) -> Batch:
        inputs = source.prepare(source.read_image(image_files[pair.entry.name]))
        own = read_mask(pair)
        mask = images.resize_mask(own, inputs.shape[:2])
        return {"inputs": inputs, "mask": mask, "pixels": _counted(own), "kept": _counted(mask), "hash": hashed()}

    def against_originals(inputs_at: Callable[[int], np.ndarray]) -> Examples:
        return Threaded(lambda index, _: {"inputs": inputs_at(index), "targets": read_mask(pairs[index])}, names)

    if source.tiles:
        store = Store("tiles", key if source.scale == 1 else (key, source.scale), pairs, example)
        pixels, kept = (np.array([np.array(store.column(i, c)) for i in range(len(pairs))]) for c in ("pixels", "kept"))
        whole = store.whole(names) if source.scale == 1 else against_originals(lambda i: store.column(i, "inputs"))
        return Decoded(store.patches(names, source.size, source.foreground), whole, pixels, kept)
    arrays, _ = decode_once("folders", (key, source.size), pairs, example)
    examples = InMemory({"inputs": arrays["inputs"], "targets": arrays["mask"]}, names)
    whole = against_originals(arrays["inputs"].__getitem__) if source.original_masks else examples
    return Decoded(examples, whole, np.array(arrays["pixels"]), np.array(arrays["kept"]))


def _counted(mask: np.ndarray) -> np.ndarray:
    chunks = np.array_split(mask.ravel(), 1 + mask.size // 2**22)  # `bincount` widens its input to 64 bits.
    return np.sum([np.bincount(chunk, minlength=256) for chunk in chunks], axis=0)
