"""Tunes the C allocator for large temporaries."""

import ctypes
import os
import platform
import sys


def keep_freed_memory() -> None:
    """Stops glibc from returning a step's temporaries to the kernel, only to fault them in again."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ:
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((mmap_max, 0), (trim_threshold, 2**31 - 1), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
