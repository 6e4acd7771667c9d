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
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast, runtime_checkable

from jaxfront._run._outcome import Outcome, Results, scalars
from jaxfront._run.options._flags import Role, with_role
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
    """

    options: Options
    data: Data
    source: str = "its flags"
    sha256: Callable[[], str] = lambda: sha256_of(None)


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
    """A command that turns options and input into results. Its docstring's first line is its `--help`.

    A job holds no state: all that belongs to one run is in its `Input` and its `Run`.
    """

    # Options

    name: str
    """The command. A subcommand's has two words, such as "collective fit"."""
    options: type[Options]
    """A frozen dataclass of `option` fields. With a `workdir` field, runs are kept, verified and swept. With
    `ProcessFlags` among its bases and a `devices` field, the job runs on a mesh."""
    example: str = ""
    """The flags of a typical call, for `--help`."""
    script: str | None = None
    """What users type to start a job that is no command of jaxfront, such as "python -m speed"."""

    @property
    def purpose(self) -> str:
        return inspect.cleandoc(self.__doc__ or "").partition("\n")[0]

    @property
    def has_workdir(self) -> bool:
        return "workdir" in with_role(self.options, Role.INVOCATION)

    def check(self, options: Options) -> None:
        """Refuses, at once, flags that are wrong whatever the files hold. A sweep checks every point first.

        `verify` does not call it: a run that has finished is not judged by today's rules for typing flags.
        """

    # Input

    data_flag: str = "data"
    """The option that `verify --data` replaces."""
    runs_user_code: bool = False
    """Whether it depends on code that no checksum covers. Stored results count only if a new run agrees."""

    def read(self, options: Options, context: Context) -> Input[Options, Data]:
        """Reads the input. It writes nothing and, among several processes, calls no collective."""
        return Input(options, cast(Data, None))

    def input_remedy(self, options: Options) -> str:
        """What `verify` advises if the input is not what the run read."""
        return "Give the original with --data, and any flags that say how the run read it."

    def has_unseen_input(self, options: Options) -> bool:
        """Whether results may go stale while flags and files stay. A sweep then asks the job every time."""
        return self.runs_user_code or bool(self.timing_conditions)

    # Steps

    has_steps: bool = False
    """Whether it logs fingerprints through `Run.steps`. If so, they decide whether two runs are the same."""
    logs: tuple[str, ...] = ()
    """The names of its own logs in the workdir, which a new run must not overwrite."""

    @abc.abstractmethod
    def run(self, run: Run[Options, Data]) -> Results:
        """Does the work, or what remains of it, and returns results that JSON can hold."""

    # Results

    compared: tuple[str, ...] = ()
    """The results that the flags and the data decide. Default: all but the `uncompared`."""
    uncompared: tuple[str, ...] = ()
    """The results, at any depth, and the outputs that a rerun need not repeat, such as a path or a time."""
    timing_conditions: tuple[str, ...] = ()
    """If the results are timings, how the names start of the facts of the environment, and of its variables,
    that change them. Stored results count only under the same conditions, and `verify` refuses them."""

    def outputs(self, input: Input[Options, Data]) -> Sequence[str]:
        """The files that a finished run has in its workdir, by name. `verify` compares their bytes."""
        return ()

    def is_complete(self, run: Run[Options, Data], results: Results) -> bool:
        """Whether stored results hold all that can be had now. If not, the job runs again."""
        return True

    def audit(self, original: Workdir, rerun: Run[Options, Data]) -> Results:
        """Works out results anew from a finished run's other files. `verify` holds them against the rerun's.

        Raises:
            InputError: If those files are damaged.
        """
        return {}

    # Summary

    headline: tuple[str, ...] = ()
    """The results that a sweep shows for each point, with dots in nested ones' names. Default: the first."""

    def summary(self, run: Run[Options, Data], results: Results) -> list[str]:
        """The lines that a person reads. The workdir of a job without steps keeps them."""
        values = scalars(results)
        width = max(map(len, values), default=0)
        return [f"{name:<{width}}  {value}" for name, value in values.items()]

    def outcome(self, run: Run[Options, Data], results: Results) -> Outcome:
        """What this call prints, whether the results are new or stored. What it adds to them is not kept."""
        return Outcome(results, self.summary(run, results))

    # Figures

    own_figures: tuple[str, ...] = ()
    """The names of those of its figures that it draws into its own workdir. A resume removes them."""
    incidental_flags: tuple[str, ...] = ()
    """Those `Role.RESULT` flags that a user hopes change no bit. Runs that differ in them are compared."""
    labels_show_input: bool = False
    """Whether a figure's labels give the data's checksum, where a file changed between two runs."""

    def figures(self) -> Figures:
        """What `jaxfront figures` draws of its runs. Default: where runs with steps diverge."""
        from jaxfront._run.figures._divergence import BY_STEP

        return (BY_STEP,) if self.has_steps else ()


AnyJob = Job[Any, Any]
Jobs = Mapping[str, AnyJob]
"""By name, in the order of `jaxfront --help`."""


@runtime_checkable
class TrainsTable(Protocol):
    """A job whose checkpoint is an embedding table, which other jobs may take as their input."""

    def id_names(self, workdir: Workdir, features: Sequence[str]) -> Mapping[str, pa.Array]:
        """For each of the table's `features`, the names that its ids 0, 1, 2 and so on stand for."""
