"""A lookup on a mesh: the ids go to their owners, and the owners' rows become a global array."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxfront._core._mesh import Barrier
from jaxfront.embedding._batch._arguments import label
from jaxfront.embedding._batch._batch import Batch
from jaxfront.embedding._batch._distinct import padded_size
from jaxfront.embedding._batch._query import Query
from jaxfront.embedding._mesh._exchange import Exchange
from jaxfront.embedding._mesh._joining import first_axis, global_bags, whole_query
from jaxfront.embedding._mesh._placement import Placement, grouped
from jaxfront.embedding._mesh._routing import (
    OWNER,
    REQUEST_WORDS,
    Incoming,
    Outgoing,
    receive,
    route,
    slots_for,
)
from jaxfront.embedding._store._owners import announce_messages, send_messages
from jaxfront.embedding._store._state import Store


class _Routed(NamedTuple):
    """A query whose requests have reached the local shards.

    Attributes:
        is_whole: Whether `query` has all processes' ids, and not this one's alone.
        total: How many ids all processes have.
    """

    query: Query
    is_whole: bool
    total: int
    outgoing: Outgoing
    incoming: Sequence[Incoming]


class ShardedLookup:
    """Making it reads nothing of the table and is no collective, so any thread may do that ahead."""

    def __init__(self, store: Store, placement: Placement, query: Query) -> None:
        self.query = query
        self._store = store
        self._placement = placement
        self._routed: _Routed | None = None
        if store.processes.count == 1:
            self._routed = self._route_whole(query)
        else:
            self._outgoing = route(query, store.shard_numbers, store.shard_count)
            requests = self._outgoing.requests
            by_process = grouped(placement.holders[requests[:, OWNER]], store.processes.count)
            self._messages = [requests.take(group, axis=0).tobytes() for group in by_process]

    def keys_by_shard(self) -> Sequence[np.ndarray]:
        """Each local shard's keys, unless they depend on other processes."""
        return [incoming.keys for incoming in self._routed.incoming] if self._routed else []

    def announce(self, barrier: Barrier) -> None:
        """Brings to the lookup's first barrier what must agree, and what `serve` needs of the others."""
        if self._routed:
            return
        query = self.query
        barrier.settings["The features of ids"] = "no dictionary" if query.is_bare else list(query.shapes)
        for argument, shapes in {"ids": query.shapes, "lengths": query.ragged}.items():
            for name, shape in shapes.items():
                barrier.settings[f"The shape of {label(argument, name)} after its first axis"] = shape[1:]
        weighted = [name for name, bags in query.bags.items() if bags.weights is not None]
        barrier.settings["The features with weights"] = sorted(weighted)
        barrier.note["shares"] = [_share(shape, len(self._store.shards)) for shape in query.shapes.values()]
        barrier.note["bags"] = [first_axis(shape) for shape in query.ragged.values()]
        announce_messages(self._store.processes, barrier, self._messages)

    def serve(self, barrier: Barrier, *, insert: bool) -> Batch:
        """A collective. `barrier` is the one that was announced to."""
        store = self._store
        placement = self._placement
        routed = self._routed or self._route_between_processes(barrier)
        size, slots = self._agree_on_sizes(routed, insert)

        with store.together("the end of lookup"):
            keys, counts = zip(*(incoming.padded(size) for incoming in routed.incoming), strict=True)
            rows = placement.joined(
                [
                    shard.lookup(own, uses, store.step) if insert else shard.evaluate(own)
                    for shard, own, uses in zip(store.shards, keys, counts, strict=True)
                ]
            )
            global_keys = placement.joined(keys)
            store.last_keys = global_keys, keys

            place = functools.partial(placement.placed, is_whole=routed.is_whole)
            arrivals = routed.outgoing.positions(slots, store.shard_count)
            positions = jax.tree.map(place, routed.query.mirror(arrivals))
            if routed.is_whole:
                bags = jax.tree.map(place, routed.query.bags)
            else:
                bags = global_bags(routed.query, placement, [note["bags"] for note in barrier.notes])
            requested = [incoming.requested(size, slots, store.shard_count) for incoming in routed.incoming]
            exchange = Exchange(placement.joined(requested), placement)

            if store.processes.count > 1:  # For the counters. The barrier waits for the devices anyway.
                for shard in store.shards:
                    shard.tiers.finish_evictions()
        serial = store.serials.issue(is_training=insert)
        return Batch(rows, positions, bags, global_keys, serial, store.sorts_to_add, exchange)

    def _route_whole(self, query: Query) -> _Routed:
        count = self._store.shard_count
        outgoing = route(query, range(count), count)
        incoming = receive(outgoing.requests, self._store.shard_numbers, count)
        return _Routed(query, True, len(query.keys), outgoing, incoming)

    def _route_between_processes(self, barrier: Barrier) -> _Routed:
        store = self._store
        shares = [note["shares"] for note in barrier.notes]
        if any(None in theirs or theirs != shares[0] for theirs in shares):
            # Some of a process's ids are then another's devices' to hold.
            return self._route_whole(whole_query(self.query, self._placement))
        messages = send_messages(store.processes, barrier, self._messages)
        requests = np.frombuffer(b"".join(messages), np.uint32).reshape(-1, REQUEST_WORDS)
        incoming = receive(requests, store.shard_numbers, store.shard_count)
        return _Routed(
            self.query, False, self._outgoing.ids_each * store.shard_count, self._outgoing, incoming
        )

    def _agree_on_sizes(self, routed: _Routed, insert: bool) -> tuple[int, int]:
        """Returns each shard's padded number of keys, and the slots between two shards."""
        store = self._store
        with store.together("the middle of lookup") as barrier:
            if insert:  # Room comes first on every shard, so that a full disk on one leaves all as they were.
                for shard, incoming in zip(store.shards, routed.incoming, strict=True):
                    shard.tiers.make_room(padded_size(len(incoming.keys), total=routed.total))
            barrier.note["keys"] = max(len(incoming.keys) for incoming in routed.incoming)
            barrier.note["slots"] = max(incoming.slots_needed for incoming in routed.incoming)
        most_keys = max(note["keys"] for note in barrier.notes)
        most_slots = max(note["slots"] for note in barrier.notes)
        return (
            padded_size(most_keys, total=routed.total),
            slots_for(routed.total, routed.outgoing.ids_each, most_slots, store.shard_count),
        )


def _share(shape: tuple[int, ...], shards: int) -> int | None:
    """How much of the first axis each of the shards holds, or None if they cannot hold equal parts."""
    return shape[0] // shards if shape and all(shape) and shape[0] % shards == 0 else None
