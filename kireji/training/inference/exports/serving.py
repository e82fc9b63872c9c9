"""In TensorFlow, what a source does before the network and a task does after it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kireji.data.formats.images.intensity import LUMA
from kireji.data.formats.tfds_store import tensorflow
from kireji.data.preparation import AsGiven, FromValues, Resized, Slices, Standardized
from kireji.data.source import Source
from kireji.data.sources.streamed import centre_box
from kireji.training.inference.windows import window_weight

Tensor = Any
Results = dict[str, Tensor]
Undo = Callable[[Results], Results]


def _unchanged(results: Results) -> Results:
    return results


def input_spec(source: Source) -> Any:
    """The shape and type of a batch of raw inputs."""
    tf, preparation = tensorflow(), source.preparation()
    if isinstance(preparation, FromValues):
        bands, are_bytes = preparation.file_bands, not preparation.window
    else:
        bands, are_bytes = source.channels, source.pixels
    return tf.TensorSpec([None] * (1 + source.rank) + [bands], tf.uint8 if are_bytes else tf.float32, "inputs")


@functools.singledispatch
def prepared(preparation: object, inputs: Tensor, source: Source) -> tuple[Tensor, Undo]:
    """The network's inputs, and the function that takes its outputs back to the units of the raw ones."""
    return inputs, _unchanged


@prepared.register
def _as_given(preparation: AsGiven, images: Tensor, source: Source) -> tuple[Tensor, Undo]:
    if preparation.scale == 1:
        return images, _unchanged
    tf = tensorflow()
    size = tf.maximum(tf.round(tf.cast(tf.shape(images)[1:3], tf.float64) * preparation.scale), 1)
    return tf.cast(tf.round(tf.image.resize(images, tf.cast(size, tf.int32), antialias=True)), images.dtype), _unchanged


@prepared.register
def _resized(preparation: Resized, images: Tensor, source: Source) -> tuple[Tensor, Undo]:
    tf = tensorflow()
    top, left, height, width = tf.unstack(centre_box(tf.shape(images)[1], tf.shape(images)[2], preparation.centre_crop))
    cropped = images[:, top : top + height, left : left + width]
    resized = tf.image.resize(cropped, source.size, antialias=preparation.antialias)
    return tf.cast(tf.round(resized), images.dtype), _unchanged


@prepared.register
def _from_values(preparation: FromValues, values: Tensor, source: Source) -> tuple[Tensor, Undo]:
    tf = tensorflow()
    if preparation.bands:
        indices = [band - 1 for band in preparation.bands]
    else:  # Grey serves for each colour.
        indices = tf.where(tf.shape(values)[-1] < 3, [0, 0, 0], [0, 1, 2])
    values = tf.cast(tf.gather(values, indices, axis=-1), tf.float64)
    low, high = np.reshape(preparation.window or (0.0, 255.0), (-1, 2)).T
    unit = tf.where(tf.math.is_finite(values), tf.clip_by_value((values - low) / (high - low), 0, 1), 0)
    pixels = tf.round(unit * (2**preparation.bits - 1))
    if source.channels == 1 and not preparation.bands:
        pixels = tf.round(tf.reduce_sum(pixels * LUMA.astype(np.float64), -1, keepdims=True))
    return prepared(preparation.then, tf.cast(pixels, f"uint{preparation.bits}"), source)


@prepared.register
def _standardized(preparation: Standardized, volumes: Tensor, source: Source) -> tuple[Tensor, Undo]:
    tf = tensorflow()
    channels = zip(tf.unstack(volumes, axis=-1), preparation.windows, strict=True)
    scaled = [_windowed(values, *window) if window else _z_scored(values) for values, window in channels]
    return tf.stack([tf.cast(values, tf.float16) for values in scaled], -1), _unchanged


def _windowed(values: Tensor, low: float, high: float) -> Tensor:
    return (2 * tensorflow().clip_by_value(values, low, high) - low - high) / (high - low)


def _z_scored(values: Tensor) -> Tensor:
    tf = tensorflow()
    wide, non_zero = tf.cast(values, tf.float64), tf.cast(values != 0, tf.float64)
    mean, variance = tf.nn.weighted_moments(wide, [1, 2, 3], non_zero, keepdims=True)
    return (wide - mean) / tf.where(variance > 0, tf.sqrt(variance), 1)


@prepared.register
def _slices(preparation: Slices, images: Tensor, source: Source) -> tuple[Tensor, Undo]:
    tf, (height, width) = tensorflow(), source.size
    top, left = tf.unstack(tf.maximum(tf.shape(images)[1:3] - source.size, 0) // 2)
    images = images[:, top : top + height, left : left + width]
    mean, variance = tf.nn.moments(images, [1, 2], keepdims=True)
    count = tf.cast(tf.size(images[0]), tf.float32)
    std = tf.sqrt(variance * count / (count - 1))
    standardized = tf.math.divide_no_nan(images - mean, std)
    padded, unpad = _centred(tf.clip_by_value(standardized, -preparation.clip, preparation.clip), source.size)
    return padded, lambda results: {"reconstruction": (unpad(results["outputs"]) * std + mean)[..., 0]}


@dataclass(frozen=True)
class Request:
    """One call of the SavedModel."""

    network: Callable[[Tensor], Results]
    raw: Tensor
    inputs: Tensor
    undo: Undo
    source: Source
    task: Any


def _outputs(request: Request) -> Results:
    return request.undo(request.network(request.inputs))


def _label(request: Request) -> Results:
    tf, results = tensorflow(), request.network(request.inputs)
    return results | {"label": tf.gather(request.source.class_names(), tf.argmax(results["probabilities"], -1))}


def _mask(request: Request) -> Results:
    tf, source = tensorflow(), request.source

    def logits(inputs: Tensor) -> Tensor:
        return request.network(inputs)["outputs"]

    if source.windowed:
        scores = _sliding_window(logits, request.inputs, source.size, request.task.overlap, len(source.classes))
        if source.tile_scale != 1:
            scores = tf.image.resize(tf.one_hot(tf.argmax(scores, -1), len(source.classes)), tf.shape(request.raw)[1:3])
    else:
        scores = tf.image.resize(logits(request.inputs), tf.shape(request.raw)[1:3])
    return {"mask": tf.cast(tf.argmax(scores, -1), tf.uint8)}


ENDINGS = {"outputs": _outputs, "label": _label, "mask": _mask}
"""By `Task.served_as`."""


def _centred(x: Tensor, size: tuple[int, ...]) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """`x` centred in zeros where it is smaller than `size`, and the function that cuts those off again."""
    tf = tensorflow()
    shape = tf.shape(x)[1:-1]
    missing = tf.maximum(size - shape, 0)
    before, after = _on_all_axes(missing // 2, 0), _on_all_axes((missing + 1) // 2, 0)
    return tf.pad(x, tf.stack([before, after], 1)), lambda y: tf.slice(y, before, _on_all_axes(shape, -1))


def _on_all_axes(spatial: Tensor, others: int) -> Tensor:
    """A value for each spatial axis, with `others` for the batch and the channels."""
    return tensorflow().pad(spatial, [[1, 1]], constant_values=others)


def _corners(shape: Tensor, window: tuple[int, ...], overlap: float) -> Tensor:
    """The windows that `windows.sliding_window` visits."""
    tf, starts = tensorflow(), []
    for axis, side in enumerate(window):
        room = tf.cast(shape[axis] - side, tf.float64)
        count = tf.cast(tf.math.ceil(room / max(side * (1 - overlap), 1)), tf.int32) + 1
        starts.append(tf.cast(tf.round(tf.linspace(0 * room, room, count)), tf.int32))
    return tf.reshape(tf.stack(tf.meshgrid(*starts, indexing="ij"), -1), [-1, len(window)])


def _sliding_window(
    network: Callable[[Tensor], Tensor], x: Tensor, window: tuple[int, ...], overlap: float, classes: int
) -> Tensor:
    """The weighted sum of the windows' outputs. Its argmax needs no division."""
    tf, rank = tensorflow(), len(window)
    x, unpad = _centred(x, window)
    batch, shape = tf.shape(x)[0], tf.shape(x)[1:-1]
    # A scatter indexes the leading axes, so the sum is held with space first.
    space_first, batch_first = [*range(1, rank + 1), 0, rank + 1], [rank, *range(rank), rank + 1]
    offsets = np.moveaxis(np.indices(window, np.int32), 0, -1)

    def add(total: Tensor, corner: Tensor) -> Tensor:
        outputs = network(tf.slice(x, _on_all_axes(corner, 0), [-1, *window, -1])) * window_weight(window)
        return tf.tensor_scatter_nd_add(total, offsets + corner, tf.transpose(outputs, space_first))

    zeros = tf.zeros(tf.concat([shape, [batch, classes]], 0))
    total = tf.foldl(add, _corners(shape, window, overlap), zeros, parallel_iterations=1)
    return unpad(tf.transpose(total, batch_first))
