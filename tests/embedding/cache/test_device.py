"""What a GPU needs of the device cache, shown on the CPU backend."""

import jax
import numpy as np
import pytest

from jaxfront.embedding._cache.device import _directory, _records
from jaxfront.embedding._cache.device._cache import DeviceCache
from jaxfront.embedding._records._fields import Field
from jaxfront.pallas.cache._layout import Tick
from tests.embedding.optimizers import ADAM


def test_a_step_waits_once_after_its_own_work_is_queued_and_only_for_the_victims(make_table, monkeypatch):
    table = make_table(cache_rows=65_536, optimizer=ADAM, implementation="xla")
    events, get, gradient = [], jax.device_get, jax.jit(lambda batch: batch.rows)
    monkeypatch.setattr(jax, "device_get", lambda tree: (events.append(jax.tree.leaves(tree)), get(tree))[1])
    monkeypatch.setattr(jax, "block_until_ready", pytest.fail)
    for batch in table.prefetch(np.arange(start, start + 16_000) for start in (0, 5000, 6000)):
        events.append("step")
        table.update(batch, gradient(batch))
    assert events[::2] == ["step"] * 3
    assert [sum(len(array) for array in wait if array.ndim == 2) for wait in events[1::2]] == [
        16_384,
        8192,
        4096,
    ]


@pytest.mark.parametrize("misses", [0, 1, 4097, 2**17, 300_000])
def test_a_large_batch_pads_its_misses_by_less_than_a_small_block(misses):
    device_cache = DeviceCache(1, 4, 0, "xla")
    assert {size for _, size in device_cache._blocks(1, 2**20)} == {4096, 2**17}
    blocks = device_cache._blocks(misses, 2**20)
    assert [number for block, _ in blocks for number in range(misses)[block]] == list(range(misses))
    assert sum(size for _, size in blocks) < misses + 4096


def test_the_cache_s_arrays_are_updated_in_place():
    def array(*shape, dtype=np.uint32):
        return jax.ShapeDtypeStruct(shape, dtype)

    directory, records, tick = array(5, 8192, 128), array(8192 * 128, 64), Tick(array(), array())
    slots, keys, field = array(256, dtype=np.int32), array(256, 3), Field(5, 8, "uint32")
    for program in (
        _directory.ops_of("xla").lookup.lower(directory, keys, array(256), tick, 2),
        _directory._choose_victims.lower(directory, keys, tick),
        _directory._insert.lower(directory, slots, keys, array(256), tick),
        _directory.erase.lower(directory, slots),
        _records.write_misses.lower(records, array(512, 8, dtype=np.float32), slots, slots, array(256, 64)),
        _records.write.lower(records, slots, [array(256, 8)], (field,)),
    ):
        memory = program.compile().memory_analysis()
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < 2**22
