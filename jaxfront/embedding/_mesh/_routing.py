"""The host's part of a sharded lookup: which shard requests which key of which owner. It is pure NumPy.

Each feature's ids are dealt out to the shards in equal runs. A shard requests each of its distinct keys once,
and an owner serves each distinct key that is requested once. `_exchange` describes the slots.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxfront._io.store._table_file import shard_of
from jaxfront.embedding._batch._distinct import SMALL_BATCH, deduplicate
from jaxfront.embedding._batch._query import Query
from jaxfront.embedding._mesh._placement import grouped
from jaxfront.pallas.cache._layout import KEY_WORDS

# A request is a row of words: its key, how often that came, the shard that asks, the shard that owns the key,
# and its number among the requests between those two.
_COUNT, _SOURCE, OWNER, _RANK, REQUEST_WORDS = range(KEY_WORDS, KEY_WORDS + 5)


class Outgoing(NamedTuple):
    """The requests of the shards that hold a query's ids.

    Attributes:
        numbers: For each key of the query, the number of its request, or one past the last where it is
            masked.
        ids_each: How many ids each of the shards holds.
    """

    requests: np.ndarray
    numbers: np.ndarray
    ids_each: int

    def positions(self, slots_each: int, shards: int) -> np.ndarray:
        """For each key of the query, the slot in which its row arrives."""
        slots = self.requests[:, OWNER] * slots_each + self.requests[:, _RANK]
        return np.append(slots, shards * slots_each).astype(np.int32)[self.numbers]


class Incoming(NamedTuple):
    """The requests that one owner gets.

    Attributes:
        keys: Their distinct keys.
        counts: How often each of those came, on all shards.
        positions: Where each request's key is among `keys`.
    """

    requests: np.ndarray
    keys: np.ndarray
    counts: np.ndarray
    positions: np.ndarray

    @property
    def slots_needed(self) -> int:
        """The most keys that any one shard requests."""
        return int(self.requests[:, _RANK].max()) + 1 if len(self.requests) else 0

    def padded(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """`keys` and `counts`, followed by zeros."""
        keys = np.zeros((size, KEY_WORDS), np.uint32)
        keys[: len(self.keys)] = self.keys
        counts = np.zeros(size, np.uint32)
        counts[: len(self.keys)] = self.counts
        return keys, counts

    def requested(self, size: int, slots_each: int, shards: int) -> np.ndarray:
        """This owner's part of `Exchange.requested`, for `size` padded keys."""
        requested = np.full(shards * slots_each, size, np.int32)
        requested[self.requests[:, _SOURCE] * slots_each + self.requests[:, _RANK]] = self.positions
        return requested


def route(query: Query, sources: range, shards: int) -> Outgoing:
    """Deals the query's ids out to the shards `sources`, and makes their requests."""
    sizes = [math.prod(shape) for shape in query.shapes.values()]
    shares = [-(-size // len(sources)) for size in sizes]
    starts = np.cumsum([0, *sizes]).tolist()
    numbers = np.empty(len(query.keys), np.int64)
    requests = []
    total = 0
    for turn, source in enumerate(sources):
        runs = [
            np.arange(start + turn * share, start + min((turn + 1) * share, size))
            for start, share, size in zip(starts, shares, sizes, strict=False)
        ]
        held = np.concatenate([np.empty(0, np.int64), *runs])
        own, positions = _requests_of(source, query.keys.take(held, axis=0), shards)
        numbers[held] = np.where(positions < len(own), total + positions.astype(np.int64), -1)
        requests.append(own)
        total += len(own)
    numbers[numbers < 0] = total
    return Outgoing(np.concatenate(requests), numbers, sum(shares))


def _requests_of(source: int, keys: np.ndarray, shards: int) -> tuple[np.ndarray, np.ndarray]:
    """One shard's requests, and where each of its `keys` is among them."""
    distinct, counts, positions = deduplicate(keys)
    count = np.count_nonzero(counts)
    owners = shard_of(distinct[:count], shards)
    requests = np.empty((count, REQUEST_WORDS), np.uint32)
    requests[:, :KEY_WORDS] = distinct[:count]
    requests[:, _COUNT] = counts[:count]
    requests[:, _SOURCE] = source
    requests[:, OWNER] = owners
    for group in grouped(owners, shards):
        requests[group, _RANK] = np.arange(len(group))
    return requests, positions


def receive(requests: np.ndarray, owners: range, shards: int) -> list[Incoming]:
    """What each of the shards `owners` gets of `requests`."""
    by_owner = grouped(requests[:, OWNER].astype(np.min_scalar_type(shards)), shards)
    incoming = []
    for group in by_owner[owners.start : owners.stop]:
        own = requests.take(group, axis=0)
        keys, _, positions = deduplicate(np.ascontiguousarray(own[:, :KEY_WORDS]))
        counts = np.bincount(positions, own[:, _COUNT]).astype(np.uint32)
        incoming.append(Incoming(own, keys[: len(counts)], counts, positions))
    return incoming


def slots_for(total: int, ids_each: int, needed: int, shards: int) -> int:
    """The slots between two shards. As with `padded_size`, a small batch gets room for the worst case."""
    if total <= SMALL_BATCH:
        return max(ids_each, 1)
    return 1 << (max(-(-SMALL_BATCH // shards), needed) - 1).bit_length()
