"""ImageNet in MLPerf's TFRecord shards, and the converter that writes them."""

import io
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from kireji.common.console import progress
from kireji.common.errors import UserError, bullets
from kireji.data.formats import images, tfds_store
from kireji.data.formats.records import Shards
from kireji.data.source import Splits
from kireji.data.sources.imagenet import ImageNet, synsets
from kireji.data.sources.streamed import Encoded

SHARDS = {"train": 1024, "validation": 128}
_LAYOUT = (
    "It must hold shards such as train-00000-of-01024. The `convert` command writes them from raw ImageNet folders."
)


@dataclass(frozen=True)
class MLPerf(ImageNet, kind="mlperf"):
    """Reads ImageNet from MLPerf's shards, with `image/encoded`, and `image/class/label` counted from 1.

    Example:
        >>> kireji.MLPerf(dir="shards")
    """

    antialias: ClassVar = False

    def read_splits(self) -> Splits:
        root = tfds_store.as_path(self.dir) if self.dir and "://" in self.dir else self.folder(_LAYOUT)
        train, valid = (self._shards(root, split) for split in SHARDS)
        if not (train or valid):
            raise UserError(f"--data.dir: {root} has no MLPerf shards. {_LAYOUT}")
        return Splits(train, valid, None, synsets())

    def _shards(self, root: Any, split: str) -> Encoded | None:
        found = [path for pattern in (f"{split}-*", f"{split}/{split}-*") for path in root.glob(pattern)]
        if not (found := sorted(path for path in found if re.fullmatch(r"\w+-\d{5}-of-\d{5}", path.name))):
            return None
        total = int(found[0].name[-5:])
        if missing := sorted({_shard_name(split, i, total) for i in range(total)} - {path.name for path in found}):
            raise UserError(f"These shards are missing from {root}:{bullets(missing, 5)}\nCopy or convert them again.")
        return self.from_records(Shards(found, "image/class/label"), "image/encoded", first_label=1)


def _shard_name(split: str, number: int, total: int) -> str:
    return f"{split}-{number:05d}-of-{total:05d}"


def convert(raw: str, output: Path) -> dict[str, int]:
    """Writes the shards into an empty folder, fewer for a small dataset. Returns each split's number of images."""
    found = ImageNet(dir=raw).read_splits()
    splits = {
        name: split
        for name, split in zip(SHARDS, (found.train, found.valid), strict=True)
        if isinstance(split, Encoded)
    }
    for split, examples in splits.items():
        total = min(SHARDS[split], math.ceil(len(examples) / 32))
        parts = np.array_split(np.random.default_rng(0).permutation(len(examples)), total)
        for number, part in enumerate(progress(parts, f"Writing {split}", total)):
            with tfds_store.tensorflow().io.TFRecordWriter(str(output / _shard_name(split, number, total))) as writer:
                for index in part:
                    writer.write(_record(examples, index))
    return {split: len(examples) for split, examples in splits.items()}


def _record(examples: Encoded, index: int) -> bytes:
    assert examples.labels is not None
    file, name = examples.fetch(examples.stored[index]), examples.name(index)
    with images.opened(file, name, upright=False) as image:
        if image.format != "JPEG" or image.mode == "CMYK":  # Other readers of these shards expect plain JPEGs.
            image.convert("RGB").save(buffer := io.BytesIO(), "JPEG", quality=100)
            file = buffer.getvalue()
    example = tfds_store.tensorflow().train.Example()
    example.features.feature["image/encoded"].bytes_list.value.append(file)
    example.features.feature["image/filename"].bytes_list.value.append(Path(name).name.encode())
    example.features.feature["image/class/label"].int64_list.value.append(int(examples.labels[index]) + 1)
    return example.SerializeToString()
