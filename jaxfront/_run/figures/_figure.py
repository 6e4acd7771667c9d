"""What a job declares for each of its figures."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from jaxfront._core._errors import InputError
from jaxfront._figures import Page
from jaxfront._figures._files import Row
from jaxfront._run.figures._stored_run import StoredRun

Item = TypeVar("Item")


class NothingToShow(InputError):
    """The run is sound, and has no numbers for this figure."""


class Omissions:
    """Collects what a figure lacks, as one line each with the cause and the remedy.

    `faults` are those of the `lines` about a run that belongs in the figure, and is damaged or unfinished.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.faults: list[str] = []

    def add(self, line: str, *, is_fault: bool = False) -> None:
        line = " ".join(line.splitlines())
        if line not in self.lines:
            self.lines.append(line)
            if is_fault:
                self.faults.append(line)

    @contextlib.contextmanager
    def reading(self, *runs: StoredRun) -> Iterator[None]:
        """Leaves out the rest of the block if a file of these runs is absent or unusable."""
        names = " and ".join(str(run.path) for run in runs)
        try:
            yield
        except InputError as error:
            self.add(f"Left out {names}: {error}", is_fault=not isinstance(error, NothingToShow))
        except OSError as error:
            self.add(
                f"Left out {names}: cannot read {error.filename} ({error.strerror}). Use an intact copy.",
                is_fault=True,
            )

    def read_each(
        self, runs: Iterable[StoredRun], read: Callable[[StoredRun], Item]
    ) -> dict[StoredRun, Item]:
        """What `read` gives for each run, without the runs for which it fails."""
        found = {}
        for run in runs:
            with self.reading(run):
                found[run] = read(run)
        return found


@dataclasses.dataclass(frozen=True, eq=False)
class Figure(Generic[Row]):
    """A figure that a job lists.

    Attributes:
        name: That of its files. Further pages are NAME_2, NAME_3 and so on.
        tabulate: Gives the rows of each page, or no page if the runs allow none.
        draw: Draws the rows of one page.
        remedy: Says how to get runs for it. `{command}` stands for the commands whose runs it reads.
        commands: Those whose runs it reads, if they are not just the jobs that list it.
        suffix: What a page adds to `name`, by its rows.
    """

    name: str
    tabulate: Callable[[Sequence[StoredRun], Omissions], Iterable[list[Row]]]
    draw: Callable[[Page, list[Row]], None]
    remedy: str = "Run: {command} --workdir=DIR"
    commands: tuple[str, ...] = ()
    suffix: Callable[[list[Row]], str] = lambda rows: ""


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """The items that share a key, in the order in which each key first comes."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def paginate(panels: Sequence[Sequence[Item]], most: int) -> Iterator[list[Item]]:
    """The rows of at most so many panels or series at a time, so that each figure fits on a page."""
    for start in range(0, len(panels), most):
        yield [row for panel in panels[start : start + most] for row in panel]
