"""Says why a machine's GPU goes unused. JAX tells only its logger, and then takes the CPU."""

import contextlib
import functools
import glob
import logging
import os
import shutil
from collections.abc import Iterator

import jax

from kireji.common.console import log
from kireji.common.errors import UserError

_INSTALLS = (
    'pip install "jax[cuda13]" needs driver 580 and a card of compute capability 7.5 or later. '
    'Older ones take "jax[cuda12]" in its place. JAX_PLATFORMS=cpu asks for the CPU.'
)


class _Complaints(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.causes: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        message, error = record.getMessage(), record.exc_info and record.exc_info[1]
        is_about_a_plugin = message.startswith("Jax plugin") or "Unable to initialize backend 'cuda'" in message
        if is_about_a_plugin:
            self.causes.append(str(error or message).strip())


def start_backend() -> None:
    """Call it once the hosts have joined, and before anything else asks JAX for a device."""
    if reason := trouble():
        log.warning("%s", reason)


def trouble() -> str | None:
    """Why JAX uses the CPU, if it should not."""
    platform, causes = _started()
    if platform != "cpu" or os.environ.get("JAX_PLATFORMS") == "cpu":
        return None
    if causes:
        return "\n".join(["JAX is using the CPU, since CUDA failed to load:", *causes, _INSTALLS])
    return f"This machine has an NVIDIA GPU, but JAX is using the CPU. {_INSTALLS}" if has_gpu() else None


@functools.cache
def _started() -> tuple[str, list[str]]:
    """JAX's platform, and what it complained of as it started."""
    with _complaints() as causes:
        try:
            return jax.default_backend(), causes
        except (RuntimeError, AssertionError) as error:  # JAX asserts if it is asked for CUDA and sees no GPU.
            reason = str(error) or f"It found no device for JAX_PLATFORMS={os.environ.get('JAX_PLATFORMS')}."
            advice = [_INSTALLS] if "cuda" in reason.lower() else []
            raise UserError("\n".join(["JAX could not start:", *causes, reason, *advice])) from error


def has_gpu(devices: str = "/dev") -> bool:
    """A container may show only the control device or a GPU of any number, and WSL shows neither."""
    if glob.glob(f"{devices}/nvidia[0-9]*") or os.path.exists(f"{devices}/nvidiactl"):
        return True
    return os.path.exists(f"{devices}/dxg") and bool(shutil.which("nvidia-smi"))


@contextlib.contextmanager
def _complaints() -> Iterator[list[str]]:
    # On the logger "jax", JAX's own handler would print each failure with its traceback too.
    logger, handler = logging.getLogger("jax._src.xla_bridge"), _Complaints()
    level, propagates = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield handler.causes
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates
