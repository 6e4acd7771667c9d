"""Lower bounds on all distances from a float32 matrix product, and the labels that they prove."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfront.kmeans._engines.xla._chunk import TILE_ROWS, DeviceChunk, by_tile
from jaxfront.kmeans._engines.xla._points import least_normal, points, quick_points

FLOAT64_SLACK = 2.0**-36
"""The share of a squared length within which float64 sums in different orders could disagree."""

LONGEST_ROW = 2.0**60
"""After centring and scaling. The products of a longer one could overflow float32."""

UNDERFLOW_SLACK = 2.0**-50

_LONGEST_CENTROID = 2.0**40  # After centring and scaling.
_CENTROID_MULTIPLE = 32
_PARTS = 16

# The bounds of a tile stay in a CPU's last cache.
_MOST_TILE_BOUNDS = 1 << 21
_MOST_TILE_ROWS = 2048
_TILE_SKEW = 16  # Rows of bounds a power of two apart would share cache sets.


class Screen(NamedTuple):
    """Centroids, with what gives a lower bound on every distance from a float32 matrix product.

    With a common centre taken from both and a common scale, |x - c|^2 - |x|^2 = |c|^2 - 2 x.c. In float32,
    rounding the inputs, d terms of a product and a few more steps lose less than (d + 16) * 2^-24 of
    |c|^2 + 2 |x| |c|, to first order. That is `allowances + |x| * margins`, with room for the higher orders,
    and `UNDERFLOW_SLACK` for what underflows.

    Attributes:
        points: The centroids, float64 [k, d].
        centre: float64 [1, d].
        scale: A float64 scalar.
        factors: -2c, float32 [k, d].
        offsets: |c|^2 less its allowance, float32 [k]. They are infinite for padding.
        allowances: The error that does not depend on the row, float32 [k].
        margins: The error for each unit of the row's length, float32 [k].
    """

    points: jax.Array
    centre: jax.Array
    scale: jax.Array
    factors: jax.Array
    offsets: jax.Array
    allowances: jax.Array
    margins: jax.Array


class Labelling(NamedTuple):
    """Each row's likely centroid, and whether that is in doubt: whether another might be as near."""

    labels: jax.Array
    doubtful: jax.Array


class _TwoLeast(NamedTuple):
    """The least of some bounds, the least of the others, and where the first is."""

    least: jax.Array
    second: jax.Array
    at: jax.Array


def screen_size(k: int) -> int:
    """The number of centroids that `screen_of` takes for k."""
    return k + -k % _CENTROID_MULTIPLE


@functools.partial(jax.jit, static_argnames="cosine")
def screen_of(padded: jax.Array, k: int, cosine: bool) -> Screen:
    """The screen of the first k centroids. The others must repeat the last of those."""
    centroids = points(padded, cosine)
    d = centroids.shape[1]
    slack = 1.25 * (d + 16) * 2.0**-24
    # The median of 15, since an outlier would drag a mean.
    centre = jnp.sort(centroids[jnp.arange(15) * k // 15], axis=0)[7:8]
    scale = _LONGEST_CENTROID / jnp.maximum(jnp.abs(centroids - centre).max() * d**0.5, 1e-130)
    c = (centroids - centre) * scale
    squares = (c * c).sum(1)
    offsets = jnp.where(jnp.arange(len(c)) < k, (1 - slack) * squares, jnp.inf)
    factors = -2 * c
    allowances = slack * squares
    margins = 2 * slack * jnp.sqrt(squares) + UNDERFLOW_SLACK
    terms = (term.astype(jnp.float32) for term in (factors, offsets, allowances, margins))
    return Screen(centroids, centre, scale, *terms)


def lower_bounds(screen: Screen, x: jax.Array, norms: jax.Array, parts: int = 1) -> list[jax.Array]:
    """Lower bounds [k / parts, rows] on |x - c|^2 - |x|^2, for centred and scaled float32 rows.

    The centroids are dealt out to the parts in turn.
    """
    products = jnp.dot(screen.factors, x.T, precision=lax.Precision.HIGHEST)
    terms = (products, screen.offsets[:, None], screen.margins[:, None])
    dealt = (jnp.unstack(term.reshape(-1, parts, term.shape[1]), axis=1) for term in terms)
    return [product + offset - margin * norms[None] for product, offset, margin in zip(*dealt, strict=True)]


@functools.partial(jax.jit, static_argnames="cosine")
def likely_labels(chunk: DeviceChunk, screen: Screen, cosine: bool) -> Labelling:
    """Each row's centroid of least bound, which is in doubt unless the next bound is clearly higher."""
    # How far reading subnormals as zero can move a row, and so the gap between two of its distances.
    flushed = screen.scale * chunk.array.shape[1] ** 0.5 * least_normal(chunk.array)
    flush_error = (5 * _LONGEST_CENTROID * flushed).astype(jnp.float32)

    def label(entries: jax.Array) -> Labelling:
        rows = quick_points(chunk.rows(entries), cosine)
        x = ((rows - screen.centre) * screen.scale).astype(jnp.float32)
        squares = (x * x).sum(1)
        norms = jnp.sqrt(squares) + UNDERFLOW_SLACK
        bounds = [part + squares[None] for part in lower_bounds(screen, x, norms, _PARTS)]
        least, second, labels = _two_least(bounds)
        error = screen.allowances[labels] + screen.margins[labels] * norms
        # The second term is for the bits that carry a part's number. The last leaves in doubt what float64
        # distances could not tell apart.
        needed = 2.5 * error + _PARTS * 2.0**-22 * jnp.abs(least) + FLOAT64_SLACK * norms * norms
        sure = (second - least > needed + flush_error) & (norms < LONGEST_ROW)
        return Labelling(labels, ~sure & (entries < chunk.count))

    return by_tile(chunk, _tile_rows(chunk.capacity, len(screen.points)), label)


def _tile_rows(capacity: int, k: int) -> int:
    """The rows of each of the fewest equal tiles whose bounds fit in cache."""
    most_rows = max(TILE_ROWS, min(_MOST_TILE_BOUNDS // k, _MOST_TILE_ROWS))
    tiles = -(-capacity // most_rows)
    return -(-capacity // (32 * tiles)) * 32 + _TILE_SKEW


def _two_least(parts: list[jax.Array]) -> _TwoLeast:
    """Each row's two least bounds, and the centroid of the first.

    An argmin is not vectorised on a CPU. But positive floats are ordered as their bits are, so the last bits
    give way to the part's number, and integer minima of whole parts find value and place at once. If two
    bounds are negative, the second comes out no larger than the first.
    """
    count = len(parts)
    none = np.int32(np.iinfo(np.int32).max)
    keys = (lax.bitcast_convert_type(part, jnp.int32) & -count | at for at, part in enumerate(parts))
    least = next(keys)
    second = lax.full_like(least, none)
    for key in keys:
        least, second = lax.min(least, key), lax.min(second, lax.max(least, key))
    # As one array, since XLA would read the bounds again for each.
    both = lax.optimization_barrier(
        least.astype(jnp.int64) << 32 | second.astype(jnp.uint32).astype(jnp.int64)
    )

    def merge(a: _TwoLeast, b: _TwoLeast) -> _TwoLeast:
        second = lax.min(lax.max(a.least, b.least), lax.min(a.second, b.second))
        return _TwoLeast(lax.min(a.least, b.least), second, lax.select(a.least < b.least, a.at, b.at))

    # A group is one centroid of each part.
    groups = _TwoLeast(
        least=(both >> 32).astype(jnp.int32),
        second=both.astype(jnp.int32),
        at=lax.broadcasted_iota(jnp.int32, both.shape, 0),
    )
    least, second, group = lax.reduce(groups, _TwoLeast._make((none, none, np.int32(0))), merge, (0,))
    labels = group * count + (least & count - 1)
    least, second = (lax.bitcast_convert_type(key & -count, jnp.float32) for key in (least, second))
    return _TwoLeast(least, second, labels)
