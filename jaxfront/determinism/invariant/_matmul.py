"""The invariant matrix product."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxfront._core._errors import InputError, whole_number
from jaxfront.determinism.invariant._dtypes import accumulator, float_type, floats
from jaxfront.determinism.invariant._sharding import on_each_device, varying_like
from jaxfront.determinism.invariant._tiles import Arrays, map_tiles, vmap_as_rows


def matmul(
    x: ArrayLike,
    w: ArrayLike,
    *,
    transpose_w: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    tile: int | None = None,
) -> jax.Array:
    """`jnp.matmul`, in which a row of the result depends only on that row of `x` and on `w`.

    Args:
        x: `(..., k)`.
        w: `(k, n)`, a vector, or a stack of matrices that broadcasts with `x` as in `jnp.matmul`.
        transpose_w: `w` is `(n, k)`, as tied embeddings and PyTorch's weights are. On CPUs this is faster.
        precision: as in `jnp.matmul`. On a GPU, give "highest" for float32 without TF32.
        preferred_element_type: the type of the result; by default that of the operands.
        tile: as for `rowwise`. By default 16, and 8 for float64.

    Raises:
        InputError: if an operand is not of a floating-point type, or the shapes do not fit.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxfront.determinism import invariant
        >>> invariant.matmul(jnp.ones((2, 5, 3)), jnp.ones((3, 4))).shape
        (2, 5, 4)
    """
    x, w = floats("x", x), floats("w", w)
    dtype = jnp.result_type(x, w)
    x, w = x.astype(dtype), w.astype(dtype)
    transpose_w = bool(transpose_w) or w.ndim == 1
    _check_shapes(x, w, transpose_w)
    if preferred_element_type is not None:
        dtype = float_type("preferred_element_type", jnp.dtype(preferred_element_type))
    if tile is None:
        # Two AVX2 vectors. Eigen, which multiplies float64, would split four of them into three and one.
        tile = 8 if x.dtype == jnp.float64 else 16
    product = _Product(transpose_w, precision, dtype, whole_number("tile", tile, minimum=1))
    return on_each_device(functools.partial(_matmul, product), [x], [w], split=x.ndim > 1 and w.ndim <= 2)


def _check_shapes(x: jax.Array, w: jax.Array, transpose_w: bool) -> None:
    shapes = f"x has shape {x.shape} and w has shape {w.shape}"
    if min(x.ndim, w.ndim) == 0 or x.shape[-1] != w.shape[-1 if transpose_w else -2]:
        raise InputError(f"{shapes}; give (..., k) and {'(n, k)' if transpose_w else '(k, n)'}.")
    if any(a != b and 1 not in (a, b) for a, b in zip(x.shape[-3::-1], w.shape[-3::-1], strict=False)):
        raise InputError(f"{shapes}; give leading axes that broadcast.")


@dataclasses.dataclass(frozen=True)
class _Product:
    """The product of one tile and `w`, as a tile function. `dtype` is the result's."""

    transpose_w: bool
    precision: lax.PrecisionLike
    dtype: jnp.dtype
    tile: int

    def dot(self, a: jax.Array, b: jax.Array, axis_a: int, axis_b: int) -> jax.Array:
        return lax.dot_general(a, b, (((axis_a,), (axis_b,)), ((), ())), self.precision, accumulator(a.dtype))

    def __call__(self, tiles: Arrays, w: jax.Array) -> Arrays:
        if self.transpose_w:
            # The CPU's kernels repack their right operand at every call, so that should be the small one.
            # The barrier stops XLA from swapping the operands back.
            y = lax.optimization_barrier(self.dot(w, tiles[0], 1, 1)).T
        else:
            y = self.dot(tiles[0], w, 1, 0)
        return [y.astype(self.dtype)]


@functools.partial(jax.jit, static_argnums=0)
def _matmul(product: _Product, x: jax.Array, w: jax.Array) -> jax.Array:
    if w.ndim == 1:
        return _matmul(product, x, w[None])[..., 0]
    if w.ndim > 2:
        if x.ndim == 1:
            return _matmul(product, x[None], w)[..., 0, :]
        with jax.numpy_rank_promotion("allow"):
            return jnp.vectorize(functools.partial(_matmul, product), signature="(m,k),(a,b)->(m,n)")(x, w)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = _multiply(product, varying_like(rows, w), varying_like(w, rows))
    return y.reshape(*x.shape[:-1], y.shape[1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(product: _Product, x: jax.Array, w: jax.Array) -> jax.Array:
    return vmap_as_rows(functools.partial(map_tiles, product, product.tile))([x], w)[0]


def _forward(product: _Product, x: jax.Array, w: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _multiply(product, x, w), (x, w)


def _backward(
    product: _Product, saved: tuple[jax.Array, jax.Array], g: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The gradient of `x` is an invariant product too. That of `w` is an ordinary sum over the batch."""
    x, w = saved
    common = x.dtype if g.dtype == x.dtype else accumulator(max(g.dtype, x.dtype, key=lambda t: t.itemsize))
    g = g.astype(common)
    reverse = dataclasses.replace(product, transpose_w=not product.transpose_w, dtype=x.dtype)
    left, right = (g, x.astype(common)) if product.transpose_w else (x.astype(common), g)
    return _multiply(reverse, g, w.astype(common)), product.dot(left, right, 0, 0).astype(w.dtype)


_multiply.defvjp(_forward, _backward)
