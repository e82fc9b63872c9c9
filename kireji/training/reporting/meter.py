"""What the steps since the last log add up to: mean losses, speed, waiting and memory."""

import time
from collections import Counter
from typing import Any

from kireji.training.hardware.cpu import peak_memory
from kireji.training.workdir.history import Row


class Meter:
    """Its sums go into each checkpoint, so that a resumed run logs the same means."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        saved = saved or {}
        self.sums: Counter[str] = Counter(saved.get("sums", {}))
        self.clock: Counter[str] = Counter(saved.get("clock", {}))
        self.steps: int = saved.get("steps", 0)
        self._since = time.perf_counter()

    def add(self, metrics: dict[str, float]) -> None:
        """Counts a step that the device has just finished."""
        now = time.perf_counter()
        self.sums.update(metrics)
        self.clock.update({"steps": 1, "seconds": now - self._since})  # type: ignore[arg-type]
        self.steps, self._since = self.steps + 1, now

    def waited(self, seconds: float) -> None:
        self.clock.update({"waiting": seconds})  # type: ignore[arg-type]

    def restart_clock(self) -> None:
        self.clock, self._since = Counter(), time.perf_counter()

    def save(self) -> dict[str, Any]:
        return {"sums": dict(self.sums), "clock": dict(self.clock), "steps": self.steps}

    def row(self, batch_size: int) -> Row:
        row = {f"train/{name}": total / self.steps for name, total in self.sums.items()}
        if seconds := self.clock["seconds"]:
            row["train/examples_per_second"] = self.clock["steps"] * batch_size / seconds
            row["train/input_wait"] = min(self.clock["waiting"] / seconds, 1.0)
        return row


def memory(device: Any) -> Row:
    """Peak use so far, in GB."""
    on_device = (device.memory_stats() or {}).get("peak_bytes_in_use")
    return {"train/peak_host_memory_gb": peak_memory() / 1e9} | (
        {"train/peak_device_memory_gb": on_device / 1e9} if on_device else {}
    )
