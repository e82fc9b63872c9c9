"""`log.txt`: a copy of the run's messages, with any traceback."""

import contextlib
import logging
import logging.handlers

from kireji.common.console import log
from kireji.training.workdir.layout import Workdir


class Logbook(logging.handlers.MemoryHandler):
    """Copies messages to `log.txt`, holding them back until there is a run to file them under."""

    def __init__(self) -> None:
        super().__init__(capacity=1)

    def open(self, workdir: Workdir) -> None:
        file = logging.FileHandler(workdir.log, encoding="utf-8", errors="backslashreplace")
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        file.handleError = lambda record: None  # type: ignore[method-assign]  # A full disk has its own message.
        self.setTarget(file)
        self.flush()

    def __enter__(self) -> "Logbook":
        log.addHandler(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            log.debug("The run failed.", exc_info=error)
        log.removeHandler(self)
        if self.target:
            with contextlib.suppress(OSError):
                self.target.close()
        self.close()
