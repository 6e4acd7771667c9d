"""How far a fit has come, its stored form, and the migration of that."""

import dataclasses
import io
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxfront._core._errors import InputError
from jaxfront._core._mesh import Processes
from jaxfront._io.store._checkpoint import MANIFEST, Checkpoint, write_checkpoint
from jaxfront._io.store._document import Format
from jaxfront._io.store._lock import sole_writer
from jaxfront.kmeans._lloyd._problem import LloydOptions

_FORMAT = Format("jaxfront.kmeans", 1)
_INERTIA_TOLERANCE = 1e-9  # Another machine or implementation adds a distance's terms in another order.

_SEEDING_VERSION = 2
"""That of new fits. A checkpoint keeps its own, so that the starts and levels still to run get the centroids
that they would have got. So a change to the centroids that a seed gives is a new version beside the old."""


class StartState(NamedTuple):
    """One start after some iterations."""

    centroids: np.ndarray
    inertia: float
    iterations: int
    converged: bool


class FitState(NamedTuple):
    """The number and state of the start in hand, the best of those before it, and the steps of all."""

    start: int
    steps: int
    current: StartState
    best: StartState | None


@dataclasses.dataclass(frozen=True)
class CheckpointFolder:
    """Where a fit saves. A residual level also names the folder of the one before, to be seeded alike."""

    path: Path
    previous_level: Path | None = None

    def __fspath__(self) -> str:
        return str(self.path)


def checked_folder(checkpoint: object) -> CheckpointFolder | None:
    """The option `checkpoint`."""
    if checkpoint is None or isinstance(checkpoint, CheckpointFolder):
        return checkpoint
    if not isinstance(checkpoint, str | os.PathLike) or not os.fspath(checkpoint):
        raise InputError(f"checkpoint is {checkpoint!r}; give the path of a folder, or None.")
    return CheckpointFolder(Path(checkpoint))


class CheckpointStore:
    """The checkpoint of a fit, which process 0 alone reads and writes.

    Opening it refuses the checkpoint of another problem, and a folder that cannot be written.

    Attributes:
        saved: What the folder held when it was opened, if anything.
    """

    def __init__(
        self,
        folder: CheckpointFolder,
        problem: dict[str, object],
        options: LloydOptions,
        processes: Processes,
    ) -> None:
        self._path = folder.path
        self._problem = problem
        self._options = options
        self._processes = processes
        self._seeding_version = _SEEDING_VERSION
        with processes.together():
            state = self._read(folder.previous_level) if processes.index == 0 else None
        version, *arrays = processes.first(self._seeding_version, *_as_arrays(state))
        self._seeding_version = int(version)
        self.saved = _from_arrays(arrays)

    @property
    def has_refined_seeding(self) -> bool:
        """The option `refined` of `kmeans_plus_plus` for the starts that are still to run."""
        return self._seeding_version > 1

    def save(self, state: FitState) -> None:
        with self._processes.together():
            if self._processes.index == 0:
                self._write(state)

    def check_data(self, saved: StartState, inertia: float) -> None:
        """Refuses data on which the saved centroids have another inertia. That costs no sweep of its own."""
        if not math.isclose(inertia, saved.inertia, rel_tol=_INERTIA_TOLERANCE):
            raise self._refusal(
                f"was made from other data: its centroids had an inertia of {saved.inertia!r} there, and "
                f"have {inertia!r} here. Give the same data"
            )

    def _read(self, previous_level: Path | None) -> FitState | None:
        with sole_writer(self._path):
            if not (self._path / MANIFEST).exists():
                if previous_level is not None:
                    self._seeding_version = _seeding_version_of(Checkpoint(previous_level, _FORMAT))
                return None
            checkpoint = Checkpoint(self._path, _FORMAT)
            self._check_options(checkpoint)
            self._seeding_version = _seeding_version_of(checkpoint)
            content = checkpoint.content
            best = _read_start(checkpoint, "best") if content["best"] else None
            return FitState(content["start"], content["steps"], _read_start(checkpoint, "current"), best)

    def _write(self, state: FitState) -> None:
        content = {
            "problem": self._problem,
            "max_iter": self._options.max_iter,
            "best": None,
            "start": state.start,
            "steps": state.steps,
            "seeding_version": self._seeding_version,
        }
        files = {}
        for name, start in (("current", state.current), ("best", state.best)):
            if start is not None:
                content[name] = {
                    "inertia": repr(start.inertia),
                    "iterations": start.iterations,
                    "converged": start.converged,
                }
                files[f"{name}.npy"] = [_as_npy(start.centroids)]
        write_checkpoint(self._path, _FORMAT, content, files, names=r"(current|best)\.npy")

    def _check_options(self, checkpoint: Checkpoint) -> None:
        content = checkpoint.content
        for name, value in self._problem.items():
            if (saved := content["problem"][name]) != value:
                raise self._refusal(
                    f"has {name}={saved!r}, but this fit has {name}={value!r}. Make them agree"
                )
        n_init = self._options.n_init
        max_iter = self._options.max_iter
        if content["start"] >= n_init:
            raise self._refusal(f"has begun {content['start'] + 1} starts, but n_init is {n_init}. Raise it")
        if content["start"] > 0 and content["max_iter"] != max_iter:
            raise self._refusal(
                f"has finished starts with max_iter={content['max_iter']}, but this fit has "
                f"max_iter={max_iter}. Make them agree"
            )
        if (iterations := content["current"]["iterations"]) > max_iter:
            raise self._refusal(f"has made {iterations} iterations, but max_iter is {max_iter}. Raise it")

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"The checkpoint at {self._path} {cause}, or give another checkpoint folder.")


def _seeding_version_of(checkpoint: Checkpoint) -> int:
    """The first checkpoints name none."""
    return checkpoint.content.get("seeding_version", 1)


def _read_start(checkpoint: Checkpoint, name: str) -> StartState:
    centroids = np.load(io.BytesIO(b"".join(checkpoint.read(f"{name}.npy"))))
    fields = checkpoint.content[name]
    return StartState(centroids, float(fields["inertia"]), fields["iterations"], fields["converged"])


def _as_npy(centroids: np.ndarray) -> memoryview:
    file = io.BytesIO()
    np.save(file, centroids.astype(centroids.dtype.newbyteorder("<"), copy=False))
    return file.getbuffer()


def _as_arrays(state: FitState | None) -> list[np.ndarray]:
    """What is sent to the other processes."""
    if state is None:
        return []
    return [np.asarray(value) for value in (state.start, state.steps, *state.current, *(state.best or ()))]


def _from_arrays(arrays: Sequence[np.ndarray]) -> FitState | None:
    def start_state(fields: Sequence[np.ndarray]) -> StartState:
        centroids, inertia, iterations, converged = fields
        return StartState(centroids, float(inertia), int(iterations), bool(converged))

    if not arrays:
        return None
    start, steps, *fields = arrays
    current, best = fields[: len(StartState._fields)], fields[len(StartState._fields) :]
    return FitState(int(start), int(steps), start_state(current), start_state(best) if best else None)
