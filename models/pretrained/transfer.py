"""Fits pretrained weights to a network that differs in rank, positions, patch size, channels, depth or head."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kireji.common.errors import UserError, bullets
from kireji.models.encoder import Encoder
from kireji.models.layers.initialize import Tree
from kireji.models.layers.positions import along, cubic_matrix, resize_grid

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
    classes: tuple[str, ...] = ()
    """The codes behind the class names, where the weights come from a run."""
    model: Any = None
    """That run's `Model`."""


@dataclass
class TransferReport:
    """Lists the modules that a transfer loaded, resized, left fresh or did not use."""

    loaded: list[str] = field(default_factory=list)
    resized: list[str] = field(default_factory=list)
    fresh: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        others = {"resized": self.resized, "fresh": self.fresh, "unused": self.unused}
        listed = [f"{fate}: {self._names(modules)}" for fate, modules in others.items() if modules]
        return "; ".join([f"{len(self.loaded)} layers loaded", *listed])

    def _names(self, modules: list[str]) -> str:
        """Names modules briefly: a block or a decoder by its own name, unless a part of it was loaded."""
        partly_loaded = {_unit(module) for module in self.loaded}
        names = (module if _unit(module) in partly_loaded else _unit(module) for module in modules)
        return ", ".join(dict.fromkeys(names))


def _unit(module: str) -> str:
    return re.sub(r"^(decoder|resnet|reconstruction)/.*|(block_\d+)/.*", r"\1\2", module)


def _is_head(module: str) -> bool:
    return module.split("/")[-1] in _HEADS


def transfer(
    source: Tree, target: Tree, head_rows: Sequence[int] | None, antialias: bool = False
) -> tuple[Tree, TransferReport]:
    """Puts the leaves of `source` into `target`. `head_rows` picks their classes, or is None for a fresh head.

    What `source` lacks stays fresh if it is a whole top-level scope (a decoder), or an addition to the encoder.
    Any other difference is an error. `antialias` is the encoder's.
    """
    source = _with_head(source, head_rows)
    their_scopes = {module.split("/")[0] for module in source}
    merged: Tree = {module: dict(leaves) for module, leaves in target.items()}
    report, problems = TransferReport(), []
    for module, leaves in target.items():
        theirs, scope = source.get(module, {}), module.split("/")[0]
        fits = all(name in theirs and theirs[name].shape == leaf.shape for name, leaf in leaves.items())
        other_head = _is_head(module) and not (fits and head_rows is not None)
        if other_head or scope not in their_scopes or (scope == "encoder" and not theirs):
            report.fresh.append(module)
            continue
        for name, leaf in leaves.items():
            value = _fit(module, theirs[name], leaf.shape, antialias) if name in theirs else None
            merged[module][name] = value
            if value is None or value.shape != leaf.shape:
                found = theirs[name].shape if name in theirs else "nothing"
                problems.append(f"{module}/{name}: the model needs {leaf.shape}, the weights have {found}")
        (report.loaded if fits else report.resized).append(module)
    report.unused = [module for module in source if module not in target]
    if target and not report.loaded:
        problems.append("they have no layer in common; an Encoder must be called outside any other Haiku scope")
    problems += _left_out_of_the_encoder(report)
    if problems:
        raise UserError(f"The pretrained weights do not fit the model:{bullets(problems, 8)}")
    return merged, report


def _left_out_of_the_encoder(report: TransferReport) -> list[str]:
    """Lists the pretrained layers that the encoder needs and lacks. It may only stop early."""
    blocks = {_unit(module) for module in report.loaded if module.startswith("encoder/block_")}
    needed = {*blocks, "encoder/class_token", "encoder/registers", "encoder/positions"} if blocks else set()
    remedy = "make its Encoder a field of the model, which the weights can then configure"
    return [f"the model has no place for {module}; {remedy}" for module in report.unused if _unit(module) in needed]


def _with_head(source: Tree, rows: Sequence[int] | None) -> Tree:
    """Cuts the last layer down to these classes. A head without classes has no rows, and stays whole."""
    last_layers = [module for module in source if rows and _is_head(module) and not module.endswith("pre_head")]
    if any(max(rows or ()) >= leaf.shape[-1] for module in last_layers for leaf in source[module].values()):
        return source  # Its outputs are not its classes.
    cut = {module: {name: leaf[..., rows] for name, leaf in source[module].items()} for module in last_layers}
    return source | cut


def _fit(module: str, value: np.ndarray, shape: tuple[int, ...], antialias: bool) -> np.ndarray:
    if value.ndim + 1 == len(shape) and module in ("encoder/positions", "encoder/patches") and value.ndim > 2:
        # Weights for images serve volumes: each slice gets the same positions, and a patch averages its slices.
        value = np.repeat(value[:, :, None], shape[2], 2) / (shape[2] if module == "encoder/patches" else 1)
    if value.shape == shape or value.ndim != len(shape):
        return value
    if module == "encoder/positions":
        return resize_grid(value, shape[:-1], antialias)
    if module == "encoder/patches" and value.ndim > 2:
        # The new kernel acts as the old one would on the patch resized to the old size.
        for axis, size in enumerate(shape[:-2]):
            value = along(value, axis, cubic_matrix(size, value.shape[axis]).T)
        if value.shape[-2] != shape[-2]:
            value = along(value, -2, _channel_shares(value.shape[-2], shape[-2]))
    return value


def _channel_shares(old: int, new: int) -> np.ndarray:
    """Deals out the old channels in turn, as `[new, old]`, so that a grey image gives what it gave before."""
    turns = np.arange(max(old, new))
    shares = np.zeros((new, old), np.float32)
    shares[turns % new, turns % old] = 1
    return shares / shares.sum(0)
