"""Random access to encoded examples: files, TFRecord shards and ArrayRecord shards."""

import functools
import os
import struct
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.cache import cached
from common.errors import brief
from data.decoded import attempt_all, refuse, stamps
from data.images import BadFile

_HEADER, _FOOTER = 12, 4
_REMEDY = "Copy or prepare these shards again."


class Records:
    """The records of some shards, in order. A TFRecord's offsets are found once and cached."""

    def __init__(self, shards: Sequence[Any]) -> None:
        self.shards = list(shards)
        self.key = stamps(self.shards)
        self._array_record = ".array_record" in self.shards[0].name
        self._readers: dict[int, Any] = {}
        self._lock = threading.Lock()
        folder = cached("offsets", self.key, self._build_index)
        self.starts = np.load(folder / "starts.npy")
        self._spans = np.load(folder / "spans.npy", mmap_mode="r")

    def __len__(self) -> int:
        return int(self.starts[-1])

    def shard_of(self, index: int) -> int:
        return int(np.searchsorted(self.starts, index, side="right")) - 1

    def name(self, index: int) -> str:
        shard = self.shard_of(index)
        return f"{self.shards[shard].name}#{index - self.starts[shard]}"

    def read(self, index: int) -> bytes:
        shard = self.shard_of(index)
        offset, length = map(int, self._spans[index])
        try:
            if self._array_record:
                with self._lock:
                    return bytes(self._reader(shard).read([offset])[0])
            with _open(self.shards[shard]) as file:
                file.seek(offset)
                record = file.read(length + _FOOTER)
        except (OSError, RuntimeError) as error:
            raise BadFile(f"{self.shards[shard]}: it cannot be read ({brief(error)}). {_REMEDY}") from error
        if record[length:] != _checksum(record[:length]):
            raise BadFile(f"{self.shards[shard]}: record {self.name(index)} is damaged. {_REMEDY}")
        return record[:length]

    def _reader(self, shard: int) -> Any:
        from array_record.python.array_record_module import ArrayRecordReader

        if shard not in self._readers:
            raise_open_file_limit()
            self._readers[shard] = ArrayRecordReader(str(self.shards[shard]), "readahead_buffer_size:0")
        return self._readers[shard]

    def _scan(self, shard: int) -> np.ndarray:
        """The offset and length of each record."""
        try:
            if not self._array_record:
                return _tfrecord_spans(self.shards[shard])
            if not (reader := self._reader(shard)).ok():
                raise OSError("it is truncated or missing")
            return np.stack([np.arange(reader.num_records())] * 2, axis=1)
        except (OSError, RuntimeError) as error:
            raise BadFile(f"{self.shards[shard]}: {brief(error)}") from error

    def _build_index(self, folder: Path) -> None:
        results = list(attempt_all(self._scan, range(len(self.shards)), "Indexing shards"))
        refuse([result for result in results if isinstance(result, BadFile)], _REMEDY)
        spans = [result for result in results if isinstance(result, np.ndarray)]
        np.save(folder / "starts.npy", np.cumsum([0, *map(len, spans)]))
        np.save(folder / "spans.npy", np.concatenate(spans))


def _open(path: Any) -> Any:
    return path.open("rb") if "://" in str(path) else open(path, "rb", buffering=0)


def _tfrecord_spans(path: Any) -> np.ndarray:
    spans, offset = [], 0
    size = path.stat().length if "://" in str(path) else os.path.getsize(path)
    with _open(path) as file:
        while offset < size:
            file.seek(offset)
            header = file.read(_HEADER)
            if len(header) == _HEADER and header[8:] != _checksum(header[:8]):
                raise OSError(f"it is damaged at byte {offset:,}, or is not an uncompressed TFRecord")
            length = int.from_bytes(header[:8], "little")
            spans.append((offset + _HEADER, length))
            offset += _HEADER + length + _FOOTER
    if offset > size:
        raise OSError(f"it is truncated after {len(spans) - 1:,} records")
    return np.array(spans, np.int64).reshape(-1, 2)


def _checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    import google_crc32c

    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def parse(record: bytes) -> dict[str, Any]:
    """The first value of each feature of a `tf.train.Example`."""
    features = _example_type().FromString(record).features.feature
    lists = {name: getattr(f, kind).value for name, f in features.items() if (kind := f.WhichOneof("kind"))}
    return {name: values[0] for name, values in lists.items() if values}


@functools.cache
def _example_type() -> Any:
    from tensorflow_datasets.proto import tf_example_pb2  # Unlike `tf.train`, it does not load TensorFlow.

    return tf_example_pb2.Example


def raise_open_file_limit() -> None:
    """TFDS and ArrayRecord keep a file open for each shard."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
