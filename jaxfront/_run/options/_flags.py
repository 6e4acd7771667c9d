"""Frozen dataclasses of options as absl flags and flagfiles, without touching absl's global flags."""

from __future__ import annotations

import dataclasses
import enum
import json
import re
import shlex
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from absl import flags

from jaxfront._core._errors import InputError
from jaxfront._run.options._flagfile import Argument, Syntax, read_flagfiles

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

FlagValue = bool | int | float | str | None
Flags = dict[str, Any]
"""Options by name, as a workdir stores them. Each is a `FlagValue`, of the type that its name says."""
Options = TypeVar("Options", bound="DataclassInstance")

_UNSTORABLE = re.compile(r"[\r\n\ud800-\udfff]|\s\Z")


class Role(enum.Enum):
    """What a change of the option means to a run that is being resumed."""

    RESULT = "changes the result"
    INPUT = "says where the data is and how to read it"
    LENGTH = "may grow"
    TUNING = "changes no result"
    INVOCATION = "is no part of the run, and is not stored"


def option(
    default: FlagValue,
    role: Role,
    help: str,
    *,
    is_text: bool = False,
    is_data: bool = False,
    **limits: float | Sequence[str],
) -> Any:
    """A dataclass field. `limits` are absl's `lower_bound`, `upper_bound` and `enum_values`.

    If it `is_text`, and no name or path, quotes round its value in a flagfile are part of the value. If it
    `is_data`, `verify --data` replaces it, though it has another name.
    """
    metadata = {"role": role, "help": help, "limits": limits, "is_text": is_text, "is_data": is_data}
    return dataclasses.field(default=default, metadata=metadata)


def as_flag(name: str, value: object = None) -> str:
    """The flag as it is typed in a shell, with its value if one is given."""
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no{name}"
    return f"--{name}" if value is None else f"--{name}={shlex.quote(str(value))}"


def with_role(options: DataclassInstance | type[DataclassInstance], *roles: Role) -> list[str]:
    return [field.name for field in dataclasses.fields(options) if field.metadata["role"] in roles]


def data_flag(kind: type[DataclassInstance]) -> str:
    return next((field.name for field in dataclasses.fields(kind) if field.metadata["is_data"]), "data")


def plain_types(kind: type[DataclassInstance]) -> dict[str, type]:
    """Each option's, such as `int` for `int | None`."""
    hints = typing.get_type_hints(kind)
    return {name: (typing.get_args(hint) or [hint])[0] for name, hint in hints.items()}


def _define(kind: type[DataclassInstance]) -> flags.FlagValues:
    values = flags.FlagValues()
    types = plain_types(kind)
    definers: dict[type, Callable[..., object]] = {
        bool: flags.DEFINE_bool,
        int: flags.DEFINE_integer,
        float: flags.DEFINE_float,
        str: flags.DEFINE_string,
    }
    for field in dataclasses.fields(kind):
        limits = field.metadata["limits"]
        define: Callable[..., object] = (
            flags.DEFINE_enum if "enum_values" in limits else definers[types[field.name]]
        )
        define(field.name, field.default, help=field.metadata["help"], flag_values=values, **limits)
    return values


def describe(kind: type[DataclassInstance]) -> str:
    """The flags' help, in the order of the fields."""
    values = _define(kind)
    lines = []
    for field in dataclasses.fields(kind):
        name = f"--[no]{field.name}" if values[field.name].boolean else f"--{field.name}"
        default = "" if field.default is None or field.default is False else f" Default: {field.default}."
        text = f"{name:<19} {values[field.name].help}{default}"
        lines.append(flags.text_wrap(text, 100, indent=" " * 22, firstline_indent="  "))
    return "\n".join(lines)


def expand(
    kind: type[DataclassInstance], arguments: Sequence[str], *, has_positionals: bool = False
) -> list[Argument]:
    """Replaces each --flagfile by its flags, which need not all be of `kind`. Warns of what it skips."""
    fields = dataclasses.fields(kind)
    texts = [field.name for field in fields if field.metadata["is_text"]]
    return read_flagfiles(arguments, Syntax([field.name for field in fields], texts, has_positionals))


def parse(
    kind: type[Options], arguments: Sequence[str], *, has_positionals: bool = False
) -> tuple[Options, list[str]]:
    """Returns the options, and the arguments that are no flags. If it `has_positionals`, so may files."""
    expanded = expand(kind, arguments, has_positionals=has_positionals)
    try:
        values, positional = _parsed(kind, expanded)
    except _Fault as fault:
        # absl does not say which argument it was at.
        culprit = next(one for n, one in enumerate(expanded, 1) if _fault(kind, expanded[:n]) == str(fault))
        place = f" in {culprit.place}" if culprit.file else ""
        raise InputError(f"Bad flags{place}: {fault}. See --help.") from None
    return kind(**values), positional


class _Fault(Exception):
    """What absl has against some arguments, in one line."""


def _parsed(kind: type[DataclassInstance], arguments: Sequence[Argument]) -> tuple[Flags, list[str]]:
    values = _define(kind)
    try:
        positional = values(["jaxfront", *(one.text for one in arguments)])[1:]
    except (flags.Error, ValueError) as error:
        raise _Fault(" ".join(str(error).split()).rstrip(".?")) from error
    return values.flag_values_dict(), positional


def _fault(kind: type[DataclassInstance], arguments: Sequence[Argument]) -> str | None:
    try:
        _parsed(kind, arguments)
    except _Fault as fault:
        return str(fault)
    return None


def stored(options: DataclassInstance) -> Flags:
    """The options that belong to the run."""
    return {name: getattr(options, name) for name in with_role(options, *set(Role) - {Role.INVOCATION})}


def changes(names: Sequence[str], was: Mapping[str, FlagValue], now: Mapping[str, FlagValue]) -> str:
    return ", ".join(f"--{name} was {_shown(was[name])} and is {_shown(now[name])}" for name in names)


def _shown(value: FlagValue) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def storable_delimiter(delimiter: str | None) -> str | None:
    """A flagfile's lines lose the spaces at their ends."""
    return delimiter and {"\t": "tab", " ": "space"}.get(delimiter, delimiter)


def as_arguments(flags: Mapping[str, FlagValue]) -> list[str]:
    """What gives these values on a command line."""
    return [
        f"--{'' if value else 'no'}{name}" if isinstance(value, bool) else f"--{name}={value}"
        for name, value in flags.items()
        if value is not None
    ]


def as_flagfile(options: DataclassInstance) -> str:
    """A flagfile that gives these options again."""
    values = stored(options)
    for name, value in values.items():
        if isinstance(value, str) and _UNSTORABLE.search(value):
            raise InputError(
                f"--{name}={value!r} cannot be stored in a flagfile. Give UTF-8 text with no line break and "
                "no space at its end."
            )
    return "".join(line + "\n" for line in as_arguments(values))


def combined(*kinds: type[DataclassInstance], **more: type) -> type[Any]:
    """The options of all `kinds`, and `more` that describe input and are unset by default."""
    fields = [(name, kind, option(None, Role.INPUT, name)) for name, kind in more.items()]
    return dataclasses.make_dataclass("Combined", fields, bases=kinds, frozen=True, kw_only=True)
