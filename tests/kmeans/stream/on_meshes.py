"""Run by test_mesh.py on several devices, in one process or two. Each fit must equal one with no mesh."""

import sys
import threading
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxfront import kmeans
from jaxfront.kmeans._stream import _placement
from tests import unoptimised

unoptimised.for_this_process()  # test_fit.py shows that the shapes of chunks change no bit.

folder, implementation, counts = Path(sys.argv[1]), sys.argv[2], [int(count) for count in sys.argv[3:]]
me, alone = jax.process_index(), jax.process_count() == 1
random = np.random.default_rng(0)
x = (random.normal(size=(9001, 6)) + 4 * random.integers(3, size=(9001, 6)) + 1e4).astype(np.float32)
weights = random.random(len(x)) * (random.random(len(x)) < 0.95)
repeats = np.repeat(x[:40], 25, axis=0)[random.permutation(1000)]
CASES = [
    (x, 9, {"max_iter": 4, "chunk_rows": 500}),
    (x - 1e4, 9, {"max_iter": 3, "weights": weights, "metric": "cosine", "n_init": 2}),
    (x, 9, {"init": "random", "weights": weights, "sample_rows": 1001, "tol": 1e-2}),
    (repeats, 9, {"init": np.repeat(x[:1], 9, axis=0), "max_iter": 2, "chunk_rows": 64}),  # Relocates eight.
    (x[:1], 1, {}),  # Fewer rows than devices.
]


class Watched:
    """Notes which rows are read, and fails if two threads slice it at once."""

    shape, dtype = x.shape, x.dtype

    def __init__(self):
        self.read, self._lock = np.zeros(len(x), bool), threading.Lock()

    def __getitem__(self, rows):
        assert self._lock.acquire(blocking=False)
        self.read[rows] = True
        self._lock.release()
        return x[rows]


def fit(data, k, **options):
    return kmeans.fit(data, k, implementation=implementation, **options)


def assert_same(got, expected):
    assert got.centroids.tobytes() == expected.centroids.tobytes()
    np.testing.assert_array_equal(got.labels, expected.labels[got.rows])
    np.testing.assert_array_equal(got.sizes, expected.sizes)
    assert (got.inertia, got.iterations, got.converged) == (
        expected.inertia,
        expected.iterations,
        expected.converged,
    )


cases = CASES if implementation == "cpu" else CASES[::3]
plain = [fit(data, k, **options) for data, k, options in cases]
for count in counts:
    mesh = Mesh(np.array(jax.devices()[:count]), ("data",))
    for (data, k, options), expected in zip(cases, plain, strict=True):
        assert_same(fit(data, k, mesh=mesh, **options), expected)

# Each device has its share of the chunks, each process reads only its rows, and an iteration reduces once.
watched, options = Watched(), CASES[0][2]
with mock.patch.object(_placement, "all_reduce", wraps=_placement.all_reduce) as all_reduce:
    result = fit(watched, 9, mesh=mesh, **options)
assert result.rows == (range(9001) if alone else [range(4500), range(4500, 9001)][me])
assert np.flatnonzero(watched.read).tolist() == list(result.rows)
assert all_reduce.call_count == result.iterations == 4
local = count // jax.process_count()
assert {bar["pid"] for bar in result.timings.trace()["traceEvents"] if bar["ph"] == "X"} == set(range(local))
labels = kmeans.predict(x, result.centroids, mesh=mesh, chunk_rows=500, implementation=implementation)
np.testing.assert_array_equal(labels, result.labels)
with jax.set_mesh(mesh if alone else None):  # The caller's mesh is not ours unless it is passed.
    assert_same(fit(x, 9, **options), plain[0])
if implementation != "cpu":
    sys.exit()

# Any mesh will do, also one that the caller has set, and so will data that is sharded over it.
grid = jax.make_mesh((2, count // 2), ("outer", "inner"))
expected = fit(x[:9000], 9, max_iter=2)
with jax.set_mesh(grid):
    assert_same(fit(x[:9000], 9, max_iter=2, mesh=grid, axis_name="outer"), expected)
    sharding = NamedSharding(grid, P(("outer", "inner")) if alone else P("outer", "inner"))
    assert_same(fit(jax.device_put(x[:9000], sharding), 9, max_iter=2, mesh=grid), expected)

levels, whole = (kmeans.fit_residual(x, [5, 4], max_iter=2, mesh=given) for given in (mesh, None))
np.testing.assert_array_equal(levels.codes, whole.codes[result.rows])
np.testing.assert_array_equal(kmeans.predict_residual(x, whole.centroids, mesh=mesh), levels.codes)


def stop(step):
    if step.iteration == 2 and me == jax.process_count() - 1:
        raise OSError("stopped")


with pytest.raises(Exception, match="stopped"):
    fit(x, 9, mesh=mesh, checkpoint=folder / "saved", callback=stop, **options)
resumed = fit(x, 9, mesh=grid, axis_name="outer", checkpoint=folder / "saved", **options)
assert resumed.resumed_at == 1
assert_same(resumed, plain[0])

# The first sums of a shape compile their reduction, which the processes reach from different lines.
if me:  # noqa: SIM108
    apart = fit(x, 7, init=x[:7], max_iter=1, mesh=mesh)
else:
    apart = fit(x, 7, init=x[:7], mesh=mesh, max_iter=1)
assert_same(apart, fit(x, 7, init=x[:7], max_iter=1))

bad = x.copy()
bad[[8000, 8500, 8999], 1] = np.nan
with pytest.raises(ValueError, match="row 8000 "):
    fit(bad, 9, mesh=mesh, chunk_rows=100)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    fit(repeats, 50, mesh=mesh)
assert "only 40 distinct points" in str(caught[0].message)
DISAGREEMENTS = {
    "seed is 0 on process 0 and 1 on": lambda: fit(x, 2, mesh=mesh, seed=me),
    "implementation is 'cpu' on": lambda: kmeans.fit(x, 2, mesh=mesh, implementation=["cpu", "xla"][me]),
    r"shape is \[9001, 6\] on": lambda: kmeans.predict(x[me:], x[:2], mesh=mesh),
    "centroids' digest is": lambda: kmeans.predict(x, x[:2] + me, mesh=mesh),
    "chunk_rows is 0": lambda: kmeans.predict(x, x[:2], mesh=mesh, chunk_rows=me),
    r"ks is \[2\] on": lambda: kmeans.fit_residual(x, [2] * (1 + me), mesh=mesh),
    r"ks is \[\]": lambda: kmeans.fit_residual(x, [2] * me, mesh=mesh),
    "init is an array": lambda: kmeans.fit_residual(x, [2], init=x[:2] if me else "random", mesh=mesh),
    "checkpoint is 3": lambda: kmeans.fit_residual(x, [2], checkpoint=3 if me else None, mesh=mesh),
    r"centroids is \[\]": lambda: kmeans.predict_residual(x, [x[:2]] * me, mesh=mesh),
    "metric is 'l1'": lambda: kmeans.predict_residual(x, [x[:2]], metric=["cosine", "l1"][me], mesh=mesh),
    "levels is 1 on": lambda: kmeans.predict_residual(x, [x[:2]] * (1 + me), mesh=mesh),
    # It fits the rows of one process, and not the other's.
    "out has shape": lambda: kmeans.predict_residual(x, [x[:2]], mesh=mesh, out=np.empty((4500, 1), int)),
}
for message, call in () if alone else DISAGREEMENTS.items():
    with pytest.raises(ValueError, match=message):
        call()
assert not [thread for thread in threading.enumerate() if thread.name.startswith("jaxfront")]
