"""Each row's centroid, with a gradient that repeats on a GPU.

XLA's own transpose of a gather is a floating-point scatter-add. A CPU adds in order. A GPU uses atomics,
whose order changes from run to run, or under the commands' flags a sort with 32-bit positions.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront._core._scatter import set_distinct

_Pair = tuple[jax.Array, jax.Array]


@jax.custom_jvp
def centroid_of_each_row(centroids: jax.Array, labels: jax.Array) -> jax.Array:
    """`centroids[labels]`."""
    return centroids[labels]


@centroid_of_each_row.defjvp
def _derivative(primals: _Pair, tangents: _Pair) -> _Pair:
    centroids, labels = primals
    return centroid_of_each_row(centroids, labels), _spread(tangents[0], labels)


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

    def copy_onwards(left: _Pair, right: _Pair) -> _Pair:
        left_has_first, left_rows = left
        right_has_first, right_rows = right
        return left_has_first | right_has_first, jnp.where(right_has_first, right_rows, left_rows)

    zeros = jnp.zeros((len(labels), centroids.shape[1]), centroids.dtype)
    _, rows = lax.associative_scan(
        copy_onwards, (is_first[:, None], set_distinct(zeros, (firsts,), centroids))
    )
    return set_distinct(zeros, (order,), rows)
