"""Nearest centroids as a pure JAX function."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfront._core._dispatch import choose
from jaxfront._core._errors import InputError
from jaxfront._io.matrix._rows import real_dtype
from jaxfront.kmeans._engines._op import ASSIGNMENT
from jaxfront.kmeans._engines.xla import _ops as _xla
from jaxfront.kmeans._nearest_rows import nearest_rows
from jaxfront.kmeans._points._metric import metric_of
from jaxfront.kmeans._points._rows import Metric, as_array, check_centroid_shape, is_cosine, working_dtype

_MOST_ROWS = 2**31 - _xla.TILE  # Rows in doubt are listed in int32.


def assign(
    x: ArrayLike, centroids: ArrayLike, *, metric: Metric | None = None, implementation: str | None = None
) -> tuple[jax.Array, jax.Array]:
    """Finds each row's nearest centroid, under `jit`, `vmap` and `grad` too, with no n x k matrix.

    Args:
      x: Rows, [n, d]. NumPy's float64 keeps its precision here even without `jax_enable_x64`, but an
        enclosing `jax.jit` rounds its own arguments to float32 first.
      centroids: [k, d].
      metric: Under "cosine", rows and centroids count at length one, so a distance is 2 - 2 cos. By default
        it is that of the fit that returned `centroids`, and "euclidean" for any other array, such as the
        tracer that `jit` makes of an argument.
      implementation: "pallas", "xla", "pallas_interpreter", or None for the faster of the first two on JAX's
        default device.

    Returns:
      int32 labels [n], with ties to the lowest index, and squared distances [n], in float32 unless an input
      is 64-bit and `jax_enable_x64` is on. Traced code cannot raise, so a distance of NaN marks a row that
      is not finite, or zero under cosine. One such centroid makes every distance NaN.
    """
    cosine = is_cosine(metric_of(centroids, metric))
    rows, centres = _operand("x", x), _operand("centroids", centroids)
    if rows.ndim != 2 or rows.shape[1] < 1:
        raise InputError(f"x has shape {rows.shape}; give [rows, columns], with a column or more.")
    if len(rows) > _MOST_ROWS:
        raise InputError(f"x has {len(rows):,} rows, and assign takes {_MOST_ROWS:,}; call predict.")
    check_centroid_shape("centroids", centres.shape, rows.shape[1])
    widest = max(working_dtype(rows.dtype), working_dtype(centres.dtype))
    dtype = jax.dtypes.canonicalize_dtype(widest)
    target = _kernel_target(implementation, rows)
    if not len(rows):
        return jnp.zeros(0, jnp.int32), jnp.zeros(0, dtype)
    with jax.enable_x64(True):
        labels, distances = _search(rows, centres, cosine, dtype, target)
    return labels, _differentiable(cosine, distances, labels, rows.astype(dtype), centres.astype(dtype))


def _operand(name: str, values: Any) -> Any:
    if not isinstance(values, jax.Array):
        return as_array(name, values)
    real_dtype(name, values.dtype)
    return values


def _kernel_target(implementation: str | None, rows: Any) -> Any:
    """What to write the Pallas kernel for, or None to use XLA."""
    if implementation == "cpu":
        raise InputError(
            "assign cannot use implementation='cpu', whose kernels JAX cannot trace. Use 'xla' or None, or "
            "call predict."
        )
    placed = isinstance(rows, jax.Array) and not isinstance(rows, jax.core.Tracer)
    if implementation is None and placed and all(device.platform == "cpu" for device in rows.devices()):
        return None
    chosen = choose(ASSIGNMENT, implementation)
    if chosen in ("cpu", "xla"):
        return None
    from jaxfront.kmeans._engines.pallas import _ops as _pallas

    return _pallas.target_of(chosen)


@functools.partial(jax.jit, static_argnames=("cosine", "dtype", "target"))
def _search(
    rows: jax.Array, centroids: jax.Array, cosine: bool, dtype: Any, target: Any
) -> tuple[jax.Array, jax.Array]:
    n, k = len(rows), len(centroids)
    rows, centroids = jax.lax.stop_gradient((rows, centroids))
    # Under `shard_map` this makes the rows vary over every mesh axis that the centroids do. XLA drops it.
    rows = jnp.where(jax.lax.full_like(centroids, True, bool, ()), rows, rows)
    padded = jnp.pad(centroids, [(0, _xla.screen_size(k) - k), (0, 0)], mode="edge")
    screen = _xla.screen_of(padded, k, cosine)
    chunk = _xla.Chunk(rows, 0, n, _xla.room_for(n))
    if target is None:
        labels = _xla.settle(chunk, screen, *_xla.likely_labels(chunk, screen, cosine), cosine)
        distances = _xla.distances(chunk, screen, labels, cosine, dtype)
    else:
        from jaxfront.kmeans._engines.pallas import _ops as _pallas

        labels, distances = _pallas.search(chunk, screen, cosine, target)
    return labels[:n], jnp.where(jnp.isfinite(screen.points).all(), distances[:n], jnp.nan).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(
    cosine: bool, distances: jax.Array, labels: jax.Array, rows: jax.Array, centroids: jax.Array
) -> jax.Array:
    """`distances`, with the derivative of the plain formula, since the search has none."""
    return distances


@_differentiable.defjvp
def _derivative(cosine: bool, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    def plain(rows: jax.Array, centroids: jax.Array) -> jax.Array:
        if cosine:
            rows, centroids = (a / jnp.linalg.norm(a, axis=1, keepdims=True) for a in (rows, centroids))
        return jnp.square(rows - nearest_rows(centroids, primals[1])).sum(1)

    return _differentiable(cosine, *primals), jax.jvp(plain, primals[2:], tangents[2:])[1]
