"""The one place that knows how the workdirs of earlier releases differ from today's.

Version 1 read some input by a guess, or otherwise than is right. A run that began then keeps that reading
for good: it has the flags that ask for it, as if its user had given them.
"""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from jaxfront._core._errors import InputError
from jaxfront._io.store._document import Format, read_document

Description = dict[str, Any]
Flags = TypeVar("Flags")

DESCRIPTION = "environment.json"
# Its version is also that of the workdir's files that have none of their own.
WORKDIR = Format("jaxfront.workdir", 2)

# By command, each flag's value that gives version 1's reading. It counts where the run has no value of its
# own. A function gets the run's description, and gives the value, or None if this run needs none.
_VERSION_1_READING: dict[str, dict[str, Any | Callable[[Description], Any]]] = {
    "train": {
        "label_column": lambda run: "none" if run["flags"].get("data") else None,
        "ids": lambda run: "as_written" if run["flags"].get("data") else None,
    },
    "cluster": {"strict": False, "names": False},
    "generate": {
        "table": lambda run: False if run["flags"].get("prompts") else None,
        "prompt_settings": False,
        "tokenizer_settings": False,
        "date": "none",
        "generation_config": False,
        "repetition_penalty": 1.0,
    },
    "replay": {
        "ids": lambda run: None if _raw_type(run) else "as_written",
        "dtype": lambda run: _raw_type(run).get("dtype"),
        "byte_order": lambda run: _raw_type(run).get("byte_order"),
    },
    "collective fit": {"as_written": True},
    "plan": {"as_written": lambda run: True if run["flags"].get("data") else None},
}


def _raw_type(run: Description) -> dict[str, str]:
    """What version 1 took a trace of raw integers for."""
    found = re.search(r"\(raw (?P<dtype>\w+), (?P<byte_order>\w+)-endian[^()]*\)\Z", run["input"]["source"])
    return found.groupdict() if found else {}


def read_description(path: Path) -> Description:
    """A workdir's description as this release would have written it.

    `first_version` is the format's version when the run began. `inherited` names those of the `flags` that
    the run has for that reason alone.
    """
    description: Description = {"processes": 1, "seeding_version": 1} | read_document(path, WORKDIR)
    if "first_version" in description:
        return description
    inherited = {}
    for name, reading in _VERSION_1_READING.get(description["command"], {}).items():
        if description["flags"].get(name) is None:
            value = reading(description) if callable(reading) else reading
            if value is not None:
                inherited[name] = value
    flags = description["flags"] | inherited
    return description | {"first_version": 1, "flags": flags, "inherited": list(inherited)}


def inherited_flags(description: Description) -> dict[str, Any]:
    return {name: description["flags"][name] for name in description.get("inherited", [])}


def with_inherited_flags(command: str, flags: Flags) -> Flags:
    """Makes the command that began a run in `flags.workdir` read its input as it did then."""
    options: Any = flags
    if not getattr(options, "workdir", None):
        return flags
    try:
        description = read_description(Path(options.workdir, DESCRIPTION))
    except InputError:  # There is no run, or the command will say what is wrong with it.
        return flags
    if description["command"] != command:
        return flags
    defaults = {field.name: field.default for field in dataclasses.fields(options)}
    inherited = inherited_flags(description)
    unset = {name: value for name, value in inherited.items() if getattr(options, name) == defaults[name]}
    return dataclasses.replace(options, **unset)
