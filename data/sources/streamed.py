"""Image sets too large to decode ahead. tf.data decodes and crops what the sampler asks for."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from kireji.common.cache import cached
from kireji.common.config import Range
from kireji.common.errors import brief
from kireji.data.examples import Batch, Examples
from kireji.data.formats import images
from kireji.data.formats.records import Shards
from kireji.data.formats.tfds_store import open_split, tensorflow
from kireji.data.sampler import Plan, Shuffled
from kireji.data.sources.labelled import Labelled


@dataclass(frozen=True)
class Streamed(Labelled, abstract=True):
    random_crop: Annotated[float, Range(0.01, 1)] | None = None
    """Train on random crops of at least this share of the area, with aspect 3/4 to 4/3. None: as in evaluation."""

    def from_records(self, records: Shards, image_key: str, first_label: int = 0) -> "Encoded":
        return Encoded(self, lambda index: records.read(index)[image_key], records.names, records.labels - first_label)

    def from_tfds(self, builder: Any, expression: str, image_key: str = "image", label_key: str = "label") -> "Encoded":
        records, indices = open_split(builder, expression, label_key)
        return self.from_records(records, image_key).select(indices)

    def from_files(
        self, root: Path, key: object, listing: Callable[[], Iterator[tuple[str, int]]], suffix: str = ""
    ) -> "Encoded":
        """Makes examples of the names below `root` and the labels that `listing` gives, once for each `key`."""

        def build(folder: Path) -> None:
            rows = [(os.fsencode(name), label) for name, label in listing()]
            np.save(folder / "names.npy", np.array([name for name, _ in rows], "S"))
            np.save(folder / "labels.npy", np.array([label for _, label in rows], np.int32))

        def fetch(index: int) -> bytes:
            try:
                with open(path := f"{root}/{os.fsdecode(names[index])}{suffix}", "rb", buffering=0) as file:
                    return file.read()
            except OSError as error:
                raise images.BadFile(f"{path}: it cannot be read ({error.strerror})") from error

        folder = cached("listings", (root, key), build)
        names = np.load(folder / "names.npy", mmap_mode="r")
        return Encoded(self, fetch, names, np.load(folder / "labels.npy"))


class Encoded(Examples):
    def __init__(self, source: Streamed, fetch: Callable[[int], bytes], names: np.ndarray, labels: np.ndarray) -> None:
        super().__init__(names, labels)
        self.source, self.fetch = source, fetch

    def stream(self, plan: Plan) -> Iterator[Batch]:
        tf, source, first = tensorflow(), self.source, plan[0]
        failures: list[images.BadFile] = []

        def fetched() -> Iterator[tuple[list[bytes], np.ndarray]]:
            # Threads hide the latency of a network disk. Each takes a run of files, since a task has its price.
            with ThreadPoolExecutor(8) as pool:
                for rows in map(plan.__getitem__, range(len(plan))):
                    runs = np.array_split(self.stored[rows.indices], min(8, 1 + len(rows.indices) // 16))
                    try:
                        files = [file for run in pool.map(lambda run: list(map(self.fetch, run)), runs) for file in run]
                    except images.BadFile as error:
                        failures.append(error)
                        return
                    seeds = np.zeros((len(files), 2), np.int32) if rows.seeds is None else rows.seeds
                    yield np.array(files, object), seeds  # type: ignore[misc]

        random = isinstance(plan, Shuffled) and source.random_crop is not None
        size, auto = len(first.indices), tf.data.AUTOTUNE
        signature = (tf.TensorSpec([size], tf.string), tf.TensorSpec([size, 2], tf.int32))
        pipeline = tf.data.Dataset.from_generator(fetched, output_signature=signature).prefetch(1).unbatch()
        decode = tf.autograph.experimental.do_not_convert(
            lambda file, seed: _decode(source, file, seed if random else None)
        )
        batches = iter(pipeline.map(decode, auto).batch(size, drop_remainder=True).prefetch(1))
        for rows in map(plan.__getitem__, range(len(plan))):
            try:
                inputs = next(batches, None)
            except tf.errors.InvalidArgumentError as error:
                raise self._blame(rows.indices, error) from error
            if inputs is None:
                raise failures[0]
            yield {"inputs": inputs.numpy()}

    def _blame(self, indices: np.ndarray, error: Exception) -> images.BadFile:
        """Finds the image that failed by trying each, since tf.data does not say."""
        tf = tensorflow()
        for index in indices:
            try:
                _decode(self.source, tf.constant(self.fetch(int(self.stored[index]))), None)
            except tf.errors.InvalidArgumentError:
                return images.BadFile(f"{self.name(index)}: this image is damaged. Replace it, then resume.")
        return images.BadFile(f"{self.name(indices[0])}: its batch cannot be decoded ({brief(error)})")


def _decode(source: Streamed, file: Any, seed: Any) -> Any:
    """Decodes an image to the network's size: a random crop if there is a seed, else the evaluation crop."""
    tf = tensorflow()

    def box(shape: Any) -> Any:
        if seed is None:
            return centre_box(shape[0], shape[1], source.centre_crop)
        no_boxes, aspects, areas = tf.zeros([0, 0, 4]), (3 / 4, 4 / 3), (source.random_crop, 1.0)
        begin, size, _ = tf.image.stateless_sample_distorted_bounding_box(
            shape, no_boxes, seed, 0.0, aspects, areas, use_image_if_no_bounding_boxes=True
        )
        return tf.concat([begin[:2], size[:2]], 0)

    def jpeg() -> Any:  # Only the crop is decoded.
        method = "INTEGER_ACCURATE" if seed is None else "INTEGER_FAST"
        return tf.io.decode_and_crop_jpeg(file, box(tf.io.extract_jpeg_shape(file)), channels=3, dct_method=method)

    def other() -> Any:
        image = tf.io.decode_image(file, channels=3, expand_animations=False)
        top, left, height, width = tf.unstack(box(tf.shape(image)), 4)
        return image[top : top + height, left : left + width]

    image = tf.cond(tf.io.is_jpeg(file), jpeg, other)
    image = tf.image.resize(image, source.size, antialias=source.antialias and seed is None)
    image = tf.image.rgb_to_grayscale(image) if source.channels == 1 else image
    return tf.cast(image + 0.5, tf.uint8)


def centre_box(height: Any, width: Any, fraction: float | None) -> Any:
    """Does `images.centre_box` for tensors."""
    tf = tensorflow()
    if fraction is None:
        return tf.stack([0, 0, height, width])
    side = tf.maximum(tf.minimum(height, width) * round(fraction * 1000) // 1000, 1)
    return tf.stack([(height - side) // 2, (width - side) // 2, side, side])
