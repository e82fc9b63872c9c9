"""A TensorFlow SavedModel that takes a batch of raw inputs of any size and gives what `predict` gives.

The predictor goes through jax2tf. Whatever depends on the input's size is TensorFlow's, in `serving.py`.
"""

from pathlib import Path

import jax
import numpy as np

from kireji.data.formats.tfds_store import tensorflow
from kireji.training.inference.exports import serving
from kireji.training.inference.exports.serving import Tensor
from kireji.training.inference.trained import Trained
from kireji.training.network import Weights


def write(trained: Trained, folder: Path) -> None:
    tf = tensorflow()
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
    module.class_names = tf.Variable(source.class_names(), dtype=tf.string, trainable=False)

    def network(inputs: Tensor) -> dict[str, Tensor]:
        return converted(list(module.weights), tf.ensure_shape(inputs, [None, *source.size, source.channels]))

    def serve(inputs: Tensor) -> dict[str, Tensor]:
        prepared, undo = serving.prepared(source.preparation(), inputs, source)
        return serving.ENDINGS[task.served_as](serving.Request(network, inputs, prepared, undo, source, task))

    module.serve = tf.function(serve, input_signature=[serving.input_spec(source)], autograph=False)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(folder), module.serve, options)


def run(folder: Path, raw: np.ndarray) -> dict[str, np.ndarray]:
    model = tensorflow().saved_model.load(str(folder))  # Its variables live only as long as this name.
    return {name: tensor.numpy() for name, tensor in model.serve(raw).items()}
