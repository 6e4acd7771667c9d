"""The XLA reference: pure functions, to be called under `jax.enable_x64(True)`.

Work on rows runs on tiles of one fixed shape, and sums over columns are written out pairwise, because
XLA's own reductions change their order with the number of rows and of cores.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfront._core._scatter import set_distinct
from jaxfront.kmeans._points._rows import working_dtype

TILE = 256
_GROUP, _PARTS = 32, 16
_SKEW = 16  # Rows of bounds a power of two apart would share cache sets.
_MOST_BOUNDS, _MOST_SCREEN_ROWS = 1 << 21, 2048  # A screen's bounds stay in a CPU's last cache.
_FARTHEST_CENTROID, _HUGE, _TINY = 2.0**40, 2.0**60, 2.0**-50


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chunk:
    """The rows `array[start : start + count]`, of any real type. Results have `room` rows, whole tiles."""

    array: jax.Array
    start: Any
    count: Any
    room: int = dataclasses.field(metadata={"static": True})

    def rows(self, entries: jax.Array) -> jax.Array:
        """The chunk's rows `entries`. Those beyond it repeat its last."""
        return _take(self.array, self.start + jnp.minimum(entries.astype(jnp.int64), self.count - 1))


def _take(table: jax.Array, rows: jax.Array) -> jax.Array:
    """`table[rows]`. Without the barrier, a CPU works each row's number out again for every column."""
    return table[lax.optimization_barrier(rows)]


def room_for(rows: int) -> int:
    """XLA would inline a loop over one tile, and might then round differently. So there are at least two."""
    return max(2, -(-rows // TILE)) * TILE


def by_tile(chunk: Chunk, tile: int, work: Any) -> Any:
    """Joins the arrays `work(entries)` of the tiles that hold rows, leaving zeros for the other tiles."""
    tiles, entries = -(-chunk.room // tile), jnp.arange(tile)
    shapes = jax.eval_shape(work, entries)
    # Like the rows, since under `shard_map` a loop's state must vary between devices from the start.
    blanks = jax.tree.map(lambda a: lax.full_like(chunk.array, 0, a.dtype, (tiles, *a.shape)), shapes)

    def step(t: jax.Array, results: Any) -> Any:
        return jax.tree.map(lambda whole, part: whole.at[t].set(part), results, work(t * tile + entries))

    results = lax.fori_loop(0, (chunk.count + tile - 1) // tile, step, blanks)
    return jax.tree.map(lambda a: a.reshape(-1)[: chunk.room], results)


def _square_norms(x: jax.Array) -> jax.Array:
    """`sum(x**2)` over the last axis, by halving, as if zeros filled it up to a power of two.

    Padding keeps a CPU from using vectors, so the first halvings add whole blocks, and leave out empty ones.
    """
    d = x.shape[-1]
    whole = 1 << (d - 1).bit_length()
    width = min(whole, max(d & -d, whole // 8, 32))
    blocks = [x[..., at : at + width] for at in range(0, d, width)]
    blocks[-1] = jnp.pad(blocks[-1], [(0, 0)] * (x.ndim - 1) + [(0, -d % width)])
    blocks = [block * block for block in blocks]
    while half := (1 << (len(blocks) - 1).bit_length()) // 2:
        blocks = [functools.reduce(jnp.add, blocks[at::half]) for at in range(half)]
    (x,) = blocks
    while half := x.shape[-1] // 2:
        x = x[..., :half] + x[..., half:]
    return x[..., 0]


def inverse_lengths(squares: jax.Array) -> jax.Array:
    """What brings rows of these squared lengths to length one, or NaN if nothing does."""
    return jnp.where((squares > 1e-290) & (squares < jnp.inf), 1 / jnp.sqrt(squares), jnp.nan)


def _widened(rows: jax.Array) -> jax.Array:
    """`rows` in float64. XLA's CPU code reads a subnormal float32 as zero, so those go by their bits."""
    if rows.dtype not in (jnp.float32, jnp.bfloat16):
        return rows.astype(jnp.float64)
    bits = lax.bitcast_convert_type(rows.astype(jnp.float32), jnp.int32)
    magnitude = bits & (2**31 - 1)
    subnormal = jnp.where(bits < 0, -magnitude, magnitude).astype(jnp.float64) * 2.0**-149
    return jnp.where(magnitude < 2**23, subnormal, rows.astype(jnp.float64))


@functools.partial(jax.jit, static_argnames="cosine")
def points(rows: jax.Array, cosine: bool) -> jax.Array:
    """`rows` in float64, and at length one under cosine, where a row with no direction becomes NaN."""
    x = _widened(rows)
    if not cosine:
        return x
    return x * inverse_lengths(_square_norms(x)[:, None])


def _least_normal(rows: jax.Array) -> float:
    return float(np.finfo(working_dtype(rows.dtype)).tiny)


def _quick_points(rows: jax.Array, cosine: bool) -> jax.Array:
    """`points`, but subnormals may count as zero. Under cosine, a row so short that this shows is NaN."""
    x = rows.astype(jnp.float64)
    if not cosine:
        return x
    squares = _square_norms(x)[:, None]
    return x * inverse_lengths(jnp.where(squares > (2.0**66 * _least_normal(rows)) ** 2, squares, 0))


class Screen(NamedTuple):
    """Centroids, with what gives a lower bound on every distance from a float32 matrix product.

    With a common centre taken from both and a common scale, |x - c|^2 - |x|^2 = |c|^2 - 2 x.c. In float32,
    rounding the inputs, d terms of a product and a few more steps lose less than (d + 16) * 2^-24 of
    |c|^2 + 2 |x| |c|, to first order. That is `allowances + |x| * margins`, with room for the higher orders,
    and `_TINY` for what underflows. Padding has infinite bounds.
    """

    points: jax.Array
    centre: jax.Array
    scale: jax.Array
    factors: jax.Array
    offsets: jax.Array
    allowances: jax.Array
    margins: jax.Array


def screen_size(k: int) -> int:
    """The number of centroids that `screen_of` takes for k."""
    return k + -k % _GROUP


@functools.partial(jax.jit, static_argnames="cosine")
def screen_of(padded: jax.Array, k: Any, cosine: bool) -> Screen:
    """The screen of the first k centroids. The others must repeat the last of those."""
    centroids = points(padded, cosine)
    d = centroids.shape[1]
    slack = 1.25 * (d + 16) * 2.0**-24
    centre = jnp.sort(centroids[jnp.arange(15) * k // 15], axis=0)[7:8]  # An outlier would drag a mean.
    scale = _FARTHEST_CENTROID / jnp.maximum(jnp.abs(centroids - centre).max() * d**0.5, 1e-130)
    c = (centroids - centre) * scale
    squares = (c * c).sum(1)
    offsets = jnp.where(jnp.arange(len(c)) < k, (1 - slack) * squares, jnp.inf)
    terms = (-2 * c, offsets, slack * squares, 2 * slack * jnp.sqrt(squares) + _TINY)
    return Screen(centroids, centre, scale, *(term.astype(jnp.float32) for term in terms))


def _bounds(screen: Screen, x: jax.Array, norms: jax.Array, parts: int = 1) -> list[jax.Array]:
    """Lower bounds [k / parts, t] on |x - c|^2 - |x|^2, for centred and scaled float32 rows.

    The centroids are dealt out to the parts in turn.
    """
    products = jnp.dot(screen.factors, x.T, precision=lax.Precision.HIGHEST)
    terms = (products, screen.offsets[:, None], screen.margins[:, None])
    dealt = (jnp.unstack(term.reshape(-1, parts, term.shape[1]), axis=1) for term in terms)
    return [product + offset - margin * norms[None] for product, offset, margin in zip(*dealt, strict=True)]


def _two_least(parts: list[jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The centroid of each row's least bound, that bound, and the least of the others.

    An argmin is not vectorised on a CPU. But positive floats are ordered as their bits are, so the last bits
    give way to the part's number, and integer minima of whole parts find value and place at once. If two
    bounds are negative, the second comes out no larger than the first.
    """
    members, none = len(parts), np.int32(np.iinfo(np.int32).max)
    keys = (lax.bitcast_convert_type(part, jnp.int32) & -members | at for at, part in enumerate(parts))
    least = next(keys)
    second = lax.full_like(least, none)
    for key in keys:
        least, second = lax.min(least, key), lax.min(second, lax.max(least, key))
    # As one array, since XLA would read the bounds again for each.
    both = lax.optimization_barrier(
        least.astype(jnp.int64) << 32 | second.astype(jnp.uint32).astype(jnp.int64)
    )

    def merge(a: Any, b: Any) -> Any:
        runner_up = lax.min(lax.max(a[0], b[0]), lax.min(a[1], b[1]))
        return lax.min(a[0], b[0]), runner_up, lax.select(a[0] < b[0], a[2], b[2])

    groups = (
        (both >> 32).astype(jnp.int32),
        both.astype(jnp.int32),
        lax.broadcasted_iota(jnp.int32, both.shape, 0),
    )
    least, second, group = lax.reduce(groups, (none, none, np.int32(0)), merge, (0,))
    labels = group * members + (least & members - 1)
    least, second = (lax.bitcast_convert_type(key & -members, jnp.float32) for key in (least, second))
    return labels, least, second


@functools.partial(jax.jit, static_argnames="cosine")
def likely_labels(chunk: Chunk, screen: Screen, cosine: bool) -> tuple[jax.Array, jax.Array]:
    """Each row's centroid of least bound, and whether it is in doubt: whether another might be as near."""
    most = max(TILE, min(_MOST_BOUNDS // len(screen.points), _MOST_SCREEN_ROWS))
    tile = -(-chunk.room // (32 * -(-chunk.room // most))) * 32 + _SKEW
    # How far reading subnormals as zero can move a row, and so the gap between two of its distances.
    move = screen.scale * chunk.array.shape[1] ** 0.5 * _least_normal(chunk.array)
    blur = (5 * _FARTHEST_CENTROID * move).astype(jnp.float32)

    def label(entries: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = _quick_points(chunk.rows(entries), cosine)
        x = ((rows - screen.centre) * screen.scale).astype(jnp.float32)
        squares = (x * x).sum(1)
        norms = jnp.sqrt(squares) + _TINY
        labels, least, second = _two_least(
            [part + squares[None] for part in _bounds(screen, x, norms, _PARTS)]
        )
        error = screen.allowances[labels] + screen.margins[labels] * norms
        # The last term leaves to `settle` what float64 distances could not tell apart.
        needed = 2.5 * error + _PARTS * 2.0**-22 * jnp.abs(least) + 2.0**-36 * norms * norms
        sure = (second - least > needed + blur) & (norms < _HUGE)
        return labels, ~sure & (entries < chunk.count)

    return by_tile(chunk, tile, label)


def _candidates_in_turn(
    x: jax.Array, centroids: jax.Array, bounds: jax.Array, threshold: Any
) -> tuple[jax.Array, jax.Array]:
    """Measures each point's candidates, the most promising first, until the bounds rule out the rest.

    Finding the next candidate reads all k bounds. Once that has cost as much as measuring every centroid
    would, it does that instead.
    """
    k, d = centroids.shape
    patience = min(k, d + 4)
    index = lax.broadcasted_iota(jnp.int32, bounds.shape, 1)

    def next_in_order(step: jax.Array, bound: jax.Array, last: jax.Array, level: jax.Array) -> Any:
        # Two minima are several times faster than an argmin on a CPU.
        fresh = (bound > level)[:, None] | (index > last[:, None])
        candidate = jnp.where((bounds == bound[:, None]) & fresh, index, k - 1).min(1)
        later = (bounds > bound[:, None]) | ((bounds == bound[:, None]) & (index > candidate[:, None]))
        return jnp.where(later, bounds, jnp.inf).min(1), candidate

    def next_in_index(step: jax.Array, bound: jax.Array, last: jax.Array, level: jax.Array) -> Any:
        return bound, jnp.full_like(last, step - patience)

    def unsettled(state: Any) -> jax.Array:
        step, bound, _, _, _, distances = state
        return (step < patience + k) & (bound <= threshold(distances)).any()

    def measure(state: Any) -> Any:
        step, bound, last, level, labels, distances = state
        following, candidate = lax.cond(
            step < patience, next_in_order, next_in_index, step, bound, last, level
        )
        found = _square_norms(x - centroids[candidate])
        better = (found < distances) | ((found == distances) & (candidate < labels))
        labels, distances = jnp.where(better, candidate, labels), jnp.where(better, found, distances)
        return step + 1, following, candidate, bound, labels, distances

    least = bounds.min(1)
    zeros = jnp.zeros_like(least, jnp.int32)
    start = (jnp.int32(0), least, zeros - 1, least, zeros, jnp.full_like(least, jnp.inf, jnp.float64))
    return lax.while_loop(unsettled, measure, start)[-2:]


def places_of(chosen: jax.Array, tile: int) -> jax.Array:
    """Where `chosen` is true, in rows of `tile` places, filled up with one that is out of range."""
    # Not jnp.nonzero, whose types are decided at lowering, when 64 bits may be off again.
    room = len(chosen) + -len(chosen) % tile
    ranks = jnp.where(chosen, lax.cumsum(chosen.astype(jnp.int32)) - 1, room)
    places = jnp.arange(len(chosen), dtype=jnp.int32)
    return set_distinct(jnp.full(room, room, jnp.int32), (ranks,), places).reshape(-1, tile)


@functools.partial(jax.jit, static_argnames="cosine")
def exact_labels(chunk: Chunk, screen: Screen, entries: jax.Array, cosine: bool) -> jax.Array:
    """The labels of a few rows, decided in float64. A row that is no point gets label 0."""
    rows = points(chunk.rows(entries), cosine)
    rows = jnp.where(jnp.isfinite(rows).all(1, keepdims=True), rows, screen.points[:1])
    x = (rows - screen.centre) * screen.scale
    squares = (x * x).sum(1)
    in_range = squares < _HUGE**2  # A row too far out for float32 rules nothing out.
    norms = (jnp.where(in_range, jnp.sqrt(squares), 0) + _TINY).astype(jnp.float32)
    bounds = _bounds(screen, jnp.where(in_range[:, None], x, 0).astype(jnp.float32), norms)[0].T

    def threshold(distances: jax.Array) -> jax.Array:
        """The largest bound of a centroid that may be within each distance."""
        gap = distances * screen.scale * screen.scale - squares
        gap += 2.0**-22 * jnp.abs(gap) + 2.0**-36 * squares
        return jnp.where(in_range, jnp.minimum(gap, 1e38), 1e38).astype(jnp.float32)

    return _candidates_in_turn(rows, screen.points, bounds, threshold)[0]


@functools.partial(jax.jit, static_argnames="cosine")
def settle(chunk: Chunk, screen: Screen, labels: jax.Array, doubtful: jax.Array, cosine: bool) -> jax.Array:
    """`labels`, with the `doubtful` ones made exact."""
    tiles = places_of(doubtful, TILE)

    def settle_tile(t: jax.Array, labels: jax.Array) -> jax.Array:
        return set_distinct(labels, (tiles[t],), exact_labels(chunk, screen, tiles[t], cosine))

    return lax.fori_loop(0, (jnp.count_nonzero(doubtful) + TILE - 1) // TILE, settle_tile, labels)


@functools.partial(jax.jit, static_argnames=("cosine", "dtype"))
def distances(
    chunk: Chunk, screen: Screen, labels: jax.Array, cosine: bool, dtype: Any = np.float64
) -> jax.Array:
    """Each row's float64 squared distance to its centroid, as exact as `dtype`, or NaN if it is no point."""

    def measured(read: Callable[[jax.Array, bool], jax.Array]) -> jax.Array:
        def measure(entries: jax.Array) -> jax.Array:
            return _square_norms(read(chunk.rows(entries), cosine) - _take(screen.points, labels[entries]))

        return by_tile(chunk, TILE, measure)

    if cosine:
        quick = measured(_quick_points)
        is_short = jnp.isnan(quick)
        squares = lax.cond(
            is_short.any(), lambda: jnp.where(is_short, measured(points), quick), lambda: quick
        )
    else:
        squares = measured(_quick_points if dtype == np.float32 else points)
    return jnp.where(squares < jnp.inf, squares, jnp.nan)


@functools.partial(jax.jit, static_argnames="cosine")
def ranges(chunk: Chunk, cosine: bool) -> tuple[jax.Array, jax.Array]:
    """Each column's smallest nonzero magnitude and its largest."""

    def extend(t: jax.Array, state: Any) -> tuple[jax.Array, jax.Array]:
        sizes = jnp.abs(points(chunk.rows(t * TILE + jnp.arange(TILE)), cosine))
        smallest = jnp.minimum(state[0], jnp.where(sizes > 0, sizes, jnp.inf))
        return smallest, jnp.maximum(state[1], jnp.where(sizes < jnp.inf, sizes, jnp.inf))

    zeros = jnp.zeros((TILE, chunk.array.shape[1]), jnp.float64)
    smallest, largest = lax.fori_loop(0, (chunk.count + TILE - 1) // TILE, extend, (zeros + jnp.inf, zeros))
    return smallest.min(0), largest.max(0)


@jax.jit
def fetch(chunk: Chunk, entries: jax.Array) -> jax.Array:
    return chunk.rows(entries)


@functools.partial(jax.jit, static_argnames="cosine", donate_argnames="sums")
def add_rows(
    sums: jax.Array,
    chunk: Chunk,
    additions: tuple[jax.Array, ...],
    tiles: int,
    scales: jax.Array,
    base: float,
    cosine: bool,
) -> jax.Array:
    """Adds the first `tiles` tiles of (entries, clusters, weights) to `sums` [k, limbs, d], as integers."""

    def add_tile(tile: jax.Array, sums: jax.Array) -> jax.Array:
        entries, clusters, weights = (part[tile] for part in additions)
        values = (points(chunk.rows(entries), cosine) * scales[None] * weights[:, None])[:, None]
        digits = jnp.trunc(values * powers[None]) - base * jnp.trunc(values * earlier[None])
        # Clusters repeat, but XLA knows that sums of integers ignore their order, and adds them in place.
        return sums.at[clusters].add(digits.astype(jnp.int32).astype(jnp.int64))

    # A digit is the whole part at its place, less that at the place before. All steps are exact.
    powers = lax.cumprod(jnp.full((sums.shape[1], 1), base)) / base
    earlier = jnp.pad(powers[:-1], [(1, 0), (0, 0)])
    return lax.fori_loop(0, tiles, add_tile, sums)
