"""The least of a row's bounds and where they are, kept in registers as the tiles go by.

A row's columns fall into eight tracks, by their index modulo eight. In a tensor core's accumulator one thread
holds all of a track, so nothing crosses between threads until the last tile is done. Within a tile, a bound
carries its place in its four lowest bits, and a minimum is an argmin too: four instructions a bound in all.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfront.pallas._mosaic import Layout, plgpu

CANDIDATES = 3
_TRACKS = 8
_PLACE_MASK = 15
_NO_BOUND = 3e38
_NO_LABEL = 2**31 - 1


class Ranking(NamedTuple):
    """For each row and track: the winners of its two best tiles, and the least of all its other bounds.

    `best_at` and `next_at` are the first columns of those tiles.
    """

    best: jax.Array
    best_at: jax.Array
    next: jax.Array
    next_at: jax.Array
    rest: jax.Array

    @classmethod
    def empty(cls, rows: int, layout: Layout) -> "Ranking":
        nothing = plgpu.layout_cast(jnp.full((rows, _TRACKS), _NO_BOUND, jnp.float32), layout)
        nowhere = plgpu.layout_cast(jnp.zeros((rows, _TRACKS), jnp.int32), layout)
        return cls(nothing, nowhere, nothing, nowhere, nothing)

    def add(self, bounds: jax.Array, first: jax.Array) -> "Ranking":
        """Takes in a tile of up to 128 columns, which starts at column `first`."""
        # An instruction takes one constant. With the mask disguised as a variable, one sets a place.
        mask = jnp.minimum(lax.optimization_barrier(first), ~_PLACE_MASK)

        def with_place(place: int) -> jax.Array:
            bits = lax.bitcast_convert_type(bounds[:, place * _TRACKS : (place + 1) * _TRACKS], jnp.int32)
            return lax.bitcast_convert_type((bits & mask) | place, jnp.float32)

        winner = with_place(0)
        rest = self.rest
        for place in range(1, bounds.shape[1] // _TRACKS):
            rival = with_place(place)
            winner, rest = jnp.minimum(winner, rival), jnp.minimum(rest, jnp.maximum(winner, rival))
        beats_best, beats_next = winner < self.best, winner < self.next
        return Ranking(
            best=jnp.minimum(self.best, winner),
            best_at=jnp.where(beats_best, first, self.best_at),
            next=jnp.minimum(self.next, jnp.maximum(self.best, winner)),
            next_at=jnp.where(beats_best, self.best_at, jnp.where(beats_next, first, self.next_at)),
            rest=jnp.minimum(rest, jnp.maximum(self.next, winner)),
        )

    def result(self, layout: Layout) -> tuple[list[jax.Array], list[jax.Array]]:
        """Each row's `CANDIDATES` labels, the one of least bound first, and their bounds.

        A last bound is the least that belongs to no candidate. Carrying a place has changed each by less than
        2^-19 of itself.
        """
        shape = self.best.shape
        track = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, 1), layout)

        def labels_of(bounds: jax.Array, first: jax.Array) -> jax.Array:
            return first + (lax.bitcast_convert_type(bounds, jnp.int32) & _PLACE_MASK) * _TRACKS + track

        def across(values: jax.Array) -> jax.Array:
            return lax.broadcast_in_dim(values, shape, (0,))

        # Each track is a queue of two. The least of the heads is taken, and the one behind it moves up.
        head, behind = self.best, self.next
        head_labels, behind_labels = labels_of(head, self.best_at), labels_of(behind, self.next_at)
        labels, leasts = [], []
        for _ in range(CANDIDATES):
            leasts.append(head.min(1))
            labels.append(jnp.where(head == across(leasts[-1]), head_labels, _NO_LABEL).min(1))
            taken = head_labels == across(labels[-1])
            head = jnp.where(taken, behind, head)
            behind = jnp.where(taken, _NO_BOUND, behind)
            head_labels = jnp.where(taken, behind_labels, head_labels)
        return labels, [*leasts, jnp.minimum(self.rest, head).min(1)]


def merge(labels: jax.Array, bounds: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Joins results for separate splits of the centroids, stacked on the first axis. It runs in XLA."""
    if len(labels) == 1:
        return labels[0], bounds[0]
    n = labels.shape[-1]
    rest = bounds[:, -1].min(0)
    labels = labels.reshape(-1, n)
    bounds = bounds[:, :-1].reshape(-1, n)
    chosen, leasts = [], []
    for _ in range(CANDIDATES):
        leasts.append(bounds.min(0))
        chosen.append(jnp.where(bounds == leasts[-1][None], labels, _NO_LABEL).min(0))
        bounds = jnp.where(labels == chosen[-1][None], _NO_BOUND, bounds)
    return jnp.stack(chosen), jnp.stack([*leasts, jnp.minimum(rest, bounds.min(0))])
