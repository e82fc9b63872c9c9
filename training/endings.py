"""How a run ends: what is finished first, and what the user is told to do next."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import jax

from common.console import command, log
from common.errors import Fault, brief
from common.files import write_atomically
from training.hardware.devices import Devices
from training.hardware.signals import Stopped
from training.loop import Diverged
from training.reporting.report import Silence
from training.workdir.checkpoints import Checkpoints

_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EACCES)


@contextlib.contextmanager
def closing(report: Silence, checkpoints: Checkpoints, devices: Devices) -> Iterator[None]:
    """However the run ends, a save under way is finished first, and then the logs."""
    status, together = 1, False
    try:
        try:
            yield
        finally:
            checkpoints.close()
        status = 0
    except (Stopped, Diverged) as end:
        status, together = end.status, True
        raise
    finally:
        report.close(status)
        if together:  # A launcher may kill all processes once one has failed, so they wait for host 0.
            devices.anywhere(False)


@contextlib.contextmanager
def explained(folder: Path, devices: Devices) -> Iterator[None]:
    try:
        yield
    except Stopped:
        if (folder / "config.json").exists():
            steps = Checkpoints(folder).steps()
            at = f"Saved step {steps[-1]}" if steps else "Stopped before the first step"
            log.info("%s. To resume:\n  %s", at, command(f"--workdir={folder}"))
        raise
    except Diverged as error:
        if devices.lead:
            write_atomically(folder / "diverged.txt", f"{error}\n")
        raise
    except OSError as error:
        if error.errno not in _DISK:
            raise
        raise Fault(
            f"{error}. The disk may be full or read-only. Earlier checkpoints are intact: make room, then resume."
        ) from error
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        exhausted = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
        if not (exhausted or isinstance(error, MemoryError)):
            raise
        raise Fault(
            f"Out of memory: {brief(error)}\n"
            "Lower --train.batch_size (and --train.eval_batch_size), keep it but split it "
            "with --train.accumulate=N, or rematerialise with --model.encoder.remat=true."
        ) from error
