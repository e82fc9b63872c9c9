"""A TensorFlow SavedModel that takes a batch of raw inputs of any size and gives what `predict` gives.

The network goes through jax2tf. Whatever depends on the input's size is written in TensorFlow.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from common.config import override
from common.console import log
from data.formats.kspace import CLIP
from data.formats.tfds_store import tensorflow
from data.source import Source
from data.sources.decathlon import Decathlon
from data.sources.fastmri import FastMRI
from data.sources.labelled import Labelled
from data.sources.streamed import centre_box
from training.inference.trained import Trained
from training.inference.windows import window_weight
from training.network import Network, Weights
from training.tasks.classification import Classification
from training.tasks.segmentation import Segmentation

Tensor = Any


def write_saved_model(trained: Trained, folder: Path) -> None:
    tf = tensorflow()
    from jax.experimental import jax2tf

    # The SavedModel may run anywhere, so it takes the precision that every device has.
    experiment = override(trained.experiment, {"train.precision": "float32"})
    source, task, flat = experiment.data, experiment.task, trained.weights.flat()
    module = tf.Module()
    module.weights = [tf.Variable(leaf, trainable=False) for leaf in flat.values()]

    def predict(leaves: list[jax.Array], inputs: jax.Array) -> jax.Array:
        return Network(experiment).predict(Weights.from_flat(dict(zip(flat, leaves, strict=True))), inputs)

    converted = jax2tf.convert(
        predict,
        polymorphic_shapes=[None, "batch, ..."],
        with_gradient=False,
        native_serialization_platforms=("cpu", "cuda"),
    )
    own_floats = not (source.pixels or isinstance(source, Decathlon | FastMRI))
    own_preparation = own_floats or type(source).prepare not in (Source.prepare, Labelled.prepare)
    if own_preparation:
        log.warning("This source prepares its inputs in Python, so the SavedModel takes them already prepared.")

    def network(inputs: Tensor) -> Tensor:
        return converted(list(module.weights), tf.ensure_shape(inputs, [None, *source.size, source.channels]))

    def serve(inputs: Tensor) -> dict[str, Tensor]:
        if isinstance(source, FastMRI):
            return {"reconstruction": _reconstruct(network, inputs, source.size)}
        if source.windowed and isinstance(task, Segmentation):
            prepared = _standardize(inputs, source) if isinstance(source, Decathlon) else inputs
            outputs = _sliding_window(network, prepared, source.size, task.overlap, len(source.classes))
        else:
            outputs = network(inputs if own_preparation else _prepare(inputs, source))
        if isinstance(task, Segmentation):
            outputs = outputs if source.windowed else tf.image.resize(outputs, tf.shape(inputs)[1:3])
            return {"mask": tf.cast(tf.argmax(outputs, -1), tf.uint8)}
        if isinstance(task, Classification):
            return {
                "probabilities": tf.nn.softmax(outputs),
                "label": tf.gather(source.class_names(), tf.argmax(outputs, -1)),
            }
        return {"outputs": outputs}

    spec = tf.TensorSpec(
        [None] * (1 + source.rank) + [source.channels], tf.uint8 if source.pixels else tf.float32, "inputs"
    )
    module.serve = tf.function(serve, input_signature=[spec], autograph=False)
    module.class_names = tf.Variable(source.class_names(), dtype=tf.string, trainable=False)
    tf.saved_model.save(
        module, str(folder), module.serve, tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    )


def _prepare(images: Tensor, source: Source) -> Tensor:
    tf = tensorflow()
    box = centre_box(tf.shape(images)[1], tf.shape(images)[2], getattr(source, "centre_crop", None))
    top, left, height, width = tf.unstack(box)
    images = images[:, top : top + height, left : left + width]
    return tf.cast(
        tf.round(tf.image.resize(images, source.size, antialias=getattr(source, "antialias", True))), tf.uint8
    )


def _standardize(volumes: Tensor, source: Decathlon) -> Tensor:
    tf, channels = tensorflow(), []
    low, high = source.window
    for channel, values in enumerate(tf.unstack(volumes, axis=-1)):
        if source.is_ct(channel):
            channels.append((2 * tf.clip_by_value(values, low, high) - low - high) / (high - low))
        else:
            wide = tf.cast(values, tf.float64)
            mean, variance = tf.nn.weighted_moments(wide, [1, 2, 3], tf.cast(values != 0, tf.float64), keepdims=True)
            channels.append((wide - mean) / tf.where(variance > 0, tf.sqrt(variance), 1))
    return tf.stack([tf.cast(values, tf.float16) for values in channels], -1)


def _centred(x: Tensor, size: tuple[int, ...]) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """`x` centred in zeros where it is smaller than `size`, and the function that cuts those off again."""
    tf = tensorflow()
    shape = tf.shape(x)[1:-1]
    missing = tf.maximum(size - shape, 0)
    before, after = (tf.pad(n // 2, [[1, 1]]) for n in (missing, missing + 1))
    return tf.pad(x, tf.stack([before, after], 1)), lambda y: tf.slice(
        y, before, tf.pad(shape, [[1, 1]], constant_values=-1)
    )


def _reconstruct(network: Callable[[Tensor], Tensor], images: Tensor, size: tuple[int, ...]) -> Tensor:
    tf = tensorflow()
    top, left = tf.unstack(tf.maximum(tf.shape(images)[1:3] - size, 0) // 2)
    images = images[:, top : top + size[0], left : left + size[1]]
    mean, variance = tf.nn.moments(images, [1, 2], keepdims=True)
    count = tf.cast(tf.size(images[0]), tf.float32)
    std = tf.sqrt(variance * count / (count - 1))
    padded, cut = _centred(tf.clip_by_value(tf.math.divide_no_nan(images - mean, std), -CLIP, CLIP), size)
    return (cut(network(padded)) * std + mean)[..., 0]


def _sliding_window(
    network: Callable[[Tensor], Tensor], x: Tensor, window: tuple[int, ...], overlap: float, classes: int
) -> Tensor:
    """The weighted sum over the windows that `training.inference.windows` visits. Its argmax needs no division."""
    tf = tensorflow()
    x, cut = _centred(x, window)
    shape, starts = tf.shape(x)[1:-1], []
    for axis, side in enumerate(window):
        room = tf.cast(shape[axis] - side, tf.float64)
        count = tf.cast(tf.math.ceil(room / max(side * (1 - overlap), 1)), tf.int32) + 1
        starts.append(tf.cast(tf.round(tf.linspace(0 * room, room, count)), tf.int32))
    corners = tf.reshape(tf.stack(tf.meshgrid(*starts, indexing="ij"), -1), [-1, len(window)])
    offsets = np.moveaxis(np.indices(window, np.int32), 0, -1)
    batch_last = functools.partial(tf.transpose, perm=[*range(1, len(window) + 1), 0, len(window) + 1])

    def add(total: Tensor, corner: Tensor) -> Tensor:
        outputs = network(tf.slice(x, tf.pad(corner, [[1, 1]]), [-1, *window, -1])) * window_weight(window)
        return tf.tensor_scatter_nd_add(total, offsets + corner, batch_last(outputs))

    total = tf.foldl(add, corners, tf.zeros(tf.concat([shape, [tf.shape(x)[0], classes]], 0)), parallel_iterations=1)
    return cut(tf.transpose(total, [len(window), *range(len(window)), len(window) + 1]))
