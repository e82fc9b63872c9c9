"""Turns a signal into a request to stop, which the loop honours once it has saved."""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_ENDING = (signal.SIGTERM, signal.SIGUSR1)
"""What a scheduler sends before it takes the machine away."""


class Stopped(BaseException):
    """Raised when a signal has ended the run. Nothing was lost."""

    def __init__(self, number: int | None) -> None:
        super().__init__("stopped by a signal")
        self.status = 130 if number == signal.SIGINT else 143


class Signals:
    """Raises `Stopped` at once, except while `deferred`: then it only notes the signal."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.deferred = False

    def _handle(self, number: int, frame: object) -> None:
        first, self.received = self.received is None, self.received or number
        if first and not self.deferred:
            raise Stopped(number)

    @contextlib.contextmanager
    def installed(self) -> Iterator["Signals"]:
        if threading.current_thread() is not threading.main_thread():
            yield self
            return
        # Under `nohup` a hang-up is meant to pass unnoticed.
        ours = [n for n in SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        writer = _wake_up_socket(_exit_on_second_interrupt)
        # In a notebook, exiting at once would take the kernel with it.
        previous_fd = signal.set_wakeup_fd(-1 if "ipykernel" in sys.modules else writer.fileno())
        previous = {number: signal.signal(number, self._handle) for number in ours}
        try:
            yield self
        except Exception as error:
            if self.received and not self.deferred:  # A library that is interrupted may raise an error of its own.
                raise Stopped(self.received) from error
            raise
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)
            signal.set_wakeup_fd(previous_fd)
            writer.close()


def exit_when_told() -> None:
    """Makes SIGTERM and SIGUSR1 exit at once with 143, while no `Signals` has anything to save."""
    for number in _ENDING:
        signal.signal(number, _exit)
    signal.set_wakeup_fd(_wake_up_socket(_exit_if_unhandled).detach())


def _wake_up_socket(watch: Callable[[socket.socket], None]) -> socket.socket:
    """Starts a thread that watches for signals, since Python's handlers wait while XLA compiles or runs."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=watch, args=(reader,), daemon=True).start()
    return writer


def _exit(number: int, frame: object) -> None:
    os._exit(Stopped(number).status)


def _exit_if_unhandled(reader: socket.socket) -> None:
    while numbers := reader.recv(1):
        if signal.getsignal(numbers[0]) is _exit:
            _exit(numbers[0], None)


def _exit_on_second_interrupt(reader: socket.socket) -> None:
    interrupts = 0
    with reader:
        while numbers := reader.recv(1):
            interrupts += numbers[0] == signal.SIGINT
            if interrupts > 1:
                os._exit(130)
            if numbers[0] == signal.SIGINT:
                with contextlib.suppress(OSError):
                    os.write(2, b"\nSaving and stopping. Press Ctrl-C again to exit at once.\n")
