"""Says why a machine's GPU goes unused. JAX tells only its logger, and then takes the CPU."""

import contextlib
import functools
import glob
import logging
import os
import shutil
from collections.abc import Iterator

import jax

from common.console import log
from common.errors import UserError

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


@functools.cache
def start_backend() -> str | None:
    """Call it once the hosts have joined, and before JAX is asked for a device. Gives what it warned of."""
    with _complaints() as causes:
        try:
            platform = jax.default_backend()
        except (RuntimeError, AssertionError) as error:  # JAX asserts if it is asked for CUDA and sees no GPU.
            reason = str(error) or f"It found no device for JAX_PLATFORMS={os.environ.get('JAX_PLATFORMS')}."
            advice = [_INSTALLS] if "cuda" in reason.lower() else []
            raise UserError("\n".join(["JAX could not start:", *causes, reason, *advice])) from error
    if platform != "cpu" or os.environ.get("JAX_PLATFORMS") == "cpu" or not (causes or has_gpu()):
        return None
    cause = (
        "\n".join(["CUDA failed to load:", *causes]) if causes else "it has no plugin for this machine's NVIDIA GPU."
    )
    log.warning("%s", trouble := f"JAX is using the CPU, since {cause}\n{_INSTALLS}")
    return trouble


def has_gpu(devices: str = "/dev") -> bool:
    """A container may show only the control device or a GPU of any number, and WSL shows neither."""
    if glob.glob(f"{devices}/nvidia[0-9]*") or os.path.exists(f"{devices}/nvidiactl"):
        return True
    return os.path.exists(f"{devices}/dxg") and bool(shutil.which("nvidia-smi"))


@contextlib.contextmanager
def _complaints() -> Iterator[list[str]]:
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
