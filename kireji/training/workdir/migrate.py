"""Maps what earlier releases stored to today's format, in memory. No other module knows an old format.

Format 1 covers two releases. The older one is recognised by the keys that it lacks. A key that a stored config lacks,
and that is not filled in here, takes its field's default.
"""

import difflib
import importlib
import re
import sys
from types import ModuleType
from typing import Any

from kireji.common.cache import digest
from kireji.common.config import flatten, unflatten

Tree = dict[str, Any]

FORMAT_VERSION = 2
OLD_PACKAGES = ("common", "data", "experiments", "models", "training")
"""The top-level packages that the code of a format 1 run imports."""

_RENAMED_DATA_KEYS: dict[str, str] = {}
"""Old name to new, without `data.`. It also applies to the keys that a plan lists."""
_RENAMED_CLASSES = {"Aside": "StepAux", "Given": "StepInputs", "Blank": "ParamSpec", "Means": "ComputeBudget"}
_FIRST_SOURCES = (
    "fake_labels fake_masks pets food101 imagenet mlperf mnist tfds hugging_face decathlon fastmri label_folder "
    "mask_folder"
)
_FIRST_FOLDERS = ({"label_column", "group_pattern"}, {"mask_values", "tiles"}, {"modalities", "spacing"})
# Format 1 hashed its settings by these three patterns. Changing one makes stored hashes unrecognisable.
_UNHASHED = re.compile(
    r"name|code|wandb\..*|plan\.(fixed|chosen)|data\.(dir|unlabelled|manual_dir|workers)|model\.encoder\.remat"
    r"|train\.(log_every|profile|shard_state|(eval|checkpoint|keep)_.*)"
)
_SCORING = re.compile(r"(data|task|model|examples)\..*|train\.precision|own code")
_SCORING_UNLESS_EMPTY = re.compile(r"data\.labelled|model\.(patch_dropout|encoder\.(registers|swiglu|antialias))")


def migrate(stored: Tree) -> Tree:
    """Returns the content of a `config.json` in today's format."""
    if stored["format_version"] == FORMAT_VERSION:
        return stored
    experiment, requested = stored["experiment"], stored.get("requested", {})
    hashed = [sorted(_hashed(flatten(tree)).items()) for tree in (experiment, requested)]
    return stored | {
        "format_version": FORMAT_VERSION,
        "experiment": _experiment(experiment),
        "requested": _experiment(requested),
        "changes": [new for change in stored.get("changes", []) for new in _change(change, experiment)],
        "code": stored.get("code", {}) | {"imports": "format 1"},
        "scoring_id": _scoring_id(stored),
        "seal": "" if stored.get("seal", "") in ("", digest(hashed)) else "edited",
    }


def migrate_settings(settings: Tree, format_version: int) -> Tree:
    """Returns the dotted settings that a checkpoint holds in today's format."""
    return settings if format_version == FORMAT_VERSION else flatten(_experiment(unflatten(settings)))


def migrate_data(data: Tree) -> Tree:
    """Maps the `data` tree of a format 1 config to today's. It may change its argument.

    It gets the resolved tree, the requested one and each checkpoint's, which lacks local keys such as `dir`. Sources
    are recognised by their keys, since a user's subclass has a kind of its own.
    """
    if "normalize_by_dtype" not in data:  # The older release.
        labels, masks, volumes = (keys <= data.keys() for keys in _FIRST_FOLDERS)
        data["normalize_by_dtype"] = data["kind"] not in _FIRST_SOURCES.split()
        data |= {"label_rules": 1} if labels or volumes else {}
        data |= {"pixel_rules": 1} if labels or masks else {}
        data |= {"given_splits": False} if masks or volumes else {}
    return data


def _experiment(tree: Tree) -> Tree:
    if not isinstance(tree.get("data"), dict):
        return tree
    tree = tree | {"data": migrate_data({_RENAMED_DATA_KEYS.get(key, key): v for key, v in tree["data"].items()})}
    if plan := tree.get("plan"):
        renamed = {f"data.{old}": f"data.{new}" for old, new in _RENAMED_DATA_KEYS.items()}
        keys = flatten(tree)
        for name in plan.keys() & {"fixed", "chosen"}:
            listed = (renamed.get(key, key) for key in plan[name])
            tree["plan"] = tree["plan"] | {name: [key for key in listed if key in keys or not key.startswith("data.")]}
    return tree


def _change(change: Tree, experiment: Tree) -> list[Tree]:
    """Restates a recorded change as the differences that it makes to the migrated experiment."""
    if not change["key"].startswith("data."):
        return [change]
    before, after = (
        migrate_settings(flatten(experiment) | {change["key"]: change[side]}, 1) for side in ("before", "after")
    )
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    return [change | {"key": key, "before": before.get(key), "after": after.get(key)} for key in keys]


def _hashed(keys: Tree) -> Tree:
    return {key: value for key, value in keys.items() if not _UNHASHED.fullmatch(key)}


def _scoring_id(stored: Tree) -> str:
    """The hash under which format 1 filed the scores of the run's present settings."""
    keys = _hashed(flatten(stored["experiment"] | {"examples": stored.get("data", {})}))
    keys["own code"] = stored.get("code", {}).get("own")
    scoring = [(k, v) for k, v in keys.items() if _SCORING.fullmatch(k) and (v or not _SCORING_UNLESS_EMPTY.match(k))]
    mirrored = [keys["augment.flip"]] if keys.get("train.mirror") else []
    return digest(sorted(scoring), bool(keys.get("train.ema")), *mirrored)


class OldModule(ModuleType):
    """Stands for a module that format 1 code imports. Each name comes from the nearest of today's that has it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__all__":
            raise AttributeError(name)
        importlib.import_module("kireji.api")
        paths = [path for path in list(sys.modules) if path.startswith("kireji.")]
        paths.sort(key=lambda path: -difflib.SequenceMatcher(None, path, f"kireji.{self.__name__}").ratio())
        if name == "__all__":
            return [each for each in vars(sys.modules[paths[0]]) if not each.startswith("_")]
        for path in paths:
            names = vars(sys.modules[path])
            if (found := names.get(name, names.get(_RENAMED_CLASSES.get(name, name), self))) is not self:
                is_ours = isinstance(found, ModuleType) and found.__name__.startswith("kireji.")
                return OldModule(f"{self.__name__}.{name}") if is_ours else found
        if name.islower() and ("." not in self.__name__ or hasattr(sys.modules[paths[0]], "__path__")):
            # A module that has since been renamed or merged.
            return OldModule(f"{self.__name__}.{name}")
        raise ImportError(f"Kireji no longer has {self.__name__}.{name}")
