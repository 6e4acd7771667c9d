"""Runs a part in a process group of its own, so that no hang, crash or broken GPU context outlives it."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from experiments.gpu_check.parts import Part, Stage

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
CRASHED, TIMED_OUT, INTERRUPTED, NOT_RUN = "crashed", "timed out", "interrupted", "not run"

_ROOT = Path(__file__).parents[2]
# For each signal that stops a part.
_GRACE_SECONDS = 2
# For stopping the last part and writing the results.
RESERVED_SECONDS = 2 * _GRACE_SECONDS + 4
_MOST_SHARES = 2
_POLL_SECONDS = 0.02
_LOG_NBYTES = 200_000


@dataclasses.dataclass
class Outcome:
    """How a part ended, and what its `Report` held by then."""

    status: str
    reason: str = ""
    seconds: float = 0
    limit_seconds: float = 0
    checks: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    timings: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "timings"}


def limit_seconds(part: Part, later: Sequence[Stage], seconds_left: float) -> float:
    """A part may overrun its share into the time that no later stage counts on."""
    unclaimed = seconds_left - RESERVED_SECONDS - sum(max(each.seconds for each in stage) for stage in later)
    return max(0, min(_MOST_SHARES * part.seconds, unclaimed))


def run(
    part: Part, limit: float, *, toy: bool, environment: Mapping[str, str], log: Path, stop: threading.Event
) -> Outcome:
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="gpu_check-", ignore_cleanup_errors=True) as scratch:
        report_path, output_path = Path(scratch, "report.json"), Path(scratch, "output.txt")
        module = f"{part.package}.{part.name}"
        with output_path.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "experiments.gpu_check.report", module, report_path, *["--toy"] * toy],
                cwd=_ROOT,
                env={**environment, "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1", "TMPDIR": scratch},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        stopped = _wait(process, limit, stop)
        report = json.loads(report_path.read_bytes()) if report_path.exists() else {}
        _append(log, part.name, output_path)
    status, reason = _verdict(part, report, stopped, process.returncode)
    found = {name: report[name] for name in ("checks", "facts", "timings") if name in report}
    return Outcome(status, reason, round(time.monotonic() - start, 1), round(limit, 1), **found)


def _wait(process: subprocess.Popen[bytes], limit: float, stop: threading.Event) -> str | None:
    """Leaves nothing of the process's group alive. Returns why it was stopped, if it was."""
    deadline = time.monotonic() + limit
    try:
        while process.poll() is None:
            if stop.wait(_POLL_SECONDS):
                return INTERRUPTED
            if time.monotonic() > deadline:
                _signal_group(process, signal.SIGABRT)  # Python's fault handler prints where each thread is.
                return TIMED_OUT
        return None
    finally:
        _signal_group(process, signal.SIGKILL)


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
    with contextlib.suppress(subprocess.TimeoutExpired):  # A process can be stuck in the GPU's driver.
        process.wait(_GRACE_SECONDS)


def _append(log: Path, name: str, output: Path) -> None:
    """Only the end of a flood is kept, so that the log stays small enough to copy off the machine."""
    with output.open("rb") as source, log.open("ab") as destination:
        source.seek(max(0, output.stat().st_size - _LOG_NBYTES))
        destination.write(f"===== {name}\n".encode() + source.read(_LOG_NBYTES))


def _verdict(
    part: Part, report: Mapping[str, Any], stopped: str | None, exit_status: int | None
) -> tuple[str, str]:
    checks = report.get("checks", [])
    faults = [f"{check['name']}: {check['error']}" for check in checks if "error" in check]
    unfinished = [f" in {check['name']!r}" for check in checks if "seconds" not in check]
    where = "".join(unfinished) or " outside its checks"
    if stopped:
        return stopped, "; ".join([f"stopped{where}", *faults])
    if exit_status or not report.get("finished"):
        return CRASHED, "; ".join([f"exit status {exit_status}{where}", *faults])
    if faults:
        return FAILED, "; ".join(faults)
    if skip := report["skip"]:
        return (SKIPPED, skip) if part.may_skip else (FAILED, f"it had to run, but {skip}")
    return (PASSED, "") if checks else (FAILED, "it checked nothing")
