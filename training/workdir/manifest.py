"""`config.json`: what a run or an export is, and what made it."""

import contextlib
import importlib.metadata
import importlib.util
import json
import platform
import subprocess
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from common.cache import digest
from common.config import completed, from_dict, to_dict
from common.errors import UserError
from common.files import write_atomically
from training.experiment import Experiment
from training.workdir import own_code

FORMAT_VERSION = 1
_PACKAGES = (
    "kireji",
    "jax",
    "jaxlib",
    "dm-haiku",
    "optax",
    "orbax-checkpoint",
    "numpy",
    "pillow",
    "tensorflow",
    "grain",
)
_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Manifest:
    experiment: dict[str, Any]
    """Resolved, so that opening the run needs neither the registry nor the hub."""
    requested: dict[str, Any] = field(default_factory=dict)
    """As it was asked for. A resume compares its own request with this."""
    data: dict[str, Any] = field(default_factory=dict)
    """The data's fingerprint."""
    total_steps: int = 0
    best_metric: str = ""
    goal: str = "maximize"
    """These two let `compare` rank a run without running its code."""
    run_id: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    code: dict[str, str | None] = field(default_factory=dict)
    """Hashes of our source and of the experiment's own, and the git commit and diff."""
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / "config.json"
        try:
            fields = json.loads(path.read_text("utf-8-sig"))
        except (FileNotFoundError, NotADirectoryError):
            runs = sorted(str(found.parent) for found in folder.glob("*/config.json"))
            hint = f"Did you mean {runs[-1]}?" if runs else "To start a run there, add --experiment=NAME."
            raise UserError(f"{folder} is not a run: it has no config.json. {hint}") from None
        except (OSError, ValueError) as error:
            raise UserError(f"{path} cannot be read: {error}") from error
        if not isinstance(fields, dict) or not {"format_version", "experiment"} <= fields.keys():
            raise UserError(f"{path} was not written by Kireji. Choose another --workdir.")
        if fields["format_version"] != FORMAT_VERSION:
            raise UserError(f"{path} has format version {fields['format_version']}. Upgrade Kireji to open it.")
        return cls(**{name: value for name, value in fields.items() if name in cls.__dataclass_fields__})

    def write(self, folder: Path) -> None:
        write_atomically(folder / "config.json", json.dumps(asdict(self), indent=1) + "\n")

    def load(self, folder: Path) -> Experiment:
        """The experiment. If it has code of its own, the folder's copy is run first."""
        if not (original := self.experiment.get("code")):
            return from_dict(Experiment, completed(Experiment, self.experiment))
        own_code.run_file(folder / own_code.COPY, beside=Path(original).parent)
        return replace(
            from_dict(Experiment, completed(Experiment, self.experiment)), code=str((folder / own_code.COPY).absolute())
        )


def describe(resolved: Experiment, requested: Experiment, **fields: Any) -> Manifest:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    sources = sorted(path for layer in ("data", "models", "training") for path in (_ROOT / layer).rglob("*.py"))
    code = {
        "hash": digest([path.read_bytes() for path in sources]),
        "own": digest(own_code.text_of(resolved.code)) if resolved.code else None,
        "commit": _git("rev-parse", "HEAD"),
        "diff": _git("diff", "HEAD"),
    }
    fields |= {"best_metric": resolved.best_metric, "goal": "minimize" if resolved.ranking(1) > 0 else "maximize"}
    return Manifest(to_dict(resolved), to_dict(requested), versions=versions, code=code, **fields)


def _git(*arguments: str) -> str | None:
    if not (_ROOT / ".git").exists():  # An installed copy may lie inside someone else's repository.
        return None
    try:
        result = subprocess.run(["git", *arguments], cwd=_ROOT, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.decode(errors="replace").removesuffix("\n" if arguments[0] == "rev-parse" else "")
