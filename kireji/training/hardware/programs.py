"""The compilation cache: where compiled programs are kept, and when they can be trusted."""

import contextlib
import platform
import uuid
import zlib

import jax
from jax._src import compilation_cache, lru_cache

from kireji.common.cache import PROGRAMS, cache_root, digest
from kireji.common.cache.entry import Entry
from kireji.common.console import log
from kireji.common.processor import cpu_flags
from kireji.training.hardware.devices import Devices

_CHECKSUM_BYTES = 4


class CheckedPrograms(lru_cache.LRUCache):
    """JAX's store, with a checksum at the end of each file. JAX itself never replaces a damaged file."""

    def put(self, key: str, value: bytes) -> None:
        super().put(key, value + _checksum(value))

    def get(self, key: str) -> bytes | None:
        if (stored := super().get(key)) is None:
            return None
        program, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if program and checksum == _checksum(program):
            return program
        log.debug("The cached program %s fails its checksum, so it is compiled again.", key)
        with contextlib.suppress(OSError):
            (self.path / f"{key}-cache").unlink()
        return None


def _checksum(program: bytes) -> bytes:
    return zlib.crc32(program).to_bytes(_CHECKSUM_BYTES, "little")


def use_cache() -> None:
    """A folder that the user gave JAX is left to JAX, since their other programs read it too."""
    if _folder() is not None:
        return
    # Nodes that share a home folder may differ in instruction set.
    entry = Entry(cache_root() / PROGRAMS / digest(platform.machine(), sorted(cpu_flags())))
    entry.hold()
    compilation_cache.LRUCache = CheckedPrograms  # type: ignore[misc]  # JAX has no setting for the store.
    jax.config.update("jax_compilation_cache_dir", str(entry.folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def agree_on_cache(devices: Devices) -> None:
    """A host that loads a program can deadlock with hosts that compile it, so all use the cache or none does.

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
