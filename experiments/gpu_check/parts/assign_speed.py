"""Times `kmeans.assign` and its kernel, beside the exact XLA reference and an inexact product and argmin."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from experiments.gpu_check import workloads
from experiments.gpu_check.benchmarks import OURS
from experiments.gpu_check.jax_timing import time_call
from experiments.gpu_check.report import Report, require_same_bits
from jaxfront import kmeans
from jaxfront.kmeans._engines.pallas._search import target_of
from jaxfront.pallas.assign._kernel import Operands, shortlist


@jax.jit
def _plain(x: jax.Array, centroids: jax.Array) -> tuple[jax.Array, jax.Array]:
    products = jnp.dot(x, centroids.T, preferred_element_type=jnp.float32)
    distances = jnp.square(centroids.astype(jnp.float32)).sum(1)[None] - 2 * products
    return distances.argmin(1), distances.min(1)


def _time(report: Report, sizes: workloads.Assignment) -> None:
    on_host = sizes.data()
    x, centroids = (jnp.asarray(array, sizes.dtype) for array in on_host)
    with report.check(f"the kernel alone on {sizes.columns} columns"):
        kernel = functools.partial(shortlist, target=target_of(report.kernels))
        left, right = (array.astype(jnp.float16) for array in (x, centroids))
        per_row, per_centroid = (np.ones(count, np.float32) for count in (sizes.rows, sizes.k))
        operands = Operands(left, per_row, right, per_centroid, per_centroid)
        time_call(report, sizes.kernel, OURS, kernel, operands)

    with report.check(f"assign gives XLA's labels for {sizes.columns} columns of {sizes.dtype}"):
        labels = []
        for contender, implementation in {OURS: report.implementation, "XLA": "xla"}.items():
            assign = jax.jit(functools.partial(kmeans.assign, implementation=implementation))
            time_call(report, sizes.whole, contender, assign, x, centroids)
            labels.append(assign(x, centroids)[0])
        time_call(report, sizes.whole, "plain XLA", _plain, x, centroids)
        require_same_bits("the labels", *labels)


def main(report: Report) -> None:
    for sizes in report.size(workloads.FULL, toy=workloads.TOY).assignments:
        _time(report, sizes)
