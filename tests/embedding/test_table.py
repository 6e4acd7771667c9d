import copy
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxfront import embedding
from jaxfront.embedding._store import _training
from tests.embedding.optimizers import ADAGRAD, SGD


def test_features_are_separate_id_spaces(make_table):
    table = make_table()
    table.write({"user": [7], "item": [7, 3]}, {"user": np.full((1, 4), 1), "item": np.full((2, 4), 2)})
    table.write(7, np.full(4, 3))
    rows = table.read(table.ids())
    assert {name: array[:, 0].tolist() for name, array in rows.items()} == {
        "": [3],
        "item": [2, 2],
        "user": [1],
    }
    assert table.ids("item").tolist() == [3, 7]
    assert len(table) == 4


@pytest.mark.parametrize("is_restored", [False, True])
def test_a_call_that_inserts_nothing_refuses_an_unknown_feature(make_table, tmp_path, is_restored):
    table = make_table()
    initial = table.read({"users": [1]})
    table.lookup({"user": [1]})
    if is_restored:
        table.save(tmp_path)
        table = embedding.Table.restore(tmp_path, cache_rows=1, optimizer=SGD)
    for call in (table.read, table.delete, table.export_arrays, lambda ids: table.lookup(ids, insert=False)):
        with pytest.raises(ValueError, match=r"no feature 'users'.*\['user'\].*lookup\({'users': \[\]}\)"):
            call({"user": [1], "users": [1]})
        with pytest.raises(ValueError, match="no ids without a feature"):
            call([1])
    with pytest.raises(ValueError, match="no feature 'users'"):
        table.ids("users")
    table.lookup({"users": []})
    np.testing.assert_equal(table.read({"users": [1]}), initial)
    assert (len(table), table.ids("users").tolist()) == (1, [])


def test_ids_that_jax_may_have_cut_to_32_bits_are_refused(make_table, tmp_path):
    table, hashes = make_table(), np.random.default_rng(0).integers(0, 2**63, 8)
    for cut in (jnp.asarray(hashes), jnp.asarray(hashes.view(np.uint64))):
        with pytest.raises(ValueError, match=r"ids\['user'\] is a JAX array .* it holds .*numpy.asarray"):
            table.lookup({"user": cut})
    table.lookup({"user": np.array([2**40 + 5]), "item": np.array([1, 2**40])}, mask={"item": [True, False]})
    table.save(tmp_path)
    for each in (table, embedding.Table.restore(tmp_path, cache_rows=1, optimizer=SGD)):
        cut = jnp.asarray(each.ids("user"))
        with pytest.raises(ValueError, match="has 64-bit ids of this feature"):
            each.read({"user": cut})
        whole = jnp.array([-1, 2**31 - 1, -(2**31)])
        each.lookup({"user": np.asarray(cut), "item": whole}, mask={"item": [True, True, False]})
        assert (each.ids("user").tolist(), each.ids("item").tolist()) == ([5, 2**40 + 5], [-1, 1, 2**31 - 1])


def test_gather_mirrors_the_ids_with_zeros_where_masked(make_table, implementation):
    table = make_table(implementation=implementation)
    ids = {"bag": np.array([[5, 6, 99], [6, 98, 97]]), "one": np.int8(5), "none": np.zeros((0, 2), int)}
    mask = ids["bag"] < 90
    batch = table.lookup(ids, mask={"bag": mask})
    gathered = jax.jit(lambda batch: batch.gather(batch.rows))(batch)
    np.testing.assert_array_equal(gathered["bag"], table.read(ids)["bag"] * mask[..., None])
    np.testing.assert_array_equal(gathered["one"], table.read(ids)["one"])
    assert gathered["none"].shape == (0, 2, 4)
    assert table.ids("bag").tolist() == [5, 6]
    assert not np.asarray(batch.rows)[3:].any()


def test_a_batch_keeps_the_rows_of_its_moment_and_survives_jit(make_table, implementation):
    table = make_table(initializer=0, implementation=implementation)
    ids = np.array([2**40, 1])
    batch = jax.jit(lambda batch: batch)(table.lookup(ids))
    table.write(ids, np.full((2, 4), 10))
    assert not np.asarray(batch.rows).any()
    table.update(batch, np.ones(batch.rows.shape))
    assert (table.read(ids) == 9).all()


def test_the_hit_rate_counts_each_batch_s_distinct_keys(make_table):
    table = make_table(cache_rows=129)
    assert (table.cache_rows, table.stats.hit_rate) == (256, 0)
    table.lookup([1, 1, 1, 2])
    table.lookup([1, 1, 3])
    table.lookup([1, 2, 4], insert=False)
    table.read([1, 5])
    assert (table.stats.hits, table.stats.misses, table.stats.hit_rate, len(table)) == (1, 3, 0.25, 3)


def test_the_statistics_count_bytes_between_tiers(make_table, implementation):
    table = make_table(optimizer=ADAGRAD, implementation=implementation)
    table.lookup(np.arange(100))
    before = table.stats
    table.lookup(np.arange(90, 140))
    assert (before.bytes_to_cache, before.bytes_to_host) == (100 * 32, 0)
    assert (table.stats.bytes_to_cache, table.stats.bytes_to_host) == (140 * 32, 12 * 32)


def test_the_stall_is_the_table_s_time_and_not_the_caller_s(make_table, monkeypatch):
    table, now = make_table(), [0.0]
    lookup = table._store.shards[0].lookup

    def passing(seconds, value=None):
        now[0] += seconds
        return value

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(table._store.shards[0], "lookup", lambda *arguments: passing(1, lookup(*arguments)))
    table.lookup([1])
    for _ in table.prefetch(passing(100, [step]) for step in range(3)):
        passing(10)
    assert table.stats.stalled_seconds == 4


def test_prefetch_prepares_the_next_batch_while_the_step_runs(make_table, monkeypatch):
    table, prepared = make_table(), threading.Semaphore(0)
    prepare = _training._prepare_ahead
    monkeypatch.setattr(_training, "_prepare_ahead", lambda *given: (prepare(*given), prepared.release())[0])
    batches = table.prefetch(([step] for step in range(9)), depth=2)
    next(batches)
    assert all(prepared.acquire(timeout=60) for _ in range(3))
    assert table.ids().tolist() == [0]


@pytest.mark.parametrize(("policy", "survives_a_scan", "follows_a_move"), [
    ("lru", False, True), ("lfu", True, False), ("decay", True, True),
])  # fmt: skip
def test_each_policy_keeps_what_it_is_named_for(make_table, policy, survives_a_scan, follows_a_move):
    table = make_table(policy=policy)

    def hits(ids):
        before = table.stats.hits
        table.lookup(ids)
        return table.stats.hits - before

    for _ in range(100):
        hits(np.arange(100))
    for start in range(1000, 1140, 20):
        hits(np.arange(start, start + 20))
    assert (hits(np.arange(100)) == 100) == survives_a_scan
    moved = [hits(np.arange(500, 600).reshape(5, 20)[step % 5]) for step in range(200)]
    assert (sum(moved[-5:]) == 100) == follows_a_move


def test_a_frequency_counts_past_32_bits(make_table, contents, implementation):
    table = make_table(implementation=implementation)
    ids = np.arange(200)
    table.import_arrays(ids, np.zeros((200, 4)), frequencies=np.full(200, 2**32 - 1))
    for _ in range(2):
        table.lookup(ids)
    assert set(contents(table)["frequency"].tolist()) == {2**32 + 1}


def test_initial_rows_are_pinned_and_nearly_normal(make_table):
    table = make_table(dim=64, seed=1)
    assert table.read({"user": [-1]})["user"][0, :2].view(np.uint32).tolist() == [1034203008, 3140733296]
    rows = table.read(np.arange(4000) << 32)
    assert abs(rows.mean()) < 0.001
    assert rows.std() == pytest.approx(0.1, rel=0.01)
    assert np.abs(np.corrcoef(rows.T) - np.eye(64)).max() < 0.08
    assert not np.array_equal(make_table(dim=64, seed=2).read([0]), rows[:1])
    assert not np.array_equal(table.read({"user": [0]})["user"], rows[:1])


def test_a_jax_initializer_gives_each_key_its_own_row(make_table):
    table = make_table(initializer=jax.nn.initializers.uniform(2.0))
    rows = table.read(np.arange(600))
    assert 0 <= rows.min() < 0.1 < 1.9 < rows.max() < 2
    assert len(np.unique(rows, axis=0)) == 600
    batch = table.lookup([599, 3])
    np.testing.assert_array_equal(batch.gather(batch.rows), rows[[599, 3]])


def test_prefetch_serves_current_rows_and_a_break_leaves_no_trace(make_table, contents):
    examples = [{"ids": np.arange(step * 50, step * 50 + 200), "step": step} for step in range(8)]
    plain, prefetched = make_table(), make_table()
    for batch, example in prefetched.prefetch(
        examples, ids=lambda e: e["ids"], mask=lambda e: e["ids"] != 60
    ):
        expected = plain.lookup(example["ids"], mask=example["ids"] != 60)
        np.testing.assert_array_equal(batch.rows, expected.rows)
        plain.update(expected, expected.rows / 2)
        prefetched.update(batch, batch.rows / 2)
        if example["step"] == 3:
            break
    np.testing.assert_array_equal(contents(prefetched), contents(plain))
    assert prefetched.stats == plain.stats
    assert not any("prefetch" in thread.name for thread in threading.enumerate())


def test_prefetch_yields_the_good_batches_before_an_error(make_table):
    table = make_table()
    batches = table.prefetch([[1], [2], [0.5], [3]])
    assert all(isinstance(next(batches), embedding.Batch) for _ in range(2))
    with pytest.raises(ValueError, match="float64"):
        next(batches)
    assert table.ids().tolist() == [1, 2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_handler_that_saves_and_raises_while_rows_are_between_tiers_loses_none(
    make_table, implementation, monkeypatch, tmp_path, number
):
    table = make_table(initializer=0, implementation=implementation)
    table.update(table.lookup(np.arange(128)), -np.ones((128, 4)))
    serve = table._store.shards[0].tiers.cache.serve

    def handler(*_):
        table.save(tmp_path)
        raise SystemExit

    monkeypatch.setattr(
        table._store.shards[0].tiers.cache,
        "serve",
        lambda *given: (serve(*given), signal.raise_signal(number))[0],
    )
    previous = signal.signal(number, handler)
    try:
        with pytest.raises(SystemExit):
            table.lookup(np.arange(128, 256))
    finally:
        assert signal.signal(number, previous) is handler
    assert table.stats.evictions == 128
    for each in (table, embedding.Table.restore(tmp_path, cache_rows=1, optimizer=SGD)):
        assert each.read(np.arange(256))[:, 0].tolist() == [1] * 128 + [0] * 128


def test_a_cache_that_fails_midway_never_serves_or_saves_a_wrong_row(
    make_table, implementation, monkeypatch, tmp_path
):
    table = make_table(implementation=implementation)
    table.write(np.arange(256), np.full((256, 4), 7))
    table.lookup(np.arange(128))
    table.save(tmp_path)
    serve = table._store.shards[0].tiers.cache.serve

    def fail(*given):
        serve(*given)
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(table._store.shards[0].tiers.cache, "serve", fail)
        with pytest.raises(MemoryError):
            table.lookup(np.arange(128, 256))
    for call in (table.lookup, table.read, table.delete, lambda _: table.save(tmp_path)):
        with pytest.raises(RuntimeError, match="Restore its last checkpoint"):
            call([1])
    restored = embedding.Table.restore(tmp_path, cache_rows=1, optimizer=SGD)
    assert (restored.read(np.arange(256)) == 7).all()


def test_ids_keep_their_structure_when_the_table_empties(make_table, tmp_path):
    table = make_table()
    table.lookup({"user": [1]})
    table.read({"other": []})
    table.delete({"user": [1]})
    table.save(tmp_path)
    for each in (table, embedding.Table.restore(tmp_path, cache_rows=1, optimizer=SGD)):
        assert jax.tree.map(len, each.export_arrays().keys) == {"user": 0}
    with pytest.raises(TypeError, match="save and restore"):
        copy.deepcopy(table)


def test_the_host_tier_grows_while_a_view_of_it_is_held(make_table):
    table = make_table()
    table.write([5], np.ones((1, 4)))
    view = table._store.shards[0].tiers.host.records[:1]
    table.lookup(np.arange(10, 5000))
    assert (len(view), len(table), table.read(5).tolist()) == (1, 4991, [1] * 4)


BAD_CALLS = {
    "has type float64": lambda table, batch: table.lookup({"a": [1], "b": [1.0]}),
    "has type <U1": lambda table, batch: table.lookup(["a"]),
    "past int64": lambda table, batch: table.lookup(np.array([2**63], np.uint64)),
    "ragged": lambda table, batch: table.lookup([[1], [1, 2]]),
    "not a string": lambda table, batch: table.lookup({3: [1]}),
    r"Give bool\[2\]": lambda table, batch: table.lookup([1, 9], mask=[True]),
    "has no ids": lambda table, batch: table.lookup({"a": [1]}, mask={"b": [True]}),
    "outside jit": lambda table, batch: jax.jit(table.lookup)(np.arange(2)),
    r"float32\[128, 4\]": lambda table, batch: table.update(batch, np.ones((2, 4), np.float32)),
    "grads is int": lambda table, batch: table.update(batch, np.ones((128, 4), int)),
    "twice": lambda table, batch: table.update([batch, batch], [batch.rows] * 2),
    "as many gradients": lambda table, batch: table.update([batch], batch.rows),
    "insert=False": lambda table, batch: table.update(table.lookup([1], insert=False), batch.rows),
    r"rows\['b'\]": lambda table, batch: table.write(
        {"a": [1], "b": [1]}, {"a": np.ones((1, 4)), "b": [[1]]}
    ),
    "adds up to 3, but there are 2": lambda table, batch: table.lookup([7, 8], lengths=[1, 2]),
    "adds up to 1, but there are 2": lambda table, batch: table.lookup([7, 8], lengths=[1]),
    "lengths holds -1": lambda table, batch: table.lookup([7, 8], lengths=[3, -1]),
    "in one row": lambda table, batch: table.lookup([[7, 8]], lengths=[2]),
    r"weights is .*Give float32\[2\]": lambda table, batch: table.lookup([7, 8], weights=[1.0]),
    r"weights has shape \(3,\)": lambda table, batch: batch.pool(batch.rows, weights=np.ones(3)),
    "combiner is 'max'": lambda table, batch: batch.pool(batch.rows, "max"),
    "mask is a list": lambda table, batch: table.prefetch([[1]], mask=[True]),
    "ids has type float64": lambda table, batch: table.delete([1.0]),
    "masked array": lambda table, batch: table.lookup(np.ma.array([7, -1], mask=[False, True])),
    "step is -1": lambda table, batch: table.import_arrays([1], np.ones((1, 4)), step=-1),
    "no test": lambda table, batch: table.expire(),
    "max_age is -1": lambda table, batch: table.expire(max_age=-1),
    "min_norm is True": lambda table, batch: table.expire(min_norm=True),
    "min_norm is np.True_": lambda table, batch: table.expire(min_norm=np.True_),
    "eps is True": lambda table, batch: embedding.rowwise_adagrad(0.1, eps=True),
    "path is ''": lambda table, batch: table.save(""),
    "min_norm is nan": lambda table, batch: table.expire(min_norm=float("nan")),
    "frequencies holds -2": lambda table, batch: table.import_arrays([1], np.ones((1, 4)), frequencies=[-2]),
    "versions is float64": lambda table, batch: table.import_arrays([1], np.ones((1, 4)), versions=[0.5]),
    "path is None": lambda table, batch: table.save(None),
    "path is 3": lambda table, batch: table.restore(3, cache_rows=1, optimizer=SGD),
    "padded rows": lambda table, batch: batch.gather(batch.rows[:2]),
}


def test_a_bad_call_names_its_cause_and_changes_nothing(make_table, contents):
    table = make_table()
    batch = table.lookup([1, 2])
    before = contents(table)
    for message, call in BAD_CALLS.items():
        with pytest.raises(ValueError, match=message):
            call(table, batch)
    with pytest.raises(ValueError, match="another table"):
        make_table().update(batch, batch.rows)
    np.testing.assert_array_equal(contents(table), before)
    table.update(batch, batch.rows)
    with pytest.raises(ValueError, match="twice"):
        table.update(batch, batch.rows)
    assert table.step == 1


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("dim", 0),
        ("cache_rows", 1.5),
        ("seed", -1),
        ("policy", "fifo"),
        ("optimizer", optax.sgd),
        ("optimizer", optax.lookahead(optax.sgd(1.0), 2, 0.5)),
        ("initializer", "normal"),
        ("initializer", True),
        ("initializer", jax.nn.initializers.glorot_normal()),
        ("implementation", "pallas"),
        ("min_count", 0),
        ("host_rows", 100),
        ("disk", "folder"),
    ],
)
def test_a_bad_option_is_refused_by_name(make_table, option, value):
    with pytest.raises(ValueError, match=option):
        make_table(**{option: value})
