"""Parts: the pieces of an experiment that can be swapped, each stored under a stable `kind`."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from typing import Any, ClassVar

from kireji.common.errors import UserError

_RESERVED = {
    "Source": "fake_labels fake_masks pets food101 imagenet mlperf mnist tfds hugging_face decathlon fastmri "
    "label_folder mask_folder",
    "Model": "unetr vit resnet",
    "Block": "residual",
    "Task": "classification segmentation reconstruction",
    "Loss": "cross_entropy focal jaccard dice l1 ssim",
}
"""The kinds that a user's class may not take. It overrides any other built-in kind of the same name."""


class Part:
    """A frozen dataclass whose fields are flags, and whose class survives `config.json`.

    A direct subclass founds a family (models, sources, ...), and with a `kind` is its first member.
    `class Mine(Model, kind="mine")` joins one; without `kind`, the class name in snake case serves.
    """

    kind: ClassVar[str]
    family: ClassVar[dict[str, type]]
    _reserved: ClassVar[list[str]]

    def __init_subclass__(cls, kind: str | None = None, abstract: bool = False) -> None:
        if Part in cls.__bases__:
            cls.family = {}
            cls._reserved = _RESERVED.get(cls.__name__, "").split()
            abstract = kind is None
        if abstract:
            return
        cls.kind = kind or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        if cls.kind in cls._reserved and is_own(cls):
            raise UserError(f"The kind {cls.kind!r} is built in. Give {cls.__name__} another.")
        cls.family[cls.kind] = cls


def is_own(cls: type) -> bool:
    """Whether a user wrote the class."""
    return cls.__module__.partition(".")[0] != "kireji"


def has_own_parts(config: Any) -> bool:
    return any(is_own(type(inner)) for _, inner in configs_in(config))


def unannotated(config: Any) -> list[str]:
    """The fields that a subclass assigns without a type, and that therefore keep their inherited default."""
    fields = {field.name for field in dataclasses.fields(config)}
    bare = (
        (name, value)
        for cls in type(config).__mro__
        for name, value in vars(cls).items()
        if name not in inspect.get_annotations(cls)
    )
    return [name for name, value in bare if name in fields and getattr(config, name) != value]


def configs_in(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields `value`, if it is a config, and every config inside it, each with its dotted key."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from configs_in(item, f"{key}.{item.kind}" if isinstance(item, Part) else key)
    elif dataclasses.is_dataclass(value):
        yield key, value
        for field in dataclasses.fields(value):
            yield from configs_in(getattr(value, field.name), f"{key}.{field.name}".removeprefix("."))


def additions(cls: type, base: type) -> list[str]:
    """The fields that `cls` adds to `base`, and the methods that it replaces. Other defaults do not count."""
    inherited = {field.name for field in dataclasses.fields(base)}
    new_fields = [field.name for field in dataclasses.fields(cls) if field.name not in inherited]
    methods = [name for name in dir(base) if name not in (*inherited, "kind") and not name.startswith("__")]
    methods += ["__call__", "__post_init__"]
    return new_fields + [name for name in methods if _definition(cls, name) is not _definition(base, name)]


def _definition(cls: type, name: str) -> object:
    return next((vars(owner)[name] for owner in cls.__mro__ if name in vars(owner)), None)


def keys_set(config: Any) -> list[str]:
    """The dotted keys whose values are not their field's default."""
    return [
        f"{key}.{field.name}".removeprefix(".")
        for key, inner in configs_in(config)
        for field in dataclasses.fields(inner)
        if getattr(inner, field.name) != field.default and not any(configs_in(getattr(inner, field.name)))
    ]
