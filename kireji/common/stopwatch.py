"""Times the running command, for the time budget."""

import contextlib
import math
import time
from collections.abc import Iterator

from kireji.common.errors import UserError

_TRUSTED_FROM, _EARLY = 3, 15
"""A rate counts once it was timed for the first number of seconds, and no refusal comes after the second."""
_started, _budget = time.monotonic(), math.inf


def restart() -> None:
    global _started
    _started = time.monotonic()


def seconds() -> float:
    return time.monotonic() - _started


@contextlib.contextmanager
def refusing_beyond(minutes: float | None) -> Iterator[None]:
    """Lets `check_rate` refuse work that would outlast these minutes."""
    global _budget
    _budget = 60 * minutes if minutes else math.inf
    try:
        yield
    finally:
        _budget = math.inf


def check_rate(label: str, began: float, done: int, total: int) -> None:
    """Refuses, early in the command, work whose rate since `began` shows that it will take more than the budget."""
    taken = (now := seconds()) - began
    if taken > _TRUSTED_FROM and now < _EARLY and (needed := taken * total / done) > _budget:
        raise UserError(
            f"{label}: all {total:,} will take about {needed:.0f} s, which leaves nothing of --train.minutes. "
            f"Try --train.minutes={math.ceil(3 * needed / 60)}, or fill the cache first with the command `prepare`."
        )
