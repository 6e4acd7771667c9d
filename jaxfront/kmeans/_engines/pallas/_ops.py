"""Labels through the Pallas kernel: pure functions, to be called under `jax.enable_x64(True)`.

A row is decided in the first round that can prove its label:

1. The kernel bounds every distance from a float16 product, and one centroid may be clearly the nearest.
2. The kernel's few candidates are measured in float64, and the bounds may rule out all the others.
3. If many rows are left, as in tight clusters far apart, both are repeated with a finer product.
4. The reference settles it.

Only the last decides near ties, so the labels are the reference's, whichever round a row ends in.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront._core._dispatch import Implementation, compute_capability, default_device
from jaxfront._core._scatter import set_distinct
from jaxfront.kmeans._engines.pallas._screen import FAR_BOUND, FLOAT64_BLUR, HalfScreen
from jaxfront.kmeans._engines.xla import _ops as _xla
from jaxfront.kmeans._engines.xla._ops import Chunk, Screen
from jaxfront.kmeans._points._rows import working_dtype
from jaxfront.pallas.assign._kernel import ROWS, Target

_SLAB_ENTRIES, _SLAB_ROWS = 1 << 27, 1 << 18  # The float16 copy of the rows takes 256 MiB at most.
_MEASURED_BATCHES, _FINE_BATCHES = 8, 4  # To a slab, should all its rows be in doubt.
_FEW = 2 * _xla.TILE  # The reference settles so many rows in about the time of a fine batch.

_Verdicts = tuple[jax.Array, jax.Array]
"""Labels, and whether each is in doubt."""


def target_of(implementation: Implementation) -> Target:
    if implementation == "pallas_interpreter":
        return Target(9.0, interpret=True)
    return Target(compute_capability(default_device()))


def _nearest_candidate(
    x: jax.Array, candidates: jax.Array, rest: jax.Array, screen: Screen, half: HalfScreen
) -> _Verdicts:
    """Each point's nearest candidate, which is in doubt unless it is clearly the nearest of all."""
    real = half.allowances[candidates] < jnp.inf
    found = jnp.where(real, jnp.square(x[None] - screen.points[candidates]).sum(2), jnp.inf)
    least = found.min(0)
    reach = least + FLOAT64_BLUR * (least + jnp.sqrt(least) * jnp.sqrt((x * x).sum(1)))
    close = found <= reach[None]
    centre, scale, rest = (a.astype(jnp.float64) for a in (half.centre, half.scale, rest))
    squares = jnp.square((x - centre) * scale).sum(1)
    others = jnp.where(real.all(0), rest, jnp.minimum(rest, FAR_BOUND))
    sure = (close.sum(0) == 1) & (others > reach * scale * scale - (1 - FLOAT64_BLUR) * squares)
    return jnp.where(close, candidates, 0).max(0), ~sure


def _reconsider(
    verdicts: _Verdicts, batches: int, decide: Callable[[jax.Array], _Verdicts], unless_at_most: int = 0
) -> _Verdicts:
    """Replaces the verdicts in doubt with `decide(places)`, a batch of places at a time."""
    doubtful = verdicts[1]
    batch, count = _part_rows(len(doubtful), batches), jnp.count_nonzero(doubtful)
    places = _xla.places_of(doubtful, batch)

    def replace(number: jax.Array, verdicts: _Verdicts) -> _Verdicts:
        at = places[number]
        return jax.tree.map(lambda old, new: set_distinct(old, (at,), new), verdicts, decide(at))

    return lax.fori_loop(0, (jnp.maximum(count - unless_at_most, 0) + batch - 1) // batch, replace, verdicts)


def _part_rows(rows: int, parts: int) -> int:
    return -(-rows // (parts * ROWS)) * ROWS


def _slab_rows(chunk: Chunk) -> int:
    most = max(ROWS, min(_SLAB_ROWS, _SLAB_ENTRIES // chunk.array.shape[1]))
    return _part_rows(chunk.room, -(-chunk.room // most))


@functools.partial(jax.jit, static_argnames=("cosine", "target"))
def likely_labels(chunk: Chunk, screen: Screen, cosine: bool, target: Target) -> _Verdicts:
    """What the rounds before the reference's find."""
    dtype = jnp.float64 if cosine else working_dtype(chunk.array.dtype)
    coarse = HalfScreen.of(screen, dtype, fine=False)

    def label(entries: jax.Array) -> _Verdicts:
        listed = coarse.shortlist(chunk.rows(entries), cosine, target)

        def measure(places: jax.Array) -> _Verdicts:
            x = _xla.points(chunk.rows(entries[places]), cosine)
            return _nearest_candidate(x, listed.candidates[:, places], listed.rest[places], screen, coarse)

        def look_closer(places: jax.Array) -> _Verdicts:
            rows, fine = chunk.rows(entries[places]), HalfScreen.of(screen, dtype, fine=True)
            candidates, rest, _ = fine.shortlist(rows, cosine, target)
            return _nearest_candidate(_xla.points(rows, cosine), candidates, rest, screen, fine)

        verdicts = jnp.where(listed.sure, listed.candidates[0], 0), ~listed.sure & (entries < chunk.count)
        verdicts = _reconsider(verdicts, _MEASURED_BATCHES, measure)
        return _reconsider(verdicts, _FINE_BATCHES, look_closer, _FEW) if len(entries) > _FEW else verdicts

    return _xla.by_tile(chunk, _slab_rows(chunk), label)


def _unfused(x: jax.Array) -> jax.Array:
    """A float64 product less its last bit, so that no compiler can merge it into the next addition."""
    return lax.reduce_precision(x, 11, 51)


def _repeatable_square_norms(x: jax.Array) -> jax.Array:
    """`sum(x**2, 1)` with the same bits for any number of rows, however XLA fuses it.

    Each pass adds sixteen slices of the columns, so that neighbouring threads read neighbouring entries.
    """
    x = _unfused(x * x)
    while (d := x.shape[1]) > 1:
        width = -(-d // 16)
        x = jnp.pad(x, [(0, 0), (0, -d % width)])
        x = lax.optimization_barrier(functools.reduce(jnp.add, jnp.split(x, x.shape[1] // width, 1)))
    return x[:, 0]


@functools.partial(jax.jit, static_argnames="cosine")
def distances(chunk: Chunk, screen: Screen, labels: jax.Array, cosine: bool) -> jax.Array:
    """As the reference's, which is repeatable by taking 256 rows at a time: too few for a GPU."""

    def measure(entries: jax.Array) -> jax.Array:
        x = chunk.rows(entries).astype(jnp.float64)
        if cosine:
            x = _unfused(x * _xla.inverse_lengths(_repeatable_square_norms(x))[:, None])
        return _repeatable_square_norms(x - screen.points[labels[entries]])

    squares = _xla.by_tile(chunk, _slab_rows(chunk), measure)
    return jnp.where(squares < jnp.inf, squares, jnp.nan)


def search(chunk: Chunk, screen: Screen, cosine: bool, target: Target) -> tuple[jax.Array, jax.Array]:
    """Each row's label, and its float64 squared distance or NaN if it is no point."""
    labels = _xla.settle(chunk, screen, *likely_labels(chunk, screen, cosine, target), cosine)
    return labels, distances(chunk, screen, labels, cosine)
