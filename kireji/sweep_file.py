"""Reads the grid of a W&B sweep file."""

import json
from pathlib import Path

from common.errors import UserError, brief


def read_grid(path: Path) -> dict[str, list[str]]:
    """Each parameter's values as flag text, since YAML's own types read 1e-3 as a string."""
    import yaml

    try:
        sweep = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"--sweep: {path} cannot be read: {' '.join(str(error).split()) or brief(error)}") from error
    if not isinstance(sweep, dict) or not isinstance(sweep.get("parameters"), dict):
        raise UserError(f"{path} has no `parameters`. sweeps/norms.yaml is an example.")
    if sweep.get("method", "grid") != "grid":
        raise UserError(
            f"{path} has `method: {sweep['method']}`. Only a grid runs without W&B; use `wandb agent` for others."
        )
    grid = {}
    for key, spec in sweep["parameters"].items():
        values = spec.get("values", [spec["value"]] if "value" in spec else None) if isinstance(spec, dict) else None
        if not (isinstance(values, list) and values):
            raise UserError(f"{path}: the parameter {key} needs `value: X` or `values: [X, Y]`.")
        grid[key] = [value if isinstance(value, str) else json.dumps(value) for value in values]
    return grid
