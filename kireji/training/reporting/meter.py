"""Sums the steps since the last log line: mean losses, speed, waiting and memory."""

import time
from collections import Counter
from typing import Any

from kireji.training.hardware.cpu import peak_memory
from kireji.training.workdir.history import Row


class Meter:
    """Accumulates metrics and timings. Its sums go into each checkpoint, so that a resumed run logs the same means."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        saved = saved or {}
        self.sums: Counter[str] = Counter(saved.get("sums", {}))
        self.timing: Counter[str] = Counter(saved.get("clock", {}))
        self.steps: int = saved.get("steps", 0)
        self._since = time.perf_counter()

    def add(self, metrics: dict[str, float]) -> None:
        """Counts a step that the device has just finished."""
        now = time.perf_counter()
        self.sums.update(metrics)
        self.timing.update({"steps": 1, "seconds": now - self._since})  # type: ignore[arg-type]
        self.steps, self._since = self.steps + 1, now

    def waited(self, seconds: float) -> None:
        self.timing.update({"waiting": seconds})  # type: ignore[arg-type]

    def restart_clock(self) -> None:
        self.timing, self._since = Counter(), time.perf_counter()

    def save(self) -> dict[str, Any]:
        return {"sums": dict(self.sums), "clock": dict(self.timing), "steps": self.steps}

    def row(self, batch_size: int) -> Row:
        row = {f"train/{name}": total / self.steps for name, total in self.sums.items()}
        if seconds := self.timing["seconds"]:
            row["train/examples_per_second"] = self.timing["steps"] * batch_size / seconds
            row["train/input_wait"] = min(self.timing["waiting"] / seconds, 1.0)
        return row


def memory(device: Any) -> Row:
    """Returns the peak memory use so far, in GB."""
    on_device = (device.memory_stats() or {}).get("peak_bytes_in_use")
    return {"train/peak_host_memory_gb": peak_memory() / 1e9} | (
        {"train/peak_device_memory_gb": on_device / 1e9} if on_device else {}
    )
