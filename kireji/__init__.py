"""Kireji trains Vision Transformers and UNETRs in Haiku. What this package offers is the public API."""

import importlib
import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kireji.api import *  # noqa: F403

# XLA and TensorFlow read this when they load. Their notices would bury ours.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def _check_layers() -> None:
    """Our layers have common names, so a user's own `models.py` can come first on the path."""
    for layer in ("common", "data", "models", "training", "experiments"):
        spec = importlib.util.find_spec(layer)
        if spec and spec.origin and Path(spec.origin).resolve().parents[1] != Path(__file__).resolve().parents[1]:
            raise ImportError(
                f"{spec.origin} hides Kireji's own `{layer}` package. Rename it, start Python from "
                "another folder, or use the `kireji` command, which is not affected."
            )


_check_layers()


def __getattr__(name: str) -> Any:
    # The API loads on first use, so that the command line can set the process up before JAX does.
    if name in ("api", "cli", "commands", "flags") or (name.startswith("__") and name != "__all__"):
        raise AttributeError(name)
    api = importlib.import_module("kireji.api")
    if name not in (*api.__all__, "__all__"):
        raise AttributeError(f"module 'kireji' has no attribute {name!r}")
    return getattr(api, name)


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
