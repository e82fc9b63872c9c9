"""The logs that W&B's client wrote at a run's earlier starts, each in a folder of the workdir's `wandb/`."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

from kireji.training.workdir.layout import Workdir

# A log has LevelDB's format: after a header, records in chunks, none of which crosses the end of a block.
_HEADER_BYTES, _BLOCK_BYTES = 7, 32_768
_CHUNK_HEADER = struct.Struct("<IHB")
"""A chunk's checksum, length and kind."""
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4


def take_stock(run: Any, workdir: Path) -> int:
    """Mends the logs that a kill cut short, and returns the last step that W&B has: on its server, or ready to sync.

    `wandb sync` stops at a log that is empty or ends within a record, and never reaches the starts that follow.
    """
    on_server = 0 if run.offline else run.summary.get("step", 0)
    for log in _newest_first(workdir):
        offline = log.parent.name.startswith("offline")
        if log.parent.samefile(Path(run.dir).parent) or not (offline or run.offline):
            continue
        if offline:
            cut_to_whole_records(log)
        steps = _logged_steps(log)
        if steps:
            return max(steps[-1], on_server)
        if offline and steps is not None:
            log.rename(log.with_suffix(".no-steps"))
    return on_server


def _newest_first(workdir: Path) -> list[Path]:
    logs = Workdir(workdir).wandb.glob("*run-*/*.wandb")
    return sorted(logs, key=lambda log: log.parent.name.removeprefix("offline-"), reverse=True)


def cut_to_whole_records(log: Path) -> None:
    size = log.stat().st_size
    position = whole = min(_HEADER_BYTES, size)
    with log.open("rb") as file:
        while position + _CHUNK_HEADER.size <= size:
            file.seek(position)
            _, length, kind = _CHUNK_HEADER.unpack(file.read(_CHUNK_HEADER.size))
            position += _CHUNK_HEADER.size + length
            if position > size or kind not in (_WHOLE, _FIRST, _MIDDLE, _LAST):
                break
            if kind in (_WHOLE, _LAST):
                whole = position
            rest_of_block = -position % _BLOCK_BYTES
            if rest_of_block < _CHUNK_HEADER.size:
                position += rest_of_block
    if whole < size:
        os.truncate(log, whole)


def _logged_steps(log: Path) -> list[int] | None:
    """The steps of its history, as W&B's own program reads it. None if it cannot.

    The log's summary would not do: it is written just before each row, and a kill can come between.
    """
    command = [sys.executable, "-P", "-m", "wandb", "leet", "inspect", str(log.absolute()), "--json"]
    try:
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True)
        records = map(json.loads, answer.stdout.splitlines())
        rows = (record["history"].get("item", {}) for record in records if record["type"] == "history")
        return [row["step"] for row in rows if "step" in row]
    except (OSError, subprocess.SubprocessError, ValueError, KeyError):
        return None
