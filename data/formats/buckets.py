"""Reads files that may be on a disk or in a bucket, such as `gs://bucket/shard`.

Buckets go through fsspec. TensorFlow's own reader would fetch 64 MiB for each small record.
"""

import contextlib
from collections.abc import Iterator
from typing import IO, Any

from kireji.common.errors import brief

_VERSION_FIELDS = ("crc32c", "ETag")
"""Where Google's and Amazon's storage say what an object holds."""


def read_range(location: str, start: int, length: int) -> bytes:
    """Reads a range of bytes. From a bucket, one request fetches them and no others."""
    if "://" not in location:
        with open(location, "rb") as file:
            file.seek(start)
            return file.read(length)
    with _file_system(location) as files:
        return files.cat_file(location, start=start, end=start + length)


@contextlib.contextmanager
def opened(location: str) -> Iterator[IO[bytes]]:
    """Opens a file for reading from its start to its end."""
    if "://" not in location:
        with open(location, "rb") as file:
            yield file
        return
    with _file_system(location) as files, files.open(location, "rb") as file:
        yield file


def stamp(url: str) -> tuple[object, ...]:
    """Returns a cache key that changes when the object is replaced."""
    try:
        with _file_system(url) as files:
            info = files.info(url)
    except OSError:  # Reading the object reports it, along with the other bad ones.
        return url, None
    return url, info["size"], *(info.get(field) for field in _VERSION_FIELDS)


@contextlib.contextmanager
def _file_system(url: str) -> Iterator[Any]:
    """Opens a bucket's client, and turns its errors into `OSError`s, like a disk's."""
    import fsspec

    try:
        yield fsspec.filesystem(url.partition("://")[0])
    except OSError:
        raise
    except Exception as error:
        raise OSError(brief(error)) from error
