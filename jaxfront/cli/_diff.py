"""`jaxfront diff`."""

import dataclasses
from pathlib import Path
from typing import Any

from jaxfront.cli._command import Command, Outcome, OutputFlags


def outcome_of(comparison: Any, *, same: str, different: str) -> Outcome:
    """Reports what `determinism.diff` returned. `same` and `different` start the summary."""
    if comparison.identical:
        lines = [f"{same}: all {comparison.records:,} fingerprints agree bit for bit."]
    else:
        lines = [f"{different}: {comparison.first.reason}."]
    lines += [
        f"The environments differ in {name}: {a!r} and {b!r}."
        for name, (a, b) in comparison.environment.items()
    ]
    return Outcome(dataclasses.asdict(comparison), "\n".join(lines), 0 if comparison.identical else 1)


def _run(flags: OutputFlags, *paths: str) -> Outcome:
    from jaxfront import determinism
    from jaxfront.runs._workdir import Workdir

    logs = [Workdir(path).fingerprints if Path(path).is_dir() else path for path in paths]
    return outcome_of(determinism.diff(*logs), same="The runs are identical", different="The runs differ")


COMMAND = Command(
    "diff",
    ("A", "B"),
    "Name the first step and tensor in which two workdirs, or two fingerprint logs, differ.",
    "jaxfront diff runs/small-cache runs/large-cache",
    OutputFlags,
    _run,
)
