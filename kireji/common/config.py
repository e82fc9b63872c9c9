"""Configs are frozen dataclasses. This module turns them into plain values and back, checked."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

from kireji.common.errors import UserError, suggest
from kireji.common.parsing import Range, UnknownKey, from_dict, hints_of, member
from kireji.common.parts import Part, additions, configs_in

T = TypeVar("T")

Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0, 2**31 - 1)]
Amount = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Rate = Annotated[float, Range(0, 0.999999)]


Role = Literal["scores", "training", "cosmetic", "local", "path"]


def setting(default: T = dataclasses.MISSING, *, role: Role, kw_only: bool = False) -> T:  # type: ignore[assignment]
    """Declares a field of a part, and what a change of its value means for a run.

    A plain field has the role of the part that holds it: `scores` in a source, a model or a task, else `training`.

    Args:
        default: The field's default.
        role: `scores` can change the scores of given weights, and `training` only how they are trained. Changing
            either on a resume needs `--accept_changes`. `cosmetic` changes neither. `local` is cosmetic, and may
            differ between hosts. `path` is local, and exports leave it out.
        kw_only: As for `dataclasses.field`.

    Example:
        >>> @dataclass(frozen=True)
        ... class Scans(kireji.Source):
        ...     scratch: str | None = kireji.setting(None, role="path")
    """
    if role not in get_args(Role):
        raise UserError(f"There is no role {role!r}. {suggest(role, get_args(Role))}")
    return dataclasses.field(default=default, metadata={"role": role}, kw_only=kw_only)


def role_of(cls: Any, key: str, keys: Mapping[str, Any]) -> Role:
    """The role of a dotted key of `cls`. `keys` gives each part's kind; an unknown kind may be any of its family."""
    role: Role = "training"
    prefix, names = "", key.split(".")
    while names and dataclasses.is_dataclass(cls):
        name, family = names.pop(0), getattr(cls, "family", {})
        kind = keys.get(f"{prefix}kind")
        classes = [family[kind]] if kind in family else [cls, *family.values()]
        owner: Any = next((each for each in classes if name in getattr(each, "__dataclass_fields__", ())), None)
        if not owner:
            break
        # A subclass that only gives the field another default keeps its role.
        fields = (vars(base).get("__dataclass_fields__", {}).get(name) for base in owner.__mro__)
        role = next((field.metadata["role"] for field in fields if field and "role" in field.metadata), role)
        cls, prefix = hints_of(owner)[name], f"{prefix}{name}."
        if names and get_args(cls)[1:] == (...,):  # A tuple of parts, whose keys go on with the kind.
            cls, prefix = get_args(cls)[0], f"{prefix}{names[0]}."
            keys = {**keys, f"{prefix}kind": names.pop(0)}
    return role


def to_dict(value: Any) -> Any:
    """Converts a config to JSON values. A tuple of parts becomes a mapping from each part's kind."""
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
    """Turns `{"a": {"b": 1}}` into `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def unflatten(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Turns `{"a.b": 1}` into `{"a": {"b": 1}}`."""
    tree: dict[str, Any] = {}
    for key, value in keys.items():
        *path, name = key.split(".")
        functools.reduce(lambda node, step: node.setdefault(step, {}), path, tree)[name] = value
    return tree


def completed(cls: Any, stored: Any) -> Any:
    """Fills the keys that a stored config lacks with their defaults. An unknown kind gets those of its family."""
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
            tree[field.name] = to_dict(field.default)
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
    """Refuses a subclass of a config that is no part, since only a part is stored with its class."""
    for name, hint in hints_of(config.__class__).items():
        value = getattr(config, name, None)
        plain = dataclasses.is_dataclass(hint) and dataclasses.is_dataclass(value) and not isinstance(value, Part)
        if plain and (lost := additions(type(value), hint)):  # type: ignore[arg-type]
            raise UserError(
                f"{f'{key}.{name}'.removeprefix('.')} takes a {hint.__name__}, which is not a part that can be "  # type: ignore[union-attr]
                f"swapped, so what {type(value).__name__} adds would be lost: {', '.join(lost)}."
            )


def _keep_shared_settings(node: dict[str, Any], cls: Any) -> None:
    """Drops the keys that the new kind lacks, and those that are unset where it needs a value."""
    hints = {field.name: hints_of(cls)[field.name] for field in dataclasses.fields(cls)}
    for name, value in list(node.items()):
        if name not in hints or (value is None and type(None) not in get_args(hints[name])):
            del node[name]


def _unknown(key: str, known: Mapping[str, Any]) -> UserError:
    hint = suggest(key, known.keys() - {key}) or "`kireji --experiment=NAME --help` lists the keys."
    return UserError(f"Unknown key --{key}. {hint}")
