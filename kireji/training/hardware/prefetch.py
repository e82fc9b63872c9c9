"""Reads batches ahead of the device, in a thread."""

import queue
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from kireji.training.hardware.signals import SIGNALS

T = TypeVar("T")


def prefetch(
    items: Iterator[T], give_up: Callable[[], bool] = lambda: False, ahead: int = 2
) -> Generator[T, None, None]:
    """Yields `items`. An error surfaces in its turn, and closing the result stops the thread.

    While no item comes, `give_up` is asked every few seconds, and can end the wait with a `TimeoutError`.
    """
    ready: queue.Queue[tuple[str, Any]] = queue.Queue(ahead)
    closed = threading.Event()

    def fill() -> None:
        # Workers started from here inherit the mask, so a signal to the whole group spares them.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            for item in items:
                ready.put(("item", item))
                if closed.is_set():
                    return
            ready.put(("end", None))
        except BaseException as error:
            ready.put(("error", error))
        finally:
            getattr(items, "close", lambda: None)()

    def take() -> tuple[str, Any]:
        while True:
            try:
                return ready.get(timeout=3)
            except queue.Empty:
                if give_up():
                    raise TimeoutError("The input has stalled.") from None

    thread = threading.Thread(target=fill, name="prefetch", daemon=True)
    thread.start()
    try:
        while (message := take())[0] == "item":
            yield message[1]
        if message[0] == "error":
            raise message[1]
    finally:
        closed.set()
        while not ready.empty():
            ready.get()
        thread.join(10)
