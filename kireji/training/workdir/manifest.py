"""`config.json`: what a run or an export is, and what made it."""

import contextlib
import functools
import importlib.metadata
import json
import os
import platform
import secrets
import subprocess
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, get_origin

from kireji.common.cache import digest
from kireji.common.config import completed, flatten, from_dict, role_of, to_dict
from kireji.common.errors import UserError
from kireji.common.files import write_atomically
from kireji.common.parts import Part, configs_in, keys_set
from kireji.training.experiment import REGISTRY, Experiment
from kireji.training.workdir import own_code
from kireji.training.workdir.layout import Damaged, Workdir
from kireji.training.workdir.migrate import FORMAT_VERSION, migrate

_PACKAGES = "kireji jax jaxlib dm-haiku optax orbax-checkpoint numpy pillow tensorflow grain"
_ROOT = Path(__file__).parents[3]
_LOCAL = ("local", "path")
_HARMLESS = ("cosmetic", *_LOCAL)


def is_harmless(key: str, keys: Mapping[str, Any] | None = None) -> bool:
    """Whether a change of the key leaves the weights as they would have been. `keys` gives the parts' kinds."""
    return role_of(Experiment, key, keys or {}) in _HARMLESS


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
    scores: list[str] = field(default_factory=list)
    lower_is_better: list[str] = field(default_factory=list)
    """And these two, which the task declares, let it choose a table's columns."""
    run_id: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    code: dict[str, str | None] = field(default_factory=dict)
    """Hashes of our source and of the experiment's own, and the git commit and diff."""
    teachers: dict[str, int] = field(default_factory=dict)
    """The checksum of each frozen network."""
    unlabelled: dict[str, Any] = field(default_factory=dict)
    """The fingerprint of the unlabelled examples, if the run learns from any."""
    probed: dict[str, Any] = field(default_factory=dict)
    """That of the examples in `train.eval_probe`."""
    changes: list[dict[str, Any]] = field(default_factory=list)
    """Each `key` that went from `before` to `after` once the run had reached `step`. The time budget's have `by`."""
    has_saved: bool = False
    asked: list[str] = field(default_factory=list)
    """The keys that the user set, as opposed to those left to the recipe or to their default."""
    roles: dict[str, str] = field(default_factory=dict)
    """The role of each key that leaves the weights alone, for readers that do not run the experiment's own code."""
    scoring_id: str = ""
    """The name under which checkpoints file their scores. It changes when a setting that affects scores does."""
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
        if fields["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise UserError(f"{path} has format version {fields['format_version']}. Upgrade Kireji to open it.")
        known = {name: value for name, value in fields.items() if name in cls.__dataclass_fields__}
        for name, value in known.items():
            declared: Any = cls.__dataclass_fields__[name].type
            if not isinstance(value, get_origin(declared) or declared):
                raise Damaged(f"{path} is damaged: its {name} is {value!r:.60}.")
        for part in ("data", "model", "task"):
            if not isinstance(known["experiment"].get(part), dict):
                raise Damaged(f"{path} is damaged: its experiment has no {part}.")
        try:
            return cls(**migrate(known))
        except (AttributeError, KeyError, TypeError) as error:
            raise Damaged(f"{path} is damaged: {error!r}.") from error

    def write(self, workdir: Workdir) -> None:
        roles = {key: role for key, role in self._roles.items() if role in _HARMLESS}
        written = replace(self, roles=dict(roles))
        write_atomically(workdir.config, json.dumps(asdict(replace(written, seal=written._seal())), indent=1) + "\n")

    def _seal(self) -> str:
        flat = flatten(self.experiment), flatten(self.requested)
        return digest([sorted(item for item in keys.items() if item[0] not in self.roles) for keys in flat])

    @functools.cached_property
    def _roles(self) -> dict[str, str]:
        keys = self.keys()
        return {key: self.roles.get(key) or role_of(Experiment, key, keys) for key in keys}

    def is_harmless(self, key: str) -> bool:
        return self._roles.get(key) in _HARMLESS

    @property
    def changes_by_user(self) -> list[dict[str, Any]]:
        return [change for change in self.changes if "by" not in change]

    @property
    def was_edited(self) -> bool:
        return self.seal not in ("", self._seal())

    def load(self, workdir: Workdir) -> Experiment:
        """Builds the experiment, after running the folder's copy of its own code, if it has any."""
        if original := self.experiment.get("code"):
            own_code.run_stored(workdir, (workdir.path / original).parent, old_imports=bool(self.code.get("imports")))
        try:
            experiment = self.resolved()
        except UserError as error:
            raise UserError(f"{workdir.config}: {error}") from error
        return replace(experiment, code=str(workdir.code.absolute())) if original else experiment

    def resolved(self) -> Experiment:
        return from_dict(Experiment, completed(Experiment, self.experiment))

    def keys(self) -> dict[str, Any]:
        """Every dotted key of the resolved experiment. One that is not stored has its default."""
        return flatten(completed(Experiment, self.experiment))

    def unstored_keys(self) -> set[str]:
        return self.keys().keys() - flatten(self.experiment).keys()

    def settings(self) -> dict[str, Any]:
        """All that decides the weights, and which of them are the best."""
        return {key: value for key, value in self.keys().items() if not self.is_harmless(key)} | self._origins()

    def _origins(self) -> dict[str, Any]:
        origins = {"examples": self.data, "unlabelled": self.unlabelled, "frozen": self.teachers, "probed": self.probed}
        return flatten(origins) | {"own code": self.code.get("own")}

    def scoring_settings(self) -> dict[str, Any]:
        """All that can change the scores of given weights."""
        keys = self.keys()
        scoring = {key: value for key, value in keys.items() if self._roles[key] == "scores"}
        mirrored = keys["augment.flip"] if keys["train.mirror"] else None
        others = {"own code": self.code.get("own"), "ema": bool(keys["train.ema"]), "mirrored": mirrored}
        return scoring | flatten({"examples": self.data, "probed": self.probed}) | others

    def conditions(self) -> str:
        """A name that is equal for two stretches of a run that would give the same weights the same scores."""
        return (
            self.scoring_id
            if self.scoring_id and not self.was_edited
            else digest(sorted(self.scoring_settings().items()))
        )

    def shared_by_hosts(self) -> dict[str, Any]:
        """The settings on which all hosts must agree. Each may keep the same files in another place."""
        shared = {key: value for key, value in self.keys().items() if self._roles[key] not in _LOCAL}
        return {key: value for key, value in shared.items() if not _is_path(key, value)} | self._origins()

    def for_export(self) -> "Manifest":
        """A copy that names no local path, account or uncommitted code, since an export gets passed around."""

        def anonymous(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
            return {name: value_of(prefix + name, value) for name, value in tree.items()}

        def value_of(key: str, value: Any) -> Any:
            if self._roles.get(key) == "path":
                return [] if isinstance(value, list) else None
            if isinstance(value, dict):
                return anonymous(value, f"{key}.")
            if isinstance(value, list):
                return [value_of(key, item) for item in value]
            return os.path.basename(value) if _is_path(key, value) else value

        changes = [
            change for change in self.changes if not _is_path(change["key"], [change["before"], change["after"]])
        ]
        experiment, requested = (anonymous(tree | {"wandb": {}}) for tree in (self.experiment, self.requested))
        code = self.code | {"diff": None}
        return replace(self, experiment=experiment, requested=requested, changes=changes, code=code, run_id="")


def _is_path(key: str, value: object) -> bool:
    if isinstance(value, list):
        return any(_is_path(key, item) for item in value)
    if not (isinstance(value, str) and os.path.isabs(value) and value != "/"):
        return False
    return key.endswith(("dir", "code", "pretrained", "teacher", "eval_probe")) or os.path.exists(value)


def describe(resolved: Experiment, requested: Experiment, stored: Manifest | None, **facts: Any) -> Manifest:
    """The manifest of a run that starts, or goes on from `stored`. `facts` are the fields that its data decides."""
    before, now = flatten(completed(Experiment, stored.requested)) if stored else {}, flatten(to_dict(requested))
    anew = {key for key in now | before if now.get(key, ...) != before.get(key, ...)}
    asked = keys_asked(requested)
    manifest = Manifest(
        experiment=to_dict(resolved),
        requested=to_dict(requested),
        best_metric=resolved.best_metric,
        goal=resolved.goal,
        scores=list(resolved.scores),
        lower_is_better=list(resolved.task.lower_is_better),
        run_id=stored.run_id if stored else os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6),
        versions=_versions(),
        code=_code(resolved),
        asked=sorted(asked & {*anew, *stored.asked} if stored else asked),
        **facts,
    )
    if stored and stored.code.get("own") == manifest.code["own"] and manifest.code["own"]:
        manifest.code["imports"] = stored.code.get("imports")
    if stored:
        old, new = stored.scoring_settings(), manifest.scoring_settings()
        # What the stored run lacks is only being filled in, unless the user asks for it.
        filled_in = (stored.unstored_keys() - anew) | ({"examples.targets"} - old.keys())
        if all(old.get(key) == new.get(key) for key in (old | new).keys() - filled_in):
            return replace(manifest, scoring_id=stored.conditions())
    return replace(manifest, scoring_id=manifest.conditions())


def keys_asked(requested: Experiment) -> set[str]:
    """The keys in which a request departs from today's recipe, or for a part that is not the recipe's, its defaults."""
    recipe = flatten(to_dict(REGISTRY[requested.recipe]())) if requested.recipe in REGISTRY else {}
    now = flatten(to_dict(requested))
    other_parts = {
        key
        for key, config in configs_in(requested)
        if now.get(f"{key}.kind") != recipe.get(f"{key}.kind") or not (recipe or isinstance(config, Part))
    }
    defaults = {key for key in now.keys() - keys_set(requested) if key.rpartition(".")[0] in other_parts}
    differing = {key for key in now | recipe if now.get(key, ...) != recipe.get(key, ...)}
    return {key for key in differing if key not in defaults or key.endswith(".kind")}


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
