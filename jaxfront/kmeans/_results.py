"""What a fit hands back."""

import dataclasses

import numpy as np

from jaxfront.kmeans._points._metric import Metric
from jaxfront.kmeans._stream._timeline import Event, Timings


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """What `fit` found. Labels, sizes and inertia belong to these centroids.

    Attributes:
        centroids: [k, d] float32, or float64 for data of float64, int32 or int64, with or without
            `jax_enable_x64`. Under cosine they have length one, and tell their metric to `predict` and
            `assign`.
        metric: That of the fit. Store it with the centroids.
        labels: The nearest centroid of each of `rows`, int32.
        rows: This process's range of the rows: all of them, unless a mesh spans several processes. Apart
            from this, `labels` and `timings`, the result covers all processes.
        sizes: The number of rows in each cluster, whatever their weights, int64 [k].
        inertia: The weighted sum of the rows' squared distances to their centroids.
        iterations: The number of centroid updates of the best start.
        converged: Whether that start stopped for a reason other than `max_iter`.
        steps: The number of steps of all starts, those before a resume included.
        resumed_at: The iteration that the checkpoint had reached, or None if there was nothing to resume.
        implementation: "cpu", "xla", "pallas" or "pallas_interpreter".
        kernel: What screened the distances: "vnni", "avx2", "portable", "xla", "wgmma" or "mma". The first
            two are int8 on x86, and "+portable" follows them if some rows needed float32. The last two are
            float16 on NVIDIA GPUs.
        timings: Where the time went.
    """

    centroids: np.ndarray
    metric: Metric = "euclidean"
    labels: np.ndarray
    rows: range = range(0)
    sizes: np.ndarray
    inertia: float
    iterations: int
    converged: bool
    steps: int
    resumed_at: int | None
    implementation: str
    kernel: str
    timings: Timings


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """A fit after seeding or after an iteration, as its `callback` sees it.

    Attributes:
        number: Counts from 0 across starts and levels, and is the same after a resume.
        level: The residual level, from 0.
        start: Which of the `n_init` starts, from 0.
        iteration: The number of centroid updates in this start.
        inertia: That of these centroids, on the sample if the fit has one.
        changed: How many rows of nonzero weight have another label than before.
        centroids: [k, d], read-only.
        labels: Read-only, and valid only during the call. They cover this process's rows, of the sample if
            the fit has one.
        events: The part of `Timings.events` since the previous step.
    """

    number: int
    level: int
    start: int
    iteration: int
    inertia: float
    changed: int
    centroids: np.ndarray
    labels: np.ndarray
    events: tuple[Event, ...] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ResidualResult:
    """What `fit_residual` found.

    Attributes:
        codes: Each row's label at each level, int32 [n, levels]: its semantic id. Only this process's rows.
        levels: Each level's `Result`. Its labels are a column of `codes`.
    """

    codes: np.ndarray
    levels: tuple[Result, ...]

    @property
    def centroids(self) -> tuple[np.ndarray, ...]:
        """Each level's centroids. A row is close to the sum of those that its codes name."""
        return tuple(level.centroids for level in self.levels)

    @property
    def metric(self) -> Metric:
        """That of the fit, which is the first level's."""
        return self.levels[0].metric

    @property
    def inertia(self) -> float:
        """The weighted sum of the rows' squared distances from those sums."""
        return self.levels[-1].inertia
