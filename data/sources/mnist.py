"""MNIST (LeCun, Cortes and Burges), from TFDS or IDX files, held in memory."""

import gzip
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np

from kireji.common.config import Count, Range
from kireji.common.errors import UserError, brief
from kireji.data import files
from kireji.data.cache import decode_once, hashed
from kireji.data.examples import InMemory
from kireji.data.formats import images, tfds_store
from kireji.data.source import Splits
from kireji.data.sources.labelled import Labelled
from kireji.data.splitting import carve

_LAYOUT = "It must hold IDX files such as train-images-idx3-ubyte.gz, or be a TFDS directory with mnist."


@dataclass(frozen=True)
class MNIST(Labelled, kind="mnist"):
    """Reads MNIST's handwritten digits.

    Example:
        >>> kireji.MNIST(classes=("3", "8"))
    """

    size: tuple[Count, ...] = (28, 28)
    channels: Count = 1
    test_fraction: Annotated[float, Range(0.0001, 0.5)] = 0.1
    """Where the files hold only one split, the share of it that is carved for test."""

    published: ClassVar = True

    def default_classes(self) -> tuple[str, ...]:
        return self.classes or tuple("0123456789")[: self.num_classes]

    def read_splits(self) -> Splits:
        local = self.dir and "://" not in self.dir
        found = [split for part in ("train", "t10k") if local and (split := self._from_idx(part))] or self._from_tfds()
        splits = [examples for examples, _ in found]
        train, test = splits if len(splits) == 2 else carve(splits[0], self.test_fraction)
        return Splits(train, None, test, tuple("0123456789"), "".join(content for _, content in found))

    def _from_idx(self, part: str) -> tuple[InMemory, str] | None:
        def named(kind: str, rank: int) -> Path | None:
            names = (f"{part}-{kind}{dot}idx{rank}-ubyte{gz}" for dot in "-." for gz in (".gz", ""))
            return files.child(self.folder(_LAYOUT), *names)

        pictures, labels = named("images", 3), named("labels", 1)
        if not pictures:
            return None
        if not labels:
            raise UserError(f"{pictures} has no {part}-labels-idx1-ubyte beside it.")
        digits, targets = _read_idx(pictures, 3), _read_idx(labels, 1)
        if len(digits) != len(targets):
            raise UserError(f"{pictures} has {len(digits):,} images, but {labels} has {len(targets):,} labels.")
        inputs = np.stack([self.prepare(digit) for digit in digits[..., None].repeat(self.channels, -1)])
        names = [f"{part}/{index}" for index in range(len(digits))]
        return InMemory({"inputs": inputs, "targets": targets.astype(np.int32)}, names), str(hashed(digits.tobytes()))

    def _from_tfds(self) -> list[tuple[InMemory, str]]:
        if self.dir and not tfds_store.find("mnist", self.dir):
            raise UserError(f"--data.dir: {self.dir} is not MNIST. {_LAYOUT}")
        builder = tfds_store.find_or_download("mnist", self.dir)

        def split(name: str) -> tuple[InMemory, str]:
            records, indices = tfds_store.open_split(builder, name)

            def decode(index: int) -> dict[str, np.ndarray]:
                file = records.read(index)["image"]
                return {"inputs": self.prepare(images.read_image(file, self.channels)), "hash": hashed(file)}

            key = (records.key, self.size, self.channels, self.centre_crop)
            arrays, content = decode_once("mnist", key, indices.tolist(), decode)
            examples = {"inputs": arrays["inputs"], "targets": records.labels[indices]}
            return InMemory(examples, records.names[indices]), content

        return [split(name) for name in ("train", "test") if name in builder.info.splits]


def _read_idx(path: Path, rank: int) -> np.ndarray:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data  # Browsers unpack it and keep the name.
        shape = np.frombuffer(data, ">u4", rank, 4).tolist()
        if data[:4] != bytes([0, 0, 8, rank]) or len(data) != 4 + 4 * rank + math.prod(shape):
            raise ValueError("its size does not match its header")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path} is truncated or not an IDX file ({brief(error)}). Download it again.") from error
    return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(shape)
