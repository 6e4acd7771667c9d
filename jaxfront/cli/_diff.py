"""`jaxfront diff`."""

import dataclasses
import heapq
import json
from pathlib import Path
from typing import Any

from jaxfront._core._errors import InputError
from jaxfront._run._calculation import compare, is_calculation
from jaxfront._run._command import Command, Outcome, OutputFlags
from jaxfront._run._progress import say

_SHOWN_REQUESTS = 10


def outcome_of(comparison: Any, *, same: str, different: str) -> Outcome:
    """Reports what `determinism.diff` returned. `same` and `different` start the summary."""
    if comparison.identical:
        lines = [_agreement(comparison, same)]
    else:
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
    return Outcome(results, lines, 0 if comparison.identical else 1)


def _agreement(comparison: Any, same: str) -> str:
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


def _request_lines(requests: tuple[Any, ...]) -> list[str]:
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
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    is_counted = all(request.fully_compared for request in differing)
    count = f", {changed:,} with a changed argmax" if is_counted else ""
    lines = [f"Requests that differ: {len(differing):,} of {len(requests):,}{count}."]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(differing) > len(shown):
        lines.append(f"  and {len(differing) - len(shown):,} more, which --json lists.")
    return lines


def _description(path: str) -> dict[str, Any] | None:
    """What a workdir says of its run. The logs decide, so one that cannot be read stops nothing."""
    from jaxfront._run.workdir._workdir import Workdir

    workdir = Workdir(path)
    try:
        return workdir.description() if Path(path).is_dir() and workdir.environment.exists() else None
    except InputError as error:
        say(f"Warning: the flags and the data are not compared. {error}")
        return None


def _run(flags: OutputFlags, *paths: str) -> Outcome:
    from jaxfront import determinism
    from jaxfront._run.workdir._workdir import Workdir

    if "" in paths:
        raise InputError("A path is empty. Give a workdir or a log.")
    workdirs = [Workdir(path) for path in paths]
    for workdir in workdirs:
        workdir.refuse_sweep("Give one of the workdirs in it.")
    comparison = compare(*workdirs) if any(map(is_calculation, workdirs)) else determinism.diff(*paths)
    outcome = outcome_of(comparison, same="The runs are identical", different="The runs differ")
    results: dict[str, Any] = {**outcome.results, "flags": {}, "data_differs": None}
    lines = outcome.summary
    a, b = map(_description, paths)
    if a and b and a["command"] != b["command"]:
        lines.append(f"One is a run of {a['command']} and the other of {b['command']}.")
    elif a and b:
        pairs = {name: (value, b["flags"].get(name, value)) for name, value in a["flags"].items()}
        results["flags"] = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
        results["data_differs"] = a["input"]["sha256"] != b["input"]["sha256"]
        if results["data_differs"]:
            lines.append(f"The runs read different data: {a['input']['source']} and {b['input']['source']}.")
        elif outcome.status:
            lines.append("The runs read the same data.")
        lines += [
            f"The flags differ in --{name}: {x!r} and {y!r}." for name, (x, y) in results["flags"].items()
        ]
    return Outcome(results, lines, outcome.status)


COMMAND = Command(
    "diff",
    ("A", "B"),
    "Find where two runs part and by how much, from workdirs, fingerprint logs or FastDeploy's logs.",
    "jaxfront diff runs/small-cache runs/large-cache",
    OutputFlags,
    _run,
)
