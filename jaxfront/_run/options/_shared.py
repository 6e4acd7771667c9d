"""The options that several jobs have."""

import dataclasses
from typing import Any

from jaxfront._run.options._flags import Role, option

# Those of `embedding`, which `--help` cannot import. A test holds them equal.
POLICIES = ("lru", "lfu", "decay")
BUCKET_ROWS = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputFlags:
    json: bool = option(False, Role.INVOCATION, "Print the results as one JSON object.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkdirFlags(OutputFlags):
    """For a job without steps, which keeps nothing unless it is asked to."""

    workdir: str | None = option(
        None,
        Role.INVOCATION,
        "Keep the flags and the results in this folder, for figures and sweeps. The same command again "
        "gives the stored results.",
    )


def workdir_option(default: str) -> Any:
    """The field of `--workdir`, for a job with steps."""
    return option(default, Role.INVOCATION, "The run's folder. The same command again resumes it.")


def ids_option() -> Any:
    """The field of `--ids`, for a job that reads a column of ids."""
    return option(
        None,
        Role.INPUT,
        "'trimmed' drops the spaces round ids. 'as_written' takes ids that look rounded, padded or like a "
        "total. Default: those are refused.",
        enum_values=["trimmed", "as_written"],
    )
