"""Maps what earlier releases stored to today's format, in memory. No other module knows an old format.

Format 1 covers two releases. The older one is recognised by the keys that it lacks. A key that a stored config lacks,
and that is not filled in here, takes its field's default.
"""

import difflib
import importlib
import re
import sys
from types import ModuleType
from typing import Any, get_args

from kireji.common.cache import digest
from kireji.common.config import flatten, unflatten
from kireji.data.folders.readers.base import Doubt
from kireji.data.folders.readers.channels import patterns_from
from kireji.data.formats.images import SUFFIXES

Tree = dict[str, Any]

FORMAT_VERSION = 2
OLD_PACKAGES = ("common", "data", "experiments", "models", "training")
"""The top-level packages that the code of a format 1 run imports."""

_RENAMED_CLASSES = {"Aside": "StepAux", "Given": "StepInputs", "Blank": "ParamSpec", "Means": "ComputeBudget"}
_FIRST_SOURCES = (
    "fake_labels fake_masks pets food101 imagenet mlperf mnist tfds hugging_face decathlon fastmri label_folder "
    "mask_folder"
)
_OF_MASKS = "images masks mask_values ignore_values nonzero_is_foreground missing_is_empty foreground given_splits"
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
    labels, masks, volumes = (keys <= data.keys() for keys in _FIRST_FOLDERS)
    if "normalize_by_dtype" not in data:  # The older release.
        data["normalize_by_dtype"] = data["kind"] not in _FIRST_SOURCES.split()
        data |= {"label_rules": 1, "pixel_rules": 1} if labels or masks else {}
        data |= {"given_splits": False} if masks or volumes else {}
    if not (labels or masks or volumes or "pixel_rules" in data):
        return data

    # Folders were split by name alone, and warned of what is refused today.
    data |= {"reader": "volumes" if volumes else "images", "find_subjects": False, "find_copies": False}
    data |= {"allow": list(get_args(Doubt)), "scale_each_image": data.pop("pixel_rules", 2) == 1}
    data |= {} if volumes else {"paper": False, "eight_bits": "pixels"}
    if data.pop("label_rules", 2) == 1 and labels:
        data["keep_masks"] = True
    if masks:
        data |= {"masks_as_shown": True, "score_no_data": True}
        pattern = data.get("images") or "{id}_{channel}"
        channels = data.pop("channel_files", [])
        data |= {"predict_values": False, "channel_patterns": list(patterns_from(pattern, channels, SUFFIXES))}
    if volumes and "valid_fraction" in data:
        is_numbered = data.get("mean") and not data.get("nonzero_is_foreground")  # Only a resolved tree has a mean.
        values = data.get("mask_values") or range(len(data["classes"]) if is_numbered else 0)
        data |= {"stratify": False, "mask_values": list(map(str, values))}
    elif volumes:
        data = {key: value for key, value in data.items() if key not in _OF_MASKS.split()}
    return data


def _experiment(tree: Tree) -> Tree:
    if not isinstance(tree.get("data"), dict):
        return tree
    tree = tree | {"data": migrate_data(dict(tree["data"]))}
    if plan := tree.get("plan"):
        keys = flatten(tree)
        for name in plan.keys() & {"fixed", "chosen"}:
            tree["plan"] = tree["plan"] | {
                name: [key for key in plan[name] if key in keys or not key.startswith("data.")]
            }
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
