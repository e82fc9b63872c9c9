"""The names of everything in a workdir or an export. No other module spells them."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kireji.common.errors import UserError, brief
from kireji.training.workdir import artifacts


class Damaged(UserError):
    """Raised when a file of a run cannot be read back as it was written. The message names it."""


class _Entry:
    """A name in the folder, which reads as its path."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, workdir: "Workdir", owner: type) -> Path:
        return workdir.path / self.name


@dataclass(frozen=True)
class Workdir:
    path: Path

    config = _Entry("config.json")
    history = _Entry("metrics.jsonl")
    summary = _Entry("summary.json")
    seen = _Entry("examples.npz")
    """The record of the examples that shaped the weights."""
    checkpoints = _Entry("checkpoints")
    images = _Entry("images")
    scores = _Entry("scores")
    wandb = _Entry("wandb")
    log = _Entry("log.txt")
    code = _Entry("experiment.py")
    imported = _Entry("imported")
    """The local files that `code` imports."""
    profile = _Entry("profile")
    damaged = _Entry("damaged")
    diverged = _Entry("diverged.txt")
    stopped = _Entry("stopped.txt")
    """A sweep writes it when it ends a trial early."""
    lock = _Entry(".kireji.lock")
    weights = _Entry("weights.safetensors")
    """Only an export has it."""

    @classmethod
    def at(cls, folder: str | os.PathLike) -> "Workdir":
        return cls(artifacts.fetch(str(folder)) if artifacts.is_artifact(folder) else local_path(folder, "workdir"))

    @classmethod
    def of_weights(cls, name: str) -> "Workdir":
        """Returns the folder that `model.pretrained` or a teacher names. For hub weights it does not exist."""
        return cls(artifacts.fetch(name) if artifacts.is_artifact(name) else Path(name))

    @classmethod
    def for_training(cls, folder: str | os.PathLike) -> "Workdir":
        workdir = cls.at(folder)
        if workdir.is_export:
            raise UserError(f"{folder} is an export, not a run. To train from it, pass --model.pretrained={folder}.")
        return workdir

    def __str__(self) -> str:
        return str(self.path)

    @property
    def is_export(self) -> bool:
        return self.weights.exists() or bool(self.members())

    def member(self, number: int) -> "Workdir":
        """The export of one member, inside the export of an ensemble."""
        return Workdir(self.path / f"member_{number}")

    def members(self) -> list["Workdir"]:
        count = sum(1 for _ in self.path.glob(f"member_*/{self.weights.name}"))
        return [self.member(number) for number in range(count)]

    @property
    def is_run(self) -> bool:
        return self.config.exists() and (self.history.exists() or self.checkpoints.exists())

    def written_by_a_run(self) -> list[Path]:
        """What is there of the things that a run writes beside its config."""
        entries = [getattr(self, name) for name, entry in vars(Workdir).items() if isinstance(entry, _Entry)]
        return [path for path in entries if path not in (self.config, self.lock, self.weights) and path.exists()]

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / str(step)

    def note(self, step: int) -> Path:
        """The file of a checkpoint's scores. It lies inside, so that they cannot pass to other weights."""
        return self.checkpoint(step) / "scores.json"

    def saved_steps(self) -> list[int]:
        """The finished checkpoints."""
        return sorted(int(path.name) for path in self._in_checkpoints() if path.name.isdecimal())

    def discarded(self, step: int) -> Path:
        """The name under which a checkpoint is deleted, so that a kill cannot leave half of it as a step."""
        return self.checkpoints / f"{step}.deleting"

    def leftovers(self) -> list[Path]:
        """Checkpoints that a kill caught while they were being written or deleted."""
        ours = re.compile(r"\d+\.(orbax-checkpoint-tmp.*|deleting)")
        return [path for path in self._in_checkpoints() if ours.fullmatch(path.name)]

    def _in_checkpoints(self) -> list[Path]:
        return list(self.checkpoints.iterdir()) if self.checkpoints.is_dir() else []

    def sheet(self, split: str, step: int | None = None) -> Path:
        """The pictures of an evaluated step, or without one, those of the best checkpoint."""
        return self.images / (f"best_{split}.png" if step is None else f"{split}_{step:07d}.png")

    def worst_sheet(self, split: str) -> Path:
        return self.images / f"worst_{split}.png"

    def examples_table(self, split: str) -> Path:
        return self.scores / f"{split}.csv"

    def mistakes_table(self, split: str) -> Path:
        return self.scores / f"{split}_mistakes.csv"

    def evidence(self, split: str) -> Path:
        return self.scores / f"{split}.npz"

    @property
    def wandb_record(self) -> Path:
        return self.wandb / "kireji.json"

    @property
    def album(self) -> Path:
        """Pictures of validation examples, each named by its row in the table."""
        return self.scores / "valid_pictures.zip"

    @property
    def sample(self) -> Path:
        """One validation input, on which exports are tried."""
        return self.scores / "sample.npy"

    def newest_sheet(self) -> Path | None:
        sheets = [*sorted(self.images.glob("valid_*.png")), self.sheet("valid")]
        return next((path for path in reversed(sheets) if path.exists()), None)

    def read_summary(self) -> dict[str, Any] | None:
        """Reads `summary.json`, or returns None if the run has not finished."""
        if not self.summary.exists():
            return None
        try:
            summary = json.loads(self.summary.read_bytes())
        except (OSError, ValueError) as error:
            raise Damaged(f"{self.summary} is damaged ({brief(error)}).") from error
        scores = {key: value for key, value in summary.items() if "/" in key} if isinstance(summary, dict) else {}
        if not scores or not all(isinstance(value, int | float | None) for value in scores.values()):
            raise Damaged(f"{self.summary} is damaged: it does not hold a run's scores.")
        return summary


def local_path(given: str | os.PathLike, flag: str) -> Path:
    """Converts a flag to a path, and refuses a URL, which `pathlib` would take for a folder."""
    if re.match(r"[a-zA-Z][a-zA-Z0-9+]+:/", os.fspath(given)):
        raise UserError(f"--{flag} must be on a mounted file system, not a URL. Mount the bucket, or copy afterwards.")
    return Path(given).expanduser()
