"""What a command is."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxfront._run.options._flags import Role, option

BAD_INPUT, FAILURE, INTERRUPTED = 2, 3, 130


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputFlags:
    json: bool = option(False, Role.INVOCATION, "Print the results as one JSON object.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkdirFlags(OutputFlags):
    workdir: str | None = option(
        None,
        Role.INVOCATION,
        "Keep the flags and the results in this folder, for figures and sweeps. The same command again "
        "gives the stored results.",
    )


class Outcome(NamedTuple):
    """`summary` is kept as lines, since a line break inside one belongs to a name, and is spelt out."""

    results: dict[str, Any]
    summary: list[str]
    status: int = 0


class Command(NamedTuple):
    """`run` takes the parsed `flags` and then the `arguments`. It imports what is slow to import.

    A subcommand's `name` has two words, such as "collective fit". `check` refuses, at once, flags that
    `run` would refuse whatever the files hold. `parse` is for a command that takes more than its `flags`.
    """

    name: str
    arguments: tuple[str, ...]
    purpose: str
    example: str
    flags: type[OutputFlags]
    run: Callable[..., Outcome]
    check: Callable[[Any], object] = lambda flags: None
    parse: Callable[[Sequence[str]], tuple[Any, list[Any]]] | None = None
