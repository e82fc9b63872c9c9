"""Reads the grid of a W&B sweep file. What cannot be honoured is refused or named, never passed over."""

import difflib
import itertools
import json
import re
import unicodedata
from pathlib import Path
from typing import Any

from common.console import log
from common.errors import UserError, brief

_WITHOUT_EFFECT = ("program", "project", "entity", "name", "description", "metric")
_NEEDS_WANDB = ("early_terminate", "run_cap", "controller", "job", "scheduler", "launch_args")
_KEYS = ("method", "parameters", "command", *_WITHOUT_EFFECT, *_NEEDS_WANDB)
_ONE_NUMBER = re.compile(r"-?\d+,(\d+([eE][+-]?\d+)?|\d{3}\.\d+)")
_NULL = ("~", "Null", "NULL")


def read_grid(path: Path) -> dict[str, list[str]]:
    """Each parameter's values as flag text, since YAML's own types read 1e-3 as a string."""
    sweep = _load(path)
    if not isinstance(sweep, dict):
        sweep = {}
    for key in sweep:
        if key not in _KEYS:
            _check_unknown(path, key, sweep[key])
    if not isinstance(sweep.get("parameters"), dict):
        raise UserError(f"{path} has no `parameters`. sweeps/norms.yaml is an example.")
    if sweep.get("method", "grid") != "grid":
        raise UserError(
            f"{path} has `method: {sweep['method']}`. Only `grid` runs without W&B; use `wandb agent` for others."
        )
    if ignored := [key for key in sweep if key in _NEEDS_WANDB]:
        log.warning("%s: only W&B acts on %s. Here every trial runs to its end.", path, " and ".join(ignored))
    command = sweep.get("command", [])
    words = command if isinstance(command, list) else str(command).split()
    if flags := [word for word in map(str, words) if word.startswith("--")]:
        log.warning("%s: only W&B reads `command`. Give its flags here too if they apply: %s", path, " ".join(flags))
    return {key: _values(path, key, spec) for key, spec in sweep["parameters"].items()}


def _check_unknown(path: Path, key: str, value: Any) -> None:
    if close := difflib.get_close_matches(unicodedata.normalize("NFKC", key).lower(), _KEYS, 1, 0.8):
        raise UserError(f"{path}: a sweep has no key {key!r}. Did you mean {close[0]}?")
    if key in ("value", "values") or (isinstance(value, dict) and value.keys() & {"value", "values"}):
        raise UserError(f"{path}: {key} is outside `parameters`. Indent it.")
    log.warning("%s: a sweep has no key %r, so it has no effect.", path, key)


def _load(path: Path) -> Any:
    import yaml

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            keys: list[object] = []
            for key, _ in node.value:
                if key.value in keys:
                    raise UserError(f"{path}, line {key.start_mark.line + 1}: {key.value} comes twice. Remove one.")
                keys.append(key.value)
            return super().construct_mapping(node, deep)

        def construct_sequence(self, node: Any, deep: bool = False) -> Any:
            _refuse_commas_in_numbers(path, node)
            return super().construct_sequence(node, deep)

    try:
        return yaml.load(path.read_bytes(), Loader)
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"--sweep: {path} cannot be read: {' '.join(str(error).split()) or brief(error)}") from error


def _refuse_commas_in_numbers(path: Path, node: Any) -> None:
    """YAML reads `[0,5, 0,9]` and `[500, 1,000]` as four and three values."""
    pairs = list(itertools.pairwise(item for item in node.value if item.id == "scalar"))
    tight = [(left, right) for left, right in pairs if right.start_mark.index == left.end_mark.index + 1]
    for left, right in tight:
        text = f"{left.value},{right.value}"
        stands_out = len(tight) < len(pairs) or re.match(r"0\d", right.value)
        if stands_out and _ONE_NUMBER.fullmatch(text):
            raise UserError(
                f"{path}, line {left.start_mark.line + 1}: {text} may be one number or two. "
                "Write a number as 0.5 or 1000, and put a space after each comma between values."
            )


def _values(path: Path, key: str, spec: Any) -> list[str]:
    given = [name for name in ("value", "values") if isinstance(spec, dict) and name in spec]
    values = None
    if len(given) == 1:
        values = [spec["value"]] if "value" in spec else spec["values"]
    if not (isinstance(values, list) and values):
        raise UserError(f"{path}: the parameter {key} needs `value: X` or `values: [X, Y]`, and only one of them.")
    if others := sorted(spec.keys() - {*given, "distribution", "probabilities"}):
        raise UserError(f"{path}: the parameter {key} has `{others[0]}`, which a grid cannot use. Check its indent.")
    texts = [value if isinstance(value, str) else json.dumps(value) for value in values]
    return ["null" if text in _NULL else text for text in texts]
