"""How long the present command has been running, which a budget counts from."""

import time

_started = time.monotonic()


def restart() -> None:
    global _started
    _started = time.monotonic()


def seconds() -> float:
    return time.monotonic() - _started
