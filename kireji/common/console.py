"""Messages and progress. Both go to stderr, which leaves stdout to results."""

import contextlib
import logging
import shlex
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

from kireji.common.errors import worded

T = TypeVar("T")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        with contextlib.suppress(OSError):  # After a hang-up the terminal is gone, and the run still has to save.
            tqdm.write(prefix + worded(record.getMessage()), file=sys.stderr)


log = logging.getLogger("kireji")
log.addHandler(_Console(logging.INFO))
log.setLevel(logging.DEBUG)
log.propagate = False


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drops messages and warnings, for work that will be done again and will give them then."""

    def is_kept(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING or record.funcName == progress.__name__

    log.addFilter(is_kept)
    try:
        yield
    finally:
        log.removeFilter(is_kept)


def interactive() -> bool:
    return sys.stderr.isatty() and log.isEnabledFor(logging.INFO)


def progress(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """Yields `items` under a bar, or with a plain line every 20 s where there is no terminal."""
    if interactive():
        yield from tqdm(items, label, total, leave=False, delay=1, dynamic_ncols=True)
        return
    shown = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - shown > 20:
            log.info("%s: %d/%d", label, done, total)
            shown = time.monotonic()


def command(*arguments: str) -> str:
    """A Kireji command that the user can paste, spelled the way this one was started."""
    program = ["python", sys.argv[0]] if sys.argv[0].endswith("run.py") else ["kireji"]
    return shlex.join([*program, *arguments])
