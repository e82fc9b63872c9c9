"""Builds typed values from JSON values or flag text, and says what is wrong with them."""

import contextlib
import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from kireji.common.errors import UserError, suggest
from kireji.common.parts import Part

Own = Sequence[type[Part]]
"""Classes that answer for their kind, whichever class took that name last."""


class Range(NamedTuple):
    low: float
    high: float = math.inf


class UnknownKey(UserError):
    def __init__(self, key: str) -> None:
        super().__init__(f"The config has an unknown key, {key}. A newer Kireji may have written it.")
        self.key = key


@functools.cache
def hints_of(cls: type) -> dict[str, Any]:
    return typing.get_type_hints(cls, include_extras=True)


def member(base: type[Part], kind: str, key: str, own: Own = ()) -> Any:
    """The class of `kind` in the family of `base`."""
    classes = base.family | {cls.kind: cls for cls in own if cls.family is base.family}
    if kind not in classes:
        raise UserError(f"{key}: there is no kind {kind!r}. {suggest(str(kind), classes)}")
    return classes[kind]


def from_dict(hint: Any, value: Any, key: str = "", own: Own = ()) -> Any:
    """Converts `value` to the type `hint`. `key` locates it in messages."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _in_range(from_dict(args[0], value, key, own), args[1:], key)
    if origin in (typing.Union, types.UnionType):
        return _union(args, value, key, own)
    if origin is tuple:
        return _tuple(args, value, key, own)
    if origin is Literal:
        return _literal(args, value, key)
    if dataclasses.is_dataclass(hint):
        return _dataclass(hint, value, key, own)
    return _scalar(hint, value, key)


def _in_range(number: Any, notes: Sequence[object], key: str) -> Any:
    for low, high in (note for note in notes if isinstance(note, Range)):
        if number < low:
            raise UserError(f"--{key} must be at least {low}, not {number}.")
        if number > high:
            raise UserError(f"--{key} must be at most {high}, not {number}.")
    return number


def _union(options: tuple[Any, ...], value: Any, key: str, own: Own) -> Any:
    """Converts to the first option that takes the value. Text comes last, since it takes anything."""
    if type(None) in options and value in (None, "None", "none", "null"):
        return None
    errors = []
    for option in sorted(options, key=lambda option: option is str):
        try:
            return from_dict(option, value, key, own)
        except UserError as error:
            errors += [] if option is type(None) else [error]
    raise errors[0]


def _literal(options: tuple[Any, ...], value: Any, key: str) -> Any:
    for option in options:
        spelled_alike = not isinstance(option, str) and str(value).lower() == str(option).lower()
        if value == option or spelled_alike:
            return option
    raise UserError(f"--{key} must be one of {', '.join(map(str, options))}, not {value!r}.")


def _dataclass(cls: Any, value: Any, key: str, own: Own) -> Any:
    if not isinstance(value, dict):
        keys = ", ".join(f"--{key}.{field.name}" for field in dataclasses.fields(cls))
        raise UserError(f"--{key} is a group of keys. Set one of: {keys or f'--{key}.kind'}.")
    given, prefix = dict(value), f"{key}." if key else ""
    if issubclass(cls, Part) and ("kind" in given or not hasattr(cls, "kind")):
        cls = member(cls, given.pop("kind", ""), key, own)
    fields = {field.name: field for field in dataclasses.fields(cls)}
    for name in given.keys() - fields.keys():
        raise UnknownKey(prefix + name)
    for name in fields.keys() - given.keys():
        if fields[name].default is fields[name].default_factory is dataclasses.MISSING:
            raise UserError(f"--{prefix}{name} has no default, so it needs a value.")
    return cls(**{name: from_dict(hints_of(cls)[name], item, prefix + name, own) for name, item in given.items()})


def _tuple(args: tuple[Any, ...], value: Any, key: str, own: Own) -> tuple[Any, ...]:
    if isinstance(args[0], type) and issubclass(args[0], Part):
        return _parts(args[0], value, key, own)
    if isinstance(value, str):
        value = _items(value)
    items = list(value) if isinstance(value, list | tuple) else [value]
    if args[-1] is Ellipsis:
        args = args[:1] * len(items)
    elif len(items) != len(args):
        raise UserError(f"--{key} takes {len(args)} values with commas between, not {len(items)}.")
    return tuple(from_dict(hint, item, key, own) for hint, item in zip(args, items, strict=True))


def _parts(base: type[Part], value: Any, key: str, own: Own) -> tuple[Any, ...]:
    by_kind = isinstance(value, dict) and all(isinstance(fields, dict) for fields in value.values())
    if not (by_kind or value == []):
        raise UserError(f"--{key} is a group of keys. Set --{key}.KIND.KEY=VALUE.")
    return tuple(from_dict(base, {"kind": kind, **item}, f"{key}.{kind}", own) for kind, item in dict(value).items())


def _items(text: str) -> list[Any]:
    """Parses a list written as JSON, as Python prints it, or with commas alone."""
    if text.startswith("["):
        with contextlib.suppress(ValueError):
            return list(json.loads(text))
    return [item.strip(" '\"") for item in text.strip("[]() ").split(",") if item.strip()]


def _scalar(hint: Any, value: Any, key: str) -> Any:
    wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    if hint not in wanted:
        raise UserError(f"{key} has the type {hint}. A config holds numbers, text, tuples and configs.")
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        if hint is str and not isinstance(value, dict | list):
            return str(value)
        if hint is bool:
            return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]
        number = float(value)
        if math.isfinite(number) and not isinstance(value, bool) and hint(number) == number:
            return hint(number)
    raise UserError(f"--{key} must be {wanted[hint]}, not {value!r}.")
