"""Finds the workdirs under some folders, and reads them."""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxfront._core._errors import InputError
from jaxfront._run._job import AnyJob
from jaxfront._run.figures._stored_run import StoredRun
from jaxfront._run.options._flags import Role, with_role
from jaxfront._run.workdir._workdir import Workdir


def find_workdirs(paths: Sequence[str]) -> list[Path]:
    """Each of `paths` that is a workdir, and those under each that is not, once and in order."""
    found: dict[Path, Path] = {}
    for text in paths:
        if not text or not Path(text).is_dir():
            raise InputError(f"{text!r} is not a folder. Give a run's --workdir, or a folder of workdirs.")
        workdirs = list(_workdirs_under(Path(text), set()))
        if not workdirs:
            raise InputError(
                f"{text} is not a workdir and holds none. Give a run's --workdir, or a folder of workdirs."
            )
        for path in workdirs:
            found.setdefault(path.resolve(), path)
    return list(found.values())


def read_run(path: Path, jobs: Sequence[AnyJob]) -> StoredRun:
    """It may be of a command that is none of the `jobs`, such as a benchmark script."""
    workdir = Workdir(path)
    if path.is_dir() and not os.access(path, os.R_OK | os.X_OK):
        raise InputError(f"{path} may hold runs, and cannot be read. Change its permissions.")
    if not workdir.environment.exists() and path.name in Workdir(path.parent).sweep_points():
        raise InputError(f"{path} is a point of a sweep, and has no run. Give the sweep's command again.")
    stored = workdir.description()
    run = StoredRun(
        workdir,
        command=stored["command"],
        flags=stored["flags"],
        input_source=stored["input"]["source"],
        input_sha256=stored["input"]["sha256"],
        processes=stored["processes"],
        first_environment=stored["environment"],
        environment=stored.get("last_environment", stored["environment"]),
        results=workdir.stored_results(),
    )
    job = next((job for job in jobs if job.name == run.command), None)
    if job is None:
        return run
    return dataclasses.replace(
        run,
        deciding_flags=with_role(job.options, Role.RESULT, Role.LENGTH),
        # The input's flags change no bit where its values are the same.
        incidental_flags=[*job.incidental_flags, *with_role(job.options, Role.TUNING, Role.INPUT)],
        has_steps=job.has_steps,
    )


def _workdirs_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Also gives what may be a run and cannot be read, so that it is not passed over in silence."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    workdir = Workdir(folder)
    if not os.access(folder, os.R_OK | os.X_OK) or workdir.environment.exists() or workdir.has_remains():
        yield folder
        return
    points = [folder / name for name in workdir.sweep_points()]
    for child in sorted({*folder.iterdir(), *points}, key=_natural_order):
        if child in points:
            yield child
        elif child.is_dir() and not child.name.startswith(".") and child.name != "lost+found":
            yield from _workdirs_under(child, seen)


def _natural_order(path: Path) -> tuple[list[str | float], str]:
    """Puts size=64 before size=512, and rate=0.05 before rate=0.1."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", path.name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)], path.name
