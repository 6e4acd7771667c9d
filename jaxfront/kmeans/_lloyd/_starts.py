"""Runs each start to its end and keeps the best, from wherever a checkpoint left off."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxfront._core._errors import InputError, finite_number, whole_number
from jaxfront.kmeans._lloyd import _seeding
from jaxfront.kmeans._lloyd._checkpoint import Position, Run, Store
from jaxfront.kmeans._lloyd._iteration import Lloyd, column_ranges
from jaxfront.kmeans._lloyd._random import start_seed
from jaxfront.kmeans._points._fixed_point import FixedPoint
from jaxfront.kmeans._points._metric import marked
from jaxfront.kmeans._points._rows import check_scale, unit_rows
from jaxfront.kmeans._points._source import read_only
from jaxfront.kmeans._points._weights import Weights
from jaxfront.kmeans._results import Step
from jaxfront.kmeans._stream._lanes import Lanes


@dataclasses.dataclass
class Plan:
    """The options of `fit` that steer the search for centroids."""

    k: int
    n_init: int
    max_iter: int
    tol: float
    seed: int
    callback: Callable[[Step], object] | None
    seeding_version: int | None

    def __post_init__(self) -> None:
        self.k = whole_number("k", self.k, minimum=1, maximum=2**31 - 1)
        self.n_init = whole_number("n_init", self.n_init, minimum=1)
        self.max_iter = whole_number("max_iter", self.max_iter, minimum=0)
        self.seed = whole_number("seed", self.seed, minimum=0, maximum=2**64 - 1)
        if self.seeding_version is not None:
            newest = _seeding.NEWEST_VERSION
            self.seeding_version = whole_number(
                "seeding_version", self.seeding_version, minimum=1, maximum=newest
            )
        self.tol = float(finite_number("tol", self.tol))
        if self.callback is not None and not callable(self.callback):
            raise InputError(f"callback is {self.callback!r}; give a function of one Step, or None.")


class Starts:
    """The `n_init` starts of a fit.

    Attributes:
      steps: The number of steps so far.
      labels: Those of the best start, unless that ended before a resume.
    """

    def __init__(
        self, lanes: Lanes, weights: Weights, plan: Plan, init: str | np.ndarray, store: Store | None
    ) -> None:
        self._lanes, self._weights, self._plan = lanes, weights, plan
        self._init, self._store = init, store
        low, high = column_ranges(lanes)
        check_scale(lanes.source.name, high.max())
        dtype = lanes.source.dtype
        self._format = FixedPoint.covering(low, high, weights.rows, dtype, weights.spread_bits())
        self._best: Run | None = None
        self._seeding_version = plan.seeding_version or _seeding.NEWEST_VERSION
        self.steps = 0
        self.labels: np.ndarray | None = None

    def best(self, saved: Position | None) -> Run:
        """The start with the least inertia, and of equal ones the first."""
        if saved:
            self._best, self.steps, self._seeding_version = saved.best, saved.steps, saved.seeding_version
        first = saved.start if saved else 0
        for start in range(first, self._plan.n_init):
            run, labels = self._run(start, saved.current if saved and start == first else None)
            if self._best is None or run.inertia < self._best.inertia:
                self._best, self.labels = run, labels
        assert self._best is not None
        return self._best

    def _run(self, start: int, saved: Run | None) -> tuple[Run, np.ndarray]:
        centroids = saved.centroids if saved else self._seed(start)
        lloyd = Lloyd(self._lanes, self._weights, self._format, centroids)
        iterations = saved.iterations if saved else 0
        changed = self._relabel(lloyd, start, iterations)
        if saved and self._store:
            self._store.check_data(saved, self._weights.inertia(lloyd.distances))
            converged = saved.converged
        else:
            converged = lloyd.out_of_points()
            self._report(lloyd, start, iterations, converged, changed)
        while iterations < self._plan.max_iter and not converged:
            shift = lloyd.update()
            iterations += 1
            changed = self._relabel(lloyd, start, iterations)
            if lloyd.empty_clusters():
                converged = lloyd.out_of_points()
            else:
                tol = self._plan.tol
                converged = not changed or (tol > 0 and lloyd.variance_reaches(shift / tol))
            self._report(lloyd, start, iterations, converged, changed)
        inertia = self._weights.inertia(lloyd.distances)
        return Run(lloyd.centroids, inertia, iterations, converged), lloyd.labels

    def _seed(self, start: int) -> np.ndarray:
        rows = self._init
        if isinstance(rows, str):
            given = self._lanes, self._weights, self._plan.k, start_seed(self._plan.seed, start)
            if rows == "random":
                rows = _seeding.random_rows(*given)
            else:
                rows = _seeding.kmeans_plus_plus(*given, self._seeding_version)
        centroids = (unit_rows(rows) if self._lanes.cosine else rows).astype(self._lanes.source.dtype)
        return self._lanes.processes.first(centroids)[0]  # Unlike CPUs may round a sum differently.

    def _relabel(self, lloyd: Lloyd, start: int, iteration: int) -> int:
        title = f"iteration {iteration}/{self._plan.max_iter}"
        if self._plan.n_init > 1:
            title = f"start {start + 1}/{self._plan.n_init}, {title}"
        return lloyd.relabel(title, last=iteration == self._plan.max_iter)

    def _report(self, lloyd: Lloyd, start: int, iteration: int, converged: bool, changed: int) -> None:
        """Calls back, and then saves, so that a kill between the two repeats a step and never skips one."""
        self.steps += 1
        if not (self._plan.callback or self._store or self._lanes.processes.count > 1):
            return  # Among several processes, another may have a callback.
        run = Run(lloyd.centroids, self._weights.inertia(lloyd.distances), iteration, converged)
        with self._lanes.processes.together():
            if self._plan.callback:
                step = Step(
                    number=self.steps - 1,
                    level=0,
                    start=start,
                    iteration=iteration,
                    inertia=run.inertia,
                    changed=changed,
                    centroids=marked(read_only(lloyd.centroids), self._lanes.cosine),
                    labels=read_only(lloyd.labels),
                    events=self._lanes.timeline.fresh_events(),
                )
                self._plan.callback(step)
        if self._store:
            self._store.save(Position(start, run, self._best, self.steps, self._seeding_version))
