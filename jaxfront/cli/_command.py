"""What a command is, and how a job becomes one."""

import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxfront._run._job import AnyJob, Jobs
from jaxfront._run._outcome import Outcome
from jaxfront._run.options._shared import OutputFlags


class Command(NamedTuple):
    """`run` takes the parsed `flags` and then the `arguments`. It imports what is slow to import.

    A subcommand's `name` has two words. `parse` is for a command that takes more than its `flags`. `--help`
    ends with the `notes`.
    """

    name: str
    arguments: tuple[str, ...]
    purpose: str
    example: str
    flags: type[OutputFlags]
    run: Callable[..., Outcome]
    parse: Callable[[Sequence[str]], tuple[OutputFlags, Sequence[object]]] | None = None
    notes: str = ""


def job_command(job: AnyJob, jobs: Jobs) -> Command:
    def run(options: OutputFlags) -> Outcome:
        job.check(options)

        from jaxfront._run._runner import run_job

        return run_job(job, options, jobs)

    example = f"{job.script or f'jaxfront {job.name}'} {job.example}".rstrip()
    purpose, _, notes = inspect.cleandoc(job.__doc__ or "").partition("\n")
    return Command(job.name, (), purpose, example, job.options, run, notes=notes.strip())


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table's lines, with two spaces between its columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
