"""How a run ends: what is finished first, and what the user is told to do next."""

import contextlib
import errno
from collections.abc import Iterator

import jax

from kireji.common.console import command, log
from kireji.common.errors import Fault, brief, bullets
from kireji.common.files import write_atomically
from kireji.training.evaluation import Interrupted
from kireji.training.hardware.devices import Devices
from kireji.training.hardware.signals import Signals, Stopped
from kireji.training.reporting.report import Listener
from kireji.training.workdir.layout import Workdir

_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EACCES)


class Diverged(Fault):
    """The loss or the state is no longer finite."""

    status = 3

    def __init__(self, what: str, step: int, examples: list[str]) -> None:
        super().__init__(
            f"The {what} is not finite at step {step}, and nothing non-finite was saved. The batch held:"
            f"{bullets(examples, 32)}\nTry a lower --optimizer.learning_rate, or --optimizer.clip=1."
        )


@contextlib.contextmanager
def closing(listener: Listener, signals: Signals, devices: Devices) -> Iterator[None]:
    """Finishes any save under way and then closes the logs, however the run ends."""
    status, all_hosts_know = 1, False
    try:
        try:
            yield
        except Interrupted:
            raise Stopped(signals.received) from None
        finally:
            listener.settle()
        status = 0
    except (Stopped, Diverged) as end:
        status, all_hosts_know = end.status, True
        raise
    finally:
        listener.close(status)
        if all_hosts_know:  # A launcher may kill all processes once one has failed, so they wait for host 0.
            devices.anywhere(False)


@contextlib.contextmanager
def explained(workdir: Workdir, devices: Devices) -> Iterator[None]:
    """Tells the user what to do after a stop, a NaN, a full disk or too little memory."""
    try:
        yield
    except Stopped:
        if workdir.config.exists():
            steps = workdir.saved_steps()
            where = f"Saved step {steps[-1]}" if steps else "Stopped before the first step"
            log.info("%s. To resume:\n  %s", where, _resume_command(workdir, devices))
        raise
    except Diverged as error:
        replay = f"To replay it and find what made a NaN:\n  JAX_DEBUG_NANS=1 {_resume_command(workdir, devices)}"
        error.args = (f"{error.args[0]} {replay}",)
        if devices.lead:
            write_atomically(workdir.diverged, f"{error}\n")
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
            "with --train.accumulate=N, or rematerialise with --model.encoder.remat=true. "
            "On several devices, --train.shard_state=true shares the optimizer's state."
        ) from error


def _resume_command(workdir: Workdir, devices: Devices) -> str:
    hardware = [f"--devices={devices.limit}"] if devices.limit else []
    hosts = f"  # On all {devices.host.total} hosts, launched as before." if devices.host.total > 1 else ""
    return command(f"--workdir={workdir}", *hardware) + hosts
