"""A run's progress in the terminal: a bar where there is one, and plain lines in a log."""

import time

from tqdm import tqdm

from kireji.common.console import interactive, log
from kireji.training.experiment import Experiment
from kireji.training.workdir.history import Row

_SECONDS_BETWEEN_LINES = 5
_STARVED_SHARE, _STARVED_ROWS = 0.25, 3


class Terminal:
    def __init__(self, experiment: Experiment, start: int, total: int) -> None:
        self._metric, self._batch_size, self._total = experiment.best_metric, experiment.train.batch_size, total
        self._bar = tqdm(total=total, initial=start, unit="step", dynamic_ncols=True, disable=not interactive())
        self._loss: float | None = None
        self._printed_at = 0.0
        self._starved_rows, self._has_warned = 0, False

    def advance(self, loss: float) -> None:
        if self._loss is None and not self._bar.disable:
            self._bar.unpause()  # Compilation says nothing of the time left.
        self._loss = loss if self._loss is None else 0.9 * self._loss + 0.1 * loss
        self._bar.set_postfix_str(f"loss {self._loss:.4f}", refresh=False)
        self._bar.update()

    def write(self, row: Row) -> None:
        line = f"step {row['step']}/{self._total}"
        if speed := row.get("train/examples_per_second"):
            left = tqdm.format_interval((self._total - row["step"]) * self._batch_size / speed)
            line += f"  loss {row['train/loss']:.4f}  {speed:.1f} examples/s  {left} left"
        if self._metric in row:
            value = row[self._metric]
            log.info("%s  %s %s", line, self._metric, "undefined" if value is None else f"{value:.4f}")
        elif not interactive() and time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            log.info("%s", line)
        self._warn_if_starved(row.get("train/input_wait", 0))

    def _warn_if_starved(self, share: float) -> None:
        self._starved_rows = self._starved_rows + 1 if share > _STARVED_SHARE else 0
        if self._starved_rows == _STARVED_ROWS and not self._has_warned:
            self._has_warned = True
            log.warning(
                "This run spends %.0f%% of its time waiting for input. Give it more cores or a faster disk.",
                100 * share,
            )

    def close(self) -> None:
        self._bar.close()
