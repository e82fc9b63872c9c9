"""Chooses the table's columns: the settings that tell its rows apart, and the metrics that they have."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from kireji.comparison.runs import SPEED, Group, Result

_MOST_KEYS = 6


def settings(groups: list[Group], over: Sequence[str]) -> list[str]:
    runs = [group.runs[0] for group in groups]
    keys = [key for key in _differing([run.settings for run in runs]) if key not in over]
    # What merely follows from a setting, such as a width from a size, would crowd it out.
    asked = _differing([run.asked for run in runs])
    keys = [key for key in keys if key in asked or key == "data.tiles"]
    if len(keys) > _MOST_KEYS:  # Unrelated experiments differ in nearly everything, and their names say it better.
        keys = _narrowed(keys, {"name", *_varied_within_an_experiment(runs)}, runs)
    return sorted(keys, key=lambda key: key != "name") or ["name"]


def metrics(groups: list[Group], extra: Sequence[str]) -> list[str]:
    wanted = [*(group.runs[0].manifest.best_metric for group in groups), *extra]
    names = dict.fromkeys(metric.removeprefix("valid/").removeprefix("test/") for metric in wanted)
    columns = [f"{split}/{name}" for name in names for split in ("valid", "test")]
    return [metric for metric in [*columns, SPEED] if any(group.spread(metric)[0] is not None for group in groups)]


def _differing(configs: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]


def _varied_within_an_experiment(runs: list[Result]) -> set[str]:
    by_name = defaultdict(list)
    for run in runs:
        by_name[run.settings["name"]].append(run.settings)
    return {key for configs in by_name.values() for key in _differing(configs)}


def _narrowed(keys: list[str], preferred: set[str], runs: list[Result]) -> list[str]:
    """The preferred ones among `keys`, if they tell as many runs apart as all of them do."""

    def told_apart(columns: list[str]) -> int:
        return len({json.dumps([run.status, *map(run.settings.get, columns)]) for run in runs})

    fewer = [key for key in keys if key in preferred]
    return fewer if told_apart(fewer) == told_apart(keys) else keys
