"""Each row's centroid, with a gradient that repeats on a GPU.

XLA's own transpose of a gather is a floating-point scatter-add. A CPU adds in order. A GPU uses atomics,
whose order changes from run to run, or under the commands' flags a sort with 32-bit positions.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront._core._scatter import set_distinct


@jax.custom_jvp
def nearest_rows(centroids: jax.Array, labels: jax.Array) -> jax.Array:
    """`centroids[labels]`."""
    return centroids[labels]


@nearest_rows.defjvp
def _derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    centroids, labels = primals
    return nearest_rows(centroids, labels), _spread(tangents[0], labels)


@jax.jit
def _spread(centroids: jax.Array, labels: jax.Array) -> jax.Array:
    return lax.platform_dependent(centroids, labels, cpu=lambda c, at: c[at], default=spread_by_scan)


def spread_by_scan(centroids: jax.Array, labels: jax.Array) -> jax.Array:
    """`centroids[labels]`, written so that its transpose adds up each cluster's rows in a fixed tree.

    With the rows sorted by label, a centroid goes to the first of its cluster, and a scan copies it onwards.
    """
    positions = jnp.arange(len(labels), dtype=jnp.int32)
    ordered, order = lax.sort_key_val(labels, positions, is_stable=True)
    is_first = (positions == 0) | (ordered != jnp.roll(ordered, 1))
    no_rows = jnp.full(len(centroids), -1, jnp.int32)
    firsts = set_distinct(no_rows, (jnp.where(is_first, ordered, -1),), positions)

    def copy_onwards(left: Any, right: Any) -> Any:
        return left[0] | right[0], jnp.where(right[0], right[1], left[1])

    zeros = jnp.zeros((len(labels), centroids.shape[1]), centroids.dtype)
    _, rows = lax.associative_scan(
        copy_onwards, (is_first[:, None], set_distinct(zeros, (firsts,), centroids))
    )
    return set_distinct(zeros, (order,), rows)
