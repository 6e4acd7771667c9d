"""A workdir's `flags.txt`: UTF-8 with one flag on each line, and no quotes round a value."""

import contextlib
import shlex
from pathlib import Path

from jaxfront._core._errors import InputError
from jaxfront._run.options import _flags
from jaxfront._run.options._flagfile import STORED_TITLE
from jaxfront._run.options._flags import Flags, Options, Role, as_arguments
from jaxfront._run.options._shared import OutputFlags
from jaxfront._run.workdir._description import Description
from jaxfront._run.workdir._migration import inherited_flags


def encoded(command: str, options: OutputFlags) -> bytes:
    return f"{STORED_TITLE}{command}\n{_flags.as_flagfile(options)}".encode()


def read_options(path: Path, description: Description, kind: type[Options], input_flags: Flags) -> Options:
    if unknown := [name for name in input_flags if name not in _flags.with_role(kind, Role.INPUT)]:
        raise InputError(
            f"--{unknown[0]} does not describe the input of {description['command']}. Leave it out."
        )
    try:
        stored = _arguments(path, description)
        if rest := _flags.parse(kind, stored)[1]:
            raise InputError(f"{rest[0]!r} is no flag")
    except (InputError, OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be used ({error}). Use an intact copy.") from error
    return _flags.parse(kind, [*stored, *as_arguments(input_flags)])[0]


def as_typed(path: Path, description: Description) -> str:
    """The file may be missing or edited, and then the description's flags are spelt out."""
    arguments = as_arguments(description["flags"])
    with contextlib.suppress(OSError, UnicodeError):
        if set(_arguments(path, description)) == set(arguments):
            return _flags.as_flag("flagfile", path.absolute())
    return shlex.join(arguments)


def _arguments(path: Path, description: Description) -> list[str]:
    lines = [line.strip() for line in path.read_text("utf-8-sig").split("\n")]
    own = [line for line in lines if line and not line.startswith("#")]
    return own + as_arguments(inherited_flags(description))
