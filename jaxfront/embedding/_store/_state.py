"""All that a table holds on one process."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import jax
import numpy as np

from jaxfront._core._mesh import Barrier
from jaxfront._core._types import Json
from jaxfront.embedding._batch._batch import Batch
from jaxfront.embedding._batch._keys import Features
from jaxfront.embedding._batch._serials import SerialNumbers
from jaxfront.embedding._mesh._placement import Placement, processes_of
from jaxfront.embedding._shard._interrupts import uninterrupted
from jaxfront.embedding._shard._options import ShardOptions
from jaxfront.embedding._shard._shard import Shard
from jaxfront.embedding._shard._stats import Stats
from jaxfront.embedding._types import Array


class Store:
    """A table's shards, and what they share.

    Attributes:
        placement: Where the shards are on the mesh. Without one, there is a single shard.
        shards: This process's.
        shard_numbers: Their numbers, out of `shard_count`.
        sorts_to_add: Whether gradients are added by sorting, since the device's scatter-add does not repeat.
        changes: How many calls may have changed the table.
        number: That by which all processes know the table.
        last_keys: The last sharded batch's keys, as a global array and as the local shards know them.
    """

    def __init__(self, options: ShardOptions, placement: Placement | None, *, sorts_to_add: bool) -> None:
        self.options = options
        self.placement = placement
        self.processes = processes_of(placement)
        self.shard_numbers = placement.local if placement else range(1)
        self.shard_count = placement.count if placement else 1
        self.shards = [
            Shard(options, placement.shards.devices[number] if placement else None)
            for number in self.shard_numbers
        ]
        self.sorts_to_add = sorts_to_add
        self.features = Features()
        self.serials = SerialNumbers()
        self.step = 0
        self.changes = 0
        self.number = 0
        self.lock = threading.RLock()
        self.last_keys: tuple[jax.Array, Sequence[np.ndarray]] | None = None
        self._counters_by_process = [self._local_counters()] * self.processes.count

    def __len__(self) -> int:
        return self._counters()[0]

    def stats(self) -> Stats:
        with self.lock:
            for shard in self.shards:
                shard.tiers.finish_evictions()
            stalled_seconds = sum(shard.stats.stalled_seconds for shard in self.shards)
            return dataclasses.replace(Stats(*self._counters()[1:]), stalled_seconds=stalled_seconds)

    def _local_counters(self) -> list[Json]:
        """The local shards' number of rows, and then the fields of their `Stats`."""
        return _added([[len(shard), *vars(shard.stats).values()] for shard in self.shards])

    def _counters(self) -> list[Json]:
        return self._local_counters() if self.processes.count == 1 else _added(self._counters_by_process)

    def together(self, purpose: str) -> AbstractContextManager[Barrier]:
        """`Processes.together`, for a call on this table."""
        return self.processes.together(purpose) if self.processes.count == 1 else self._with_counters(purpose)

    @contextlib.contextmanager
    def _with_counters(self, purpose: str) -> Iterator[Barrier]:
        """Every barrier carries each process's counters, so `len` and `stats` need not be collectives."""
        name = f"counters {self.number}"  # A process that is out of turn may bring another table's.
        barrier = Barrier(purpose)
        try:
            with self.processes.together(purpose) as barrier:
                barrier.settings["The table in use, by number,"] = self.number
                try:
                    yield barrier
                finally:
                    barrier.note[name] = self._local_counters()
        finally:
            for process, note in enumerate(barrier.notes):
                self._counters_by_process[process] = note.get(name, self._counters_by_process[process])

    def outside_mesh(self) -> AbstractContextManager[object]:
        """The context in which shards run. Under the user's mesh, a call on one device would be refused."""
        return jax.set_mesh(None) if self.placement else contextlib.nullcontext()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self.lock, self.outside_mesh():
            yield

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        with self.lock, uninterrupted(), self.outside_mesh():
            self.changes += 1
            yield

    def parts(self, array: Array) -> Sequence[Array]:
        """Each local shard's block of an array that is laid out as `Batch.rows` is."""
        return self.placement.parts(array) if self.placement else [array]

    def keys_of(self, batch: Batch) -> Sequence[np.ndarray]:
        """Each local shard's keys in a batch."""
        if self.last_keys is not None and batch._keys is self.last_keys[0]:
            return self.last_keys[1]
        return [np.asarray(part) for part in self.parts(batch._keys)]


def _added(counters: Sequence[Sequence[Json]]) -> list[Json]:
    return [sum(column) for column in zip(*counters, strict=True)]
