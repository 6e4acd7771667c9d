"""Exact labels through the Pallas kernel.

A row is decided in the first round that can prove its label:

1. The kernel bounds every distance from a float16 product, and one centroid may be clearly the nearest.
2. The kernel's few candidates are measured in float64, and the bounds may rule out all the others.
3. If over 512 rows are left, as in tight clusters far apart, both are repeated with two float16 a value, at
   three times the work.
4. The reference settles it, 256 rows at a time.

Only the last decides near ties, so the labels are the reference's, whichever round a row ends in. Rounds 2
to 4 are loops whose length depends on the data, so on a GPU each turn makes the host wait.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront._core._dispatch import Implementation, compute_capability, default_device
from jaxfront._core._scatter import set_distinct
from jaxfront.kmeans._engines.pallas._distances import distances
from jaxfront.kmeans._engines.pallas._screen import FAR_BOUND, HalfScreen
from jaxfront.kmeans._engines.xla._chunk import TILE_ROWS, DeviceChunk, by_tile, entries_where
from jaxfront.kmeans._engines.xla._exact import settle
from jaxfront.kmeans._engines.xla._points import points
from jaxfront.kmeans._engines.xla._screen import FLOAT64_SLACK, Labelling, Screen
from jaxfront.kmeans._points._rows import working_dtype
from jaxfront.pallas.assign._plan import BLOCK_ROWS, Target

# The float16 copy of a tile of rows takes 256 MiB at most.
_MOST_TILE_VALUES = 1 << 27
_MOST_TILE_ROWS = 1 << 18

# The batches in which rounds 2 and 3 take a tile, should all its rows be in doubt.
_MEASURED_BATCHES = 8
_FINE_BATCHES = 4

_FEW_ROWS = 2 * TILE_ROWS  # The reference settles so many in about the time of a batch of round 3.


def target_of(implementation: Implementation) -> Target:
    """What to write the kernel for. The interpreter stands in for a Hopper GPU."""
    if implementation == "pallas_interpreter":
        return Target(9.0, interpret=True)
    return Target(compute_capability(default_device()))


def search(chunk: DeviceChunk, screen: Screen, cosine: bool, target: Target) -> tuple[jax.Array, jax.Array]:
    """Each row's label, and its float64 squared distance or NaN if it is no point."""
    labels = settle(chunk, screen, likely_labels(chunk, screen, cosine, target), cosine)
    return labels, distances(chunk, screen, labels, cosine, _tile_rows(chunk))


@functools.partial(jax.jit, static_argnames=("cosine", "target"))
def likely_labels(chunk: DeviceChunk, screen: Screen, cosine: bool, target: Target) -> Labelling:
    """What the first three rounds find."""
    dtype = jnp.float64 if cosine else working_dtype(chunk.array.dtype)
    coarse = HalfScreen.of(screen, dtype, fine=False)

    def label(entries: jax.Array) -> Labelling:
        listed = coarse.shortlist(chunk.rows(entries), cosine, target)

        def measure(batch: jax.Array) -> Labelling:
            x = points(chunk.rows(entries[batch]), cosine)
            return _nearest_candidate(x, listed.candidates[:, batch], listed.rest[batch], screen, coarse)

        def screen_finely(batch: jax.Array) -> Labelling:
            rows = chunk.rows(entries[batch])
            fine = HalfScreen.of(screen, dtype, fine=True)
            candidates, rest, _ = fine.shortlist(rows, cosine, target)
            return _nearest_candidate(points(rows, cosine), candidates, rest, screen, fine)

        found = Labelling(
            jnp.where(listed.sure, listed.candidates[0], 0), ~listed.sure & (entries < chunk.count)
        )
        found = _reconsider(found, _MEASURED_BATCHES, measure)
        if len(entries) > _FEW_ROWS:
            found = _reconsider(found, _FINE_BATCHES, screen_finely, may_leave=_FEW_ROWS)
        return found

    return by_tile(chunk, _tile_rows(chunk), label)


def _nearest_candidate(
    x: jax.Array, candidates: jax.Array, rest: jax.Array, screen: Screen, half: HalfScreen
) -> Labelling:
    """Each point's nearest candidate, which is in doubt unless it is clearly the nearest of all.

    `rest` is the kernel's bound on the centroids that are no candidates.
    """
    is_real = half.allowances[candidates] < jnp.inf
    found = jnp.where(is_real, jnp.square(x[None] - screen.points[candidates]).sum(2), jnp.inf)
    least = found.min(0)
    # The reference might find any distance up to this one the least.
    reach = least + FLOAT64_SLACK * (least + jnp.sqrt(least) * jnp.sqrt((x * x).sum(1)))
    is_close = found <= reach[None]
    centre, scale, rest = (a.astype(jnp.float64) for a in (half.centre, half.scale, rest))
    squares = jnp.square((x - centre) * scale).sum(1)
    others = jnp.where(is_real.all(0), rest, jnp.minimum(rest, FAR_BOUND))
    sure = (is_close.sum(0) == 1) & (others > reach * scale * scale - (1 - FLOAT64_SLACK) * squares)
    return Labelling(jnp.where(is_close, candidates, 0).max(0), ~sure)


def _reconsider(
    found: Labelling, batches: int, decide: Callable[[jax.Array], Labelling], may_leave: int = 0
) -> Labelling:
    """Replaces what is in doubt with `decide(entries)`, in batches, until at most `may_leave` are untried."""
    batch_rows = _rows_of_each(len(found.doubtful), batches)
    count = jnp.count_nonzero(found.doubtful)
    entries = entries_where(found.doubtful, batch_rows)

    def replace(number: jax.Array, found: Labelling) -> Labelling:
        batch = entries[number]
        return jax.tree.map(lambda old, new: set_distinct(old, (batch,), new), found, decide(batch))

    needed_batches = (jnp.maximum(count - may_leave, 0) + batch_rows - 1) // batch_rows
    return lax.fori_loop(0, needed_batches, replace, found)


def _tile_rows(chunk: DeviceChunk) -> int:
    most_rows = max(BLOCK_ROWS, min(_MOST_TILE_ROWS, _MOST_TILE_VALUES // chunk.array.shape[1]))
    return _rows_of_each(chunk.capacity, -(-chunk.capacity // most_rows))


def _rows_of_each(rows: int, parts: int) -> int:
    """The size of so many equal parts, in whole blocks of the kernel."""
    return -(-rows // (parts * BLOCK_ROWS)) * BLOCK_ROWS
