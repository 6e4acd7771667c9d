"""The host's part of a sharded lookup: which shard wants which key of which owner. It is pure NumPy.

Each feature's ids are dealt out to the shards in equal runs. A shard wishes for each of its distinct keys
once, and an owner serves each distinct key that is wished for once. `_exchange` describes the slots.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfront._io.store._table_file import shard_of
from jaxfront.embedding._batch._bags import Bags
from jaxfront.embedding._batch._keys import SMALL_BATCH, deduplicate
from jaxfront.embedding._batch._request import Request
from jaxfront.embedding._mesh._placement import grouped
from jaxfront.pallas.cache._layout import KEY_WORDS

# After its key, a wish holds how often the key came, who wants it of whom, and its number between those two.
_COUNT, _SOURCE, OWNER, _RANK, WISH_WORDS = range(KEY_WORDS, KEY_WORDS + 5)


class Asked(NamedTuple):
    """The wishes of the shards that hold a request's ids."""

    wishes: np.ndarray
    numbers: np.ndarray
    """For each key of the request, the number of its wish, or one past the last where it is masked."""
    ids_each: int
    """How many ids each of the shards holds."""

    def positions(self, slots_each: int, shards: int) -> np.ndarray:
        slots = self.wishes[:, OWNER] * slots_each + self.wishes[:, _RANK]
        return np.append(slots, shards * slots_each).astype(np.int32)[self.numbers]


def ask(request: Request, sources: range, shards: int) -> Asked:
    sizes = [math.prod(shape) for shape in request.shapes.values()]
    shares = [-(-size // len(sources)) for size in sizes]
    starts = np.cumsum([0, *sizes]).tolist()
    numbers, wishes, total = np.empty(len(request.keys), np.int64), [], 0
    for turn, source in enumerate(sources):
        runs = [
            np.arange(start + turn * share, start + min((turn + 1) * share, size))
            for start, share, size in zip(starts, shares, sizes, strict=False)
        ]
        held = np.concatenate([np.empty(0, np.int64), *runs])
        keys, counts, positions = deduplicate(request.keys.take(held, axis=0))
        own = np.empty((np.count_nonzero(counts), WISH_WORDS), np.uint32)
        own[:, :KEY_WORDS], own[:, _COUNT], own[:, _SOURCE] = keys[: len(own)], counts[: len(own)], source
        own[:, OWNER] = owners = shard_of(keys[: len(own)], shards)
        for group in grouped(owners, shards):
            own[group, _RANK] = np.arange(len(group))
        numbers[held] = np.where(positions < len(own), total + positions.astype(np.int64), -1)
        wishes.append(own)
        total += len(own)
    numbers[numbers < 0] = total
    return Asked(np.concatenate(wishes), numbers, sum(shares))


class Owed(NamedTuple):
    """The distinct keys wished of one owner, how often each came, and each wish with its key's place."""

    keys: np.ndarray
    counts: np.ndarray
    wishes: np.ndarray
    positions: np.ndarray

    @property
    def slots_needed(self) -> int:
        """The most keys that any one shard wants."""
        return int(self.wishes[:, _RANK].max()) + 1 if len(self.wishes) else 0

    def padded(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        keys, counts = np.zeros((size, KEY_WORDS), np.uint32), np.zeros(size, np.uint32)
        keys[: len(self.keys)], counts[: len(self.keys)] = self.keys, self.counts
        return keys, counts

    def wanted(self, size: int, slots_each: int, shards: int) -> np.ndarray:
        wanted = np.full(shards * slots_each, size, np.int32)
        wanted[self.wishes[:, _SOURCE] * slots_each + self.wishes[:, _RANK]] = self.positions
        return wanted


def owe(wishes: np.ndarray, owners: range, shards: int) -> list[Owed]:
    owed, by_owner = [], grouped(wishes[:, OWNER].astype(np.min_scalar_type(shards)), shards)
    for group in by_owner[owners.start : owners.stop]:
        own = wishes.take(group, axis=0)
        keys, _, positions = deduplicate(np.ascontiguousarray(own[:, :KEY_WORDS]))
        counts = np.bincount(positions, own[:, _COUNT]).astype(np.uint32)
        owed.append(Owed(keys[: len(counts)], counts, own, positions))
    return owed


def slots_for(total: int, ids_each: int, needed: int, shards: int) -> int:
    """The slots between two shards. As with `padded_size`, a small batch gets room for the worst case."""
    if total <= SMALL_BATCH:
        return max(ids_each, 1)
    return 1 << (max(-(-SMALL_BATCH // shards), needed) - 1).bit_length()


def renumbered(bags: Bags, first: int, total: int) -> Bags:
    """Ragged bags whose numbers start at `first`, among `total`."""
    if bags.lengths is None:
        return bags
    return bags._replace(numbers=np.where(bags.numbers < bags.lengths.size, bags.numbers + first, total))


def concatenated(requests: Sequence[Request]) -> Request:
    """Several processes' requests as one, each feature's joined along the first axis."""

    def join(arrays: Sequence[np.ndarray | None]) -> np.ndarray | None:
        return None if arrays[0] is None else np.concatenate([np.atleast_1d(array) for array in arrays])

    first, keys, shapes, bags = requests[0], [np.empty((0, KEY_WORDS), np.uint32)], {}, {}
    by_request = [request.parts(request.keys) for request in requests]
    for name, shape in first.shapes.items():
        keys += [parts[name].reshape(-1, KEY_WORDS) for parts in by_request]
        shapes[name] = (sum(math.prod(request.shapes[name][:1]) for request in requests), *shape[1:])
    for name in first.bags:
        each = [request.bags[name] for request in requests]
        starts = np.cumsum([0, *(np.size(part.lengths) for part in each)]).tolist()
        each = [renumbered(part, start, starts[-1]) for part, start in zip(each, starts, strict=False)]
        bags[name] = Bags(*map(join, zip(*each, strict=True)))
    return Request(np.concatenate(keys), shapes, bags, first.is_bare)
