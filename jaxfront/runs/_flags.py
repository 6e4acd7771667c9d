"""Frozen dataclasses of options as absl flags and flagfiles, without touching absl's global flags."""

import dataclasses
import enum
import re
import typing
from collections.abc import Sequence
from typing import Any, TypeVar

from absl import flags

from jaxfront._errors import InputError

Options = TypeVar("Options")

_UNSTORABLE = re.compile(r"[\r\n\ud800-\udfff]|\s\Z")


class Role(enum.Enum):
    """What a change of the option means to a run that is being resumed."""

    RESULT = "changes the result"
    INPUT = "says where the data is and how to read it"
    LENGTH = "may grow"
    TUNING = "changes no result"
    INVOCATION = "is no part of the run, and is not stored"


def option(default: Any, role: Role, help: str, **limits: Any) -> Any:
    """A dataclass field. `limits` are absl's `lower_bound`, `upper_bound` and `enum_values`."""
    return dataclasses.field(default=default, metadata={"role": role, "help": help, "limits": limits})


def with_role(options: Any, *roles: Role) -> list[str]:
    return [field.name for field in dataclasses.fields(options) if field.metadata["role"] in roles]


def _define(kind: Any) -> flags.FlagValues:
    values = flags.FlagValues()
    definers: dict[Any, Any] = {
        bool: flags.DEFINE_bool,
        int: flags.DEFINE_integer,
        float: flags.DEFINE_float,
        str: flags.DEFINE_string,
    }
    for field in dataclasses.fields(kind):
        limits = field.metadata["limits"]
        plain_type = (typing.get_args(field.type) or [field.type])[0]
        define: Any = flags.DEFINE_enum if "enum_values" in limits else definers[plain_type]
        define(field.name, field.default, help=field.metadata["help"], flag_values=values, **limits)
    return values


def describe(kind: Any) -> str:
    """The flags' help, in the order of the fields."""
    values = _define(kind)
    lines = []
    for field in dataclasses.fields(kind):
        name = f"--[no]{field.name}" if values[field.name].boolean else f"--{field.name}"
        default = "" if field.default is None or field.default is False else f" Default: {field.default}."
        text = f"{name:<19} {values[field.name].help}{default}"
        lines.append(flags.text_wrap(text, 100, indent=" " * 22, firstline_indent="  "))
    return "\n".join(lines)


def parse(kind: type[Options], arguments: Sequence[str]) -> tuple[Options, list[str]]:
    """Returns the options, and the arguments that are not flags."""
    values = _define(kind)
    try:
        positional = values(["jaxfront", *arguments])[1:]
    except (flags.Error, UnicodeError) as error:
        cause = " ".join(str(error).removeprefix("ERROR:: ").split())
        raise InputError(f"Bad flags: {cause.rstrip('.?')}. See --help.") from error
    return kind(**values.flag_values_dict()), positional


def stored(options: Any) -> dict[str, Any]:
    """The options that belong to the run."""
    return {name: getattr(options, name) for name in with_role(options, *set(Role) - {Role.INVOCATION})}


def storable_delimiter(delimiter: str | None) -> str | None:
    """A flagfile's lines lose the spaces at their ends."""
    return delimiter and {"\t": "tab", " ": "space"}.get(delimiter, delimiter)


def as_flagfile(options: Any) -> str:
    """A flagfile that gives these options again."""
    lines = []
    for name, value in stored(options).items():
        if isinstance(value, bool):
            lines.append(f"--{name}" if value else f"--no{name}")
        elif isinstance(value, str) and _UNSTORABLE.search(value):
            raise InputError(
                f"--{name}={value!r} cannot be stored in a flagfile. Give UTF-8 text with no line break and "
                "no space at its end."
            )
        elif value is not None:
            lines.append(f"--{name}={value}")
    return "".join(line + "\n" for line in lines)
