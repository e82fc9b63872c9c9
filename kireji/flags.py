"""Flags from dataclasses: a command's own options, and dotted keys of the experiment."""

import contextlib
import dataclasses
import os
import re
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from kireji.common.config import flatten, from_dict, override, to_dict
from kireji.common.errors import UserError, suggest

if TYPE_CHECKING:
    from kireji.training.experiment import Experiment

T = TypeVar("T")
_LENGTHS_THAT_WIN_OVER = {"train.epochs": ("train.steps", "train.minutes"), "train.minutes": ("train.steps",)}


Repeated = Annotated[tuple[str, ...], "repeated"]
"""An option that can be given several times. A comma in it stays a comma."""


def split(
    arguments: Sequence[str], switches: Sequence[str] = (), repeated: Sequence[str] = ()
) -> tuple[list[str], dict[str, Any]]:
    """Splits arguments into plain words and flags. `--a=b` and `--a b` are alike, and `--a` alone is true."""
    words, flags, rest = [], dict[str, Any](), list(arguments)
    while rest:
        argument = rest.pop(0)
        if not argument.startswith("--") and argument != "-h":
            words.append(argument)
            continue
        key, equals, value = ("help" if argument == "-h" else argument[2:]).partition("=")
        key = key.replace("-", "_")
        if not equals:
            alone = key in (*switches, "help") or not rest or rest[0].startswith("--")
            value = BARE if alone else rest.pop(0)
        flags[key] = [*flags.get(key, ()), value] if key in repeated else value
    return words, flags


class _Bare(str):
    """The value of a flag that was given none."""


BARE = _Bare("true")


def is_switch(field: dataclasses.Field) -> bool:
    return field.type in (bool, bool | None)


def take(cls: type[T], flags: dict[str, str]) -> T:
    """Builds the options `cls` from the flags that it has fields for, and removes those."""
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    for name, field in fields.items():
        if name not in flags and field.default is dataclasses.MISSING:
            raise UserError(f"This command needs --{name}. Add --help for its options.")
        values = flags.get(name, ()) if field.type is Repeated else [flags.get(name)]
        if not is_switch(field) and any(value is BARE or value == "" for value in values):
            raise UserError(f"--{name} needs a value.")
    return from_dict(cls, {name: flags.pop(name) for name in fields if name in flags})


def refuse_unknown(flags: dict[str, str], options: Sequence[type], keys: bool) -> None:
    """Refuses a flag that is no option. With `keys`, what may be a key of the experiment is left for `apply`."""
    known = [field.name for cls in options for field in dataclasses.fields(cls)]
    for key in flags:
        if not (keys and ("." in key or key in ("seed", "name"))):
            from kireji.experiments import get

            known += flatten(to_dict(get("unetr_pets"))) if keys else []
            raise UserError(f"Unknown flag --{key}. {suggest(key, known) or 'Add --help for the options.'}")


def with_implied(flags: dict[str, Any]) -> dict[str, Any]:
    """Adds the keys that the flags clear. A recipe's own length would silently win over the one that is asked for."""
    return dict.fromkeys(key for given in flags for key in _LENGTHS_THAT_WIN_OVER.get(given, ())) | flags


def apply(experiment: "Experiment", flags: dict[str, Any]) -> "Experiment":
    """The experiment with the flags' keys changed."""
    from kireji.training.planning.sources import with_fitting_source

    experiment = with_fitting_source(experiment, flags)
    current = flatten(to_dict(experiment))
    for key, value in flags.items():
        if value is BARE and key in current and not isinstance(current[key], bool):
            raise UserError(f"--{key} needs a value.")
    if {"train.epochs", "train.minutes"} <= flags.keys():
        raise UserError("Give --train.epochs or --train.minutes, not both.")
    changed = override(experiment, with_implied(flags))
    if not (changed.plan.auto or changed.train.minutes):
        return changed
    return override(changed, {"plan.fixed": sorted({*changed.plan.fixed, *flags})})


def data_paths(experiment: "Experiment") -> list[Path]:
    """Lists the folders and files that the `data` keys name, which a command's output must spare."""
    keys = {key: text for key, text in flatten(to_dict(experiment.data)).items() if text and isinstance(text, str)}
    folders = [Path(os.path.expanduser(text)) for key, text in keys.items() if key.endswith(("dir", "unlabelled"))]
    named = (folder / os.path.expanduser(text) for folder in (Path(), *folders) for text in keys.values())
    return [*folders, *filter(os.path.isfile, named)]


def print_help(program: str, description: str, options: Sequence[type], experiment: Any = None) -> None:
    """Lists the options and, given an experiment, its keys, all with their docstrings and defaults."""
    import tyro

    registry = tyro.constructors.ConstructorRegistry()

    @registry.primitive_rule
    def one_word(info: tyro.constructors.PrimitiveTypeInfo) -> tyro.constructors.PrimitiveConstructorSpec | None:
        metavar = _metavar(info.type)
        return metavar and tyro.constructors.PrimitiveConstructorSpec(
            1, metavar, str, lambda _: True, lambda value: [_spelled(value)]
        )  # type: ignore[return-value, arg-type]

    groups = [(cls.__name__.lower(), typing.Annotated[cls, tyro.conf.arg(name="")]) for cls in options]
    if experiment is not None:
        keys = typing.Annotated[type(experiment), tyro.conf.arg(name="")]  # type: ignore[valid-type]
        groups.append(("keys", keys, dataclasses.field(default=experiment)))  # type: ignore[arg-type]
    everything = dataclasses.make_dataclass("Flags", groups, kw_only=True)
    config = (tyro.conf.FlagConversionOff, tyro.conf.AvoidSubcommands)
    with contextlib.suppress(SystemExit):
        tyro.cli(
            everything,
            prog=program,
            description=description,
            args=["--help"],
            use_underscores=True,
            config=config,
            registry=registry,
        )


def _metavar(hint: Any) -> str | None:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return "|".join(map(_spelled, args))
    if origin is tuple:
        return (inner := _metavar(args[0])) and f"{inner},{'...' if args[-1] is Ellipsis else inner}"
    if args:
        return (inner := _metavar(args[0])) and inner + "|None" * (type(None) in args)
    return {bool: "true|false", int: "INT", float: "FLOAT", str: "TEXT"}.get(hint)


def _spelled(value: Any) -> str:
    text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return re.sub("^(True|False)$", lambda match: match[0].lower(), text)
