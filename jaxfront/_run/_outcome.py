"""What a command gives back: results, a summary and an exit status."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxfront._core._types import Json

DIFFERENT, BAD_INPUT, FAILURE, INTERRUPTED = 1, 2, 3, 130

Results = dict[str, Json]


class Outcome(NamedTuple):
    """`summary` is kept as lines, since a line break inside one belongs to a name, and is spelt out."""

    results: Results
    summary: list[str]
    status: int = 0


def scalars(values: Mapping[str, Json], prefix: str = "") -> Results:
    """Those inside objects get names with dots. Lists are left out."""
    found: Results = {}
    for name, value in values.items():
        if isinstance(value, dict):
            found |= scalars(value, f"{prefix}{name}.")
        elif not isinstance(value, list):
            found[prefix + name] = value
    return found


def without(value: Json, *names: str) -> Json:
    """`value` without the keys of these names, at any depth."""
    if isinstance(value, dict):
        return {key: without(one, *names) for key, one in value.items() if key not in names}
    return [without(one, *names) for one in value] if isinstance(value, list | tuple) else value
