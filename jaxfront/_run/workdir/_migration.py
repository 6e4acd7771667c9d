"""The one place that knows how the workdirs of earlier releases differ from today's.

Version 1 read some input by a guess, or otherwise than is right. A run that began then keeps that reading
for good: it has the flags that ask for it, as if its user had given them.
"""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import cast

from jaxfront._core._errors import InputError
from jaxfront._io.store._document import read_document
from jaxfront._io.tabular._meanings import other_meaning
from jaxfront._run._outcome import Results
from jaxfront._run.options._flags import Flags, FlagValue, Options
from jaxfront._run.workdir._description import DESCRIPTION, WORKDIR, Description

# By command, each flag's value that gives version 1's reading. It counts where the run has no value of its
# own. A function gets the run's description, and gives the value, or None if this run needs none.
_VERSION_1_READING: dict[str, dict[str, FlagValue | Callable[[Description], FlagValue]]] = {
    "train": {
        "user_column": lambda run: _misnamed_column(run, "users: ", "users"),
        "item_column": lambda run: _misnamed_column(run, "items: ", "items"),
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
        "id_column": lambda run: _misnamed_column(run, r"\((?:text|Parquet), ", "ids"),
        "ids": lambda run: None if _raw_type(run) else "as_written",
        "dtype": lambda run: _raw_type(run).get("dtype"),
        "byte_order": lambda run: _raw_type(run).get("byte_order"),
    },
    "collective fit": {"as_written": True},
    "plan": {"as_written": lambda run: True if run["flags"].get("data") else None},
}
# Earlier releases did not store how a job outside the package is started.
_SCRIPTS = {"kmeans_speed": "python -m experiments.kmeans_speed"}
# The results that the earliest runs of a command lack, since they could have no other.
_IMPLIED_RESULTS = {"train": {"devices": 1, "processes": 1}}
_SEEDED_BY_KMEANS = ("train", "cluster")


def _raw_type(run: Description) -> dict[str, str]:
    """What version 1 took a trace of raw integers for."""
    found = re.search(r"\(raw (?P<dtype>\w+), (?P<byte_order>\w+)-endian[^()]*\)\Z", run["input"]["source"])
    return found.groupdict() if found else {}


def _misnamed_column(run: Description, before: str, wanted: str) -> str | None:
    """The column that version 1 took for the `wanted`, if its name says that it holds something else."""
    found = re.search(rf"{before}'([^'\\]{{1,40}})'", run["input"]["source"])
    return found[1] if found and other_meaning(found[1], wanted) else None


def read_description(path: Path) -> Description:
    """A workdir's description as this release would have written it."""
    description = cast(Description, {"processes": 1} | read_document(path, WORKDIR))
    if script := _SCRIPTS.get(description["command"]):
        description.setdefault("script", script)
    if "first_version" not in description:
        inherited = _version_1_flags(description)
        description["flags"] |= inherited
        description.update({"first_version": 1, "inherited": list(inherited)})
    return description


def _version_1_flags(description: Description) -> Flags:
    inherited = {}
    for name, reading in _VERSION_1_READING.get(description["command"], {}).items():
        if description["flags"].get(name) is None:
            value = reading(description) if callable(reading) else reading
            if value is not None:
                inherited[name] = value
    return inherited


def inherited_flags(description: Description) -> Flags:
    return {name: description["flags"][name] for name in description.get("inherited", [])}


def with_inherited_flags(command: str, options: Options, workdir: Path) -> Options:
    """Makes the command that began a run in `workdir` read its input as it did then."""
    try:
        description = read_description(workdir / DESCRIPTION)
    except InputError:  # There is no run, or the command will say what is wrong with it.
        return options
    if description["command"] != command:
        return options
    defaults = {field.name: field.default for field in dataclasses.fields(options)}
    inherited = inherited_flags(description)
    unset = {name: value for name, value in inherited.items() if getattr(options, name) == defaults[name]}
    return dataclasses.replace(options, **unset)


def completed_results(command: str, results: Results) -> Results:
    """Stored results as this release would have written them."""
    return _IMPLIED_RESULTS.get(command, {}) | results


def recorded_every_condition(description: Description) -> bool:
    """Whether a fact that the run's environment lacks was unset. Version 1 recorded fewer."""
    return description["first_version"] > 1


def refuse_old_seeding(description: Description, workdir: Path) -> None:
    """The earliest runs seeded KMeans in a way that no new fit does, so a rerun of one would differ."""
    is_old = description["first_version"] == 1 and description.get("seeding_version") != 2
    if is_old and description["command"] in _SEEDED_BY_KMEANS:
        raise InputError(
            f"The run in {workdir} seeded KMeans as only an earlier release does. Verify it with that one."
        )
