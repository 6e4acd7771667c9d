"""Nearest centroids as a pure JAX function."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfront._errors import InputError
from jaxfront.io._matrix import real_dtype
from jaxfront.kmeans import _xla
from jaxfront.kmeans._space import Metric, as_array, check_centroid_shape, is_cosine, working_dtype


def assign(
    x: ArrayLike, centroids: ArrayLike, *, metric: Metric = "euclidean"
) -> tuple[jax.Array, jax.Array]:
    """Finds each row's nearest centroid, under `jit`, `vmap` and `grad` too, with no n x k matrix.

    Args:
      x: Rows, [n, d]. NumPy's float64 keeps its precision here even without `jax_enable_x64`, but an
        enclosing `jax.jit` rounds its own arguments to float32 first.
      centroids: [k, d].
      metric: Under "cosine", rows and centroids count at length one, so a distance is 2 - 2 cos.

    Returns:
      int32 labels [n], with ties to the lowest index, and squared distances [n], in float32 unless an input
      is 64-bit and `jax_enable_x64` is on. Traced code cannot raise, so a distance of NaN marks a row that
      is not finite, or zero under cosine. One such centroid makes every distance NaN.
    """
    cosine = is_cosine(metric)
    rows, centres = _operand("x", x), _operand("centroids", centroids)
    if rows.ndim != 2 or rows.shape[1] < 1:
        raise InputError(f"x has shape {rows.shape}; give [rows, columns], with a column or more.")
    check_centroid_shape("centroids", centres.shape, rows.shape[1])
    widest = max(working_dtype(rows.dtype), working_dtype(centres.dtype))
    dtype = jax.dtypes.canonicalize_dtype(widest)
    if not len(rows):
        return jnp.zeros(0, jnp.int32), jnp.zeros(0, dtype)
    with jax.enable_x64(True):
        return _assign(rows, centres, cosine, dtype)


def _operand(name: str, values: Any) -> Any:
    if not isinstance(values, jax.Array):
        return as_array(name, values)
    real_dtype(name, values.dtype)
    return values


@functools.partial(jax.jit, static_argnames=("cosine", "dtype"))
def _assign(rows: jax.Array, centroids: jax.Array, cosine: bool, dtype: Any) -> tuple[jax.Array, jax.Array]:
    points = _xla.points(centroids, cosine)
    labels, found = _xla.nearest(jax.lax.stop_gradient(rows), jax.lax.stop_gradient(points), cosine)
    # The search has no derivative, so the distances are measured again where they have one.
    distances = jnp.square(_xla.points(rows, cosine) - points[labels]).sum(1)
    usable = ~jnp.isnan(found) & jnp.isfinite(points).all()
    return labels, jnp.where(usable, distances, jnp.nan).astype(dtype)
