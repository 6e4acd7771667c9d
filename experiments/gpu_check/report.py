"""What a part records, and the program in which it runs."""

import argparse
import contextlib
import dataclasses
import importlib
import json
import resource
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from experiments.gpu_check.benchmarks import Benchmark
from jaxfront._io.store._atomic import atomic_write

_Size = TypeVar("_Size")
_ERROR_CHARACTERS = 2000


class Report:
    """Every change is written at once, so a part that is killed loses only the check that it was in.

    Attributes:
        toy: Whether this is a run on the CPU at toy size.
        kernels: The implementation with which to run a kernel: "pallas", or the interpreter in a toy run.
        implementation: That of the table and KMeans. It is always named, so nothing falls back to XLA
            unseen. A toy run takes "xla", since the interpreter needs seconds for each shape.
    """

    def __init__(self, path: Path, *, toy: bool) -> None:
        self.toy = toy
        self.kernels = "pallas_interpreter" if toy else "pallas"
        self.implementation = "xla" if toy else "pallas"
        self._path = path
        self._content: dict[str, Any] = {"checks": [], "facts": {}, "timings": [], "skip": None}

    def size(self, full: _Size, *, toy: _Size) -> _Size:
        return toy if self.toy else full

    @contextlib.contextmanager
    def check(self, name: str) -> Iterator[None]:
        """An exception in the block fails this check and the part, which carries on after the block."""
        entry: dict[str, Any] = {"name": name, "passed": False}
        self._content["checks"].append(entry)
        self._write()
        start = time.perf_counter()
        try:
            yield
            entry["passed"] = True
        except Exception as error:
            entry["error"] = _described(error)
        entry["seconds"] = round(time.perf_counter() - start, 2)
        self._write()

    def note(self, **facts: Any) -> None:
        self._content["facts"].update(facts)
        self._write()

    def timing(self, benchmark: Benchmark, contender: str, seconds: float) -> None:
        timing = {"benchmark": dataclasses.asdict(benchmark), "contender": contender, "seconds": seconds}
        self._content["timings"].append(timing)
        self._write()

    def skip(self, reason: str) -> None:
        """Says that this machine lacks what the part needs. The part should then return."""
        self._content["skip"] = reason
        self._write()

    def run(self, module: str) -> None:
        try:
            importlib.import_module(module).main(self)
        except Exception as error:
            entry = {"name": "outside its checks", "passed": False, "error": _described(error), "seconds": 0}
            self._content["checks"].append(entry)
        self._content["finished"] = True
        self._write()

    def _write(self) -> None:
        with atomic_write(self._path) as file:
            file.write(json.dumps(self._content, default=lambda value: value.tolist()).encode())


def _described(error: Exception) -> str:
    traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:_ERROR_CHARACTERS]


def require(condition: Any, fault: str) -> None:
    """Unlike `assert`, it holds under `python -O`."""
    if not condition:
        raise AssertionError(fault)


def require_same_bits(what: str, found: Any, expected: Any) -> None:
    found, expected = np.asarray(found), np.asarray(expected)
    kinds = [f"{array.dtype}{list(array.shape)}" for array in (found, expected)]
    require(kinds[0] == kinds[1], f"{what}: {kinds[0]} in place of {kinds[1]}")
    bits = f"u{found.itemsize}"
    _require_none(what, found.view(bits) != expected.view(bits), found, expected)


def require_close(what: str, found: Any, expected: Any, tolerance: float) -> float:
    """Returns the largest error over the largest expected value, which must not exceed `tolerance`."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    require(found.shape == expected.shape, f"{what}: shape {found.shape} in place of {expected.shape}")
    errors = np.abs(found - expected) / np.abs(expected).max()
    _require_none(what, ~(errors <= tolerance), found, expected)  # NaN passes no comparison.
    return float(errors.max())


def _require_none(what: str, is_wrong: np.ndarray, found: np.ndarray, expected: np.ndarray) -> None:
    if is_wrong.any():
        first = tuple(map(int, np.unravel_index(is_wrong.argmax(), is_wrong.shape)))
        raise AssertionError(
            f"{what}: {is_wrong.sum():,} of {is_wrong.size:,} values differ, first at {list(first)} with "
            f"{found[first]} in place of {expected[first]}"
        )


def _main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("module")
    parser.add_argument("path", type=Path)
    parser.add_argument("--toy", action="store_true")
    flags = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Dumping gigabytes would take the later parts' time.
    Report(flags.path, toy=flags.toy).run(flags.module)


if __name__ == "__main__":
    _main()
