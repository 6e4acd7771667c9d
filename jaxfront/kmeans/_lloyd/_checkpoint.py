"""How far a fit has come, and its stored form."""

import dataclasses
import hashlib
import io
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._mesh import Processes
from jaxfront._io.store._checkpoint import MANIFEST, Checkpoint, write_checkpoint
from jaxfront._io.store._document import Format
from jaxfront._io.store._lock import sole_writer

_FORMAT = Format("jaxfront.kmeans", 1)
_INERTIA_TOLERANCE = 1e-9  # Another machine or implementation adds a distance's terms in another order.
_REMEDY = "or give another checkpoint folder."


@dataclasses.dataclass(frozen=True)
class Run:
    """One start after some iterations."""

    centroids: np.ndarray
    inertia: float
    iterations: int
    converged: bool


@dataclasses.dataclass(frozen=True)
class Position:
    """The start in hand, the best of those before it, the steps taken in all, and how starts are seeded."""

    start: int
    current: Run
    best: Run | None
    steps: int
    seeding_version: int


def _packed(position: Position | None) -> list[Any]:
    """Arrays and numbers, to send to other processes."""
    if position is None:
        return []
    runs = [run for run in (position.current, position.best) if run]
    numbers = position.start, position.steps, position.seeding_version
    return [*numbers, *(field for run in runs for field in vars(run).values())]


def _unpacked(values: Sequence[np.ndarray]) -> Position | None:
    if not values:
        return None
    plain: list[Any] = [value if value.ndim else value.item() for value in values]
    start, steps, seeding_version, *fields = plain
    return Position(start, Run(*fields[:4]), Run(*fields[4:]) if fields[4:] else None, steps, seeding_version)


def digest(array: np.ndarray) -> str:
    """The SHA-256 of an array's values as little-endian float64."""
    return hashlib.sha256(np.ascontiguousarray(array, "<f8").data).hexdigest()


def checked_folder(checkpoint: Any) -> Path:
    if not isinstance(checkpoint, str | os.PathLike) or not os.fspath(checkpoint):
        raise InputError(f"checkpoint is {checkpoint!r}; give the path of a folder, or None.")
    return Path(checkpoint)


class Store:
    """The checkpoint folder of a fit, which process 0 alone reads and writes.

    `problem` holds what a resumed fit must share with the saved one.
    """

    def __init__(
        self, folder: Path, problem: dict[str, Any], max_iter: int, n_init: int, processes: Processes
    ) -> None:
        self._folder, self._problem, self._max_iter, self._n_init = folder, problem, max_iter, n_init
        self._processes = processes

    def load(self) -> Position | None:
        """The saved position, if any. A folder that cannot be written is refused now, before any work."""
        with self._processes.together():
            position = None if self._processes.index else self._read()
        return _unpacked(self._processes.first(*_packed(position)))

    def save(self, position: Position) -> None:
        with self._processes.together():
            if self._processes.index == 0:
                self._write(position)

    def _read(self) -> Position | None:
        with sole_writer(self._folder):
            if not (self._folder / MANIFEST).exists():
                return None
            saved = Checkpoint(self._folder, _FORMAT)
            content = saved.content
            self._check_options(content)

            def run(name: str) -> Run:
                centroids = np.load(io.BytesIO(b"".join(saved.read(f"{name}.npy"))))
                fields = content[name]
                return Run(centroids, float(fields["inertia"]), fields["iterations"], fields["converged"])

            best = run("best") if content["best"] else None
            return Position(
                content["start"], run("current"), best, content["steps"], content.get("seeding_version", 1)
            )

    def _write(self, position: Position) -> None:
        content = {"problem": self._problem, "max_iter": self._max_iter, "best": None}
        content |= {
            "start": position.start,
            "steps": position.steps,
            "seeding_version": position.seeding_version,
        }
        files = {}
        for name, run in (("current", position.current), ("best", position.best)):
            if run is not None:
                fields = {"iterations": run.iterations, "converged": run.converged}
                content[name] = {"inertia": repr(run.inertia), **fields}
                file = io.BytesIO()
                np.save(file, run.centroids.astype(run.centroids.dtype.newbyteorder("<"), copy=False))
                files[f"{name}.npy"] = [file.getbuffer()]
        write_checkpoint(self._folder, _FORMAT, content, files, names=r"(current|best)\.npy")

    def check_data(self, saved: Run, inertia: float) -> None:
        """Refuses data on which the saved centroids have another inertia. That costs no pass of its own."""
        if not math.isclose(inertia, saved.inertia, rel_tol=_INERTIA_TOLERANCE):
            raise InputError(
                f"The checkpoint at {self._folder} was made from other data: its centroids had an inertia of "
                f"{saved.inertia!r} there, and have {inertia!r} here. Give the same data, {_REMEDY}"
            )

    def _check_options(self, content: dict[str, Any]) -> None:
        opening = f"The checkpoint at {self._folder}"
        for name, value in self._problem.items():
            if (saved := content["problem"][name]) != value:
                raise InputError(
                    f"{opening} has {name}={saved!r}, but this fit has {name}={value!r}. Make them agree, "
                    f"{_REMEDY}"
                )
        start, iterations = content["start"], content["current"]["iterations"]
        if start >= self._n_init:
            raise InputError(
                f"{opening} has begun {start + 1} starts, but n_init is {self._n_init}. Raise it, {_REMEDY}"
            )
        if start and content["max_iter"] != self._max_iter:
            raise InputError(
                f"{opening} has finished starts with max_iter={content['max_iter']}, but this fit has "
                f"max_iter={self._max_iter}. Make them agree, {_REMEDY}"
            )
        if iterations > self._max_iter:
            raise InputError(
                f"{opening} has made {iterations} iterations, but max_iter is {self._max_iter}. Raise it, "
                f"{_REMEDY}"
            )
