"""The calls of a training loop: `lookup`, `prefetch` and `update`."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np

from jaxfront._core._errors import InputError, whole_number
from jaxfront._core._mesh import Barrier
from jaxfront._core._types import PyTree
from jaxfront.embedding._batch._batch import Batch
from jaxfront.embedding._batch._distinct import deduplicate
from jaxfront.embedding._batch._gradients import KeyUnion, paired
from jaxfront.embedding._batch._query import Query
from jaxfront.embedding._host._entries import DISK
from jaxfront.embedding._shard._tiers import Located
from jaxfront.embedding._store._read_ahead import read_ahead
from jaxfront.embedding._store._sharded_lookup import ShardedLookup
from jaxfront.embedding._store._state import Store
from jaxfront.embedding._types import Array, PerFeature


class _LocalLookup:
    """A lookup without a mesh. Making it reads nothing of the table, so any thread may do that ahead."""

    def __init__(self, store: Store, query: Query) -> None:
        self.query = query
        self._store = store
        self._distinct = deduplicate(query.keys)

    def keys_by_shard(self) -> Sequence[np.ndarray]:
        return [self._distinct.keys]

    def announce(self, barrier: Barrier) -> None:
        """There is no other process to tell."""

    def serve(self, barrier: Barrier, *, insert: bool) -> Batch:
        store = self._store
        keys, counts, positions = self._distinct
        (shard,) = store.shards
        rows = shard.lookup(keys, counts, store.step) if insert else shard.evaluate(keys)
        serial = store.serials.issue(is_training=insert)
        mirrored = self.query.mirror(positions)
        return Batch(jax.device_put(rows), mirrored, self.query.bags, keys, serial, store.sorts_to_add)


_Lookup = _LocalLookup | ShardedLookup


def lookup(store: Store, ids: PerFeature, *, insert: bool, **others: PerFeature | None) -> Batch:
    start = time.perf_counter()
    with store.together("lookup") as barrier:
        query = Query.of(store.features, ids, **others)
        if not insert:
            store.features.require(query.features)
        prepared = _prepare(store, query)
        barrier.settings["insert"] = bool(insert)
        prepared.announce(barrier)
    if insert:
        return _serve_for_training(store, prepared, barrier, start)
    with store.reading():
        return prepared.serve(barrier, insert=False)


def _prepare(store: Store, query: Query) -> _Lookup:
    return ShardedLookup(store, store.placement, query) if store.placement else _LocalLookup(store, query)


def _serve_for_training(store: Store, prepared: _Lookup, barrier: Barrier, start: float) -> Batch:
    """`start` is when the caller began to wait."""
    with store.changing():
        store.features.known.update(prepared.query.shapes)
        store.features.wide.update(prepared.query.wide)
        batch = prepared.serve(barrier, insert=True)
        store.shards[0].stats.stalled_seconds += time.perf_counter() - start
    return batch


def prefetch(
    store: Store,
    examples: Iterable[PyTree],
    picks: dict[str, Callable[[PyTree], PerFeature] | None],
    depth: int,
) -> Iterator[PyTree]:
    """`picks` has the function, if any, that takes each argument of `lookup` from an example."""
    with store.together("prefetch"):
        for name, pick in picks.items():
            if pick is not None and not callable(pick):
                raise InputError(f"{name} is a {type(pick).__name__}. Give a function of an example.")
        depth = whole_number("depth", depth, minimum=0)

    def query_of(example: PyTree) -> Query:
        picked = {name: pick(example) for name, pick in picks.items() if pick is not None}
        return Query.of(store.features, **{"ids": example, **picked})

    def batches() -> Iterator[PyTree]:
        ahead = read_ahead(examples, query_of, lambda query: _prepare_ahead(store, query), depth)
        with contextlib.closing(ahead):
            while True:
                with store.together("lookup") as barrier:
                    if (coming := next(ahead, None)) is None:
                        barrier.purpose = "the end of its examples"
                        return
                    example, future = coming
                    start = time.perf_counter()
                    prepared = future.result()
                    barrier.settings["insert"] = True
                    prepared.announce(barrier)
                batch = _serve_for_training(store, prepared, barrier, start)
                yield batch if picks["ids"] is None else (batch, example)

    return batches()


def _prepare_ahead(store: Store, query: Query) -> _Lookup:
    """Runs on the prefetch thread. What it learns of the table is a hint, which may go out of date."""
    prepared = _prepare(store, query)
    for shard, keys in zip(store.shards, prepared.keys_by_shard(), strict=False):
        disk = shard.tiers.host.disk
        # The thread that holds the lock may be waiting for this one to end.
        if disk and store.lock.acquire(timeout=0.1):
            try:
                slots = shard.index.locate(shard.index.find(keys))[DISK]
            finally:
                store.lock.release()
            disk.read_ahead(slots[slots >= 0])
    return prepared


def update(store: Store, batch: object, grads: object) -> None:
    with contextlib.ExitStack() as stack:
        # All that can be refused, or stopped by a full disk, comes before any row changes on any process.
        with store.together("update") as barrier:
            batches, gradients = paired(batch, grads, store.options.dim)
            if store.options.implementation == "cpu":  # The prefetch thread may want the lock meanwhile.
                jax.block_until_ready(gradients)
            stack.enter_context(store.changing())
            numbers = store.serials.check([each._serial for each in batches])
            barrier.settings["The list of batches, by number,"] = numbers
            unions = [KeyUnion.of(keys) for keys in zip(*map(store.keys_of, batches), strict=True)]
            fetched = [shard.fetch(union.keys) for shard, union in zip(store.shards, unions, strict=True)]
        by_shard = zip(store.shards, unions, zip(*map(store.parts, gradients), strict=True), strict=True)
        _step(store, fetched, [union.summed(parts, shard.device) for shard, union, parts in by_shard])
        store.step += 1
        store.serials.mark_updated(numbers)


def _step(store: Store, fetched: Sequence[Located], gradients: Sequence[Array]) -> None:
    try:
        for shard, batch, grads in zip(store.shards, fetched, gradients, strict=True):
            shard.update(batch, grads, store.step + 1)
    except BaseException:
        if store.placement:  # Other shards may have taken the step.
            for shard in store.shards:
                shard.tiers.mark_broken()
        raise
