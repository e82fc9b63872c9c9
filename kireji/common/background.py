"""Work in other threads, whose results and errors keep their order."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Background:
    """Runs jobs in turn in one thread. An error skips the jobs behind it, and the next call raises it."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._last: Future[None] | None = None

    def submit(self, job: Callable[..., object], *arguments: Any) -> None:
        def after(previous: Future[None] | None) -> None:
            if previous:
                previous.result()
            job(*arguments)

        if self.is_idle:
            self.wait()
        self._last = self._thread.submit(after, self._last)

    @property
    def is_idle(self) -> bool:
        return not self._last or self._last.done()

    def wait(self) -> None:
        if last := self._last:
            last.exception()  # If this wait is interrupted, the next one must wait again.
            self._last = None
            last.result()


def map_ahead(function: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """Yields `function` of each item in order, with `threads` of them under way. The items may be endless."""
    items = iter(items)
    with ThreadPoolExecutor(threads, "read") as pool:
        under_way = deque(pool.submit(function, item) for item in itertools.islice(items, threads))
        while under_way:
            result = under_way.popleft().result()
            under_way.extend(pool.submit(function, item) for item in itertools.islice(items, 1))
            yield result
