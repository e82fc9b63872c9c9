"""`config.json`: what a run or an export is, and what made it."""

import contextlib
import functools
import importlib.metadata
import json
import os
import platform
import secrets
import subprocess
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_origin

from kireji.common.cache import digest
from kireji.common.config import completed, flatten, from_dict, to_dict
from kireji.common.errors import UserError
from kireji.common.files import write_atomically
from kireji.training.experiment import Experiment
from kireji.training.workdir import own_code
from kireji.training.workdir.checkpoints import checksum
from kireji.training.workdir.layout import Damaged, Workdir

if TYPE_CHECKING:
    from kireji.training.resolve import Setup

FORMAT_VERSION = 1
_PACKAGES = "kireji jax jaxlib dm-haiku optax orbax-checkpoint numpy pillow tensorflow grain"
_ROOT = Path(__file__).parents[3]
# Keys, or their beginnings, that may differ from host to host.
_LOCAL = ("name", "code", "wandb.", "data.dir", "data.unlabelled", "data.manual_dir", "data.workers", "plan.fixed")
# Those that leave the weights as they would have been.
_HARMLESS = (
    *_LOCAL,
    "model.encoder.remat",
    "train.log_every",
    "train.eval_",
    "train.checkpoint_",
    "train.keep_",
    "train.profile",
    "train.shard_state",
    "plan.chosen",
)
# Those that can change the score of given weights.
_SCORING = ("data.", "task.", "model.", "train.precision", "examples.", "own code")
# Those of them that earlier releases lacked. Unless they are set, they must not change a stored hash.
_SCORING_IF_SET = (
    *("data.labelled", "model.patch_dropout"),
    *("model.encoder.registers", "model.encoder.swiglu", "model.encoder.antialias"),
)


@functools.cache  # `compare` asks about the same keys for each of its runs.
def _is_among(key: str, entries: tuple[str, ...]) -> bool:
    return any(key.startswith(entry) if entry[-1] in "._" else key == entry for entry in entries)


def is_harmless(key: str) -> bool:
    return _is_among(key, _HARMLESS)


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
    teachers: dict[str, int] = field(default_factory=dict)
    """The checksum of each frozen network."""
    unlabelled: dict[str, Any] = field(default_factory=dict)
    """The fingerprint of the unlabelled examples, if the run learns from any."""
    changes: list[dict[str, Any]] = field(default_factory=list)
    """Each `key` that went from `before` to `after` once the run had reached `step`."""
    has_saved: bool = False
    seal: str = ""
    """A hash of the settings as Kireji wrote them, which shows an edit by hand."""
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, workdir: Workdir) -> "Manifest":
        path = workdir.config
        try:
            fields = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            runs = sorted(str(found.parent) for found in workdir.path.glob(f"*/{path.name}"))
            hint = f"Did you mean {runs[-1]}?" if runs else "To start a run there, add --experiment=NAME."
            raise UserError(f"{workdir} is not a run: it has no {path.name}. {hint}") from None
        except (OSError, ValueError) as error:
            raise Damaged(f"{path} cannot be read: {error}") from error
        if not isinstance(fields, dict) or not {"format_version", "experiment"} <= fields.keys():
            raise UserError(f"{path} was not written by Kireji. Choose another --workdir.")
        if fields["format_version"] != FORMAT_VERSION:
            raise UserError(f"{path} has format version {fields['format_version']}. Upgrade Kireji to open it.")
        known = {name: value for name, value in fields.items() if name in cls.__dataclass_fields__}
        for name, value in known.items():
            declared: Any = cls.__dataclass_fields__[name].type
            if not isinstance(value, get_origin(declared) or declared):
                raise Damaged(f"{path} is damaged: its {name} is {value!r:.60}.")
        for part in ("data", "model", "task"):
            if not isinstance(known["experiment"].get(part), dict):
                raise Damaged(f"{path} is damaged: its experiment has no {part}.")
        return cls(**known)

    def write(self, workdir: Workdir) -> None:
        write_atomically(workdir.config, json.dumps(asdict(replace(self, seal=self._seal())), indent=1) + "\n")

    def _seal(self) -> str:
        flat = flatten(self.experiment), flatten(self.requested)
        return digest([sorted((key, value) for key, value in keys.items() if not is_harmless(key)) for keys in flat])

    @property
    def was_edited(self) -> bool:
        return self.seal not in ("", self._seal())

    def load(self, workdir: Workdir) -> Experiment:
        """The experiment. If it has code of its own, the folder's copy is run first."""
        if original := self.experiment.get("code"):
            own_code.run_stored(workdir.code, beside=(workdir.path / original).parent)
        try:
            experiment = self.resolved()
        except UserError as error:
            raise UserError(f"{workdir.config}: {error}") from error
        return replace(experiment, code=str(workdir.code.absolute())) if original else experiment

    def resolved(self) -> Experiment:
        return from_dict(Experiment, completed(Experiment, self.experiment))

    def keys(self) -> dict[str, Any]:
        """Every key of the resolved experiment, those that later releases added included."""
        return flatten(completed(Experiment, self.experiment))

    def settings(self) -> dict[str, Any]:
        """All that decides the weights, and which of them are the best."""
        return {key: value for key, value in self.keys().items() if not is_harmless(key)} | self._origins()

    def _origins(self) -> dict[str, Any]:
        origins = {"examples": self.data, "unlabelled": self.unlabelled, "frozen": self.teachers}
        return flatten(origins) | {"own code": self.code.get("own")}

    def conditions(self) -> str:
        """Equal for two runs, or two stretches of one, that would give the same weights the same scores."""
        settings = {key: value for key, value in self.settings().items() if value or key not in _SCORING_IF_SET}
        scoring = sorted((key, value) for key, value in settings.items() if _is_among(key, _SCORING))
        mirrored = [settings["augment.flip"]] if settings["train.mirror"] else []
        return digest(scoring, bool(settings["train.ema"]), *mirrored)

    def shared_by_hosts(self) -> dict[str, Any]:
        """Each host may keep the same files in another place."""
        shared = {key: value for key, value in self.keys().items() if not _is_among(key, _LOCAL)}
        return {key: value for key, value in shared.items() if not _is_path(key, value)} | self._origins()

    def for_export(self) -> "Manifest":
        """An export gets passed around, so it names no local path, account or uncommitted code."""
        changes = [change for change in self.changes if not _is_path(change["key"], change["after"])]
        changes = [change for change in changes if not _is_path(change["key"], change["before"])]
        experiment, requested = (_anonymous(tree | {"wandb": {}}) for tree in (self.experiment, self.requested))
        code = self.code | {"diff": None}
        return replace(self, experiment=experiment, requested=requested, changes=changes, code=code, run_id="")


def _is_path(key: str, value: object) -> bool:
    if isinstance(value, list):
        return any(_is_path(key, item) for item in value)
    if not (isinstance(value, str) and os.path.isabs(value) and value != "/"):
        return False
    return key.endswith(("dir", "code", "pretrained", "teacher")) or os.path.exists(value)


def _anonymous(tree: dict[str, Any]) -> dict[str, Any]:
    """Data folders are forgotten, and other paths keep only their last name."""

    def value_of(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _anonymous(value)
        if isinstance(value, list):
            return [value_of(key, item) for item in value]
        if key in ("dir", "manual_dir", "unlabelled"):
            return None
        return os.path.basename(value) if _is_path(key, value) else value

    return {key: value_of(key, value) for key, value in tree.items()}


def describe(setup: "Setup", requested: Experiment, stored: Manifest | None) -> Manifest:
    resolved = setup.experiment
    return Manifest(
        experiment=to_dict(resolved),
        requested=to_dict(requested),
        data=setup.splits.fingerprint(),
        total_steps=setup.total_steps,
        best_metric=resolved.best_metric,
        goal=resolved.goal,
        run_id=stored.run_id if stored else os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6),
        versions=_versions(),
        code=_code(resolved),
        teachers={name: checksum(teacher.weights.flat()) for name, teacher in setup.teachers.items()},
        unlabelled=setup.unlabelled.fingerprint() if setup.unlabelled else {},
    )


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _code(experiment: Experiment) -> dict[str, str | None]:
    sources = sorted(
        path for layer in ("data", "models", "training") for path in (_ROOT / "kireji" / layer).rglob("*.py")
    )
    commit = _git("rev-parse", "HEAD")
    return {
        "hash": digest([path.read_bytes() for path in sources]),
        "own": digest(own_code.text_of(experiment.code)) if experiment.code else None,
        "commit": commit and commit.strip(),
        "diff": _git("diff", "HEAD"),
    }


def _git(*arguments: str) -> str | None:
    if not (_ROOT / ".git").exists():  # An installed copy may lie inside someone else's repository.
        return None
    try:
        result = subprocess.run(["git", *arguments], cwd=_ROOT, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.decode(errors="replace")
