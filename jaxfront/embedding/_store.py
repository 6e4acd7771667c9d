"""What a table asks of its rows, answered by one set of tiers. `_mesh_store` answers it with one a device."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfront._core._mesh import Meeting, Processes
from jaxfront.embedding._batch._batch import Batch, Tickets
from jaxfront.embedding._batch._gradients import Union
from jaxfront.embedding._batch._keys import deduplicate
from jaxfront.embedding._batch._request import Request
from jaxfront.embedding._cache._interface import Array
from jaxfront.embedding._stats import Stats
from jaxfront.embedding._tiers import Fetched, Tiers

# Takes a shard's tiers, some of its keys and their columns, and returns arrays with a line for each key.
Work = Callable[..., Sequence[np.ndarray] | None]


class Use(NamedTuple):
    """What makes a lookup one for training."""

    step: int
    tickets: Tickets


class Store:
    """With several processes, the methods that take no `Meeting` and change or read rows are collectives.

    Attributes:
        tiers: Those of this process's shards.
        numbers: Those shards' numbers, out of `count`.
        devices: Their devices, or None for JAX's default.
        table: The number by which all processes know the table.
    """

    numbers, count, processes, table = range(1), 1, Processes(), 0
    devices: Sequence[jax.Device | None] = (None,)

    def __init__(self, make_tiers: Callable[..., Tiers], *, sorts_to_add: bool) -> None:
        self._sorts_to_add = sorts_to_add
        self.tiers = [make_tiers(device=device) for device in self.devices]
        self.share(self.tiers[0].optimizer.initial_shared)

    def __len__(self) -> int:
        return len(self.tiers[0])

    def stats(self) -> Stats:
        self.tiers[0].settle()
        return dataclasses.replace(self.tiers[0].stats)

    def together(self, purpose: str) -> AbstractContextManager[Meeting]:
        return self.processes.together(purpose)

    def by_device(self) -> AbstractContextManager[Any]:
        """The context in which the tiers run."""
        return contextlib.nullcontext()

    def share(self, shared: list[jax.Array]) -> None:
        """Gives each shard the optimizer's state that is not per row. They all advance it alike."""
        self.shared = [
            shared if device is None else jax.device_put(shared, device) for device in self.devices
        ]

    def prepare(self, request: Request) -> Any:
        """The part of a lookup that any thread may do ahead."""
        return deduplicate(request.keys)

    def foreseen(self, prepared: Any) -> Sequence[np.ndarray]:
        """Each local shard's keys in a prepared lookup, if they are known yet."""
        return [prepared.keys]

    def announce(self, request: Request, prepared: Any, meeting: Meeting) -> None:
        """Brings to a lookup's first meeting what `lookup` needs to know of the other processes."""

    def lookup(self, request: Request, prepared: Any, meeting: Meeting, use: Use | None) -> Batch:
        rows = served(self.tiers[0], prepared.keys, prepared.counts, use)
        ticket, positions = ticket_for(use), request.mirror(prepared.positions)
        return Batch(jax.device_put(rows), positions, request.bags, prepared.keys, ticket, self._sorts_to_add)

    def _keys_of(self, batch: Batch) -> Sequence[np.ndarray]:
        return [np.asarray(batch._keys)]

    def _parts(self, grads: Array) -> Sequence[Array]:
        return [grads]

    def fetch(self, batches: Sequence[Batch]) -> list[tuple[Union, Fetched]]:
        """The first half of an update. It changes no row, and is no collective."""
        unions = map(Union.of, zip(*map(self._keys_of, batches), strict=True))
        return [(union, tiers.fetch(union.keys)) for tiers, union in zip(self.tiers, unions, strict=True)]

    def update(self, fetched: Sequence[tuple[Union, Fetched]], grads: Sequence[Array], step: int) -> None:
        by_shard = zip(fetched, zip(*map(self._parts, grads), strict=True), self.devices, strict=True)
        self._step(
            [(records, union.summed(parts, device)) for (union, records), parts, device in by_shard], step
        )

    def _step(self, by_shard: Sequence[tuple[Fetched, Array]], step: int) -> None:
        for shard, (records, total) in enumerate(by_shard):
            self.shared[shard] = self.tiers[shard].update(records, total, self.shared[shard], step)

    def visit(self, work: Work, keys: np.ndarray, **columns: np.ndarray) -> Sequence[np.ndarray]:
        """Has each key's owner do `work`, and returns the results in the keys' order."""
        return work(self.tiers[0], keys, **columns) or ()


def served(tiers: Tiers, keys: np.ndarray, counts: np.ndarray, use: Use | None) -> Array:
    return (
        tiers.peek(keys, initial=tiers.min_count == 1) if use is None else tiers.use(keys, counts, use.step)
    )


def ticket_for(use: Use | None) -> np.ndarray:
    return Tickets.READ_ONLY if use is None else use.tickets.issue()
