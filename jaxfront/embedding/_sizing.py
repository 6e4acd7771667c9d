"""What a table will hold and move, worked out before there is one."""

from typing import NamedTuple

from jaxfront._core._errors import whole_number
from jaxfront.embedding._host._entries import ENTRY
from jaxfront.embedding._mesh._routing import REQUEST_WORDS, slots_for


class MemoryEstimate(NamedTuple):
    """The least memory that a table writes, over all its shards.

    Attributes:
        cache_nbytes: The cached rows with their optimizer state, on the device that holds the cache.
        host_nbytes: The other rows that are in host memory, with their state.
        index_nbytes: The index of all keys, which is always in host memory.
    """

    cache_nbytes: int
    host_nbytes: int
    index_nbytes: int


class TrafficEstimate(NamedTuple):
    """The size on each device of the buffers of a sharded lookup's all-to-alls.

    Attributes:
        ids_nbytes: The ids that go to their owners.
        rows_nbytes: The rows that come back. Their gradients take as much again.
    """

    ids_nbytes: int
    rows_nbytes: int


def estimate_memory(
    rows: int, *, dim: int, cache_rows: int, state_values: int = 0, host_rows: int | None = None
) -> MemoryEstimate:
    """Returns a lower bound on the memory of a table that holds so many rows.

    Args:
        rows: How many keys have a row.
        dim: As for `Table`.
        cache_rows: As for `Table`.
        state_values: How many values the optimizer keeps for each row: `dim` for Adagrad, `2 * dim` for Adam.
        host_rows: As for `Table`.

    Example:
        >>> from jaxfront import embedding
        >>> embedding.estimate_memory(1000, dim=4, cache_rows=128)
        MemoryEstimate(cache_nbytes=2048, host_nbytes=13952, index_nbytes=40000)
    """
    rows = whole_number("rows", rows, minimum=0)
    values = whole_number("dim", dim, minimum=1) + whole_number("state_values", state_values, minimum=0)
    cached = min(rows, whole_number("cache_rows", cache_rows, minimum=1))
    on_host = rows - cached
    if host_rows is not None:
        on_host = min(on_host, whole_number("host_rows", host_rows, minimum=0))
    return MemoryEstimate(4 * values * cached, 4 * values * on_host, ENTRY.itemsize * rows)


def estimate_traffic(ids_per_shard: int, *, dim: int, shards: int) -> TrafficEstimate:
    """Returns what a lookup on a mesh exchanges, if its ids are distinct and hash evenly.

    Args:
        ids_per_shard: A batch's ids on each device, over all features.
        dim: As for `Table`.
        shards: How many devices share the table. One exchanges nothing.
    """
    ids = whole_number("ids_per_shard", ids_per_shard, minimum=1)
    row_nbytes = 4 * whole_number("dim", dim, minimum=1)
    if (shards := whole_number("shards", shards, minimum=1)) == 1:
        return TrafficEstimate(0, 0)
    slots = slots_for(shards * ids, ids, -(-ids // shards), shards)
    return TrafficEstimate(4 * REQUEST_WORDS * ids, shards * slots * row_nbytes)
