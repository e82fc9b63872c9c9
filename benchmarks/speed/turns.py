"""Contenders live in processes of their own and work in turn, so that a machine's moods hit all alike."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kireji.training.hardware.cpu import peak_memory

ROOT = Path(__file__).parents[2]
SECONDS = 4
"""The least length of a turn."""

Facts = dict[str, Any]


def serve(
    work: Callable[[], int],
    finish: Callable[[], object] = lambda: None,
    rest: Callable[[], float | None] = lambda: None,
    warm_each_turn: bool = False,
    **facts: Any,
) -> None:
    """The contender's side. `work` returns how much it did, and `finish` waits for the device.

    `rest` runs off the clock, and gives an accelerator's peak memory. With `warm_each_turn`, untimed work
    comes first: it drains what was prefetched meanwhile, or takes back what `rest` let go.
    """
    work(), finish()
    began = time.perf_counter()
    work(), finish()
    repeats = max(round(SECONDS / (time.perf_counter() - began)), 1)
    rest()
    print(json.dumps(facts), flush=True)
    for _ in sys.stdin:
        if warm_each_turn:
            work(), finish()
        began = time.perf_counter()
        done = sum(work() for _ in range(repeats))
        finish()
        rate = done / (time.perf_counter() - began)
        memory = rest() or peak_memory()
        print(json.dumps({"rate": rate, "memory": memory / 1e9}), flush=True)


def side(name: str, *arguments: object, python: str = sys.executable) -> list[str]:
    """The command that runs a function of `ours.py` or `peers.py`."""
    return [python, "-m", f"benchmarks.speed.{name}", *map(str, arguments)]


def race(commands: dict[str, list[str]], rounds: int) -> dict[str, Facts]:
    """Each contender's facts, with its median rate and its peak memory in GB."""

    def answer(name: str) -> Facts:
        if not (line := running[name].stdout.readline()):
            sys.exit(f"This contender failed: {' '.join(commands[name])}")
        return json.loads(line)

    running: dict[str, Any] = {}
    facts, turns = {}, {name: [] for name in commands}
    with contextlib.ExitStack() as stack:
        for name, command in commands.items():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            running[name] = stack.enter_context(subprocess.Popen(command, cwd=ROOT, text=True, **pipes))
            facts[name] = answer(name)
        for _ in range(rounds):
            for name, process in running.items():
                time.sleep(1)  # The last contender may still be prefetching.
                print(file=process.stdin, flush=True)
                turns[name].append(answer(name))
    for name, taken in turns.items():
        rates = [turn["rate"] for turn in taken]
        facts[name] |= {"rate": statistics.median(rates), "memory": taken[-1]["memory"]}
        print(f"  {name}: {', '.join(f'{rate:.4g}' for rate in rates)}; {taken[-1]['memory']:.2f} GB", file=sys.stderr)
    return facts
