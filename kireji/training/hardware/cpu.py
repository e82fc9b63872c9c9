"""Tunes the C allocator and XLA for a process that has only a CPU. Both must be done before JAX starts."""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import mmap
import os
import platform
import re
import resource
import sys
import threading
import time
from collections.abc import Iterator

from kireji.common.processor import cpu_flags, cpu_has_bfloat16

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_GROWTH = 32e6
_NEWEST_WITH_FLAGS = [0, 12, 2]
"""The last jaxlib that they were tried on. XLA aborts on a flag that it does not know."""
_ONEDNN = ["--xla_cpu_experimental_onednn_custom_call=true", "--xla_allow_excess_precision=false"]
"""They are for that version alone. Without the second, a bfloat16 matmul would not even round its inputs."""


def _only_cpu() -> bool:
    return os.environ.get("JAX_PLATFORMS") == "cpu" or not any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def flags(onednn: bool) -> list[str]:
    """Chooses XLA's flags. Eigen beats YNNPACK at kernel gradients, and on x86 at large float32 matmuls."""
    is_x86, chosen = "avx2" in cpu_flags(), ["--xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"]
    matmuls = ",-individual_dot" if is_x86 and (onednn or not cpu_has_bfloat16()) else ""
    chosen.append(f"--xla_cpu_experimental_ynn_fusion_type=-individual_convolution{matmuls}")
    return chosen + _ONEDNN * (onednn and is_x86)


@contextlib.contextmanager
def xla_flags(onednn: bool = False) -> Iterator[None]:
    """Sets XLA's flags while the backend starts. TensorFlow has an XLA of its own, which must not see them.

    `onednn` is for a process that runs only built-in layers. XLA then gets a GELU or SiLU after a matmul or convolution
    wrong if that result has another reader, as it has in training. Those layers guard against it; other code does not.
    """
    theirs = os.environ.get("XLA_FLAGS", "")
    names_a_file = theirs.strip()[:1] not in ("", "-")
    version = [int(part) for part in re.findall(r"\d+", importlib.metadata.version("jaxlib"))[:3]]
    if _only_cpu() and version <= _NEWEST_WITH_FLAGS and not names_a_file:
        ours = flags(onednn and version == _NEWEST_WITH_FLAGS)
        os.environ["XLA_FLAGS"] = " ".join([*ours, theirs])  # The user's come later, and so win.
    try:
        yield
    finally:
        os.environ["XLA_FLAGS"] = theirs


def peak_memory() -> int:
    """This process's most resident bytes so far. On Linux, `getrusage` would count the parent's peak too."""
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        if found := re.search(rb"VmHWM:\s*(\d+)", status.read()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def keep_freed_memory() -> None:
    """Stops glibc from returning each step's large block to the kernel, only to fault it in again."""
    chosen = any(name.startswith("MALLOC_") for name in os.environ)
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc" and _only_cpu() and not chosen:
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
        if (peak := peak_memory()) > trimmed_at + _GROWTH:
            libc.malloc_trim(0)
            trimmed_at = peak
