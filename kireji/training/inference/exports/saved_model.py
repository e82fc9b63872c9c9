"""A TensorFlow SavedModel that takes a batch of raw inputs of any size and gives what `predict` gives.

The predictor goes through jax2tf. Whatever depends on the input's size is built from TensorFlow's own operators.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kireji.data.formats.tfds_store import tensorflow
from kireji.training.inference.exports import steps
from kireji.training.inference.exports.steps import Results, Value
from kireji.training.inference.trained import Trained
from kireji.training.inference.windows import window_weight
from kireji.training.network import Weights


class TensorFlowOps(steps.Ops):
    """Translates the operators of the steps to TensorFlow's."""

    def __init__(self) -> None:
        tf = self.tf = tensorflow()
        self.operators: dict[str, Callable[..., Value]] = {
            "Add": tf.add, "Sub": tf.subtract, "Mul": tf.multiply, "Max": tf.maximum, "Min": tf.minimum,
            "Round": tf.round, "Floor": tf.floor, "Ceil": tf.math.ceil, "Sqrt": tf.sqrt, "Clip": tf.clip_by_value,
            "Less": tf.less, "Equal": tf.equal, "IsNaN": tf.math.is_nan, "IsInf": tf.math.is_inf, "Where": tf.where,
            "And": tf.logical_and, "Or": tf.logical_or, "Not": tf.logical_not, "Range": tf.range, "Gather": tf.gather,
            "Reshape": tf.reshape, "Slice": tf.strided_slice, "ReduceMin": tf.reduce_min, "ReduceProd": tf.reduce_prod,
            "ReduceSum": functools.partial(tf.reduce_sum, keepdims=True),
            "Size": functools.partial(tf.size, out_type=tf.int64),
            "Shape": lambda x, start=0, end=None: tf.shape(x, tf.int64)[start:end],
            "Div": lambda x, y: x // y if x.dtype.is_integer else x / y,
            "Concat": lambda *xs, axis: tf.concat(xs, axis),
            "Unsqueeze": lambda x, axes: tf.expand_dims(x, axes[0]),
            "ArgMax": lambda x, axis, keepdims: tf.argmax(x, axis)[..., None] if keepdims else tf.argmax(x, axis),
            "Pad": lambda x, pads, value: tf.pad(x, tf.transpose(tf.reshape(pads, [2, -1])), constant_values=value),
            "ScatterElements": lambda x, at, values, reduction: tf.tensor_scatter_nd_add(x, at[:, None], values),
        }  # fmt: skip

    def apply(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        tensors = [x if self.tf.is_tensor(x) else self.tf.constant(steps.as_array(x)) for x in inputs]
        return self.operators[operator](*tensors, **attributes)

    def cast(self, x: Value, dtype: Any) -> Value:
        return self.tf.cast(x, dtype)

    def bilinear(self, images: Value, sides: Any, antialias: bool) -> Value:
        return self.tf.image.resize(images, self.cast(sides, np.int32), antialias=antialias)

    def until_stable(self, step: Callable[[steps.Ops, Value], Value], x: Value) -> Value:
        tf = self.tf

        def body(_: Value, old: Value) -> tuple[Value, Value]:
            return tf.reduce_any((new := step(self, old)) != old), new

        shapes = tf.TensorShape([]), tf.TensorShape([None] * x.shape.rank)
        return tf.while_loop(lambda changed, _: changed, body, (tf.constant(True), x), shapes)[1]


def write(trained: Trained, folder: Path) -> None:
    ops = TensorFlowOps()
    tf = ops.tf
    from jax.experimental import jax2tf

    predictor = trained.predictor
    source, task, flat = predictor.source, predictor.task, trained.weights.flat()

    def forward(leaves: list[jax.Array], inputs: jax.Array) -> dict[str, jax.Array]:
        weights = Weights.from_flat(dict(zip(flat, leaves, strict=True)))
        return task.exported(predictor.outputs(weights, inputs)["main"], source)

    converted = jax2tf.convert(
        forward,
        polymorphic_shapes=[None, "batch, ..."],
        with_gradient=False,
        native_serialization_platforms=("cpu", "cuda"),
    )
    module = tf.Module()
    module.weights = [tf.Variable(leaf, trainable=False) for leaf in flat.values()]
    module.thresholds = {
        key: tf.Variable(value, trainable=False) for key, value in getattr(task, "thresholds", {}).items()
    }
    module.class_names = tf.Variable(source.class_names(), dtype=tf.string, trainable=False)

    def network(inputs: Value) -> Results:
        inputs = tf.ensure_shape(inputs, [None, *source.size, source.channels])
        return converted(list(module.weights), ops.cast(inputs, steps.network_dtype(source)))

    def in_windows(inputs: Value) -> Results:
        overlap, classes = getattr(task, "overlap", 0.5), len(source.classes) + (task.served_as == "maps")
        return {"outputs": _sliding_window(ops, network, inputs, source.size, overlap, classes)}

    def serve(inputs: Value) -> Results:
        is_tiled = source.windowed and task.served_as in ("mask", "maps")
        return steps.served(ops, inputs, in_windows if is_tiled else network, source, task)

    dtype, channels = steps.raw_format(source)
    spec = tf.TensorSpec([None] * (1 + source.rank) + [channels], dtype, "inputs")
    module.serve = tf.function(serve, input_signature=[spec], autograph=False)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(folder), module.serve, options)


def run(folder: Path, raw: np.ndarray) -> dict[str, np.ndarray]:
    model = tensorflow().saved_model.load(str(folder))  # Its variables live only as long as this name.
    return {name: tensor.numpy() for name, tensor in model.serve(raw).items()}


def _corners(shape: Value, window: tuple[int, ...], overlap: float) -> Value:
    """Lists the windows that `windows.sliding_window` visits."""
    tf, starts = tensorflow(), []
    for axis, side in enumerate(window):
        room = tf.cast(shape[axis] - side, tf.float64)
        count = tf.cast(tf.math.ceil(room / max(side * (1 - overlap), 1)), tf.int32) + 1
        starts.append(tf.cast(tf.round(tf.linspace(0 * room, room, count)), tf.int32))
    return tf.reshape(tf.stack(tf.meshgrid(*starts, indexing="ij"), -1), [-1, len(window)])


def _sliding_window(
    ops: TensorFlowOps,
    network: Callable[[Value], Results],
    x: Value,
    window: tuple[int, ...],
    overlap: float,
    classes: int,
) -> Value:
    """Blends the windows' outputs by their weights, which are summed in a further channel."""
    tf, rank = tensorflow(), len(window)
    x, unpad = ops.centred(x, window)
    batch, shape = tf.shape(x)[0], tf.shape(x)[1:-1]
    # A scatter indexes the leading axes, so the sum is held with space first.
    space_first, batch_first = [*range(1, rank + 1), 0, rank + 1], [rank, *range(rank), rank + 1]
    offsets = np.moveaxis(np.indices(window, np.int32), 0, -1)

    def add(total: Value, corner: Value) -> Value:
        outputs = network(ops.cropped(x, ops.cast(corner, np.int64), window))["outputs"]
        outputs = tf.concat([outputs, tf.ones_like(outputs[..., :1])], -1) * window_weight(window)
        return tf.tensor_scatter_nd_add(total, offsets + corner, tf.transpose(outputs, space_first))

    zeros = tf.zeros(tf.concat([shape, [batch, classes + 1]], 0))
    total = tf.foldl(add, _corners(shape, window, overlap), zeros, parallel_iterations=1)
    return unpad(tf.transpose(total[..., :-1] / total[..., -1:], batch_first))
