"""Times a pass of KMeans beside faiss, scikit-learn and SuperKMeans, each in a process of its own.

    python -m experiments.kmeans_speed --data=gpt2,gaussian,blobs,narrow --ours=cpu,portable,xla

A pass is a whole fit from given centroids, over the number of times that it labelled the rows. The contenders
take turns, so a slow spell of the machine falls on all. A peer or a data set that is absent is left out, with
a line on how to get it. Exits with status 1 if the inertias disagree.

Fits take up to 10 iterations, on all cores. faiss runs with its subsampling off. SuperKMeans picks its own
start, and runs with no sampling, hierarchy or early stop. `portable` is timed with AVX2 masked but AVX and
FMA left on, so its product has the same instructions as that of faiss. `xla` skips no centroids.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import sys
import time
from collections.abc import Collection
from importlib import metadata, util
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from experiments.kmeans_data import DATA_SETS, inertia
from experiments.kmeans_process import start_process
from jaxfront._core._errors import InputError
from jaxfront._run._job import Context, Input, Job
from jaxfront._run._outcome import Outcome, Results
from jaxfront._run._progress import say
from jaxfront._run.options._flags import Role, option
from jaxfront._run.options._shared import WorkdirFlags
from jaxfront.cli._main import run_script

if TYPE_CHECKING:  # The contenders' processes import this module, and need no JAX.
    from jaxfront._run._runner import Run

_OURS = ("cpu", "portable", "xla")
_PEERS = {  # The module, and the package that has it.
    "faiss": ("faiss", "faiss-cpu"),
    "scikit-learn": ("sklearn", "scikit-learn"),
    "superkmeans": ("superkmeans", "superkmeans"),
}
# The peers label in float32, so their paths part from ours at near ties.
_INERTIA_TOLERANCE = 1e-4
_JUDGED_PRODUCTS = 2**36  # Beyond so many, the inertia is that of evenly spaced rows.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(WorkdirFlags):
    data: str = option("gaussian", Role.RESULT, f"Some of {', '.join(DATA_SETS)}.")
    max_rows: int | None = option(None, Role.RESULT, "Use only the first rows. Default: all.", lower_bound=1)
    ours: str = option("cpu", Role.RESULT, "Some of cpu, portable (x86 with AVX2 masked) and xla.")
    peers: str = option(",".join(_PEERS), Role.RESULT, "The peers to time.")
    repeats: int = option(3, Role.RESULT, "Timed fits each, of which the fastest counts.", lower_bound=1)

    def listed(self, flag: str, known: Collection[str]) -> list[str]:
        names = [name.strip() for name in getattr(self, flag).split(",")]
        if unknown := [name for name in names if name not in known]:
            raise InputError(f"--{flag} names {unknown[0]!r}. Give some of {', '.join(known)}.")
        return list(dict.fromkeys(names))


class Fit(NamedTuple):
    name: str
    centroids: np.ndarray
    passes: int
    same_path: bool = True  # Whether it began where we did, and dealt with empty clusters as we do.


def fit_jaxfront(implementation: str, x: np.ndarray, start: np.ndarray, iterations: int) -> Fit:
    from jaxfront import kmeans

    result = kmeans.fit(x, len(start), init=start, max_iter=iterations, tol=0, implementation=implementation)
    return Fit(f"jaxfront ({result.kernel})", result.centroids, result.iterations + 1)


def fit_faiss(x: np.ndarray, start: np.ndarray, iterations: int) -> Fit:
    """faiss does not label the rows after its last update, and it splits a cluster to fill an empty one."""
    import faiss

    no_sampling = {"min_points_per_centroid": 1, "max_points_per_centroid": len(x)}
    model = faiss.Kmeans(x.shape[1], len(start), niter=iterations, **no_sampling)
    model.train(x, init_centroids=start)
    splits = sum(stats["nsplit"] for stats in model.iteration_stats)
    return Fit(f"faiss {faiss.__version__}", model.centroids, len(model.iteration_stats), not splits)


def fit_scikit_learn(x: np.ndarray, start: np.ndarray, iterations: int) -> Fit:
    """It labels once more at the end unless it has converged, and is credited with that if it may have."""
    from sklearn.cluster import KMeans

    model = KMeans(len(start), init=start.copy(), n_init=1, max_iter=iterations, tol=0, copy_x=False).fit(x)
    passes = model.n_iter_ + (model.n_iter_ == iterations)
    return Fit(f"scikit-learn {metadata.version('scikit-learn')}", model.cluster_centers_, passes)


def fit_superkmeans(x: np.ndarray, start: np.ndarray, iterations: int) -> Fit:
    """In float32, with no sampling, hierarchy or early stop. It takes no centroids, and draws rows itself."""
    from superkmeans import SuperKMeans

    whole = {"hierarchical": False, "sampling_fraction": 1.0, "max_points_per_cluster": len(x)}
    model = SuperKMeans(len(start), x.shape[1], iters=iterations, early_termination=False, **whole)
    centroids = model.train(x)
    return Fit(f"SuperKMeans {metadata.version('superkmeans')}", centroids, len(model.iteration_stats), False)


FITS = {
    "cpu": functools.partial(fit_jaxfront, "cpu"),
    "portable": functools.partial(fit_jaxfront, "cpu"),
    "xla": functools.partial(fit_jaxfront, "xla"),
    "faiss": fit_faiss,
    "scikit-learn": fit_scikit_learn,
    "superkmeans": fit_superkmeans,
}


class Problem(NamedTuple):
    data: str
    max_rows: int | None


@functools.cache
def arrays(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The rows, and k random ones to start from."""
    x = np.array(DATA_SETS[problem.data].make()[: problem.max_rows])
    return x, x[np.random.default_rng(2).choice(len(x), DATA_SETS[problem.data].k, replace=False)]


def warm_up(contender: str, problem: Problem) -> None:
    """Pays for imports and compilation. Only XLA compiles for each shape."""
    x, start = arrays(problem)
    FITS[contender](*((x, start) if contender == "xla" else (x[:4096], start[:64])), 1)


def timed(contender: str, problem: Problem, iterations: int) -> tuple[float, Fit]:
    began = time.perf_counter()
    fit = FITS[contender](*arrays(problem), iterations)
    return time.perf_counter() - began, fit


def race(problem: Problem, contenders: list[str], repeats: int) -> list[Results]:
    """Each contender's fastest fit. Ours must come first."""
    x, start = arrays.__wrapped__(problem)
    say(f"Timing {', '.join(contenders)} on {problem.data}")
    best: dict[str, tuple[float, Fit]] = {}
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(start_process(name)) for name in contenders}
        for name, pool in pools.items():
            pool.submit(warm_up, name, problem).result()
        iterations = DATA_SETS[problem.data].iterations
        for _ in range(repeats):
            for name, pool in pools.items():
                time.sleep(0.3)  # The previous contender's threads spin for a moment.
                seconds, fit = pool.submit(timed, name, problem, iterations).result()
                # Late passes are the cheap ones, so where we converge early, all stop there.
                iterations = min(iterations, fit.passes) if name in _OURS else iterations
                if seconds < best.get(name, (math.inf,))[0]:
                    best[name] = seconds, fit
    judged = x[:: math.ceil(x.size * len(start) / _JUDGED_PRODUCTS)]
    return [
        {"data": problem.data, "rows": len(x), "columns": x.shape[1], "k": len(start)}
        | {"name": fit.name, "ours": name in _OURS, "seconds": seconds, "passes": fit.passes}
        | {"seconds_per_pass": seconds / fit.passes, "inertia": inertia(judged, fit.centroids)}
        | {"same_path": fit.same_path}
        for name, (seconds, fit) in best.items()
    ]


def _gap(rows: list[Results]) -> float:
    """Between the inertias of the contenders that took the same path."""
    alike = [row["inertia"] for row in rows if row["same_path"]]
    return max(alike) / min(alike) - 1 if min(alike) else max(alike)


def _table(rows: list[Results], repeats: int) -> list[str]:
    lines = [
        "",
        "{data}: {rows:,} x {columns}, k = {k:,}, best of {repeats}".format(**rows[0], repeats=repeats),
        f"{'':28}{'seconds':>8}{'passes':>8}{'ms a pass':>11}{'inertia':>16}",
        *(
            f"{row['name']:28}{row['seconds']:8.2f}{row['passes']:8}{1e3 * row['seconds_per_pass']:11.1f}"
            f"{row['inertia']:16.1f}{'' if row['same_path'] else '  (another path)'}"
            for row in rows
        ),
    ]
    peers = {row["name"].split()[0]: row["seconds_per_pass"] for row in rows if not row["ours"]}
    for name, seconds in ((row["name"], row["seconds_per_pass"]) for row in rows if row["ours"] and peers):
        over_faiss = f", and {peers['faiss'] / seconds:.2f}x faiss" if "faiss" in peers else ""
        lines.append(f"{name} runs at {min(peers.values()) / seconds:.2f}x the fastest peer{over_faiss}.")
    if (alike := sum(row["same_path"] for row in rows)) > 1:
        verdict = "agree" if _gap(rows) <= _INERTIA_TOLERANCE else "DISAGREE"
        lines.append(f"The {alike} inertias on our path {verdict}, to {_gap(rows):.1e}, relative.")
    return lines


def _absent(data: list[str], peers: list[str]) -> dict[str, str]:
    """The remedy for each name that is not to be had."""
    absent = {
        name: f"Run pip install {_PEERS[name][1]}." for name in peers if not util.find_spec(_PEERS[name][0])
    }
    if "gpt2" in data:
        try:
            DATA_SETS["gpt2"].make()
        except (ImportError, OSError):
            absent["gpt2"] = "Run pip install huggingface-hub safetensors, where huggingface.co answers."
    return absent


class KMeansSpeed(Job[Flags, dict[str, str]]):
    """Time a pass of KMeans beside its peers."""

    name = "kmeans_speed"
    script = "python -m experiments.kmeans_speed"
    options = Flags
    example = "--data=gaussian,narrow --max_rows=50000 --workdir=runs/speed"
    timing_conditions = ("jaxlib", "numba", "cpu_", "device_kinds", "xla_flags")

    def check(self, options: Flags) -> None:
        options.listed("ours", _OURS)
        most_k = max(DATA_SETS[name].k for name in options.listed("data", DATA_SETS))
        if options.max_rows and options.max_rows < most_k:
            raise InputError(f"--max_rows is {options.max_rows}, for {most_k} clusters. Give more.")

    def read(self, options: Flags, context: Context) -> Input[Flags, dict[str, str]]:
        """The data is the remedy for each peer and data set that is absent. The flags decide the rows."""
        data = options.listed("data", DATA_SETS)
        return Input(options, _absent(data, options.listed("peers", _PEERS)), ", ".join(data))

    def run(self, run: "Run[Flags, dict[str, str]]") -> Results:
        options, absent = run.options, run.data
        contenders = [*options.listed("ours", _OURS), *options.listed("peers", _PEERS)]
        contenders = [name for name in contenders if name not in absent]
        data = [name for name in options.listed("data", DATA_SETS) if name not in absent]
        races = [race(Problem(name, options.max_rows), contenders, options.repeats) for name in data]
        return {
            "contenders": [row for rows in races for row in rows],
            "absent": [{"name": name, "remedy": remedy} for name, remedy in absent.items()],
            "agree": all(_gap(rows) <= _INERTIA_TOLERANCE for rows in races),
        }

    def is_current(self, run: "Run[Flags, dict[str, str]]", stored: Results) -> bool:
        return all(one["name"] in run.data for one in stored["absent"])

    def summary(self, run: "Run[Flags, dict[str, str]]", results: Results) -> list[str]:
        lines = [f"{os.cpu_count()} cores"]
        for _, rows in itertools.groupby(results["contenders"], lambda row: row["data"]):
            lines += _table(list(rows), run.options.repeats)
        return lines + [
            f"Left out {one['name']}, which is absent. {one['remedy']}" for one in results["absent"]
        ]

    def outcome(self, run: "Run[Flags, dict[str, str]]", results: Results) -> Outcome:
        return Outcome(results, self.summary(run, results), 0 if results["agree"] else 1)


if __name__ == "__main__":
    sys.exit(run_script(KMeansSpeed()))
