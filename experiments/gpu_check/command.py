"""Checks and times jaxfront on a GPU, in at most 9 minutes.

    python -m experiments.gpu_check --out=FOLDER
    python -m experiments.gpu_check --out=FOLDER --only=mma,table
    python -m experiments.gpu_check --out=FOLDER --toy    # On the CPU, to test the check itself.

FOLDER gets results.json, which is rewritten as each part ends, and the parts' output in log.txt.
Exit status: 0 all passed, 1 a part did not, 2 no GPU or bad flags. A missed speed target does not change it.
"""

import argparse
import contextlib
import datetime
import functools
import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from experiments.gpu_check import benchmarks, runner, summary
from experiments.gpu_check.parts import STAGES, Stage
from jaxfront._core._errors import InputError
from jaxfront._io.store._atomic import atomic_write
from jaxfront.cli._xla_flags import ask_for_repeatable_gpu_ops

_MINUTES = 9
_RESULTS, _LOG = "results.json", "log.txt"


def _names(stages: Sequence[Stage]) -> list[str]:
    return [part.name for stage in stages for part in stage]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m experiments.gpu_check",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--out", required=True, metavar="FOLDER", help="where the results go")
    parser.add_argument("--only", metavar="PARTS", help=f"any of {', '.join(_names(STAGES))}")
    parser.add_argument("--toy", action="store_true", help="run a toy size on the CPU, with no GPU")
    parser.add_argument("--minutes", type=float, default=_MINUTES, help="scales all limits to this total")
    return parser


def _chosen(stages: Sequence[Stage], only: str | None) -> list[Stage]:
    if only is None:
        return list(stages)
    names, wanted = _names(stages), {name.strip() for name in only.split(",")}
    if unknown := sorted(wanted - set(names)):
        raise InputError(f"--only names {unknown[0]!r}, which is no part. Give any of {','.join(names)}.")
    # Skipping a part that was asked for by name would leave the question open.
    picked = (
        [part._replace(may_skip=False) for part in stage if part.name in wanted] for stage in stages[1:]
    )
    return [stages[0], *filter(None, picked)]


def _new_folder(out: str) -> Path:
    if not out:
        raise InputError("--out is empty. Give a folder.")
    folder = Path(out)
    if (folder / _RESULTS).exists():
        raise InputError(f"{folder / _RESULTS} holds an earlier check. Give another --out.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _LOG).touch()
    except OSError as error:
        raise InputError(f"{error}. Give an --out that can be written.") from error
    return folder


def _environment(toy: bool) -> dict[str, str]:
    ask_for_repeatable_gpu_ops()
    return os.environ | {
        # A platform that is named fails if it cannot start, where JAX would otherwise use the CPU.
        "JAX_PLATFORMS": "cpu" if toy else "cuda,cpu",
        # Parts share the GPU, and JAX would take most of its memory for the first.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def _results(outcomes: dict[str, runner.Outcome], toy: bool, started: str, seconds: float) -> dict[str, Any]:
    timings = [timing for outcome in outcomes.values() for timing in outcome.timings]
    return {
        "passed": all(outcome.status in (runner.PASSED, runner.SKIPPED) for outcome in outcomes.values()),
        "on_gpu": not toy,
        "started": started,
        "seconds": round(seconds, 1),
        "environment": next(iter(outcomes.values())).facts,
        "parts": {name: outcome.as_json() for name, outcome in outcomes.items()},
        "benchmarks": benchmarks.compare(timings, judge=not toy),
    }


@contextlib.contextmanager
def _stop_on_signals() -> Iterator[threading.Event]:
    """The parts are in process groups of their own, so this process must live to stop them."""
    stop = threading.Event()
    numbers = signal.SIGINT, signal.SIGTERM
    handlers = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _outcomes(
    stages: Sequence[Stage], toy: bool, minutes: float, log: Path
) -> Iterator[tuple[str, runner.Outcome]]:
    """Each part's name and outcome, as it ends."""
    start, scale = time.monotonic(), minutes / _MINUTES
    with _stop_on_signals() as stop, ThreadPoolExecutor(max(map(len, stages))) as pool:
        run = functools.partial(runner.run, toy=toy, environment=_environment(toy), log=log, stop=stop)
        for place, stage in enumerate(stages):
            seconds_left = 60 * _MINUTES - (time.monotonic() - start) / scale
            names = {}
            for part in stage:
                limit = scale * runner.limit_seconds(part, stages[place + 1 :], seconds_left)
                names[pool.submit(run, part, limit)] = part.name
            for future in as_completed(names):
                yield names[future], future.result()
            if stop.is_set():
                return


def _check(stages: Sequence[Stage], folder: Path, toy: bool, minutes: float) -> dict[str, Any]:
    start, started = time.monotonic(), datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    outcomes = {name: runner.Outcome(runner.NOT_RUN) for name in _names(stages)}
    with contextlib.closing(_outcomes(stages, toy, minutes, folder / _LOG)) as coming:
        for name, outcome in coming:
            if name == stages[0][0].name and outcome.status != runner.PASSED:
                raise InputError(
                    f"Nothing was checked, since {name!r} did not pass ({outcome.reason}). "
                    f"See {folder / _LOG}." + ("" if toy else " With no GPU, --toy tests the check itself.")
                )
            outcomes[name] = outcome
            results = _results(outcomes, toy, started, time.monotonic() - start)
            with atomic_write(folder / _RESULTS) as file:
                file.write(json.dumps(results, indent=1).encode())
            print(summary.progress(name, outcome), flush=True)
    return results


def main(arguments: Sequence[str] | None = None, stages: Sequence[Stage] = STAGES) -> int:
    flags = _parser().parse_args(arguments)
    try:
        if not 0 < flags.minutes < math.inf:
            raise InputError(f"--minutes is {flags.minutes}. Give a number above 0.")
        results = _check(_chosen(stages, flags.only), _new_folder(flags.out), flags.toy, flags.minutes)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    print(summary.describe(results))
    return 0 if results["passed"] else 1
