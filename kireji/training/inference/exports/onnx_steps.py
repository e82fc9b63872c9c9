"""In ONNX, what a source does before the network and a task does after it, for inputs of any size."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from kireji.data.formats.images.intensity import LUMA
from kireji.data.preparation import AsGiven, FromValues, Resized, Slices, Standardized
from kireji.data.source import Source

Value = str
"""The name of a tensor in the graph."""
Results = dict[str, Value]
Undo = Callable[[Results], Results]
FLOAT, DOUBLE, INT64, UINT8 = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.UINT8


class Graph:
    """`graph.Add(x, 1.0)` adds that operator's node and returns its output. Arrays and numbers become constants."""

    def __init__(self) -> None:
        self.proto = GraphProto(name="kireji")

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        def add(*inputs: Any, name: str | None = None, **attributes: Any) -> Value:
            names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
            output = name or f"step_{len(self.proto.node)}"
            self.proto.node.append(helper.make_node(operator, names, [output], **attributes))
            return output

        return add

    def _constant(self, value: Any) -> Value:
        array = np.asarray(value)
        is_python_float = array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic)
        name = f"constant_{len(self.proto.initializer)}"
        self.proto.initializer.append(
            numpy_helper.from_array(array.astype(np.float32) if is_python_float else array, name)
        )
        return name

    def sides(self, images: Value) -> Value:
        """The height and the width."""
        return self.Shape(images, start=1, end=3)

    def resized(self, images: Value, sides: Any, antialias: bool) -> Value:
        """Bilinear. Runtimes are at their best with the channels first."""
        planes = self.Transpose(images, perm=[0, 3, 1, 2])
        sizes = self.Concat(self.Shape(planes, end=2), sides, axis=0)
        resized = self.Resize(
            planes, "", "", sizes, mode="linear", antialias=int(antialias), exclude_outside=int(antialias)
        )
        return self.Transpose(resized, perm=[0, 2, 3, 1])

    def cropped(self, images: Value, corner: Value, sides: Any) -> Value:
        return self.Slice(images, corner, self.Add(corner, sides), [1, 2])


def _unchanged(results: Results) -> Results:
    return results


@functools.singledispatch
def prepared(preparation: object, graph: Graph, raw: Value, source: Source) -> tuple[Value, Undo]:
    """The network's inputs, and the function that takes its outputs back to the units of the raw ones.

    All values are float32 here, pixels too.
    """
    raise NotImplementedError


@prepared.register
def _as_given(preparation: AsGiven, graph: Graph, raw: Value, source: Source) -> tuple[Value, Undo]:
    if preparation.scale == 1:
        return raw, _unchanged
    sides = graph.Round(graph.Mul(graph.Cast(graph.sides(raw), to=DOUBLE), np.float64(preparation.scale)))
    return graph.Round(graph.resized(raw, graph.Max(graph.Cast(sides, to=INT64), 1), antialias=True)), _unchanged


@prepared.register
def _resized(preparation: Resized, graph: Graph, raw: Value, source: Source) -> tuple[Value, Undo]:
    if preparation.centre_crop is not None:
        sides = graph.sides(raw)
        side = graph.Max(graph.Div(graph.Mul(graph.ReduceMin(sides), round(preparation.centre_crop * 1000)), 1000), 1)
        raw = graph.cropped(raw, graph.Div(graph.Sub(sides, side), 2), side)
    return graph.Round(graph.resized(raw, source.size, preparation.antialias)), _unchanged


@prepared.register
def _from_values(preparation: FromValues, graph: Graph, raw: Value, source: Source) -> tuple[Value, Undo]:
    if preparation.bands:
        indices: Any = [band - 1 for band in preparation.bands]
    else:  # Grey serves for each colour.
        indices = graph.Where(graph.Less(graph.Shape(raw, start=3), 3), [0, 0, 0], [0, 1, 2])
    values = graph.Gather(raw, indices, axis=3)
    low, high = np.reshape(preparation.window or (0.0, 255.0), (-1, 2)).T
    unit = graph.Cast(graph.Div(graph.Sub(graph.Cast(values, to=DOUBLE), low), high - low), to=FLOAT)
    unit = graph.Where(graph.Or(graph.IsNaN(values), graph.IsInf(values)), 0.0, graph.Clip(unit, 0.0, 1.0))
    pixels = graph.Round(graph.Mul(unit, 2.0**preparation.bits - 1))
    if source.channels == 1 and not preparation.bands:
        pixels = graph.Round(graph.ReduceSum(graph.Mul(pixels, LUMA.astype(np.float32)), [3]))
    return prepared(preparation.then, graph, pixels, source)


@prepared.register
def _standardized(preparation: Standardized, graph: Graph, raw: Value, source: Source) -> tuple[Value, Undo]:
    channels = []
    for number, window in enumerate(preparation.windows):
        values = graph.Gather(raw, [number], axis=4)
        channels.append(_windowed(graph, values, *map(float, window)) if window else _z_scored(graph, values))
    return graph.Concat(*channels, axis=4), _unchanged


def _windowed(graph: Graph, values: Value, low: float, high: float) -> Value:
    return graph.Div(graph.Sub(graph.Clip(values, low, high), (low + high) / 2), (high - low) / 2)


def _z_scored(graph: Graph, values: Value) -> Value:
    wide, non_zero = graph.Cast(values, to=DOUBLE), graph.Cast(graph.Not(graph.Equal(values, 0.0)), to=DOUBLE)
    count = graph.Max(graph.ReduceSum(non_zero, [1, 2, 3]), np.float64(1))
    centred = graph.Sub(wide, graph.Div(graph.ReduceSum(wide, [1, 2, 3]), count))
    variance = graph.Div(graph.ReduceSumSquare(graph.Mul(centred, non_zero), [1, 2, 3]), count)
    return _divided(graph, graph.Cast(centred, to=FLOAT), graph.Cast(graph.Sqrt(variance), to=FLOAT))


def _divided(graph: Graph, values: Value, std: Value) -> Value:
    return graph.Div(values, graph.Where(graph.Greater(std, 0.0), std, 1.0))


@prepared.register
def _slices(preparation: Slices, graph: Graph, raw: Value, source: Source) -> tuple[Value, Undo]:
    images = graph.cropped(raw, graph.Div(graph.Max(graph.Sub(graph.sides(raw), source.size), 0), 2), source.size)
    sides, mean = graph.sides(images), graph.ReduceMean(images, [1, 2])
    centred, count = graph.Sub(images, mean), graph.Cast(graph.ReduceProd(sides), to=FLOAT)
    std = graph.Sqrt(graph.Div(graph.ReduceSumSquare(centred, [1, 2]), graph.Sub(count, 1.0)))
    clipped = graph.Clip(_divided(graph, centred, std), -float(preparation.clip), float(preparation.clip))
    missing = graph.Sub(source.size, sides)
    before = graph.Div(missing, 2)
    padded = graph.Pad(clipped, graph.Concat(before, graph.Sub(missing, before), axis=0), 0.0, [1, 2])

    def undo(results: Results) -> Results:
        outputs = graph.cropped(results["outputs"], before, sides)
        return {"reconstruction": graph.Squeeze(graph.Add(graph.Mul(outputs, std), mean), [3])}

    return padded, undo


def ending(served_as: str, graph: Graph, results: Results, raw: Value, source: Source) -> Results:
    """By `Task.served_as`. A windowed model also gives its logits, for the caller to blend."""
    if served_as == "label":
        likeliest = graph.ArgMax(results["probabilities"], axis=-1, keepdims=0)
        return results | {"label": graph.Gather(np.array(source.class_names(), object), likeliest)}
    if served_as != "mask":
        return results
    logits = results["outputs"]
    scores = logits if source.windowed else graph.resized(logits, graph.sides(raw), antialias=False)
    mask = graph.Cast(graph.ArgMax(scores, axis=-1, keepdims=0), to=UINT8)
    return {"mask": mask} | ({"logits": logits} if source.windowed else {})
