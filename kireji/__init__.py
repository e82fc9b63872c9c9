"""Kireji trains Vision Transformers and UNETRs in Haiku. What this package offers is the public API."""

import importlib
import os
import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kireji.api import *  # noqa: F403

# XLA and TensorFlow read this when they load. Their notices would bury ours.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def __getattr__(name: str) -> Any:
    # The API loads on first use, so that the command line can set the process up before JAX does.
    is_submodule = any(module.name == name for module in pkgutil.iter_modules(__path__))  # noqa: F405
    if is_submodule or (name.startswith("__") and name != "__all__"):
        raise AttributeError(name)
    api = importlib.import_module("kireji.api")
    if name not in (*api.__all__, "__all__"):
        raise AttributeError(f"module 'kireji' has no attribute {name!r}")
    return getattr(api, name)


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
