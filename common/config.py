"""Configs are frozen dataclasses. This module turns them into plain values and back, checked."""

import contextlib
import dataclasses
import functools
import inspect
import json
import math
import re
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar, get_args, get_origin

from common.errors import UserError, suggest

T = TypeVar("T")


class Range(NamedTuple):
    low: float
    high: float = math.inf


Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0, 2**31 - 1)]
Amount = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Rate = Annotated[float, Range(0, 0.999999)]


class Part:
    """An interchangeable piece of an experiment, stored under a stable `kind`.

    A direct subclass founds a family (models, sources, ...). `class Mine(Model, kind="mine")`
    joins one; without `kind`, the class name in snake case serves.
    """

    kind: ClassVar[str]
    family: ClassVar[dict[str, type]]

    def __init_subclass__(cls, kind: str | None = None, abstract: bool = False) -> None:
        if Part in cls.__bases__:
            cls.family = {}
        elif not abstract:
            cls.kind = kind or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
            owner = cls.family.get(cls.kind, cls).__module__
            if owner.partition(".")[0] in ("data", "models", "training") and owner != cls.__module__:
                raise UserError(f"The kind {cls.kind!r} is built in. Give {cls.__name__} another.")
            cls.family[cls.kind] = cls


def to_dict(value: Any) -> Any:
    """A config as JSON values. A tuple of parts becomes a mapping from each part's kind."""
    if dataclasses.is_dataclass(value):
        own = vars(type(value))
        if "__dataclass_fields__" not in own and inspect.get_annotations(type(value)):
            raise UserError(f"Decorate {type(value).__name__} with @dataclass(frozen=True).")
        fields = {f.name: to_dict(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {"kind": value.kind, **fields} if isinstance(value, Part) else fields
    if isinstance(value, tuple | list):
        if value and isinstance(value[0], Part):
            parts = {fields.pop("kind"): fields for fields in map(to_dict, value)}
            if len(parts) < len(value):
                raise UserError(f"Two parts are of one kind in {value}. Subclass one of them.")
            return parts
        return [to_dict(item) for item in value]
    return value.__fspath__() if hasattr(value, "__fspath__") else value


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def override(config: T, changes: Mapping[str, Any]) -> T:
    """A copy of `config` with dotted keys changed. Values may be text, as flags give them."""
    tree = to_dict(config)
    known = flatten(tree)
    for key, value in sorted(changes.items(), key=lambda item: not item[0].endswith(".kind")):
        *path, name = key.split(".")
        node = tree
        for step in path:
            node = node.setdefault(step, {}) if isinstance(node, dict) else node
        if not isinstance(node, dict):
            raise _unknown(key, known)
        if name == "kind" and "kind" in node and node["kind"] != value:
            _switch(node, functools.reduce(getattr, path, config), value, key)
        node[name] = to_dict(value)
    try:
        return from_dict(type(config), tree)
    except _UnknownKey as error:
        key = next((k for k in changes if f"{k}.".startswith(f"{error.args[0]}.")), error.args[0])
        raise _unknown(key, known) from None


def _switch(node: dict[str, Any], old: Any, kind: str, key: str) -> None:
    """Changing a part's kind keeps the settings that both kinds have."""
    shared = {f.name for f in dataclasses.fields(_member(type(old), kind, key))}
    for name in node.keys() - shared:
        del node[name]


class _UnknownKey(UserError):
    def __str__(self) -> str:
        return f"The config has an unknown key, {self.args[0]}. A newer Kireji may have written it."


def _unknown(key: str, known: Mapping[str, Any]) -> UserError:
    hint = suggest(key, known) or "`--experiment=NAME --help` lists the keys."
    return UserError(f"Unknown key --{key}. {hint}")


def _member(base: type[Part], kind: str, key: str) -> Any:
    if kind not in base.family:
        raise UserError(f"{key}: there is no kind {kind!r}. {suggest(str(kind), base.family)}")
    return base.family[kind]


def from_dict(hint: Any, value: Any, key: str = "") -> Any:
    """Builds the type `hint` from JSON values or flag text. `key` locates it in messages."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        number, (low, high) = from_dict(args[0], value, key), args[1]
        if not low <= number <= high:
            bounds = f"at least {low}" if number < low else f"at most {high}"
            raise UserError(f"--{key} must be {bounds}, not {value}.")
        return number
    if origin in (typing.Union, types.UnionType):
        return None if value in (None, "None", "none", "null") else from_dict(args[0], value, key)
    if origin is tuple:
        return _tuple(args, value, key)
    if origin is Literal:
        if value not in args:
            raise UserError(f"--{key} must be one of {', '.join(args)}, not {value!r}.")
        return value
    if dataclasses.is_dataclass(hint):
        return _dataclass(hint, value, key)
    return _scalar(hint, value, key)


def _dataclass(cls: Any, value: Any, key: str) -> Any:
    if not isinstance(value, dict):
        keys = ", ".join(f"--{key}.{f.name}" for f in dataclasses.fields(cls))
        raise UserError(f"--{key} is a group of keys. Set one of: {keys or f'--{key}.kind'}.")
    fields = dict(value)
    if issubclass(cls, Part):
        cls = _member(cls, fields.pop("kind", ""), key)
    hints = typing.get_type_hints(cls, include_extras=True)
    names = {f.name for f in dataclasses.fields(cls)}
    prefix = f"{key}." if key else ""
    for name in fields.keys() - names:
        raise _UnknownKey(prefix + name)
    return cls(**{name: from_dict(hints[name], v, prefix + name) for name, v in fields.items()})


def _tuple(args: tuple[Any, ...], value: Any, key: str) -> tuple[Any, ...]:
    if isinstance(args[0], type) and issubclass(args[0], Part):
        if value != [] and not (isinstance(value, dict) and all(isinstance(v, dict) for v in value.values())):
            raise UserError(f"--{key} is a group of keys. Set --{key}.KIND.KEY=VALUE.")
        return tuple(from_dict(args[0], {"kind": k, **v}, f"{key}.{k}") for k, v in dict(value).items())
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = list(json.loads(value)) if value.startswith("[") else value
    if isinstance(value, str):
        value = [item.strip(" '\"") for item in value.strip("[]() ").split(",") if item.strip()]
    items = list(value) if isinstance(value, list | tuple) else [value]
    if args[-1] is Ellipsis:
        args = args[:1] * len(items)
    elif len(items) != len(args):
        raise UserError(f"--{key} takes {len(args)} values with commas between, not {len(items)}.")
    return tuple(from_dict(hint, item, key) for hint, item in zip(args, items, strict=True))


def _scalar(hint: Any, value: Any, key: str) -> Any:
    wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    if hint not in wanted:
        raise UserError(f"{key} has the type {hint}. A config holds numbers, text, tuples and configs.")
    try:
        if hint is str and not isinstance(value, dict | list):
            return str(value)
        if hint is bool:
            return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]
        number = float(value)
        if math.isfinite(number) and not isinstance(value, bool) and hint(number) == number:
            return hint(number)
    except (KeyError, TypeError, ValueError):
        pass
    raise UserError(f"--{key} must be {wanted[hint]}, not {value!r}.")
