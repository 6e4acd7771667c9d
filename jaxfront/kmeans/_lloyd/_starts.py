"""Runs each start to its end and keeps the best, from wherever a checkpoint left off."""

from typing import NamedTuple

import numpy as np

from jaxfront.kmeans._lloyd._checkpoint import CheckpointStore, FitState, StartState
from jaxfront.kmeans._lloyd._iteration import Lloyd, column_ranges
from jaxfront.kmeans._lloyd._problem import Problem
from jaxfront.kmeans._points._fixed_point import FixedPoint
from jaxfront.kmeans._points._metric import with_metric
from jaxfront.kmeans._points._rows import check_scale, unit_rows
from jaxfront.kmeans._points._source import read_only
from jaxfront.kmeans._results import Step
from jaxfront.kmeans._seeding._plus_plus import kmeans_plus_plus
from jaxfront.kmeans._seeding._random import seed_of_start
from jaxfront.kmeans._seeding._samples import random_rows


class BestStart(NamedTuple):
    """The start with the least inertia, and of equal ones the first, after the `steps` of all starts.

    It has no labels if it ended before a resume.
    """

    state: StartState
    labels: np.ndarray | None
    steps: int


class Starts:
    """The `n_init` starts of a fit, or what the store's checkpoint has left of them."""

    def __init__(self, problem: Problem, store: CheckpointStore | None) -> None:
        self._stream = problem.stream
        self._weights = problem.weights
        self._init = problem.init
        self._options = problem.options
        self._store = store
        self._saved = store.saved if store else None
        self._best = self._saved.best if self._saved else None
        self._steps = self._saved.steps if self._saved else 0

        source = problem.stream.source
        weights = problem.weights
        smallest, largest = column_ranges(problem.stream)
        check_scale(source.name, largest.max())
        self._format = FixedPoint.covering(
            smallest, largest, weights.rows, source.dtype, weights.extra_bits()
        )

    def run(self) -> BestStart:
        best_labels = None
        for start in range(self._saved.start if self._saved else 0, self._options.n_init):
            state, labels = self._run_start(start)
            if self._best is None or state.inertia < self._best.inertia:
                self._best = state
                best_labels = labels
        assert self._best is not None
        return BestStart(self._best, best_labels, self._steps)

    def _run_start(self, start: int) -> tuple[StartState, np.ndarray]:
        """Seeds or resumes a start, and iterates until it stops. Returns its end, and its labels."""
        if self._store and self._saved and self._saved.start == start:
            centroids, _, iterations, converged = self._saved.current
            lloyd = Lloyd(self._stream, self._weights, self._format, centroids)
            self._relabel(lloyd, start, iterations)
            self._store.check_data(self._saved.current, lloyd.clusters.inertia())
        else:
            lloyd = Lloyd(self._stream, self._weights, self._format, self._seed(start))
            iterations = 0
            converged = self._step(lloyd, start, iterations)
        while iterations < self._options.max_iter and not converged:
            lloyd.update()
            iterations += 1
            converged = self._step(lloyd, start, iterations)
        state = StartState(lloyd.centroids, lloyd.clusters.inertia(), iterations, converged)
        return state, lloyd.clusters.labels

    def _seed(self, start: int) -> np.ndarray:
        stream = self._stream
        k = self._options.k
        seed = seed_of_start(self._options.seed, start)
        if not isinstance(self._init, str):
            rows = self._init
        elif self._init == "random":
            rows = random_rows(stream, self._weights, k, seed)
        else:
            refined = self._store is None or self._store.has_refined_seeding
            rows = kmeans_plus_plus(stream, self._weights, k, seed, refined=refined)
        centroids = (unit_rows(rows) if stream.cosine else rows).astype(stream.source.dtype)
        (centroids,) = stream.processes.first(centroids)  # Unlike CPUs may round a sum differently.
        return centroids

    def _step(self, lloyd: Lloyd, start: int, iteration: int) -> bool:
        """Labels the rows with new centroids and reports that. Returns whether the start has converged."""
        changed = self._relabel(lloyd, start, iteration)
        converged = lloyd.has_converged(changed, self._options.tol)
        self._steps += 1
        # The inertia takes time, so it is left out if nobody asks. Another process may have a callback.
        if self._options.callback or self._store or self._stream.processes.count > 1:
            state = StartState(lloyd.centroids, lloyd.clusters.inertia(), iteration, converged)
            # The callback comes first, so that a kill between the two repeats a step and never skips one.
            self._call_back(start, state, lloyd.clusters.labels, changed)
            if self._store:
                self._store.save(FitState(start, self._steps, state, self._best))
        return converged

    def _relabel(self, lloyd: Lloyd, start: int, iteration: int) -> int:
        title = f"iteration {iteration}/{self._options.max_iter}"
        if self._options.n_init > 1:
            title = f"start {start + 1}/{self._options.n_init}, {title}"
        return lloyd.relabel(title, last=iteration == self._options.max_iter)

    def _call_back(self, start: int, state: StartState, labels: np.ndarray, changed: int) -> None:
        with self._stream.processes.together():
            if self._options.callback:
                step = Step(
                    number=self._steps - 1,
                    level=0,
                    start=start,
                    iteration=state.iterations,
                    inertia=state.inertia,
                    changed=changed,
                    centroids=with_metric(read_only(state.centroids), self._stream.cosine),
                    labels=read_only(labels),
                    events=self._stream.timeline.new_events(),
                )
                self._options.callback(step)
