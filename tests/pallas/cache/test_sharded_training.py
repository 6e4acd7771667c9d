"""The sharded table's GPU path, with a data-parallel model, compiled for eight H100s."""

import re
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
from jax.sharding import PartitionSpec

from jaxfront import embedding
from jaxfront.embedding._cache.device import _directory, _records
from jaxfront.embedding._cache.policy._names import DECAY
from jaxfront.embedding._mesh._exchange import Exchange
from jaxfront.embedding._mesh._placement import Placement
from jaxfront.embedding._rows._optimizer import RowOptimizer
from jaxfront.pallas.cache._layout import PLANES, WAYS, Tick

GPUS, DIM, BUCKETS, KEYS = 8, 64, 2**19, 8192
# Each doubling of these adds kernels to the gradient's scan. test_training.py compiles one of full length.
SLOTS, PAIRS = 16, 32
COLLECTIVE = r" (all-reduce|all-gather|(?:ragged-)?all-to-all|reduce-scatter|collective-[a-z]+)(?:-start)?\("


def on_each(lines, *shape, dtype=np.uint32):
    return jax.ShapeDtypeStruct((GPUS * lines, *shape), dtype)


def test_eight_h100s_exchange_rows_and_gradients_and_never_the_table(compile_for):
    # The table launches each device's cache ops itself. Here they join the step under `shard_map`.
    def whole_step(directory, records, asked, requested, positions, tick, tower):
        with ThreadPoolExecutor(1) as outside_the_trace:
            optimizer = outside_the_trace.submit(RowOptimizer, optax.adagrad(0.1), DIM, fuse=False).result()
        ops, fields = _directory.ops_of("pallas"), tuple(optimizer.fields)
        by_device = {"in_specs": PartitionSpec("devices"), "out_specs": PartitionSpec("devices")}

        def serve(directory, records, keys, counts, misses, scores, where, arrivals):
            directory, slots = ops.lookup(directory, keys, counts, tick, DECAY)
            (rows,) = _records.read(records, slots, fields[:1])
            directory, given, victims = ops.evict(directory, misses, scores, tick)
            evicted = _records.read_victims(records, given, victims)
            records, rows = _records.write_misses(records, rows, given, where, arrivals)
            return directory, records, slots.at[where].set(given, unique_indices=True), rows, evicted

        def update(records, slots, grads):
            values, _ = optimizer.step(_records.read(records, slots, fields), [], grads)
            return _records.write(records, slots, values, fields)

        directory, records, slots, rows, evicted = jax.shard_map(serve, **by_device, check_vma=False)(
            directory, records, *asked
        )
        exchange = Exchange(requested, Placement(jax.sharding.get_abstract_mesh(), ("devices",)))
        batch = embedding.Batch(rows, positions, {}, asked[0], None, True, exchange)

        def loss(tower, rows):
            vectors = batch.gather(rows)
            return jax.nn.softplus(-(vectors["user"] @ tower * vectors["item"]).sum(1)).sum()

        tower_grads, grads = jax.grad(loss, (0, 1))(tower, rows)
        records = jax.shard_map(update, **by_device, check_vma=False)(records, slots, grads)
        return directory, records, evicted, tower - 0.1 * tower_grads

    records, word = on_each(BUCKETS * WAYS, 2 * DIM), jax.ShapeDtypeStruct((), np.uint32)
    misses = on_each(4096, 3), on_each(4096), on_each(4096, dtype=np.int32), on_each(4096, 2 * DIM)
    program = compile_for(
        "h100",
        whole_step,
        *(on_each(PLANES, BUCKETS, WAYS), records, (on_each(KEYS, 3), on_each(KEYS), *misses)),
        on_each(GPUS * SLOTS, dtype=np.int32),
        {name: on_each(PAIRS, dtype=np.int32) for name in ("user", "item")},
        *(Tick(word, word), jax.ShapeDtypeStruct((DIM, DIM), np.float32)),
        donate_argnums=(0, 1),
        count=GPUS,
        split=range(5),
        name="training step on 8 GPUs",
    )
    assert len(program.kernels) >= 2
    program.assert_no_spills()
    program.assert_no_float_atomics()
    program.assert_no_expanded_scatters()
    found = re.findall(rf"= \(*\w+\[([\d,]*)\].*?{COLLECTIVE}", program.hlo)
    assert len(found) == len(re.findall(COLLECTIVE, program.hlo))
    sizes = sorted((name, np.prod([int(size) for size in shape.split(",")])) for shape, name in found)
    assert sizes == [("all-reduce", DIM * DIM), *[("all-to-all", GPUS * SLOTS * DIM)] * 2]
    assert program.aliased_nbytes >= 4 * records.size // GPUS
    assert program.output_nbytes < 2 * 4 * records.size // GPUS
