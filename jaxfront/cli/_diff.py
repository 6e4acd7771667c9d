"""`jaxfront diff`."""

import dataclasses
import functools
import heapq
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxfront._run._job import Jobs
from jaxfront._run._outcome import DIFFERENT, Outcome
from jaxfront._run.options._shared import OutputFlags
from jaxfront.cli._command import Command, aligned

if TYPE_CHECKING:
    from jaxfront._run.workdir._description import Description
    from jaxfront.determinism import Comparison, RequestComparison

_SHOWN_REQUESTS = 10


def outcome_of(comparison: "Comparison", *, same: str, different: str) -> Outcome:
    """Reports what `determinism.diff` returned. `same` and `different` start the summary."""
    if comparison.identical:
        lines = [_agreement(comparison, same)]
    else:
        assert comparison.first
        lines = [f"{different}: {comparison.first.reason}.", *_request_lines(comparison.requests)]
    if comparison.uncompared:
        lines.append(
            f"Not compared, since the logs do not share a secret: {', '.join(comparison.uncompared)}. "
            "New runs with the same JAXFRONT_LOG_SECRET compare in full."
        )
    lines += [
        f"The environments differ in {name}: {a!r} and {b!r}."
        for name, (a, b) in comparison.environment.items()
    ]
    results = dataclasses.asdict(dataclasses.replace(comparison, requests=()))
    # `asdict` copies deeply, which takes seconds for many requests.
    results["requests"] = [{name: getattr(r, name) for name in r.__slots__} for r in comparison.requests]
    return Outcome(results, lines, 0 if comparison.identical else DIFFERENT)


def _agreement(comparison: "Comparison", same: str) -> str:
    """Claims no more than was compared. FastDeploy's files do not say whether their run ended."""
    count = f"{comparison.records:,}"
    if comparison.basis == "results":
        return f"{same}: all {count} results agree."
    if comparison.basis == "md5":
        return f"The logs agree as far as they go: all {count} MD5s agree."
    if comparison.basis == "figures":
        return f"The logs agree as far as they go, in {count} lines, which does not prove the same bits."
    if comparison.uncompared:
        return f"{same} in all that can be compared: {count} fingerprints agree bit for bit."
    return f"{same}: all {count} fingerprints agree bit for bit."


def _request_lines(requests: Sequence["RequestComparison"]) -> list[str]:
    differing = [request for request in requests if not request.identical]
    if not differing:
        return []
    changed = sum(request.first_argmax_position is not None for request in differing)
    shown = heapq.nsmallest(
        _SHOWN_REQUESTS, differing, key=lambda r: (r.first_position is None, r.first_position)
    )
    inputs = {True: "differ", False: "same", None: "unknown"}
    rows: list[tuple[str, ...]] = [("Request", "First position", "First changed argmax", "Inputs")]
    for request in shown:
        absent = "-" if request.fully_compared else "unknown"
        places = (
            absent if p is None else str(p) for p in (request.first_position, request.first_argmax_position)
        )
        rows.append((json.dumps(request.request, ensure_ascii=False), *places, inputs[request.inputs_differ]))
    is_counted = all(request.fully_compared for request in differing)
    count = f", {changed:,} with a changed argmax" if is_counted else ""
    lines = [f"Requests that differ: {len(differing):,} of {len(requests):,}{count}."]
    lines += [f"  {line}" for line in aligned(rows)]
    if len(differing) > len(shown):
        lines.append(f"  and {len(differing) - len(shown):,} more, which --json lists.")
    return lines


def _with_causes(outcome: Outcome, a: "Description", b: "Description") -> Outcome:
    """Adds the flags and the data in which two workdirs differ."""
    if a["command"] != b["command"]:
        line = f"One is a run of {a['command']} and the other of {b['command']}."
        return outcome._replace(summary=[*outcome.summary, line])
    pairs = {name: (value, b["flags"].get(name, value)) for name, value in a["flags"].items()}
    flags = {name: (x, y) for name, (x, y) in pairs.items() if x != y}
    data_differs = a["input"]["sha256"] != b["input"]["sha256"]
    lines = list(outcome.summary)
    if data_differs:
        lines.append(f"The runs read different data: {a['input']['source']} and {b['input']['source']}.")
    elif outcome.status:
        lines.append("The runs read the same data.")
    lines += [f"The flags differ in --{name}: {x!r} and {y!r}." for name, (x, y) in flags.items()]
    return Outcome(outcome.results | {"flags": flags, "data_differs": data_differs}, lines, outcome.status)


def _run(jobs: Jobs, flags: OutputFlags, a: str, b: str) -> Outcome:
    from jaxfront._run._diff import description_of, diff

    outcome = outcome_of(diff(a, b, jobs), same="The runs are identical", different="The runs differ")
    outcome.results.update(flags={}, data_differs=None)
    first, second = description_of(a), description_of(b)
    return _with_causes(outcome, first, second) if first and second else outcome


def command(jobs: Jobs) -> Command:
    return Command(
        "diff",
        ("A", "B"),
        "Find where two runs part and by how much, from workdirs, fingerprint logs or FastDeploy's logs.",
        "jaxfront diff runs/small-cache runs/large-cache",
        OutputFlags,
        functools.partial(_run, jobs),
    )
