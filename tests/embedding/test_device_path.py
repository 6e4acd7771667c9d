"""What a GPU needs of the device cache, shown on the CPU backend."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxfront.embedding import _table
from jaxfront.embedding._batch._segments import add_up, spread
from jaxfront.embedding._cache import _device as cache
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
    device_cache = cache.DeviceCache(1, 4, 0, "xla")
    assert {size for _, size in device_cache._blocks(1, 2**20)} == {4096, 2**17}
    blocks = device_cache._blocks(misses, 2**20)
    assert [number for block, _ in blocks for number in range(misses)[block]] == list(range(misses))
    assert sum(size for _, size in blocks) < misses + 4096


def test_the_cache_s_arrays_are_updated_in_place():
    def array(*shape, dtype=np.uint32):
        return jax.ShapeDtypeStruct(shape, dtype)

    directory, records, tick = array(5, 8192, 128), array(8192 * 128, 64), cache.Tick(array(), array())
    slots, keys, field = array(256, dtype=np.int32), array(256, 3), cache.Field(5, 8, "uint32")
    for program in (
        cache.ops_of("xla").lookup.lower(directory, keys, array(256), tick, 2),
        cache._choose_victims.lower(directory, keys, tick),
        cache._insert.lower(directory, slots, keys, array(256), tick),
        cache._erase.lower(directory, slots),
        cache._arrive.lower(records, array(512, 8, dtype=np.float32), slots, slots, array(256, 64)),
        cache._write.lower(records, slots, [array(256, 8)], (field,)),
    ):
        memory = program.compile().memory_analysis()
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < 2**22


@pytest.mark.parametrize("count", [0, 1, 37])
def test_adding_up_by_position_is_a_scatter_add_that_keeps_a_nan_to_its_row(count):
    random = np.random.default_rng(count)
    positions, values = random.integers(0, 9, count, np.int32), random.standard_normal((count, 2), np.float32)
    values[:1] = np.nan
    expected = np.zeros((9, 2))
    np.add.at(expected, positions, values)
    np.testing.assert_allclose(
        jax.jit(add_up, static_argnums=0)(8, values, positions), expected[:8], atol=1e-6
    )


def test_spreading_can_be_differentiated_twice_and_mapped():
    positions, rows = np.array([2, 0, 2, 3], np.int32), np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    first = jax.grad(lambda rows: (spread(rows, positions) ** 3).sum())
    second = jax.jit(jax.vmap(jax.grad(lambda rows: first(rows).sum())))
    np.testing.assert_array_equal(second(rows), 6 * rows * np.array([[[1], [0], [2]]]))


@pytest.mark.parametrize(
    ("implementation", "platform", "has_one"),
    [("xla", "cpu", False), ("cpu", "gpu", False), ("cpu", "cpu", True)],
)
def test_a_device_s_gradients_have_no_scatter_that_adds(
    make_table, monkeypatch, implementation, platform, has_one
):
    monkeypatch.setattr(_table, "default_device", lambda: SimpleNamespace(platform=platform))
    batch = make_table(implementation=implementation).lookup(
        {"a": [1, 1, 2], "b": [[3, 3]]}, lengths={"a": [3]}
    )
    step = jax.value_and_grad(lambda rows: sum(bag.sum() for bag in batch.pool(rows, "mean").values()))
    assert ("scatter-add" in str(jax.make_jaxpr(step)(batch.rows))) == has_one
    gradient = jax.jit(step)(batch.rows)[1]
    np.testing.assert_allclose(np.sort(gradient[:, 0])[-4:], [0, 1 / 3, 2 / 3, 1], rtol=1e-6)
