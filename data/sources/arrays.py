"""Makes a source of NumPy arrays."""

import hashlib
from dataclasses import InitVar, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kireji.common.cache import cached
from kireji.common.errors import UserError
from kireji.data import identity
from kireji.data.examples import IGNORE, InMemory
from kireji.data.source import Source, Splits
from kireji.data.splitting import held_out

Pair = tuple[Any, Any]
_FAR_FROM_NORMALISED = 100


@dataclass(frozen=True)
class Arrays(Source, kind="arrays"):
    """Trains on NumPy arrays, and infers the size, the channels and the classes from them.

    The arrays are copied into the cache, so that the run resumes and evaluates without your process.

    Args:
        train: `(x, y)`. `x` is `[examples, *space, channels]` with two or three axes of space; grey images may lack the
            last axis. Whole numbers from 0 to 255 are pixels, and floats must be normalised already. `y` holds a label
            for each example (whole numbers or text), values (floats, or a row each), or masks of `x`'s shape.
        valid: The same. By default a tenth of `train`.
        test: The same, if there is any.

    Example:
        >>> dataclasses.replace(kireji.get("vit_folder"), data=kireji.Arrays(train=(x, y)))
    """

    holds: Literal["label", "mask", "values"] = "label"
    axes: Literal[2, 3] = 2
    are_pixels: bool = True
    """These three follow from the arrays: what `y` holds, the axes of space, and whether `x` holds pixels."""
    train: InitVar[Pair | None] = None
    valid: InitVar[Pair | None] = None
    test: InitVar[Pair | None] = None

    target = property(lambda self: self.holds)  # type: ignore[assignment]
    rank = property(lambda self: self.axes)  # type: ignore[assignment]
    pixels = property(lambda self: self.are_pixels)  # type: ignore[assignment]

    def __post_init__(self, train: Pair | None, valid: Pair | None, test: Pair | None) -> None:
        if train is None:
            return
        given = {"train": train, "valid": valid, "test": test}
        inputs, targets = {}, {}
        for name, pair in ((name, pair) for name, pair in given.items() if pair is not None):
            inputs[name], targets[name] = _checked(name, pair)
        if len({(x.shape[1:], x.dtype, targets[name].shape[1:]) for name, x in inputs.items()}) > 1:
            raise UserError("Arrays: the examples of train, valid and test must have one shape and one type.")
        x, y = inputs["train"], targets["train"]
        is_label = y.ndim == 1 and y.dtype.kind != "f"
        holds = "mask" if y.shape == x.shape[:-1] else "label" if is_label else "values"
        classes, targets = self._encoded(holds, targets)
        arrays = {f"{name}_{side}": found[name] for side, found in (("x", inputs), ("y", targets)) for name in inputs}

        def build(folder: Path) -> None:
            for name, array in arrays.items():
                np.save(folder / name, array)

        key = [
            (name, a.shape, a.dtype.str, hashlib.sha256(np.ascontiguousarray(a).data).hexdigest())
            for name, a in arrays.items()
        ]
        shape = {"size": x.shape[1:-1], "channels": x.shape[-1], "axes": x.ndim - 2, "are_pixels": x.dtype == np.uint8}
        inferred = {"dir": str(cached("arrays", key, build)), "classes": classes, "holds": holds, **shape}
        for name, value in inferred.items():
            object.__setattr__(self, name, value)

    def _encoded(self, holds: str, targets: dict[str, np.ndarray]) -> tuple[tuple[str, ...], dict[str, np.ndarray]]:
        """Returns the names of the classes or values, and the targets as training takes them."""
        rows: dict[str, np.ndarray]
        if holds == "values":
            rows = {name: y.reshape(len(y), -1).astype(np.float32) for name, y in targets.items()}
            if targets["train"].ndim > 2 or not all(np.isfinite(y).all() for y in rows.values()):
                raise UserError("Arrays: y must hold labels, rows of finite values, or masks of the shape of x.")
            names = [f"value_{column}" for column in range(rows["train"].shape[1])]
        else:
            values = np.unique(np.concatenate([np.unique(y) for y in targets.values()]))
            if holds == "mask" and (values.dtype.kind not in "buif" or (values % 1).any() or len(values) > IGNORE):
                raise UserError(f"Arrays: masks must hold whole numbers, of at most {IGNORE} classes.")
            is_void = holds == "mask" and len(values) > 2 and values[-1] == IGNORE and values[-2] == len(values) - 2
            numbers = np.append(np.arange(len(values) - 1), IGNORE if is_void else len(values) - 1)
            dtype = np.uint8 if holds == "mask" else np.int32
            rows = {name: numbers.astype(dtype)[np.searchsorted(values, y)] for name, y in targets.items()}
            names = [
                f"class_{int(value)}" if holds == "mask" else str(value) for value in values[: len(values) - is_void]
            ]
        if len(self.classes) not in (0, len(names)):
            raise UserError(f"Arrays: `classes` has {len(self.classes)} names, but y has {len(names)}.")
        return self.classes or tuple(names), rows

    def load(self) -> Splits:
        root, found = Path(self.dir or ""), {}
        for name in (name for name in ("train", "valid", "test") if (root / f"{name}_x.npy").exists()):
            x, y = (np.load(root / f"{name}_{side}.npy", mmap_mode="r") for side in "xy")
            if x.shape[1:-1] != self.size:
                raise UserError(f"--data.size must stay {x.shape[1:-1]}, the size of the arrays.")
            found[name] = InMemory({"inputs": x, "targets": y}, [f"{name}/{row}" for row in range(len(x))])
            found[name].ids = np.array([identity.content_id(example) for example in x], np.uint64)
        if not (train := found.get("train")):
            raise UserError("The cache does not hold this run's arrays. Give them as kireji.Arrays(train=(x, y)).")
        if "valid" not in found:  # By content, so that copies stay together.
            labels = None if train.labels is None else train.labels.tolist()
            carved = held_out(list(map(str, np.asarray(train.ids))), 0.1, labels)
            train, found["valid"] = train.select(~carved), train.select(carved)
        masks = (train.arrays["targets"][row].ravel() for row in train.stored if self.holds == "mask")
        counts = [np.bincount(mask, minlength=IGNORE + 1)[: len(self.classes)] for mask in masks]
        pixels = np.sum(counts, 0) if counts else None
        return Splits(train, found["valid"], found.get("test"), self.classes, root.name, counts=pixels)


def _checked(name: str, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
    """Returns `x` with a channel axis, in uint8 or float32, and `y`."""
    x, y = map(np.asarray, pair)
    y = np.array(y.tolist()) if y.dtype == object else y
    if y.shape == (*x.shape[:-1], 1) and y.ndim > 2:
        y = y[..., 0]
    if x.ndim == 3 or y.shape == x.shape:
        x = x[..., None]
    if x.ndim not in (4, 5) or x.shape[-1] > max(4, min(x.shape[1:-1]) - 1):
        raise UserError(f"Arrays: x of {name} is {x.shape}, not [examples, *space, channels]. Put the channels last.")
    if y.shape[:1] != x.shape[:1] or not len(x):
        raise UserError(f"Arrays: {name} has {len(x)} examples in x, and y is {y.shape}.")
    if x.dtype.kind in "iu" and x.min() >= 0 and x.max() <= 255:
        return x.astype(np.uint8, copy=False), y
    if not max(-float(x.min()), float(x.max())) < _FAR_FROM_NORMALISED:
        raise UserError(
            f"Arrays: x of {name} runs from {x.min()} to {x.max()}. Give uint8 pixels, or normalised floats."
        )
    return x.astype(np.float32, copy=False), y
