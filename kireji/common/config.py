"""Configs are frozen dataclasses. This module turns them into plain values and back, checked."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from kireji.common.errors import UserError, suggest
from kireji.common.parsing import Range, UnknownKey, from_dict, hints_of, member
from kireji.common.parts import Part, additions, configs_in

T = TypeVar("T")

Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0, 2**31 - 1)]
Amount = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Rate = Annotated[float, Range(0, 0.999999)]


def added(default: T, *, earlier: T | Callable[[type], T]) -> T:
    """The default of a new key that changes results. Runs stored without it get `earlier`, or `earlier(cls)`."""
    return dataclasses.field(default=default, metadata={"earlier": earlier}, kw_only=True)


def to_dict(value: Any) -> Any:
    """A config as JSON values. A tuple of parts becomes a mapping from each part's kind."""
    if dataclasses.is_dataclass(value):
        undecorated = "__dataclass_fields__" not in vars(type(value))
        if undecorated and inspect.get_annotations(type(value)):
            raise UserError(f"Decorate {type(value).__name__} with @dataclass(frozen=True).")
        fields = {field.name: to_dict(getattr(value, field.name)) for field in dataclasses.fields(value)}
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


def completed(cls: Any, stored: Any) -> Any:
    """A stored config, with the keys that later releases added. An unknown kind gets those of its family."""
    if not (dataclasses.is_dataclass(cls) and isinstance(stored, dict)):
        return stored
    tree = dict(stored)
    if issubclass(cls, Part):  # type: ignore[arg-type]
        if "kind" in tree:
            cls = cls.family.get(tree["kind"], cls)  # type: ignore[union-attr]
        elif hasattr(cls, "kind"):
            tree["kind"] = cls.kind
    for field in dataclasses.fields(cls):
        if field.name in tree:
            tree[field.name] = completed(hints_of(cls)[field.name], tree[field.name])
        elif field.default is not dataclasses.MISSING:
            earlier = field.metadata.get("earlier", field.default)
            tree[field.name] = to_dict(earlier(cls) if inspect.isfunction(earlier) else earlier)
    return tree


def override(config: T, changes: Mapping[str, Any]) -> T:
    """A copy of `config` with dotted keys changed. Values may be text, as flags give them."""
    own = _classes_in(config, *changes.values())
    tree = to_dict(config)
    known, parts = flatten(tree), dict(configs_in(config))
    kinds_first = sorted(changes.items(), key=lambda item: not item[0].endswith(".kind"))
    for key, value in kinds_first:
        *path, name = key.split(".")
        node = tree
        for step in path:
            node = node.setdefault(step, {}) if isinstance(node, dict) else node
        if not isinstance(node, dict):
            raise _unknown(key, known)
        if name == "kind" and isinstance(old := parts.get(".".join(path)), Part) and old.kind != value:
            _keep_shared_settings(node, member(type(old), value, key, own))
        node[name] = to_dict(value)
    try:
        return from_dict(type(config), tree, own=own)
    except UnknownKey as error:
        key = next((key for key in changes if f"{key}.".startswith(f"{error.key}.")), error.key)
        raise _unknown(key, known) from None


def _classes_in(*values: Any) -> list[type[Part]]:
    """The classes of the parts in `values`. Refuses what a trip through plain values would lose."""
    classes: dict[tuple[int, str], type[Part]] = {}
    for key, config in configs_in(values):
        _refuse_lost_subclasses(config, key)
        if isinstance(config, Part):
            classes[id(config.family), config.kind] = type(config)
    return list(classes.values())


def _refuse_lost_subclasses(config: Any, key: str) -> None:
    """Only a part is stored with its class. Any other config comes back as the type of its field."""
    for name, hint in hints_of(config.__class__).items():
        value = getattr(config, name, None)
        plain = dataclasses.is_dataclass(hint) and dataclasses.is_dataclass(value) and not isinstance(value, Part)
        if plain and (lost := additions(type(value), hint)):  # type: ignore[arg-type]
            raise UserError(
                f"{f'{key}.{name}'.removeprefix('.')} takes a {hint.__name__}, which is not a part that can be "  # type: ignore[union-attr]
                f"swapped, so what {type(value).__name__} adds would be lost: {', '.join(lost)}."
            )


def _keep_shared_settings(node: dict[str, Any], cls: Any) -> None:
    for name in node.keys() - {field.name for field in dataclasses.fields(cls)}:
        del node[name]


def _unknown(key: str, known: Mapping[str, Any]) -> UserError:
    hint = suggest(key, known.keys() - {key}) or "`kireji --experiment=NAME --help` lists the keys."
    return UserError(f"Unknown key --{key}. {hint}")
