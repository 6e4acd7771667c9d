"""The `Job` protocol: all that workdirs, resuming, `verify`, `diff`, `sweep` and `figures` know of a job.

A job subclasses `Job`, gives it a `name`, a docstring and `options`, and defines `run`:

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Options(WorkdirFlags):
        side: float = option(1.0, Role.RESULT, "The length of a side.")

    class Square(Job[Options, None]):
        '''Work out the area of a square.'''

        name = "square"
        options = Options

        def run(self, run: Run[Options, None]) -> Results:
            return {"area": run.options.side**2}

All else has a default. The runner calls `check`, `read`, `run` and `outcome`, in that order, and skips `run`
if the workdir holds the results already. `jaxfront --help` imports the module that defines a job, so its
methods import what is slow to import.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast, runtime_checkable

from jaxfront._run._outcome import Outcome, Results, scalars
from jaxfront._run.options._shared import OutputFlags

if TYPE_CHECKING:
    import pyarrow as pa

    from jaxfront._run._runner import Run
    from jaxfront._run.figures._figure import Figure
    from jaxfront._run.launch._launch import Launch
    from jaxfront._run.workdir._workdir import Workdir

Options = TypeVar("Options", bound=OutputFlags)
Data = TypeVar("Data")
Figures = Sequence["Figure[Any]"]


def sha256_of(value: object) -> str:
    """The checksum of a value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclasses.dataclass(frozen=True, eq=False)
class Input(Generic[Options, Data]):
    """What a job has read.

    Attributes:
        options: As the workdir stores them: with absolute paths, and the defaults that the data decides.
        data: Whatever `run` needs.
        source: Where the data came from, in a line.
        sha256: Gives the checksum of the data's values, which only a workdir needs. A run resumes, and
            verifies, only on data with the same one.
        remedy: What `verify` advises if the data is not what the run read.
    """

    options: Options
    data: Data
    source: str = "its flags"
    sha256: Callable[[], str] = lambda: sha256_of(None)
    remedy: str = "Give the original with --data, and any flags that say how the run read it."


@dataclasses.dataclass(frozen=True)
class Context:
    """Where a job runs.

    Attributes:
        launch: Its devices and processes.
        workdir: The folder that may hold an earlier start of this run, or None if nothing is kept.
        resources: Closes what the job has opened, once the command ends.
        jobs: Every job by its name, for one that reads another's workdir.
        is_rerun: Whether `verify` is repeating the finished run in `workdir`, which must stay as it is.
    """

    launch: Launch
    workdir: Workdir | None
    resources: contextlib.ExitStack
    jobs: Jobs
    is_rerun: bool = False


class Job(abc.ABC, Generic[Options, Data]):
    """A command that turns options and input into results. Its docstring is its `--help`.

    A job holds no state: all that belongs to one run is in its `Input` and its `Run`.
    """

    name: str
    """The command. A subcommand's has two words, such as "collective fit"."""
    options: type[Options]
    """A frozen dataclass of `option` fields. With a `workdir` field, runs are kept, verified and swept. With
    `ProcessFlags` among its bases and a `devices` field, the job runs on a mesh."""
    example: str = ""
    """The flags of a typical call, for `--help`."""
    has_steps: bool = False
    """Whether it logs fingerprints through `Run.steps`. If so, they decide whether two runs are the same."""

    def check(self, options: Options) -> None:
        """Refuses typed flags that are wrong whatever the files hold. A sweep first checks every point."""

    def read(self, options: Options, context: Context) -> Input[Options, Data]:
        """Reads the input. It writes nothing and, among several processes, calls no collective.

        Open a user's file with `_io`, whose errors name the file and the cause. `_io.files._stream` has
        `open_stream`, and `_io.tabular` reads columns.
        """
        return Input(options, cast(Data, None))

    @abc.abstractmethod
    def run(self, run: Run[Options, Data]) -> Results:
        """Does the work, or what remains of it, and returns results that JSON can hold."""

    def outputs(self, input: Input[Options, Data]) -> Sequence[str]:
        """The files that a finished run has in its workdir, by name. `verify` compares their bytes."""
        return ()

    def summary(self, run: Run[Options, Data], results: Results) -> list[str]:
        """The lines that a person reads."""
        return [f"{name}  {value}" for name, value in scalars(results).items()]

    def figures(self) -> Figures:
        """What `jaxfront figures` draws of its runs. Default: where runs with steps diverge.

        To keep that beside your own, return `[*super().figures(), FIGURE]`.
        """
        from jaxfront._run.figures._divergence import BY_STEP

        return (BY_STEP,) if self.has_steps else ()

    # That is the protocol. The rest refines what one of the tools does, and a new job needs none of it.

    # For its workdir
    other_files: tuple[str, ...] = ()
    """Those that it writes besides its `outputs`, such as timings. No run overwrites a user's."""
    timing_conditions: tuple[str, ...] = ()
    """If the results are timings, how the names start of the facts and variables of the environment that
    change them. Stored results count only under the same conditions, and `verify` refuses them."""

    def is_current(self, run: Run[Options, Data], stored: Results) -> bool:
        """Whether stored results still hold, given the same flags and input. If not, the job runs again."""
        return True

    # For the command line
    script: str | None = None
    """What users type to start a job that is no command of jaxfront, such as "python -m speed"."""

    def outcome(self, run: Run[Options, Data], results: Results) -> Outcome:
        """What this call prints, whether the results are new or stored. What it adds to them is not kept."""
        return Outcome(results, self.summary(run, results))

    # For `verify` and `diff`
    def comparable(self, results: Results) -> Results:
        """Those that a rerun must repeat: no times, and no paths.

        Keys that one run has beyond the other's are skipped, since a later release may add results. So keep
        what the data names, such as a count for each word, in a list.
        """
        return results

    def audit(self, original: Workdir, rerun: Run[Options, Data]) -> Results:
        """Works out results anew from a finished run's other files, and refuses damaged ones."""
        return {}

    # For `sweep`
    headline: tuple[str, ...] = ()
    """The results to show for each point, with dots in nested ones' names. Default: the first few."""

    def has_unseen_input(self, options: Options) -> bool:
        """Whether results may go stale while flags and files stay. A sweep then starts the job every time."""
        return bool(self.timing_conditions)

    # For `figures`
    own_figures: tuple[str, ...] = ()
    """The names of those of its figures that it draws into its own workdir. A resume removes them."""
    incidental_flags: tuple[str, ...] = ()
    """Those `Role.RESULT` flags that a user hopes change no bit. Runs that differ in them are compared."""

    def __init__(self) -> None:
        if lack := _lack(type(self)):
            raise TypeError(f"The job {type(self).__name__} needs {lack}. See {__name__}.")


def _lack(job: type[AnyJob]) -> str | None:
    if not hasattr(job, "name"):
        return "a `name`, which is its command"
    if not job.__doc__:
        return "a docstring, which is its --help"
    options = getattr(job, "options", None)
    # `dataclasses.is_dataclass` would pass a subclass that lacks the decorator.
    is_dataclass = "__dataclass_fields__" in getattr(options, "__dict__", {})
    if not (is_dataclass and isinstance(options, type) and issubclass(options, OutputFlags)):
        return "`options`: a frozen dataclass that has OutputFlags or WorkdirFlags among its bases"
    bare = [field.name for field in dataclasses.fields(options) if "role" not in field.metadata]
    return f"option(default, role, help) as the value of its option `{bare[0]}`" if bare else None


AnyJob = Job[Any, Any]
Jobs = Mapping[str, AnyJob]
"""By name, in the order of `jaxfront --help`."""


@runtime_checkable
class TrainsTable(Protocol):
    """A job whose checkpoint is an embedding table, which other jobs may take as their input."""

    def id_names(self, workdir: Workdir, features: Sequence[str]) -> Mapping[str, pa.Array]:
        """For each of the table's `features`, the names that its ids 0, 1, 2 and so on stand for."""
