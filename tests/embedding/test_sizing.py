"""The estimates, against a real table."""

import numpy as np
import pytest

from jaxfront import embedding
from tests.embedding.optimizers import ADAGRAD


@pytest.mark.parametrize("rows", [100, 1000])
@pytest.mark.parametrize("host_rows", [None, 300])
def test_the_memory_estimate_is_what_a_table_holds(make_table, tmp_path, rows, host_rows):
    table = make_table(optimizer=ADAGRAD, host_rows=host_rows, disk=host_rows and tmp_path)
    table.lookup(np.arange(rows))
    table.lookup([])  # It spills what the last batch left.
    (shard,) = table._store.shards
    host = shard.tiers.host
    assert embedding.estimate_memory(rows, dim=4, state_values=4, cache_rows=128, host_rows=host_rows) == (
        table.stats.bytes_to_cache,
        host.records[: len(host)].nbytes,
        shard.index.entries[: len(shard.index)].nbytes,
    )


def test_one_shard_exchanges_nothing():
    assert embedding.estimate_traffic(1000, dim=4, shards=1) == (0, 0)


def test_a_bad_size_is_refused_by_name():
    with pytest.raises(ValueError, match="state_values is -1"):
        embedding.estimate_memory(1, dim=4, cache_rows=1, state_values=-1)
    with pytest.raises(ValueError, match="shards is 0"):
        embedding.estimate_traffic(1, dim=4, shards=0)
