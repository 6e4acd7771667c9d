"""Run by test_mesh.py as `on_a_mesh.py FOLDER CHECK...`, in one process of many devices or in several.

Every process compares the sharded table, to which it gives its own ids, with a whole one of its own.
"""

import dataclasses
import errno
import functools
import json
import os
import re
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfront import embedding
from jaxfront._core import _mesh
from jaxfront._io.store._table_file import shard_of
from jaxfront.embedding._batch._keys import feature_tag
from jaxfront.embedding._store import _options
from tests import unoptimised

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
unoptimised.for_this_process()
_options.RowOptimizer = functools.cache(_options.RowOptimizer)

_mesh._ROUND_NBYTES = 8192  # Long messages take several rounds.

ME, PROCESSES, DEVICES = jax.process_index(), jax.process_count(), jax.device_count()
FOLDER, ADAM, SGD = Path(sys.argv[1]), optax.adam(0.01), optax.sgd(0.01)


def mesh_of(count=DEVICES):
    return Mesh(np.array(jax.devices()[:count]), ("data",))


def make(mesh=None, **options):
    return embedding.Table(**{"dim": 4, "cache_rows": 128, "optimizer": ADAM, "mesh": mesh, **options})


def restore(name, mesh=None, **options):
    return embedding.Table.restore(
        FOLDER / name, **{"cache_rows": 128, "optimizer": ADAM, **options}, mesh=mesh
    )


def own(tree):
    return jax.tree.map(lambda array: np.array_split(array, PROCESSES)[ME] if array.ndim else array, tree)


def whole(tree):
    return jax.tree.map(
        lambda x: (
            np.asarray(x) if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True)
        ),
        tree,
    )


def contents(table):
    return np.sort(np.concatenate(list(table.scan())), order=["feature", "id"])


def assert_same(table, reference, tolerance=0):
    """This process's keys have the reference's rows, optimizer state, frequencies and versions."""
    ours, theirs = contents(table), contents(reference)
    keys = theirs.view(np.uint32).reshape(len(theirs), -1)[:, :3]
    theirs = theirs[np.isin(shard_of(keys, table._store.shard_count), table._store.shard_numbers)]
    assert (len(table), table.step) == (len(reference), reference.step)
    for name in theirs.dtype.names:
        if ours[name].dtype.kind == "f":
            np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(ours[name], theirs[name], err_msg=name)
    for shard in table._store.shards:
        np.testing.assert_equal(
            *jax.device_get((shard.shared_state, reference._store.shards[0].shared_state))
        )


def ids_at(step):
    random = np.random.default_rng(step)
    return {"user": random.zipf(1.1, 240) % 3000, "item": random.integers(-900, 900, (240, 2)) << 33}


@jax.jit
def gradient(batch):
    def loss(rows):
        vectors = batch.gather(rows)
        return jax.nn.softplus((vectors["user"][:, None] * vectors["item"]).sum(-1)).sum()

    return jax.grad(loss)(batch.rows)


def train(table, steps, gradient=gradient, depth=2):
    pick = own if table._store.shard_count > 1 else lambda ids: ids
    for batch in table.prefetch((pick(ids_at(step)) for step in steps), depth=depth):
        table.update(batch, gradient(batch))
    return table


def by_key(batch):
    """A gradient that is the same for a key wherever it lies."""
    return batch.rows


def training_matches_one_device_and_repeats(*counts):
    reference = train(make(optimizer=SGD), range(6))
    for count in counts or [DEVICES]:
        compiled = gradient._cache_size()
        table = train(make(mesh_of(count), optimizer=SGD), range(6))
        assert_same(table, reference, 1e-6)
        stats, expected = table.stats, reference.stats
        assert stats.hits + stats.misses == expected.hits + expected.misses
        assert (stats.evictions > 0, table.cache_rows) == (True, 128 * count)
        tuned = make(mesh_of(count), optimizer=SGD, cache_rows=8192, policy="lru")
        np.testing.assert_array_equal(contents(train(tuned, range(6), depth=0)), contents(table))
        assert gradient._cache_size() == compiled + 1


def the_same_gradients_give_the_same_bits():
    def run(mesh, pick):
        table = make(mesh, min_count=2, host_rows=64, disk=FOLDER / "disk")
        for step in range(0, 6, 2):
            batches = [table.lookup(pick(ids_at(step + turn))) for turn in range(2)]
            table.update(batches, [batches[0].rows, whole(batches[1].rows)])
        return train(table, range(2), by_key)

    table = run(mesh_of(), own)
    assert_same(table, run(None, lambda ids: ids))
    assert table.stats.bytes_from_disk > 0


def caches_on_the_devices_match_one_device():
    with jax.set_mesh(mesh_of()):
        table = train(make(mesh_of(), optimizer=SGD, implementation="xla"), range(3))
    assert [shard.tiers.cache._records.device for shard in table._store.shards] == jax.local_devices()
    assert table.stats.evictions > 0
    assert_same(table, train(make(optimizer=SGD), range(3)), 1e-6)


def a_batch_all_on_one_shard_drops_nothing():
    keys = np.zeros((200_000, 3), np.uint32)
    keys[:, 0], keys[:, 2] = np.arange(len(keys)), feature_tag("")
    ids = np.flatnonzero(shard_of(keys, DEVICES) == DEVICES - 1)
    for size in (240, 9600):
        table, reference = make(mesh_of(), optimizer=SGD), make(optimizer=SGD)
        for each, given in ((table, own(ids[:size])), (reference, ids[:size])):
            batch = each.lookup(given)
            grads, vectors = jax.jit(
                lambda batch: jax.grad(lambda rows: ((v := batch.gather(rows)).sum(), v), has_aux=True)(
                    batch.rows
                )
            )(batch)
            np.testing.assert_array_equal(whole(vectors), reference.read(ids[:size]))
            each.update(batch, grads)
        assert len(table._store.shards[-1]) == (size if ME == PROCESSES - 1 else 0)
        assert len(table) == size
        np.testing.assert_array_equal(table.read(ids[:size]), reference.read(ids[:size]))


def the_step_moves_rows_by_all_to_all_alone():
    table = make(mesh_of())
    batch = table.lookup(own(ids_at(0)))
    by_shard = NamedSharding(mesh_of(), PartitionSpec("data"))
    assert batch.rows.sharding.is_equivalent_to(by_shard, 2)
    assert gradient(batch).sharding.is_equivalent_to(by_shard, 2)
    assert np.count_nonzero(whole(batch.rows).any(1)) == len(table)
    hlo = gradient.lower(batch).compile().as_text()
    assert re.findall(r" (all-[a-z-]+|collective-permute|reduce-scatter)\(", hlo) == ["all-to-all"] * 2
    estimate = embedding.estimate_traffic(720 // DEVICES, dim=4, shards=DEVICES)
    assert estimate.rows_nbytes == 4 * 4 * batch._exchange.slots


def bags_and_masks_match_one_device(kind, lines=24, sorts_to_add=0):
    mesh, axis_name = {
        "explicit": (jax.make_mesh((2, DEVICES // 2), ("a", "b")), None),
        "one_axis": (jax.make_mesh((2, DEVICES // 2), ("a", "b")), "a"),
        "reversed": (Mesh(np.array(jax.devices()[::-1]), ("data",)), None),
    }[kind]
    random = np.random.default_rng(0)
    lengths = random.integers(0, 5, lines)
    ids = {"padded": random.integers(0, 40, (lines, 3)), "ragged": random.integers(0, 40, lengths.sum())}
    mask = jax.tree.map(lambda array: random.random(array.shape) < 0.8, ids)
    weights = jax.tree.map(lambda array: random.random(array.shape), ids)
    mine = np.array_split(np.arange(lines), PROCESSES)[PROCESSES - 1 - ME if kind == "reversed" else ME]
    picks = {"padded": mine, "ragged": np.isin(np.repeat(np.arange(lines), lengths), mine)}

    @jax.jit
    def step(batch):
        def loss(rows):
            pooled = batch.pool(rows, {"padded": "sqrtn", "ragged": "mean"})
            return (pooled["padded"] * pooled["ragged"]).sum(), (pooled, batch.gather(rows)["padded"])

        return jax.grad(loss, has_aux=True)(batch.rows)

    reference = make(optimizer=SGD)
    batch = reference.lookup(ids, mask=mask, weights=weights, lengths={"ragged": lengths})
    grads, expected = step(batch)
    reference.update(batch, grads)
    ids, mask, weights = (jax.tree.map(np.ndarray.__getitem__, tree, picks) for tree in (ids, mask, weights))
    with jax.set_mesh(mesh if kind == "explicit" else None):
        table = make(mesh, axis_name=axis_name, optimizer=SGD)
        batch = table.lookup(ids, mask=mask, weights=weights, lengths={"ragged": lengths[mine]})
        grads, found = step(dataclasses.replace(batch, _sorts_to_add=bool(sorts_to_add)))
        table.update(batch, grads)
        table.save(FOLDER / "bags", overwrite=True)
        assert_same(table, restore("bags", optimizer=SGD))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), whole(found), whole(expected))
    assert_same(table, reference, 1e-6)
    assert table._store.shard_count == (2 if axis_name else mesh.size)


def ids_of_any_shape_gather_their_rows():
    table, reference = make(jax.make_mesh((DEVICES,), ("data",))), make()
    ids = {
        "none": np.zeros((0, 2), int),
        "few": np.arange(3),
        "odd": np.arange(35).reshape(7, 5),
        "one": np.int64(7),
    }
    for given in (ids, ids["none"], {}):
        batch = table.lookup(own(given), insert=False)
        expected = reference.read(given)
        if given is ids and PROCESSES > 1:
            expected["one"] = np.stack([expected["one"]] * PROCESSES)
        np.testing.assert_equal(whole(batch.gather(whole(batch.rows))), expected)
    assert len(table) == table.stats.misses == 0


def bulk_calls_match_one_device():
    table, reference = train(make(mesh_of()), range(3), by_key), train(make(), range(3), by_key)
    ids = {"user": np.arange(-50, 250) % 170, "new": np.array([2**63 - 1, -(2**63), 5])}
    rows = jax.tree.map(lambda array: np.arange(4.0 * len(array)).reshape(-1, 4), ids)
    table.write(own(ids), own(rows))
    reference.write(ids, rows)
    np.testing.assert_equal(table.read(ids), reference.read(ids))
    np.testing.assert_equal(table.read({} if ME else ids), reference.read({} if ME else ids))
    gone = {"user": np.arange(40)}
    assert table.delete(own(gone)) == reference.delete(gone) > 0
    assert table.expire(max_age=1, min_norm=0.1) == reference.expire(max_age=1, min_norm=0.1) > 0
    assert_same(table, reference)
    np.testing.assert_equal(table.export_arrays(), reference.export_arrays(table.ids()))
    assert all((np.diff(each.astype(float)) > 0).all() for each in table.ids().values())

    copy, reference_copy, arrays = make(mesh_of()), make(), reference.export_arrays()
    copy.import_arrays(*([{}] * 4 if ME else arrays), step=3)
    reference_copy.import_arrays(*arrays, step=3)
    assert_same(copy, reference_copy)
    assert list(copy.ids()) == ["item", "new", "user"]


def a_checkpoint_restores_on_any_mesh():
    # Two processes have unequal numbers of three shards.
    others = [mesh_of(3), mesh_of(1) if PROCESSES == 1 else Mesh(np.array(jax.devices()[::-2]), ("data",))]
    reference = train(make(min_count=2), range(3), by_key)
    table = train(make(mesh_of(), min_count=2), range(3), by_key)
    spread = jax.jit(
        lambda: jnp.arange(24.0), out_shardings=NamedSharding(mesh_of(), PartitionSpec("data"))
    )()
    saved = table.save(FOLDER / "moved", extra={"spread": spread, "total": spread.sum()})
    assert (saved.incremental, saved.rows) == (False, len(reference))
    for turn, mesh in enumerate([*others, mesh_of()]):
        table = restore("moved", mesh, cache_rows=128 + 3000 * turn)
        np.testing.assert_equal(table.extra, {"spread": np.arange(24.0), "total": 276})
        for each in (table, reference):
            each.delete({"user": np.arange(turn, 20, 3)})
            train(each, [3 + turn], by_key)
        assert_same(table, reference)
        assert table.stats.hits > 0
        saved = table.save(FOLDER / "moved", extra=table.extra, incremental=True)
        assert saved.incremental
        assert 0 < saved.rows < len(table)
        assert_same(restore("moved"), reference)


def a_table_outlives_the_mesh_that_was_set_when_it_was_made():
    with jax.set_mesh(jax.make_mesh((DEVICES,), ("data",))):
        table = make(optimizer=optax.adam(0.01))  # Not ADAM, whose trace is cached.
    assert_same(train(table, range(1), by_key), train(make(), range(1), by_key))


def a_released_checkpoint_restores_on_a_mesh():
    for name in ("table_incremental", "table_sharded"):
        folder = Path(__file__).parents[2] / "released" / "e336510" / name
        assert_same(restore(folder, mesh_of()), restore(folder))


def a_checkpoint_counts_only_once_every_process_has_written():
    table = train(make(mesh_of()), range(1), by_key)
    table.save(FOLDER / "whole")
    train(table, [1], by_key)
    full = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")) if ME else os.fsync
    with mock.patch.object(os, "fsync", full), pytest.raises((OSError, RuntimeError), match="No space left"):
        table.save(FOLDER / "whole", incremental=True)
    assert_same(restore("whole", mesh_of()), train(make(), range(1), by_key))
    named = json.loads((FOLDER / "whole/checkpoint.json").read_text())["files"]
    assert len(list((FOLDER / "whole").glob("generation-*"))) == len(named)
    assert table.save(FOLDER / "whole", incremental=True).incremental
    assert_same(table, restore("whole"))
    with pytest.raises(ValueError, match="not one folder for all processes"):
        table.save(FOLDER / f"apart{ME}")
    assert [path.name for path in (FOLDER / f"apart{ME}").iterdir()] == ([] if ME else [".lock"])


def a_full_disk_on_one_shard_loses_nothing():
    table = train(make(mesh_of(), host_rows=0, disk=FOLDER / "disk"), range(3), by_key)
    batches = [table.lookup(own(ids_at(step))) for step in (3, 4)]
    full = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left"))
    with mock.patch.object(
        table._store.shards[-1].tiers.host, "spill", full if ME == PROCESSES - 1 else lambda policy: None
    ):
        for call in (lambda: table.lookup(own(ids_at(9))), lambda: table.update(batches[0], batches[0].rows)):
            with pytest.raises((OSError, RuntimeError), match="No space left"):
                call()
    reference = train(make(), range(3), by_key)
    theirs = [reference.lookup(ids_at(step)) for step in (3, 4)]
    for each, batch in ((table, batches[0]), (reference, theirs[0])):
        each.update(batch, batch.rows)
    assert_same(table, reference)


def bad_input_on_one_process_raises_on_all():
    table, ids = make(mesh_of()), np.arange(4)
    batches = [table.lookup(ids), table.lookup(ids)]
    other = make(mesh_of())
    crossed = Mesh(np.array(jax.devices()).reshape(2, -1).T, ("chips", "hosts"))
    calls = {
        "has type float64": lambda: table.lookup(ids * 0.5 if ME else ids),
        "sharded over the processes": lambda: table.lookup(batches[0]._positions),
        "table in use": lambda: (other if ME else table).lookup(ids),
        "features of ids is": lambda: table.lookup({"ab"[ME]: ids}),
        "after its first axis": lambda: table.lookup(ids.reshape(-1, 1 + ME)),
        "features with weights": lambda: table.lookup(ids, weights=ids if ME else None),
        "insert is False on process 0": lambda: table.lookup(ids, insert=bool(ME)),
        "grads is float": lambda: table.update(batches[0], np.ones(3) if ME else batches[0].rows),
        "list of batches": lambda: table.update(batches[ME], batches[ME].rows),
        "rows is float64": lambda: table.write(ids, np.ones((4, 4 + ME))),
        "is at read and process 1 at delete": lambda: table.delete(ids) if ME else table.read(ids),
        "max_age is 0 on process 0": lambda: table.expire(max_age=ME),
        "step is 0 on process 0": lambda: table.import_arrays(ids, np.ones((4, 4)), step=ME),
        "at the end of its examples": lambda: list(table.prefetch([ids] * (1 + ME))),
        "is ragged": lambda: list(table.prefetch([ids, [[1], []] if ME else ids])),
        "cannot be stored": lambda: table.save(FOLDER / "bad", extra=object()),
        "differs between processes 0 and 1": lambda: table.save(FOLDER / "bad", extra={"cursor": ME}),
        "no checkpoint at": lambda: restore("bad", mesh_of()),
        "seed is 0 on process 0": lambda: make(mesh_of(), seed=ME),
        "dim is 0": lambda: make(mesh_of(), dim=ME),
        "follow one another": lambda: make(crossed),
        "axis": lambda: make(crossed, axis_name="chips") if ME == 0 else make(mesh_of(), axis_name="none"),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
        assert (len(table), len(other)) == (4, 0)
    table.update(batches, [batch.rows for batch in batches])
    assert (len(table), table.step) == (4, 1)
    table.save(FOLDER / "first's", extra=None if ME else 7)
    table.save(FOLDER / "gathered", extra=multihost_utils.process_allgather(ME))
    assert (restore("first's").extra, restore("gathered").extra.tolist()) == (7, [0, 1])


for check in sys.argv[2:]:
    name, *arguments = check.split()
    globals()[name](*(int(each) if each.isdigit() else each for each in arguments))
    print("passed", check, flush=True)
