"""Random access to shards of `tf.train.Example`s, in TFRecord or ArrayRecord format."""

import functools
import struct
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kireji.common.cache import cached
from kireji.common.errors import brief
from kireji.data.cache import run_all, stamps
from kireji.data.formats import buckets
from kireji.data.formats.images import BadFile

_HEADER, _FOOTER = 12, 4
_NAME_KEYS = ("file_name", "image/filename", "id")
_REMEDY = "Copy or prepare the shards again."


class Shards:
    """The records of some shards, in order. One pass finds their offsets, names and labels, which are cached."""

    def __init__(self, shards: Sequence[Any], label_key: str = "label") -> None:
        self.shards, self.label_key = list(shards), label_key
        self.key = stamps(self.shards)
        self._array_record = ".array_record" in self.shards[0].name
        self._readers: dict[int, Any] = {}
        self._lock = threading.Lock()
        folder = cached("shards", (self.key, label_key), self._build_index)
        self.starts, self._spans, self.names, self.labels = (
            np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("starts", "spans", "names", "labels")
        )

    def read(self, index: int) -> dict[str, Any]:
        """Returns the first value of each feature."""
        shard = int(np.searchsorted(self.starts, index, side="right")) - 1
        offset, length = map(int, self._spans[index])
        try:
            if self._array_record:
                with self._lock:
                    return _parse(self._reader(shard).read([offset])[0])
            framed = buckets.read_range(str(self.shards[shard]), offset, length + _FOOTER)
            return _parse(_verified(framed, offset))
        except (OSError, RuntimeError) as error:
            raise BadFile(f"{self.shards[shard]}: {brief(error)}. {_REMEDY}") from error

    def _reader(self, shard: int) -> Any:
        from array_record.python.array_record_module import ArrayRecordReader

        if shard not in self._readers:
            raise_open_file_limit()
            self._readers[shard] = ArrayRecordReader(str(self.shards[shard]), "readahead_buffer_size:0")
        if not self._readers[shard].ok():
            raise OSError("it is truncated or missing")
        return self._readers[shard]

    def _records(self, shard: int) -> Iterator[tuple[int, bytes]]:
        """Yields each record with its place: a byte offset, or in an ArrayRecord its number."""
        if self._array_record:
            reader = self._reader(shard)
            yield from ((i, reader.read([i])[0]) for i in range(reader.num_records()))
            return
        with buckets.opened(str(self.shards[shard])) as file:
            while header := file.read(_HEADER):
                offset = file.tell()
                length = int.from_bytes(_verified(header, offset), "little")
                yield offset, _verified(file.read(length + _FOOTER), offset)

    def _scan(self, shard: int) -> dict[str, np.ndarray]:
        names: list[bytes] = []
        spans, labels = [], []
        try:
            for offset, record in self._records(shard):
                example, unnamed = _parse(record), f"{self.shards[shard].name}#{len(names)}"
                names.append(
                    next((n for key in _NAME_KEYS if isinstance(n := example.get(key), bytes)), unnamed.encode())
                )
                labels.append(label if isinstance(label := example.get(self.label_key), int) else -1)
                spans.append((offset, len(record)))
        except (OSError, RuntimeError) as error:
            raise BadFile(f"{self.shards[shard]}: {brief(error)}") from error
        return {
            "spans": np.array(spans, np.int64).reshape(-1, 2),
            "names": np.array(names, "S"),
            "labels": np.array(labels, np.int32),
        }

    def _build_index(self, folder: Path) -> None:
        scans = run_all(self._scan, range(len(self.shards)), "Indexing shards", _REMEDY)
        np.save(folder / "starts.npy", np.cumsum([0, *(len(scan["names"]) for scan in scans)]))
        for name in scans[0]:
            np.save(folder / f"{name}.npy", np.concatenate([scan[name] for scan in scans]))


def _checksum(data: bytes) -> bytes:
    """Computes TFRecord's masked CRC-32C."""
    import google_crc32c

    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _verified(framed: bytes, offset: int) -> bytes:
    data = framed[:-_FOOTER]
    if framed[-_FOOTER:] != _checksum(data):
        raise OSError(f"it is truncated or damaged near byte {offset:,}")
    return data


def _parse(record: bytes) -> dict[str, Any]:
    features = _example_type().FromString(record).features.feature
    lists = {name: getattr(f, kind).value for name, f in features.items() if (kind := f.WhichOneof("kind"))}
    return {name: values[0] for name, values in lists.items() if values}


@functools.cache
def _example_type() -> Any:
    from tensorflow_datasets.proto import tf_example_pb2  # Unlike `tf.train`, it does not load TensorFlow.

    return tf_example_pb2.Example


def raise_open_file_limit() -> None:
    """Raises the limit on open files, since TFDS and ArrayRecord keep one open for each shard."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
