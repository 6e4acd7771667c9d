"""The table's whole GPU path: interpreted end to end, and compiled for an H100."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax

from jaxfront import embedding
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train._step import Step
from jaxfront._jobs.train.input._pairs import Example
from jaxfront.embedding._cache.device import _directory, _records
from jaxfront.embedding._cache.policy._names import DECAY
from jaxfront.embedding._rows._optimizer import RowOptimizer
from jaxfront.pallas.cache._layout import PLANES, WAYS, Tick


def array(*shape, dtype=np.uint32):
    return jax.ShapeDtypeStruct(shape, dtype)


def test_a_small_training_run_has_the_reference_s_bits(unoptimised):
    gradient = jax.jit(lambda batch: jax.grad(lambda rows: (batch.gather(rows) ** 3).sum())(batch.rows))

    def train(implementation):
        table = embedding.Table(4, cache_rows=128, optimizer=optax.adam(0.1), implementation=implementation)
        for batch in table.prefetch(np.random.default_rng(0).integers(-110, 110, (4, 128)) << 31):
            table.update(batch, gradient(batch))
            table.delete(table.ids()[:3])
        assert table.implementation == implementation
        return table.export_arrays(), table.stats

    (found, stats), (expected, expected_stats) = train("pallas_interpreter"), train("xla")
    np.testing.assert_equal(found, expected)
    assert stats == expected_stats
    assert min(stats.hits, stats.evictions) > 20


def test_the_main_job_s_whole_step_compiles_with_no_float_atomics(compile_for):
    def whole_step(
        directory, records, keys, counts, tick, misses, scores, where, arrivals, positions, dense, data
    ):
        with ThreadPoolExecutor(1) as outside_the_trace:
            optimizer = outside_the_trace.submit(RowOptimizer, optax.adagrad(0.1), 64, fuse=False).result()
        ops = _directory.ops_of("pallas")
        fields = tuple(optimizer.fields)
        directory, slots = ops.lookup(directory, keys, counts, tick, DECAY)
        (rows,) = _records.read(records, slots, fields[:1])
        directory, given, victims = ops.evict(directory, misses, scores, tick)
        evicted = _records.read_victims(records, given, victims)
        records, rows = _records.write_misses(records, rows, given, where, arrivals)
        batch = embedding.Batch(rows, positions, {}, keys, None, True)
        dense, grads, fingerprints = Step(TrainOptions())(dense, batch, data)
        slots = slots.at[where].set(given, unique_indices=True)
        values, _ = optimizer.step(_records.read(records, slots, fields), [], grads)
        return directory, _records.write(records, slots, values, fields), evicted, dense, fingerprints

    users, items, buckets = array(512, dtype=np.int32), array(768, dtype=np.int32), 2**19
    program = compile_for(
        "h100",
        whole_step,
        *(array(PLANES, buckets, WAYS), array(buckets * WAYS, 128)),
        *(array(2048, 3), array(2048), Tick(array(), array())),
        *(array(2048, 3), array(2048), array(2048, dtype=np.int32), array(2048, 128)),
        {"user": users, "item": items},
        jax.eval_shape(Step(TrainOptions()).initial),
        Example(users, items, array(768, dtype=np.float32), array(256, dtype=np.float32)),
        donate_argnums=(0, 1),
        name="training step",
    )
    assert len(program.kernels) >= 2
    program.assert_no_spills()
    program.assert_no_float_atomics()
    program.assert_no_expanded_scatters()
