"""Fetches W&B artifacts, which can stand wherever an export can: wandb-artifact://ENTITY/PROJECT/NAME:VERSION"""

import functools
import os
import re
from pathlib import Path
from typing import Any

from kireji.common.cache import cached
from kireji.common.console import log
from kireji.common.errors import UserError, brief

SCHEME = "wandb-artifact://"


def is_artifact(name: object) -> bool:
    return isinstance(name, str) and name.startswith(SCHEME)


def pinned(name: str) -> str:
    """Replaces an alias such as `latest` by its present version, so that a run names the same weights for ever."""
    if not (match := re.fullmatch(r"([^/:]+/[^/:]+/[^/:]+)(?::([^/:]+))?", name.removeprefix(SCHEME))):
        raise UserError(f"{name} must read {SCHEME}ENTITY/PROJECT/NAME:VERSION, where the version may be an alias.")
    path, version = match[1], match[2] or "latest"
    return f"{SCHEME}{path}:{version if re.fullmatch(r'v[0-9]+', version) else _found(f'{path}:{version}').version}"


def fetch(name: str) -> Path:
    """Returns the artifact's folder in the cache. A version that is there needs no network."""

    def download(folder: Path) -> None:
        log.info("Downloading %s", name)
        artifact = _found(name.removeprefix(SCHEME))
        if "config.json" not in artifact.manifest.entries:
            raise UserError(f"{name} holds no Kireji model. --wandb.artifact=true logs one.")
        artifact.download(str(folder), skip_cache=True)

    name = pinned(name)
    return cached("artifacts", (name, os.environ.get("WANDB_BASE_URL")), download)


@functools.cache
def _found(path: str) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        return wandb.Api(timeout=30).artifact(path)
    except (wandb.Error, ValueError) as error:
        raise UserError(f"W&B does not give {SCHEME}{path}: {brief(error)}") from error
