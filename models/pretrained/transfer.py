"""Fits pretrained weights to a network that differs in positions, patch size, depth or head."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from common.errors import UserError, bullets
from models.base import Tree
from models.layers.positions import along, cubic_matrix, resize_grid
from models.vit import Encoder

_HEADS = ("head", "pre_head", "logits")


@dataclass(frozen=True)
class Pretrained:
    """Weights from elsewhere, with what is known of how they were trained."""

    name: str
    encoder: Encoder | None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    class_names: tuple[str, ...]
    load: Callable[[], tuple[Tree, Tree]]
    """Reads the parameters and the state."""


def transfer(source: Tree, target: Tree, keep_head: bool) -> tuple[Tree, dict[str, list[str]]]:
    """`target` with the leaves of `source` in place, and what was loaded, resized, fresh or unused.

    A head, or a whole top-level scope that `source` lacks (a decoder), stays fresh. Any other
    difference is an error.
    """
    scopes = {module.split("/")[0] for module in source}
    merged: Tree = {module: dict(leaves) for module, leaves in target.items()}
    report: dict[str, list[str]] = defaultdict(list)
    problems = []
    for module, leaves in target.items():
        theirs = source.get(module, {})
        fits = all(name in theirs and theirs[name].shape == leaf.shape for name, leaf in leaves.items())
        is_head = module.split("/")[-1] in _HEADS
        if (is_head and not (fits and keep_head)) or module.split("/")[0] not in scopes:
            report["fresh"].append(module)
            continue
        for name, leaf in leaves.items():
            value = _fit(module, theirs[name], leaf.shape) if name in theirs else None
            if value is None or value.shape != leaf.shape:
                found = theirs[name].shape if name in theirs else "nothing"
                problems.append(f"{module}/{name}: the model needs {leaf.shape}, the weights have {found}")
            merged[module][name] = value
        report["loaded" if fits else "resized"].append(module)
    if target and not report["loaded"]:
        problems.append("they have no layer in common")
    if problems:
        raise UserError(f"The pretrained weights do not fit the model:{bullets(problems, 8)}")
    report["unused"] = [module for module in source if module not in target]
    return merged, {fate: modules for fate, modules in report.items() if modules}


def _fit(module: str, value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if value.shape == shape or value.ndim != len(shape):
        return value
    if module == "encoder/positions":
        return resize_grid(value, shape[:-1])
    if module == "encoder/patches":
        # The new kernel acts as the old one would on the patch resized to the old size.
        for axis, size in enumerate(shape[:-2]):
            value = along(value, axis, cubic_matrix(size, value.shape[axis]).T)
        if value.ndim > 2 and shape[-2] == 1:  # A grey image is the same in each channel.
            value = value.sum(-2, keepdims=True)
    return value


def describe(report: dict[str, list[str]]) -> str:
    """A report of `transfer` in one line."""

    def short(modules: list[str]) -> str:
        names = (re.sub(r"^(decoder|resnet)/.*|(block_\d+)/.*", r"\1\2", module) for module in modules)
        return ", ".join(dict.fromkeys(names))

    return "; ".join(
        f"{len(modules)} layers loaded" if fate == "loaded" else f"{fate}: {short(modules)}"
        for fate, modules in sorted(report.items(), key=lambda item: item[0] != "loaded")
    )
