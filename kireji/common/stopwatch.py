"""Times the running command, for the time budget."""

import time

_started = time.monotonic()


def restart() -> None:
    global _started
    _started = time.monotonic()


def seconds() -> float:
    return time.monotonic() - _started
