"""Times whole default fits, seeding included, beside scikit-learn's, and compares their median inertias.

    python -m experiments.kmeans_default_fit --data=gpt2 --k=128 --seeds=10

Both stop after 100 iterations at most. It also times a new process, from its start to the end of a small fit.
Exits with status 1 if, over ten seeds or more, our median inertia is over 0.5% above scikit-learn's.
"""

import subprocess
import sys
import time

import numpy as np
from absl import app, flags

from experiments.kmeans_data import DATA_SETS, inertia
from experiments.kmeans_process import start_process

_DATA = flags.DEFINE_enum("data", "gpt2", list(DATA_SETS), "The data set.")
_K = flags.DEFINE_integer("k", None, "Clusters, if not the data set's usual number.", lower_bound=1)
_SEEDS = flags.DEFINE_integer("seeds", 1, "Fits each.", lower_bound=1)

_SMALL_FIT = """
import numpy as np
from jaxfront import kmeans
kmeans.fit(np.random.default_rng(0).standard_normal((2000, 64), np.float32), 16)
"""


def fit(contender: str, x: np.ndarray, k: int, seed: int) -> tuple[np.ndarray, int]:
    if contender == "jaxfront":
        from jaxfront import kmeans

        result = kmeans.fit(x, k, seed=seed)
        return result.centroids, result.iterations
    from sklearn.cluster import KMeans

    model = KMeans(k, max_iter=100, random_state=seed).fit(x)
    return model.cluster_centers_, model.n_iter_


def measure(contender: str, data: str, k: int, seed: int) -> tuple[float, int, np.ndarray]:
    """Seconds, iterations and centroids. A first, untimed fit pays for imports and compilation."""
    x = np.array(DATA_SETS[data].make())
    fit(contender, x[:1000], 8, 0)
    began = time.perf_counter()
    centroids, iterations = fit(contender, x, k, seed)
    return time.perf_counter() - began, iterations, centroids


def main(_: list[str]) -> int:
    data, k = _DATA.value, _K.value or DATA_SETS[_DATA.value].k
    with start_process("jaxfront") as ours, start_process("scikit-learn") as theirs:
        pools = {"jaxfront": ours, "scikit-learn": theirs}
        fits = [
            {name: pool.submit(measure, name, data, k, seed).result() for name, pool in pools.items()}
            for seed in range(_SEEDS.value)
        ]
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", _SMALL_FIT], check=True)
    start_seconds = time.perf_counter() - began

    x, medians = DATA_SETS[data].make(), []
    print(f"{data}: {len(x):,} x {x.shape[1]}, k = {k:,}, medians of {_SEEDS.value}")
    print(f"{'':16}{'seconds':>8}{'iterations':>12}{'inertia':>16}")
    for name in pools:
        medians.append(np.median([(*each[name][:2], inertia(x, each[name][2])) for each in fits], axis=0))
        print("{:16}{:8.2f}{:12.1f}{:16.1f}".format(name, *medians[-1]))
    excess = medians[0][2] / medians[1][2] - 1
    print(f"jaxfront runs at {medians[1][0] / medians[0][0]:.2f}x, and its inertia differs by {excess:+.2%}.")
    print(f"A new process imports it and makes a small fit in {start_seconds:.2f} s.")
    return int(_SEEDS.value >= 10 and excess > 0.005)


if __name__ == "__main__":
    app.run(main)
