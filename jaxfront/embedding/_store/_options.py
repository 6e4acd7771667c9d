"""Checks a new table's options, and makes its store."""

import os
from pathlib import Path
from typing import NamedTuple

from jax.sharding import Mesh

from jaxfront._core._dispatch import choose, default_device
from jaxfront._core._errors import InputError, whole_number
from jaxfront.embedding._cache._op import CACHE
from jaxfront.embedding._cache.policy._names import policy_code
from jaxfront.embedding._host._memory import Spill
from jaxfront.embedding._mesh._placement import Placement, on_first_device, processes_of
from jaxfront.embedding._rows._initializer import Initializer, InitialRows
from jaxfront.embedding._rows._optimizer import Optimizer, RowOptimizer
from jaxfront.embedding._shard._options import ShardOptions
from jaxfront.embedding._store._state import Store
from jaxfront.embedding._types import Folder
from jaxfront.pallas.cache._layout import WAYS


class RowOptions(NamedTuple):
    """The options of `Table` that decide its rows, as the user gave them."""

    dim: int
    optimizer: Optimizer
    seed: int
    initializer: Initializer
    min_count: int


class TierOptions(NamedTuple):
    """Those that decide where the rows are kept."""

    cache_rows: int
    policy: str
    host_rows: int | None
    disk: Folder | None
    implementation: str | None
    mesh: Mesh | None
    axis_name: str | None


def new_store(rows: RowOptions, tiers: TierOptions) -> Store:
    """An empty store. With several processes, all must give the same options."""
    placement = Placement.of(tiers.mesh, tiers.axis_name)
    with processes_of(placement).together("Table") as barrier, on_first_device(placement):
        options = _checked(rows, tiers, placement.count if placement else 1)
        sorts_to_add = options.implementation != "cpu" or default_device().platform != "cpu"
        store = Store(options, placement, sorts_to_add=sorts_to_add)
        barrier.settings = options.stored() | {
            "cache_rows": int(tiers.cache_rows),
            "implementation": options.implementation,
            "The optimizer's state": options.optimizer.leaves,
        }
        barrier.note["table"] = store.serials.table
    store.number = barrier.notes[0]["table"]
    return store


def _checked(rows: RowOptions, tiers: TierOptions, shards: int) -> ShardOptions:
    dim = whole_number("dim", rows.dim, minimum=1)
    cache_rows = whole_number("cache_rows", tiers.cache_rows, minimum=1, maximum=(2**31 - WAYS) * shards)
    seed = whole_number("seed", rows.seed, minimum=0, maximum=2**64 - 1)
    policy = policy_code(tiers.policy)
    implementation = choose(CACHE, tiers.implementation)
    return ShardOptions(
        dim=dim,
        buckets=-(-cache_rows // (WAYS * shards)),
        policy=policy,
        implementation=implementation,
        initial_rows=InitialRows(rows.initializer, dim, seed),
        optimizer=RowOptimizer(rows.optimizer, dim, fuse=implementation == "cpu"),
        min_count=whole_number("min_count", rows.min_count, minimum=1, maximum=2**62),
        spill=_spill(tiers.host_rows, tiers.disk, shards),
    )


def _spill(host_rows: object, disk: object, shards: int) -> Spill | None:
    if host_rows is None and disk is None:
        return None
    if host_rows is None or not isinstance(disk, str | os.PathLike):
        raise InputError(
            f"host_rows is {host_rows!r} and disk is {disk!r}. Give both or neither: the rows beyond "
            "host_rows go into the folder disk."
        )
    return Spill(whole_number("host_rows", host_rows, minimum=0) // shards, Path(disk))
