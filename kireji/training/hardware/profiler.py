"""Traces a span of steps with JAX's profiler."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import jax


class Profiler:
    def __init__(self, span: tuple[int, int] | None, folder: Path, wait: Callable[[], None]) -> None:
        """`span` is the first and the last step. `wait` returns once the devices are idle."""
        self._first, self._last = span or (0, 0)
        self._folder, self._wait = folder, wait
        self._tracing = False

    @contextlib.contextmanager
    def around(self, step: int) -> Iterator[None]:
        in_span = self._first <= step <= self._last
        if in_span and not self._tracing:
            self._wait()
            jax.profiler.start_trace(self._folder)
            self._tracing = True
        yield
        if step == self._last:
            self._wait()
            self.close()

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
