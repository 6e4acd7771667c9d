"""What a kind of figure is: numbers from runs, and a drawing that sees those numbers alone."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxfront._core._errors import InputError
from jaxfront._figures._page import Page
from jaxfront._run.figures._run import Run

Row = TypeVar("Row")


class NothingToShow(InputError):
    """The run is sound, and has no numbers for this kind of figure."""


class Omissions:
    """Collects what a figure lacks, as one line each with the cause and the remedy.

    `faults` are those of the `lines` about a run that belongs in the figure, and is damaged or unfinished.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.faults: list[str] = []

    def add(self, line: str, *, is_fault: bool = False) -> None:
        if (line := " ".join(line.splitlines())) not in self.lines:
            self.lines.append(line)
            if is_fault:
                self.faults.append(line)

    @contextlib.contextmanager
    def reading(self, *runs: Run) -> Iterator[None]:
        """Leaves out the rest of the block if a file of these runs is absent or unusable."""
        names = " and ".join(str(run.workdir.path) for run in runs)
        try:
            yield
        except InputError as error:
            self.add(f"Left out {names}: {error}", is_fault=not isinstance(error, NothingToShow))
        except OSError as error:
            self.add(
                f"Left out {names}: cannot read {error.filename} ({error.strerror}). Use an intact copy.",
                is_fault=True,
            )


class Kind(NamedTuple):
    """`numbers` gets the runs of `commands`, and gives each figure's rows, which are its CSV.

    `remedy` says how to get such runs. A figure's files are named by `name` and the `suffix` of its rows.
    """

    name: str
    commands: tuple[str, ...]
    remedy: str
    numbers: Callable[[Sequence[Run], Omissions], Iterable[list[Any]]]
    draw: Callable[[Page, list[Any]], None]
    suffix: Callable[[list[Any]], str] = lambda rows: ""


def pages(panels: Sequence[Sequence[Row]], most: int) -> Iterator[list[Row]]:
    """The rows of at most so many panels or series at a time, so that each figure fits on a page."""
    for start in range(0, len(panels), most):
        yield [row for panel in panels[start : start + most] for row in panel]
