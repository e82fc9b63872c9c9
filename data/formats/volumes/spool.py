"""Keeps decoded volumes in a temporary file while a dataset is read, so that each is decoded once."""

import contextlib
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from kireji.common.cache import cache_root

_SHARE_OF_DISK = 1 / 4


class _Spool:
    def __init__(self, file: IO[bytes], room: float) -> None:
        self._file, self._room, self._lock = file, room, threading.Lock()
        self._places: dict[Path, int] = {}

    def decoded(self, path: Path, decode: Callable[[], np.ndarray]) -> np.ndarray:
        with self._lock:
            if path in self._places:
                self._file.seek(self._places[path])
                return np.lib.format.read_array(self._file)
        voxels = decode()
        with self._lock, contextlib.suppress(OSError):  # Without room it is decoded again.
            if (end := self._file.seek(0, 2)) + voxels.nbytes < self._room:
                np.lib.format.write_array(self._file, voxels)
                self._places[path] = end
        return voxels


_open: list[_Spool] = []


@contextlib.contextmanager
def decoding_once() -> Iterator[None]:
    """Makes `decoded` remember until the outermost block ends. The file lies beside the cache, and has no name."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A cache that cannot be written holds everything already, or is refused.
            if not _open:
                cache_root().mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(tempfile.TemporaryFile(buffering=0, dir=cache_root()))
                _open.append(_Spool(file, _SHARE_OF_DISK * shutil.disk_usage(cache_root()).free))
                stack.callback(_open.clear)
        yield


def decoded(path: Path, decode: Callable[[], np.ndarray]) -> np.ndarray:
    return _open[0].decoded(path, decode) if _open else decode()
