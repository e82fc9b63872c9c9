"""Kireji's contenders. The step is the one that training compiles."""

import itertools
import json
import os
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.speed.networks import LEARNING_RATE, NETWORKS, WEIGHT_DECAY, WINDOWED, Net
from benchmarks.speed.turns import serve
from kireji import experiments
from kireji.common.config import override
from kireji.data.augment import Augment
from kireji.data.folders.masks import Decathlon, MaskFolder
from kireji.data.formats.tfds_store import tensorflow
from kireji.data.sources.fake import FakeLabels, FakeMasks
from kireji.data.sources.imagenet import ImageNet
from kireji.models.encoder import Encoder
from kireji.models.layers.kernels import bfloat16_is_faster
from kireji.models.unetr import UNETR
from kireji.models.vit import ViT
from kireji.training.experiment import Experiment, Train
from kireji.training.hardware import flops, runtime
from kireji.training.hardware.cpu import keep_freed_memory
from kireji.training.hardware.prefetch import prefetch
from kireji.training.inference.predictor import Predictor
from kireji.training.network import count
from kireji.training.optimizer import Optimizer
from kireji.training.resolve import set_up
from kireji.training.step import Controls, Step
from kireji.training.tasks.classification import Classification
from kireji.training.tasks.segmentation import Segmentation

_PRECISION = os.environ.get("BENCHMARK_PRECISION", "auto")


def hardware() -> None:
    device = jax.local_devices()[0]
    print(json.dumps({"platform": device.platform, "kind": device.device_kind, "bfloat16": _in_bfloat16()}))


def _in_bfloat16() -> bool:
    return _PRECISION == "auto" and bfloat16_is_faster()


def matmul() -> None:
    """FLOP/s of a large matmul, in the precision that training takes."""
    n = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (n, n), jnp.bfloat16 if _in_bfloat16() else jnp.float32)
    square = jax.jit(lambda x: jnp.matmul(x, x, preferred_element_type=jnp.float32))

    def work() -> int:
        square(x).block_until_ready()
        return 2 * n**3

    serve(work)


def benchmarked(name: str, batch_size: int) -> Experiment:
    return _experiment(NETWORKS[name], batch_size)


def _experiment(net: Net, batch_size: int) -> Experiment:
    data = {"size": (net.size,) * net.rank, "classes": tuple(map(str, range(net.classes)))}
    encoder = Encoder(width=net.width, depth=12, heads=net.heads, qkv_bias=net.kind == "vit")
    if net.kind == "unetr":
        source = FakeMasks(**data) if net.rank == 2 else Decathlon(fake=True, channels=3, **data)
        parts = source, UNETR(encoder=encoder, norm="instance"), Segmentation()
    else:
        parts = FakeLabels(**data), ViT(encoder=encoder), Classification()
    optimizer = Optimizer(learning_rate=LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    return Experiment(*parts, optimizer=optimizer, train=Train(batch_size=batch_size, precision=_PRECISION))


def step(name: str, batch_size: str) -> None:
    _serve_step(benchmarked(name, int(batch_size)))


def bare_step(name: str) -> None:
    """A registered experiment's step with no input, augmentation, logging or checkpoint."""
    experiment = experiments.get(name)
    _serve_step(replace(experiment, augment=Augment(), data=replace(experiment.data, fake=True)))


def recipe(folder: str, batch_size: str) -> None:
    """`vit_imagenet`'s step as the loop takes it: on files that are read meanwhile, and with its augmentation."""
    keys = {"data.dir": folder, "train.batch_size": batch_size, "train.precision": _PRECISION}
    _serve_step(override(experiments.get("vit_imagenet"), keys), reads=True)


def _serve_step(experiment: Experiment, reads: bool = False) -> None:
    devices = runtime.start(runtime.Hardware(devices=1), onednn=True)
    setup = set_up(experiment, devices)
    network, size = setup.network, experiment.train.batch_size
    advance, rates = Step(network, devices, setup.teachers), np.full(2, LEARNING_RATE, np.float32)
    sharded = map(devices.shard, setup.dataset.train())
    batches = prefetch(sharded) if reads else itertools.repeat(next(sharded))
    state = advance.place(advance.initial_state(setup.first_weights()))

    def work() -> int:
        nonlocal state
        state, _ = advance(state, next(batches), Controls(rates))
        if not devices.lag:  # As in the loop.
            jax.block_until_ready(state)
        return size

    def memory() -> float | None:
        return (devices.local[0].memory_stats() or {}).get("peak_bytes_in_use")

    facts = {"parameters": count(network.spec.params), "flops": flops.step_flops(network), "peak": flops.peak(devices)}
    facts |= {"batch_size": size, "platform": devices.local[0].platform}
    serve(work, lambda: jax.block_until_ready(state), memory, **facts)


def windows(name: str) -> None:
    """From a whole input on the host to its mask there, as `predict` does it."""
    net, shape = WINDOWED[name]
    experiment = _experiment(net, 1)
    devices = runtime.start(runtime.Hardware(devices=1), onednn=True)
    source = MaskFolder(tiles=True) if net.rank == 2 else Decathlon(channels=3)
    data = replace(source, size=experiment.data.size, classes=experiment.data.classes)
    setup = set_up(replace(experiment, data=data), devices, read=False)
    predictor = Predictor(setup.network, devices)
    weights = predictor.placed(setup.first_weights())
    inputs = np.random.default_rng(0).normal(size=(1, *shape, 3)).astype(np.float32)
    facts = {"parameters": count(setup.network.spec.params), "platform": devices.platform}
    serve(lambda: predictor.whole(weights, inputs, shape).size, **facts)


def images(folder: str, batch_size: str) -> None:
    experiment = replace(experiments.get("vit_imagenet"), train=Train(batch_size=int(batch_size)))
    batches = set_up(replace(experiment, data=replace(experiment.data, dir=folder)), runtime.start()).dataset.train()
    serve(lambda: sum(len(next(batches)["inputs"]) for _ in range(20)), warm_each_turn=True)


def bare_images(folder: str, batch_size: str) -> None:
    """The shortest tf.data pipeline that does the same work: no sampler, no resume and JPEGs only."""
    tf, source = tensorflow(), ImageNet()
    paths = [path for path in tf.io.gfile.glob(f"{folder}/train/*/*")[:20_000] if tf.io.is_jpeg(tf.io.read_file(path))]

    def decode(path: object) -> object:
        file = tf.io.read_file(path)
        begin, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(file),
            tf.zeros([0, 0, 4]),
            min_object_covered=0,
            area_range=(0.08, 1),
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(file, tf.concat([begin[:2], size[:2]], 0), channels=3)
        return tf.cast(tf.image.resize(image, source.size), tf.uint8)

    files = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths)).repeat()
    batches = iter(files.map(decode, tf.data.AUTOTUNE).batch(int(batch_size), drop_remainder=True).prefetch(1))
    serve(lambda: sum(len(next(batches).numpy()) for _ in range(20)), warm_each_turn=True)


if __name__ == "__main__":
    keep_freed_memory()
    globals()[sys.argv[1]](*sys.argv[2:])
