"""Tunes glibc's allocator for XLA on a CPU, which asks for one large block of temporaries at each step."""

import ctypes
import mmap
import os
import platform
import resource
import sys
import threading
import time

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_GROWTH_KB = 32_000


def keep_freed_memory() -> None:
    """Stops glibc from returning that block to the kernel, only to fault it in again."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ:
        libc = ctypes.CDLL(None)
        for option, value in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1), (_ARENA_MAX, 1)):
            libc.mallopt(option, value)
        threading.Thread(target=_follow_heap, args=(libc,), name="heap", daemon=True).start()


def _follow_heap(libc: ctypes.CDLL) -> None:
    """Asks for huge pages as the heap grows, and releases free pages at each new peak of memory.

    An aligned block needs a few bytes more than it frees, so now and then a step cannot reuse the last
    step's block. Left resident, those would multiply a run's memory.
    """
    libc.sbrk.restype = ctypes.c_size_t
    start = advised = libc.sbrk(0) // mmap.PAGESIZE * mmap.PAGESIZE
    trimmed_at = 0
    while True:
        time.sleep(0.02)
        if (end := libc.sbrk(0)) != advised:
            libc.madvise(ctypes.c_size_t(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)
            advised = end
        if (peak := resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) > trimmed_at + _GROWTH_KB:
            libc.malloc_trim(0)
            trimmed_at = peak
