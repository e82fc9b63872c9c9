"""The compilation cache: where compiled programs are kept, and when they can be trusted."""

import contextlib
import importlib
import platform
import sys
import uuid
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from kireji.common.cache import PROGRAMS, Entry, cache_root, digest
from kireji.common.console import log
from kireji.common.processor import cpu_flags
from kireji.training.hardware.devices import Devices

_ZSTANDARD = b"\x28\xb5\x2f\xfd"


def remove_damaged(folder: Path) -> None:
    """Deletes the programs that do not decompress, looking at those that have changed since the last call.

    JAX writes a program in place and never replaces it, so one that a kill cut short would be compiled at every start.
    """
    checked = folder / "checked"
    with contextlib.suppress(OSError):  # The cache may be read-only, or be cleared meanwhile.
        since = checked.stat().st_mtime_ns if checked.exists() else 0
        checked.touch()
        for path in folder.glob("*-cache"):
            if path.stat().st_ctime_ns >= since and not _is_intact(path.read_bytes()):
                log.debug("The cached program %s is damaged, so it is compiled again.", path.name)
                path.unlink()


def _is_intact(program: bytes) -> bool:
    """Whether a program decompresses. JAX uses Zstandard where it is installed, and else zlib."""
    library = "compression.zstd" if sys.version_info >= (3, 14) else "zstandard"
    try:
        return bool(importlib.import_module(library if program.startswith(_ZSTANDARD) else "zlib").decompress(program))
    except Exception:  # Each library has an error of its own.
        return False


def use_cache() -> None:
    """Has JAX keep compiled programs in our cache, unless the user has given it another folder."""
    if _folder() is not None:
        return
    # Nodes that share a home folder may differ in instruction set.
    entry = Entry(cache_root() / PROGRAMS / digest(platform.machine(), sorted(cpu_flags())))
    entry.hold()
    remove_damaged(entry.folder)
    jax.config.update("jax_compilation_cache_dir", str(entry.folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def agree_on_cache(devices: Devices) -> None:
    """Turns the cache on for all hosts or for none, since one that loads can deadlock with one that compiles.

    Only host 0 writes programs, so the others need to see its folder. On CPUs they would not load them even then.
    """
    wanted = jax.config.jax_enable_compilation_cache  # type: ignore[attr-defined]
    _enable(False)  # Asking the other hosts compiles programs too.
    if devices.local[0].platform == "cpu" or devices.anywhere(not (wanted and _folder())):
        return
    if is_shared(str(_folder()), devices):
        _enable(True)
    else:
        log.info("The hosts do not share %s, so they compile anew at each start.", _folder())


def is_shared(folder: str, devices: Devices) -> bool:
    """Whether every host's `folder` shows a file that host 0 writes in its own. All hosts must ask together."""
    from etils import epath  # As for JAX, the folder may be in a bucket.

    token = epath.Path(folder) / devices.from_lead(lambda: f"token-{uuid.uuid4().hex}")

    def write() -> None:
        with contextlib.suppress(OSError):
            token.parent.mkdir(parents=True, exist_ok=True)
            token.touch()

    devices.from_lead(write)
    shared = not devices.anywhere(not token.exists())
    if devices.lead and token.exists():
        token.unlink()
    return shared


def _folder() -> str | None:
    return jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]


def _enable(enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    compilation_cache.reset_cache()  # JAX reads the setting only once.
