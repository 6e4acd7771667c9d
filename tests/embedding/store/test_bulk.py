"""How keys come and go: admission, expiry, deletion, export and import."""

import numpy as np
import pytest

from tests.embedding.optimizers import ADAGRAD, ADAM


def test_a_key_is_only_counted_until_it_is_admitted(make_table, implementation):
    table = make_table(min_count=3, implementation=implementation)
    initial = table.read([1, 2])
    early = table.lookup([1, 2, 2])
    assert (len(table), table.stats.bytes_to_cache, np.asarray(early.rows).any()) == (0, 0, False)
    batch = table.lookup([1, 2])
    for each in (batch, table.lookup([1, 2], insert=False)):
        np.testing.assert_array_equal(each.gather(each.rows), [np.zeros(4), initial[1]])
    table.update(early, np.ones((128, 4)))
    np.testing.assert_array_equal(table.read([1, 2]), initial)
    table.update(batch, np.ones((128, 4)))
    np.testing.assert_array_equal(table.read([1, 2]), initial - np.float32([[0], [1]]))
    assert table.ids().tolist() == [2]


def test_a_row_s_age_starts_when_it_arrives_or_changes(make_table):
    table = make_table()
    table.lookup([1, 2, 3])
    for _ in range(5):
        table.update(table.lookup([2]), np.zeros((128, 4)))
    table.write([3, 4], np.ones((2, 4)))
    table.lookup([1, 5])
    assert (table.expire(max_age=5), table.expire(max_age=0)) == (0, 1)
    assert table.ids().tolist() == [2, 3, 4, 5]


def test_a_deleted_key_starts_afresh_and_an_open_batch_does_not_bring_it_back(make_table, implementation):
    table, fresh = (make_table(optimizer=ADAGRAD, implementation=implementation) for _ in range(2))
    grads = np.ones((128, 4))
    table.update(table.lookup([1]), grads)
    batch = table.lookup([1])
    assert table.delete([1, 1, 9]) == 1
    table.write([2], np.zeros((1, 4)))  # It takes the freed space.
    table.update(batch, grads)
    assert (table.ids().tolist(), table.read([2]).any()) == ([2], False)
    for each in (table, fresh):
        each.update(each.lookup([1]), grads)
    np.testing.assert_array_equal(table.read([1]), fresh.read([1]))
    assert table.export_arrays([1]).frequencies.tolist() == [1]


def test_freed_space_is_reused_and_the_survivors_stay_findable(make_table):
    table, random, held = make_table(), np.random.default_rng(0), np.arange(0)
    for turn in range(30):
        new = np.arange(1500 * turn, 1500 * (turn + 1)) << 20
        table.write(new, np.repeat(new[:, None], 4, axis=1))
        table.lookup(new[:200])
        gone, held = np.split(random.permutation(np.concatenate([held, new])), [len(held)])
        assert table.delete(gone) == len(gone)
        np.testing.assert_array_equal(table.read(held)[:, 0], held)
    (shard,) = table._store.shards
    assert (len(table), shard.index._handles.extent, len(shard.index._cells)) == (1500, 3000, 8192)
    assert shard.tiers.host._slots.extent <= 3000


def test_a_scan_never_gives_a_key_the_row_that_took_its_place(make_table):
    table, ids = make_table(), np.arange(20_000)  # More than one block
    table.write(ids, np.zeros((len(ids), 4)))
    blocks = table.scan()
    next(blocks)
    table.delete(ids[-1])
    table.write(-1, np.ones(4))
    with pytest.raises(ValueError, match="changed during scan"):
        next(blocks)


def test_the_four_arrays_carry_a_table_to_another(make_table, train, tmp_path):
    table, other = train(make_table(), range(3)), make_table(seed=1, optimizer=ADAM)
    exported = table.export_arrays()
    assert exported.frequencies["user"].sum() == 750
    assert set(exported.versions["item"].tolist()) == {1, 2, 3}
    for name in ("user", "item"):
        np.savez(tmp_path / name, **{field: array[name] for field, array in exported._asdict().items()})
        with np.load(tmp_path / f"{name}.npz") as arrays:
            other.import_arrays(**{field: {name: array} for field, array in arrays.items()}, step=3)
    np.testing.assert_equal(other.export_arrays(), exported)
    np.testing.assert_equal(other.read(table.ids()), exported.values)
    assert other.step == 3


def test_import_takes_deeprec_s_marks_for_what_was_not_recorded(make_table):
    table = make_table()
    table.import_arrays(
        [5, 6], np.ones((2, 4)), frequencies=np.zeros(0, np.int64), versions=[-1, 70], step=90
    )
    _, _, frequencies, versions = table.export_arrays()
    assert (frequencies.tolist(), versions.tolist(), table.step) == ([0, 0], [90, 70], 90)


def test_an_import_ages_no_row_that_was_there(make_table):
    table = make_table()
    table.lookup([1])
    table.import_arrays([2], np.ones((1, 4)), versions=[10**6])
    assert (table.expire(max_age=100), table.step) == (0, 0)


def test_frequencies_and_versions_cannot_be_swapped(make_table):
    table = make_table()
    keys, values, versions, frequencies = [5, 6], np.ones((2, 4)), np.array([70, 80]), np.array([2, 3])
    for placed in ([versions, frequencies], [versions], [versions, []], [None, frequencies]):
        with pytest.raises(ValueError, match=r"frequencies=\.\.\., versions="):
            table.import_arrays(keys, values, *placed)
    assert len(table) == 0
    table.import_arrays(keys, values, frequencies=frequencies, versions=versions)
    for ids in (None, 5, {"": keys}):
        ours, other = table.export_arrays(ids), make_table()
        with pytest.raises(ValueError, match="by their place"):
            other.import_arrays(ours.keys, ours.values, ours.versions, ours.frequencies)
        other.import_arrays(*ours)
        assert [array.tolist() for array in other.export_arrays([5])[2:]] == [[2], [70]]


@pytest.mark.parametrize(("remedy", "kept"), [({"versions": [200, 900], "step": 900}, [2]), ({}, [1, 2])])
def test_expire_refuses_ages_that_an_import_left_unknown(make_table, remedy, kept):
    table = make_table()
    table.import_arrays([1, 2], np.ones((2, 4)), versions=[200, 900])
    with pytest.raises(ValueError, match="up to 900, whose ages are unknown"):
        table.expire(max_age=100)
    table.import_arrays([1, 2], np.ones((2, 4)), **remedy)
    table.expire(max_age=100)
    assert table.ids().tolist() == kept
