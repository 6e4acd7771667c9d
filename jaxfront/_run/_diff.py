"""Compares two runs: those with steps by their fingerprints, and the others by their results."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxfront import determinism
from jaxfront._core._errors import InputError
from jaxfront._core._types import Json
from jaxfront._run._job import AnyJob, Jobs
from jaxfront._run._outcome import Results
from jaxfront._run._progress import say
from jaxfront._run.workdir._description import Description
from jaxfront._run.workdir._workdir import Workdir


class ResultPair(NamedTuple):
    """A number or a text that two runs' results both have. `name` is the way to it, such as `levels[0].k`."""

    name: str
    a: Json
    b: Json

    def __str__(self) -> str:
        return f"{self.name} is {json.dumps(self.a)} and {json.dumps(self.b)}"


def diff(a: str, b: str, jobs: Jobs) -> determinism.Comparison:
    """Each of `a` and `b` is a workdir, or a log that `determinism.diff` reads."""
    if "" in (a, b):
        raise InputError("A path is empty. Give a workdir or a log.")
    first, second = Workdir(a), Workdir(b)
    for workdir in (first, second):
        workdir.refuse_sweep("Give one of the workdirs in it.")
    if not _is_without_steps(first, jobs) and not _is_without_steps(second, jobs):
        return determinism.diff(a, b)
    for one, other in ((first, second), (second, first)):
        if not _is_without_steps(other, jobs):
            raise InputError(
                f"{one.path} holds a run of {one.description()['command']}, which logs no fingerprints, and "
                f"{other.path} holds no such run. Give two runs of one command."
            )
    return compare_results(first, second, jobs)


def description_of(path: str) -> Description | None:
    """What a workdir says of its run. The logs decide a diff, so one that cannot be read stops nothing."""
    workdir = Workdir(path)
    try:
        return workdir.description() if Path(path).is_dir() and workdir.environment.exists() else None
    except InputError as error:
        say(f"Warning: the flags and the data are not compared. {error}")
        return None


def _is_without_steps(workdir: Workdir, jobs: Jobs) -> bool:
    """False also for what is no workdir, or a damaged one. An outside job is known by its files."""
    try:
        job = jobs.get(workdir.description()["command"])
    except InputError:
        return False
    return not (job.has_steps if job else determinism.find_logs(workdir.path))


def comparable_results(workdir: Workdir, jobs: Jobs) -> Results:
    """Those of a finished run that its job compares. Of a job outside the package, all count."""
    job = jobs.get(workdir.description()["command"])
    results = workdir.finished_results()
    return job.comparable(results) if job else results


def compare_results(a: Workdir, b: Workdir, jobs: Jobs) -> determinism.Comparison:
    """Compares two finished runs by their results alone."""
    pairs = result_pairs(comparable_results(a, jobs), comparable_results(b, jobs))
    reason = _first_change(pairs)
    one, other = a.description()["environment"], b.description()["environment"]
    facts = {name: (one.get(name), other.get(name)) for name in one | other}
    return determinism.Comparison(
        identical=reason is None,
        first=None if reason is None else determinism.Difference(reason=reason),
        records=len(pairs),
        environment={name: (x, y) for name, (x, y) in facts.items() if x != y},
        basis="results",
    )


def first_changed_result(job: AnyJob, a: Results, b: Results) -> str | None:
    """In words, or None if the results agree."""
    return _first_change(result_pairs(job.comparable(a), job.comparable(b)))


def _first_change(pairs: list[ResultPair]) -> str | None:
    if not pairs:
        return "they have no result in common"
    return next((str(pair) for pair in pairs if pair.a != pair.b), None)


def result_pairs(a: Results, b: Results) -> list[ResultPair]:
    """Results that only a later release has are left out. That explains extra keys on one side alone."""
    a, b = json.loads(json.dumps([a, b]))  # As they are stored, with lists for tuples.
    return list(_pairs("", a, b))


def _pairs(name: str, a: Json, b: Json) -> Iterator[ResultPair]:
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a:
            if key in b:
                yield from _pairs(f"{name}.{key}".lstrip("."), a[key], b[key])
        if (only_a := a.keys() - b.keys()) and (only_b := b.keys() - a.keys()):
            yield ResultPair(f"a key of {name or 'the results'}", min(only_a), min(only_b))
    elif isinstance(a, list) and isinstance(b, list):
        yield ResultPair(f"the length of {name}", len(a), len(b))
        for index, (x, y) in enumerate(zip(a, b, strict=False)):
            yield from _pairs(f"{name}[{index}]", x, y)
    else:
        yield ResultPair(name, a, b)
