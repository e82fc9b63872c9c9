"""The steps before and after the network, for inputs of any size. Each is written once, for ONNX and TensorFlow."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kireji.data.formats.images.intensity import LUMA
from kireji.data.preparation import AsGiven, FromValues, Resized, Slices, Standardized
from kireji.data.source import Source
from kireji.training.tasks.base import Task

Value = Any
"""A tensor of the back end. Images and volumes are `[batch, *space, channels]`."""
Results = dict[str, Value]
Undo = Callable[[Results], Results]


class Ops:
    """Builds a back end's graph. `ops.Add(x, 1.0)` applies the ONNX operator of that name."""

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        return functools.partial(self.apply, operator)

    def apply(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        """Applies an operator. Inputs that are no tensors become constants, by `as_array`."""
        raise NotImplementedError

    def cast(self, x: Value, dtype: Any) -> Value:
        raise NotImplementedError

    def bilinear(self, images: Value, sides: Any, antialias: bool) -> Value:
        raise NotImplementedError

    def until_stable(self, step: Callable[["Ops", Value], Value], x: Value) -> Value:
        """Repeats a `step` on int32 values until it changes nothing."""
        raise NotImplementedError

    def sides(self, x: Value) -> Value:
        return self.Shape(x, start=1, end=-1)

    def cropped(self, x: Value, corner: Any, sides: Any) -> Value:
        ends = self.Concat(self.Shape(x, end=1), self.Add(corner, sides), self.Shape(x, start=-1), axis=0)
        return self.Slice(x, self.Concat([0], corner, [0], axis=0), ends)

    def padded(self, x: Value, before: Any, after: Any, value: Any = 0.0) -> Value:
        return self.Pad(x, self.Concat([0], before, [0, 0], after, [0], axis=0), value)

    def centred(self, x: Value, size: tuple[int, ...]) -> tuple[Value, Callable[[Value], Value]]:
        """Centres `x` in zeros where it is smaller than `size`. Also returns the function that cuts those off."""
        sides = self.sides(x)
        missing = self.Max(self.Sub(size, sides), 0)
        before = self.Div(missing, 2)
        return self.padded(x, before, self.Sub(missing, before)), lambda y: self.cropped(y, before, sides)

    def resized(self, x: Value, sides: Any, rank: int, antialias: bool = False) -> Value:
        """Resizes linearly. Volumes go an axis at a time and without antialiasing, as in `resample`."""
        if rank == 2:
            return self.bilinear(x, sides, antialias)
        for axis in range(rank):
            old, new = (self.cast(self.Gather(lengths, axis), np.float32) for lengths in (self.sides(x), sides))
            at = self.Sub(self.Mul(self.Range(0.5, new, 1.0), self.Div(old, new)), 0.5)
            at = self.Clip(at, 0.0, self.Sub(old, 1.0))
            low, high = (self.Gather(x, self.cast(i, np.int64), axis=1 + axis) for i in (at, self.Ceil(at)))
            share = self.Reshape(self.Sub(at, self.Floor(at)), [-1, *[1] * (rank - axis)])
            x = self.Add(low, self.Mul(self.Sub(high, low), share))
        return x


def as_array(constant: Any) -> np.ndarray:
    """Converts a constant. Python's floats become float32, and NumPy's keep their type."""
    array = np.asarray(constant)
    is_python_float = array.dtype == np.float64 and not isinstance(constant, np.ndarray | np.generic)
    return array.astype(np.float32) if is_python_float else array


def network_dtype(source: Source) -> type[np.generic]:
    return source.pixel_type if source.pixels else np.float32


def raw_format(source: Source) -> tuple[type[np.generic], int | None]:
    """Returns the type of the raw inputs that an export takes, and their channels if those are fixed."""
    if isinstance(preparation := source.preparation(), FromValues):
        return np.float32 if preparation.window else np.uint8, preparation.file_bands
    return network_dtype(source), source.channels


def served(ops: Ops, raw: Value, network: Callable[[Value], Results], source: Source, task: Task) -> Results:
    """Builds the whole way from raw inputs to predictions. `network` gives `Task.exported` for prepared inputs."""
    inputs, undo = prepared(source.preparation(), ops, ops.cast(raw, np.float32), source)
    results = undo(network(inputs))
    if task.served_as == "label":
        likeliest = ops.ArgMax(results["probabilities"], axis=-1, keepdims=0)
        return results | {"label": ops.Gather(np.array(source.class_names(), object), likeliest)}
    if task.served_as == "maps":
        return {"logits": ops.resized(results["outputs"], ops.sides(raw), source.rank)}
    if task.served_as != "mask":
        return results
    scores = results["outputs"]
    if source.windowed and source.tile_scale != 1:  # Blended windows are decided before they are resized.
        one_hot = ops.Equal(ops.ArgMax(scores, axis=-1, keepdims=1), np.arange(len(source.classes)))
        scores = ops.cast(one_hot, np.float32)
    if not source.windowed or source.tile_scale != 1:
        scores = ops.resized(scores, ops.sides(raw), source.rank)
    return {"mask": finished(ops, ops.ArgMax(scores, axis=-1, keepdims=0), source, task)}


def finished(ops: Ops, mask: Value, source: Source, task: Task) -> Value:
    """Does to `[batch, *space]` class numbers what `predict` does: largest components, then the dataset's values."""
    mask, background = ops.Unsqueeze(ops.cast(mask, np.int32), [-1]), np.int32(max(task.background_of(source), 0))
    for label in getattr(task, "largest_component", ()):
        mask = ops.Where(_strays(ops, ops.Equal(mask, np.int32(label)), source.rank), background, mask)
    return in_own_values(ops, ops.Gather(mask, 0, axis=source.rank + 1), source)


def in_own_values(ops: Ops, numbers: Value, source: Source) -> Value:
    if (values := source.class_values) is None:
        return ops.cast(numbers, np.uint8)
    return ops.cast(ops.Gather(values.astype(np.int32), numbers), values.dtype)


def _strays(ops: Ops, region: Value, rank: int) -> Value:
    """Marks what lies outside each example's largest component. Corners connect, and of equals the first stays."""
    shape, sides, nowhere = ops.Shape(region), ops.sides(region), np.int32(2**31 - 1)
    places = ops.cast(ops.Range(0, ops.Size(region), 1), np.int32)

    def spread(ops: Ops, roots: Value) -> Value:
        """Points each position at the lowest root around it, and then at that one's root, to cover ground fast."""
        lowest = ops.Where(region, roots, nowhere)
        for unit in np.eye(rank, dtype=np.int64):
            wider = ops.padded(lowest, unit, unit, nowhere)
            lowest = ops.Min(lowest, ops.Min(ops.cropped(wider, 0 * unit, sides), ops.cropped(wider, 2 * unit, sides)))
        roots = ops.Where(region, lowest, roots)
        return ops.Gather(ops.Reshape(roots, [-1]), roots)

    roots = ops.until_stable(spread, ops.Reshape(places, shape))
    flat_roots, ones = ops.Reshape(roots, [-1]), ops.Reshape(ops.cast(region, np.int32), [-1])
    sizes = ops.ScatterElements(ops.Mul(places, np.int32(0)), flat_roots, ones, reduction="add")
    by_example = ops.Concat(ops.Shape(region, end=1), [-1], axis=0)
    first = ops.Gather(ops.Reshape(places, by_example), 0, axis=1)
    largest = ops.Add(first, ops.cast(ops.ArgMax(ops.Reshape(sizes, by_example), axis=1, keepdims=0), np.int32))
    return ops.And(region, ops.Not(ops.Equal(roots, ops.Reshape(largest, [-1, *[1] * (rank + 1)]))))


def _unchanged(results: Results) -> Results:
    return results


@functools.singledispatch
def prepared(preparation: object, ops: Ops, raw: Value, source: Source) -> tuple[Value, Undo]:
    """Builds the network's inputs, and the function that takes its outputs back to the units of the raw ones.

    All values are float32 here, pixels too.
    """
    raise NotImplementedError


@prepared.register
def _as_given(preparation: AsGiven, ops: Ops, raw: Value, source: Source) -> tuple[Value, Undo]:
    if preparation.scale == 1:
        return raw, _unchanged
    sides = ops.Round(ops.Mul(ops.cast(ops.sides(raw), np.float64), np.float64(preparation.scale)))
    return ops.Round(ops.resized(raw, ops.Max(ops.cast(sides, np.int64), 1), source.rank, antialias=True)), _unchanged


@prepared.register
def _resized(preparation: Resized, ops: Ops, raw: Value, source: Source) -> tuple[Value, Undo]:
    if preparation.centre_crop is not None:
        sides = ops.sides(raw)
        side = ops.Max(ops.Div(ops.Mul(ops.ReduceMin(sides), round(preparation.centre_crop * 1000)), 1000), 1)
        raw = ops.cropped(raw, ops.Div(ops.Sub(sides, side), 2), side)
    return ops.Round(ops.resized(raw, source.size, source.rank, preparation.antialias)), _unchanged


@prepared.register
def _from_values(preparation: FromValues, ops: Ops, raw: Value, source: Source) -> tuple[Value, Undo]:
    if preparation.bands:
        indices: Any = [band - 1 for band in preparation.bands]
    else:  # Grey serves for each colour.
        indices = ops.Where(ops.Less(ops.Shape(raw, start=-1), 3), [0, 0, 0], [0, 1, 2])
    values = ops.Gather(raw, indices, axis=source.rank + 1)
    low, high = np.reshape(preparation.window or (0.0, 255.0), (-1, 2)).astype(np.float64).T
    unit = ops.cast(ops.Div(ops.Sub(ops.cast(values, np.float64), low), high - low), np.float32)
    unit = ops.Where(ops.Or(ops.IsNaN(values), ops.IsInf(values)), 0.0, ops.Clip(unit, 0.0, 1.0))
    pixels = ops.Round(ops.Mul(unit, 2.0**preparation.bits - 1))
    if source.channels == 1 and not preparation.bands:
        pixels = ops.Round(ops.ReduceSum(ops.Mul(pixels, LUMA.astype(np.float32)), [-1]))
    return prepared(preparation.then, ops, pixels, source)


@prepared.register
def _standardized(preparation: Standardized, ops: Ops, raw: Value, source: Source) -> tuple[Value, Undo]:
    channels, space = [], list(range(1, source.rank + 1))
    if not source.windowed:  # The middle of the volume fills the input, with air around a small one.
        empty = np.array([window[0] if window else 0 for window in preparation.windows], np.float32)
        raw, _ = ops.centred(ops.Sub(raw, empty), source.size)
        raw = ops.Add(ops.cropped(raw, ops.Div(ops.Sub(ops.sides(raw), source.size), 2), source.size), empty)
    for number, window in enumerate(preparation.windows):
        values = ops.Gather(raw, [number], axis=source.rank + 1)
        channels.append(_windowed(ops, values, *map(float, window)) if window else _z_scored(ops, values, space))
    inputs = ops.Concat(*channels, axis=-1)
    return ops.cast(ops.cast(inputs, np.float16), np.float32), _unchanged  # Volumes are read in half precision.


def _windowed(ops: Ops, values: Value, low: float, high: float) -> Value:
    return ops.Div(ops.Sub(ops.Clip(values, low, high), (low + high) / 2), (high - low) / 2)


def _z_scored(ops: Ops, values: Value, space: list[int]) -> Value:
    wide, non_zero = ops.cast(values, np.float64), ops.cast(ops.Not(ops.Equal(values, 0.0)), np.float64)
    count = ops.Max(ops.ReduceSum(non_zero, space), np.float64(1))
    centred = ops.Sub(wide, ops.Div(ops.ReduceSum(wide, space), count))
    variance = ops.Div(ops.ReduceSum(ops.Mul(ops.Mul(centred, centred), non_zero), space), count)
    return _divided(ops, ops.cast(centred, np.float32), ops.cast(ops.Sqrt(variance), np.float32))


def _divided(ops: Ops, values: Value, std: Value) -> Value:
    return ops.Div(values, ops.Where(ops.Less(0.0, std), std, 1.0))


@prepared.register
def _slices(preparation: Slices, ops: Ops, raw: Value, source: Source) -> tuple[Value, Undo]:
    images = ops.cropped(raw, ops.Div(ops.Max(ops.Sub(ops.sides(raw), source.size), 0), 2), source.size)
    count = ops.cast(ops.ReduceProd(ops.sides(images)), np.float32)
    mean = ops.Div(ops.ReduceSum(images, [1, 2]), count)
    centred, clip = ops.Sub(images, mean), float(preparation.clip)
    std = ops.Sqrt(ops.Div(ops.ReduceSum(ops.Mul(centred, centred), [1, 2]), ops.Sub(count, 1.0)))
    padded, unpad = ops.centred(ops.Clip(_divided(ops, centred, std), -clip, clip), source.size)

    def undo(results: Results) -> Results:
        return {"reconstruction": ops.Gather(ops.Add(ops.Mul(unpad(results["outputs"]), std), mean), 0, axis=3)}

    return padded, undo
