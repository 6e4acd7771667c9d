"""Nearest centroids as a pure JAX function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxfront._core._dispatch import choose
from jaxfront._core._errors import InputError
from jaxfront._io.matrix._rows import real_dtype
from jaxfront.kmeans._engines._choice import ASSIGNMENT
from jaxfront.kmeans._engines.xla import _exact
from jaxfront.kmeans._engines.xla._chunk import TILE_ROWS, DeviceChunk, capacity_for
from jaxfront.kmeans._engines.xla._gather import centroid_of_each_row
from jaxfront.kmeans._engines.xla._screen import likely_labels, screen_of, screen_size
from jaxfront.kmeans._points._metric import Metric, metric_of
from jaxfront.kmeans._points._rows import as_array, check_centroid_shape, working_dtype
from jaxfront.pallas.assign._plan import Target

_MOST_ROWS = 2**31 - TILE_ROWS  # Rows in doubt are listed in int32.


def assign(
    x: ArrayLike, centroids: ArrayLike, *, metric: Metric | None = None, implementation: str | None = None
) -> tuple[jax.Array, jax.Array]:
    """Finds each row's nearest centroid, under `jit`, `vmap`, `grad` and `shard_map` too.

    It never holds an n x k matrix. Arrays that are sharded over explicit mesh axes must go through
    `shard_map`.

    Args:
        x: Rows, [n, d]. NumPy's float64 keeps its precision here even without `jax_enable_x64`, but an
            enclosing `jax.jit` rounds its own arguments to float32 first.
        centroids: [k, d].
        metric: Under "cosine", rows and centroids count at length one, so a distance is 2 - 2 cos. By default
            it is that of the fit that returned `centroids`. For any other array it is "euclidean", with no
            check of the lengths. So name it for cosine centroids from a file, or in an argument of `jit`.
        implementation: "pallas", "xla", "pallas_interpreter", or None for the faster of the first two on
            JAX's default device.

    Returns:
        int32 labels [n], with ties to the lowest index, and squared distances [n]. Those are float32, and so
        can overflow or underflow, unless an input is 64-bit and `jax_enable_x64` is on. The labels are exact
        either way. Traced code cannot raise, so a distance of NaN marks a row that is not finite, or zero
        under cosine. One such centroid makes every distance NaN.

    Raises:
        InputError: If the shapes do not match, or the implementation cannot run.

    Example:
        >>> import numpy as np
        >>> from jaxfront import kmeans
        >>> labels, distances = kmeans.assign(np.float32([[1, 1], [7, 1]]), np.float32([[0, 1], [9, 1]]))
        >>> labels.tolist(), distances.tolist()
        ([0, 1], [1.0, 4.0])
    """
    cosine = metric_of(centroids, metric) == "cosine"
    x = _operand("x", x)
    centroids = _operand("centroids", centroids)
    if x.ndim != 2 or x.shape[1] < 1:
        raise InputError(f"x has shape {x.shape}; give [rows, columns], with a column or more.")
    if len(x) > _MOST_ROWS:
        raise InputError(f"x has {len(x):,} rows, and assign takes {_MOST_ROWS:,}; call predict.")
    check_centroid_shape("centroids", centroids.shape, x.shape[1])
    dtype = jax.dtypes.canonicalize_dtype(max(working_dtype(x.dtype), working_dtype(centroids.dtype)))
    target = _kernel_target(implementation, x)
    if not len(x):
        return jnp.zeros(0, jnp.int32), jnp.zeros(0, dtype)
    with jax.enable_x64(True):
        labels, distances = _search(x, centroids, cosine, dtype, target)
    return labels, _differentiable(cosine, distances, labels, x.astype(dtype), centroids.astype(dtype))


def _operand(name: str, values: ArrayLike) -> jax.Array | np.ndarray:
    """An array of real numbers. NumPy's stays on the host, where float64 keeps its precision."""
    if not isinstance(values, jax.Array):
        return as_array(name, values)
    real_dtype(name, values.dtype)
    return values


def _kernel_target(implementation: str | None, x: jax.Array | np.ndarray) -> Target | None:
    """What to write the Pallas kernel for, or None to use XLA."""
    if implementation == "cpu":
        raise InputError(
            "assign cannot use implementation='cpu', whose kernels JAX cannot trace. Use 'xla' or None, or "
            "call predict."
        )
    if implementation is None and _is_on_cpu(x):
        return None
    chosen = choose(ASSIGNMENT, implementation)
    if chosen in ("cpu", "xla"):
        return None
    from jaxfront.kmeans._engines.pallas._search import target_of

    return target_of(chosen)


def _is_on_cpu(x: jax.Array | np.ndarray) -> bool:
    """Whether it is a JAX array that is known to be on CPUs, whatever the default device."""
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
        return False
    return all(device.platform == "cpu" for device in x.devices())


@functools.partial(jax.jit, static_argnames=("cosine", "dtype", "target"))
def _search(
    x: jax.Array, centroids: jax.Array, cosine: bool, dtype: DTypeLike, target: Target | None
) -> tuple[jax.Array, jax.Array]:
    n, k = len(x), len(centroids)
    x, centroids = jax.lax.stop_gradient((x, centroids))
    # Under `shard_map` this makes the rows vary over every mesh axis that the centroids do. XLA drops it.
    x = jnp.where(jax.lax.full_like(centroids, True, bool, ()), x, x)
    padded = jnp.pad(centroids, [(0, screen_size(k) - k), (0, 0)], mode="edge")
    screen = screen_of(padded, k, cosine)
    chunk = DeviceChunk(x, 0, n, capacity_for(n))
    if target is None:
        labels = _exact.settle(chunk, screen, likely_labels(chunk, screen, cosine), cosine)
        distances = _exact.distances(chunk, screen, labels, cosine, dtype)
    else:
        from jaxfront.kmeans._engines.pallas._search import search

        labels, distances = search(chunk, screen, cosine, target)
    return labels[:n], jnp.where(jnp.isfinite(screen.points).all(), distances[:n], jnp.nan).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(
    cosine: bool, distances: jax.Array, labels: jax.Array, x: jax.Array, centroids: jax.Array
) -> jax.Array:
    """`distances`, with the derivative of the plain formula, since the search has none."""
    return distances


@_differentiable.defjvp
def _derivative(
    cosine: bool, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    _, labels, *operands = primals
    _, _, *operand_tangents = tangents

    def plain(x: jax.Array, centroids: jax.Array) -> jax.Array:
        if cosine:
            x, centroids = (a / jnp.linalg.norm(a, axis=1, keepdims=True) for a in (x, centroids))
        return jnp.square(x - centroid_of_each_row(centroids, labels)).sum(1)

    return _differentiable(cosine, *primals), jax.jvp(plain, operands, operand_tangents)[1]
