"""What a workdir's `environment.json` says of its run."""

from typing import NotRequired, TypedDict

from jaxfront._core._types import Json
from jaxfront._io.store._document import Format
from jaxfront._run.options._flags import Flags

DESCRIPTION = "environment.json"
# Its version is also that of the workdir's files that have none of their own.
WORKDIR = Format("jaxfront.workdir", 2)

Environment = dict[str, Json]
"""Versions, devices and settings, as `determinism.describe_environment` gives them."""


class InputDescription(TypedDict):
    source: str
    sha256: str


class History(TypedDict):
    """The environments of a run's first and last start, and the step at which a resume last changed each
    flag or fact of the environment."""

    environment: Environment
    last_environment: NotRequired[Environment]
    changed_at: NotRequired[dict[str, int]]


class Description(History):
    """`first_version` is the format's version when the run began, and `inherited` names those of the `flags`
    that the run has for that reason alone. Only a job that is no command of jaxfront has a `script`."""

    command: str
    script: NotRequired[str]
    first_version: int
    processes: int
    flags: Flags
    inherited: NotRequired[list[str]]
    input: InputDescription
