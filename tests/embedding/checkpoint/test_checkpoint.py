import collections
import contextlib
import enum
import errno
import fcntl
import json
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxfront import embedding, kmeans
from jaxfront._io.store._checkpoint import write_checkpoint
from jaxfront._io.store._document import Format
from tests.embedding.optimizers import ADAM


def restore(path, **options):
    return embedding.Table.restore(path, **{"cache_rows": 128, "optimizer": ADAM, **options})


@pytest.fixture
def saved(make_table, train, tmp_path):
    table = train(make_table(optimizer=ADAM), range(2))
    table.save(tmp_path, extra={"cursor": np.arange(3)})
    return table


@pytest.mark.parametrize("cache_rows", [1, 8192])
def test_training_on_from_a_restore_has_the_bits_of_never_stopping(
    make_table, train, contents, tmp_path, implementation, cache_rows
):
    table = make_table(optimizer=ADAM, cache_rows=384, seed=9, initializer=0.3, implementation=implementation)
    train(table, range(4)).save(tmp_path)
    assert len(table) > 384
    restored = restore(tmp_path, cache_rows=cache_rows, implementation=implementation)
    assert (restored.step, restored.stats.hits, restored.stats.misses) == (4, 0, 0)
    assert contents(restored).tobytes() == contents(table).tobytes()
    assert contents(train(restored, range(4, 8))).tobytes() == contents(train(table, range(4, 8))).tobytes()


def test_a_restore_warms_the_cache_with_the_most_frequent_keys(make_table, tmp_path, implementation):
    table = make_table(dim=300, optimizer=ADAM)  # Wide enough for the file to be read in several blocks.
    hot = np.arange(9000, 9128)
    table.lookup(np.tile(hot, 2))
    table.lookup(np.arange(10_000))
    table.save(tmp_path)
    restored = restore(tmp_path, implementation=implementation)
    restored.lookup(hot)
    assert (restored.stats.hit_rate, len(restored)) == (1, 10_000)


def test_an_empty_table_is_restored(make_table, tmp_path):
    make_table(optimizer=ADAM).save(tmp_path / "new" / "folder")
    restored = restore(tmp_path / "new" / "folder")
    assert (len(restored), restored.ids().tolist(), restored.extra) == (0, [], None)


def test_numpy_alone_reads_a_shard(saved, tmp_path):
    manifest = json.loads((tmp_path / "checkpoint.json").read_text())
    shard = np.load(tmp_path / manifest["files"]["0-rows.npy"]["file"])
    items = shard[shard["feature"] == manifest["features"]["item"]]
    np.testing.assert_array_equal(items["row"], saved.read({"item": items["id"]})["item"])
    assert (items["frequency"].sum(), set(items["version"].tolist())) == (500, {1, 2})


def test_extra_commits_with_the_table(make_table, tmp_path):
    Moments = collections.namedtuple("Moments", "mean count")
    extra = {
        "dense": Moments(jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3), np.int64(2**40)),
        "plain": [None, ("text", 2**70, float("inf"), True), {3: np.zeros((0, 2), bool)}],
        "key": jax.random.key(5),
    }
    make_table(optimizer=ADAM).save(tmp_path, extra=extra)
    typed, plain = restore(tmp_path, extra=extra).extra, restore(tmp_path).extra
    assert jax.tree.structure(typed) == jax.tree.structure(extra)
    assert typed["dense"].mean.dtype == jnp.bfloat16
    assert typed["dense"].mean.tolist() == plain["dense"]["mean"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert plain["dense"]["count"] == 2**40
    assert plain["plain"][:2] == extra["plain"][:2]
    assert plain["plain"][2][3].shape == (0, 2)
    assert plain["key"] == extra["key"]
    with pytest.raises(ValueError, match=r"has extra\['dense'\].mean where the given extra has extra\['x'\]"):
        restore(tmp_path, extra={"x": 0})


def test_a_template_with_another_shape_or_type_is_refused(make_table, tmp_path):
    extra = {"cursor": np.arange(3), "step": 5, "key": jax.random.key(0)}
    make_table(optimizer=ADAM).save(tmp_path, extra=extra)
    for name, wrong in [
        ("cursor", np.ones((3, 1), int)),
        ("cursor", np.ones(3)),
        ("cursor", np.int64(0)),
        ("cursor", jax.ShapeDtypeStruct((3,), np.int32)),
        ("step", np.ones(2, int)),
        ("step", np.float32(0)),
        ("key", jax.random.PRNGKey(0)),
    ]:
        with pytest.raises(ValueError, match=rf"extra\['{name}'\] as .* an empty array"):
            restore(tmp_path, extra=extra | {name: wrong})
    for fitting in (np.ones(3, int), jax.ShapeDtypeStruct((3,), np.int64), np.zeros(0), 0):
        restored = restore(tmp_path, extra=extra | {"cursor": fitting, "step": jnp.int32(0)})
        assert (restored.extra["cursor"].tolist(), restored.extra["step"]) == ([0, 1, 2], 5)


def test_keys_and_scalars_come_back_with_their_types(make_table, tmp_path):
    keys = [np.int64(2**40), np.uint8(3), np.float32(0.1), np.str_("a"), np.True_, True, None, 0.5, "7", 7]
    leaves = [np.float64(0.1), np.int16(-3), np.False_, np.array(2.0), False, None, (), 1.0, "1"]
    extra = [[{key: 1} for key in (*keys, ("dense", 0, (np.int32(1),)), -float("inf"))], leaves]
    make_table(optimizer=ADAM).save(tmp_path, extra=extra)
    assert repr(restore(tmp_path).extra) == repr(restore(tmp_path, extra=extra).extra) == repr(extra)


def test_a_named_tuple_needs_no_template(make_table, tmp_path):
    Cursor = collections.namedtuple("Cursor", "index epoch")
    make_table(optimizer=ADAM).save(tmp_path, extra=Cursor(70, 2))
    table = restore(tmp_path)
    assert table.extra == Cursor(**table.extra) == (table.extra.index, table.extra["epoch"]) == (70, 2)
    table.save(tmp_path, extra=table.extra)
    assert repr(restore(tmp_path, extra=Cursor(0, 0)).extra) == "Cursor(index=70, epoch=2)"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"by": {enum.Enum("Split", "TRAIN").TRAIN: 1}}, r"extra\['by'\] has the key <Split.TRAIN"),
        ({b"raw": 1}, "has the key b'raw'"),
        ({1: 1, "one": 1}, "keys of one type"),
        ([np.ma.array([1, 2], mask=[True, False])], r"extra\[0\] is a masked array"),
    ],
)
def test_an_extra_that_would_come_back_changed_is_refused(make_table, tmp_path, extra, message):
    with pytest.raises(ValueError, match=message):
        make_table().save(tmp_path, extra=extra)
    assert not list(tmp_path.iterdir())


def test_hyperparameters_may_change_but_not_the_state_s_structure(saved, tmp_path):
    assert len(restore(tmp_path, optimizer=optax.adam(1.0, b1=0.5))) == len(saved)
    with pytest.raises(ValueError, match=r"count .* where the given one has .*sum_of_squares"):
        restore(tmp_path, optimizer=optax.adagrad(0.1))


def test_injected_hyperparameters_may_change_too(make_table, tmp_path):
    sgd = optax.inject_hyperparams(optax.sgd)
    make_table(optimizer=sgd(1.0), initializer=0).save(tmp_path)
    table = restore(tmp_path, optimizer=sgd(0.25))
    table.update(table.lookup([1]), np.ones((128, 4)))
    assert table.read(1).tolist() == [-0.25] * 4


@pytest.mark.parametrize(("owner", "moment"), [(os, "open"), (embedding.Table, "__init__")])
def test_a_restore_survives_a_save_that_lands_meanwhile(
    saved, contents, tmp_path, monkeypatch, owner, moment
):
    def save_first(*arguments, **options):
        monkeypatch.undo()
        saved.save(tmp_path)
        return getattr(owner, moment)(*arguments, **options)

    monkeypatch.setattr(owner, moment, save_first)
    np.testing.assert_array_equal(contents(restore(tmp_path)), contents(saved))
    assert not list(tmp_path.glob("generation-000001*"))


def test_an_initializer_function_must_be_given_again(make_table, tmp_path):
    make_table(optimizer=ADAM, initializer=jax.nn.initializers.ones).save(tmp_path)
    with pytest.raises(ValueError, match="initializer="):
        restore(tmp_path)
    assert restore(tmp_path, initializer=jax.nn.initializers.ones).read(1).tolist() == [1] * 4


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "altered": lambda path: path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1])),
    "zeroed": lambda path: path.write_bytes(path.read_bytes()[:-20] + bytes(20)),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["checkpoint.json", "*rows.npy", "*extra.bin"])
def test_a_damaged_file_is_refused_by_name(saved, tmp_path, pattern, damage):
    (path,) = tmp_path.glob(pattern)
    if damage == "altered" and pattern == "checkpoint.json":
        path.write_text(path.read_text().replace('"step": 2', '"step": 3'))
    else:
        DAMAGE[damage](path)
    with pytest.raises(ValueError, match=path.name):
        restore(tmp_path)


@pytest.mark.parametrize("incremental", [False, True])
def test_a_save_that_stops_at_any_point_leaves_a_whole_checkpoint(
    make_table, train, contents, tmp_path, monkeypatch, incremental
):
    """Copies the folder before each sync, rename and deletion, which is what a kill there would leave."""
    table, folder = train(make_table(optimizer=ADAM), range(2)), tmp_path / "live"
    table.save(folder, extra=2)
    expected = {2: contents(table), 3: contents(train(table, [2]))}
    snapshots = []

    def watched(function):
        def call(*arguments, **options):
            snapshots.append(shutil.copytree(folder, tmp_path / str(len(snapshots))))
            return function(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        assert table.save(folder, extra=3, incremental=incremental).incremental == incremental

    steps = set()
    for snapshot in snapshots:
        restored = restore(snapshot)
        np.testing.assert_array_equal(contents(restored), expected[restored.extra])
        steps.add(restored.extra)
        restored.save(snapshot)
        assert len(list(snapshot.iterdir())) == 5
    assert steps == {2, 3}


@pytest.mark.parametrize("incremental", [False, True])
def test_a_failed_save_leaves_the_folder_as_it_was(saved, contents, tmp_path, monkeypatch, incremental):
    saved.delete({"item": saved.ids("item")[:9]})
    saved.lookup([1, 2])
    (tmp_path / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=r"extra\['f'\] is a function"):
        saved.save(tmp_path, extra={"f": restore})

    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        with pytest.raises(OSError, match=f"No space.*{tmp_path}"):
            saved.save(tmp_path, incremental=incremental)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert saved.save(tmp_path, incremental=incremental).incremental == incremental
    np.testing.assert_array_equal(contents(restore(tmp_path)), contents(saved))


def test_an_incremental_save_writes_only_what_changed(saved, contents, tmp_path):
    users = saved.ids("user")
    whole = saved.save(tmp_path)
    batch = saved.lookup({"user": users[:3]})
    saved.update(batch, batch.rows)
    saved.lookup({"user": users[3:5]})
    saved.delete({"user": users[5:9]})
    saved.write({"user": users[8]}, {"user": np.ones(4)})
    change = saved.save(tmp_path, extra="later", incremental=True)
    assert (whole.rows, change.incremental, change.rows) == (len(saved) + 3, True, 6)
    assert change.nbytes < whole.nbytes / 20

    restored = restore(tmp_path)
    assert (contents(restored).tobytes(), restored.extra) == (contents(saved).tobytes(), "later")
    assert restored.save(tmp_path, incremental=True)[:2] == (True, 0)


def test_increments_never_take_more_than_twice_the_table(saved, contents, tmp_path):
    nbytes, kinds = saved.save(tmp_path).nbytes, []
    for _ in range(7):
        saved.lookup({"item": saved.ids("item")[:200]})
        kinds.append(saved.save(tmp_path, incremental=True).incremental)
        assert sum(path.stat().st_size for path in tmp_path.glob("generation*")) <= 2 * nbytes
    assert kinds == [True, True, True, False, True, True, True]
    np.testing.assert_array_equal(contents(restore(tmp_path)), contents(saved))


@pytest.mark.parametrize("event", ["saved elsewhere", "replaced", "truncated", "missing"])
def test_an_increment_is_never_added_to_the_wrong_base(saved, make_table, contents, tmp_path, event):
    saved.lookup([1])
    if event == "saved elsewhere":
        saved.save(tmp_path / "other")
    elif event == "replaced":
        make_table(optimizer=ADAM).save(tmp_path, overwrite=True)
    else:
        DAMAGE[event](*tmp_path.glob("*rows.npy"))
    assert not saved.save(tmp_path, incremental=True, overwrite=True).incremental
    np.testing.assert_array_equal(contents(restore(tmp_path)), contents(saved))


@pytest.mark.slow
def test_a_large_table_can_be_saved_as_python_exits(tmp_path):
    program = f"""
import atexit, numpy, optax
from jaxfront import embedding
table = embedding.Table(64, cache_rows=16384, optimizer=optax.adam(0.1))
table.lookup(numpy.arange(9000))
atexit.register(table.save, {str(tmp_path)!r})
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert len(restore(tmp_path)) == 9000


def test_another_program_s_manifest_is_not_overwritten(make_table, tmp_path):
    (tmp_path / "checkpoint.json").write_text("{}")
    with pytest.raises(ValueError, match="another folder"):
        make_table().save(tmp_path)
    assert (tmp_path / "checkpoint.json").read_text() == "{}"


def test_a_table_and_a_fit_do_not_replace_each_other(make_table, tmp_path):
    rows = np.arange(32, dtype=np.float32).reshape(8, 4)
    write_checkpoint(tmp_path / "fit", Format("jaxfront.kmeans", 1), {}, {"current.npy": [b"1"]}, names=".*")
    make_table().save(tmp_path / "table")
    with pytest.raises(ValueError, match=r"not a jaxfront\.table file"):
        make_table().save(tmp_path / "fit", overwrite=True)
    with pytest.raises(ValueError, match=r"not a jaxfront\.kmeans file"):
        kmeans.fit(rows, 2, checkpoint=tmp_path / "table")
    assert (tmp_path / "fit/generation-000001-current.npy").read_bytes() == b"1"


def test_a_save_deletes_a_killed_save_s_files_and_none_of_the_user_s(saved, tmp_path):
    ends = ["notes.txt", "0-rows.npy.bak", "rows.npy", "current.npy", "0-rows-copy.npy"]
    theirs = [tmp_path / f"generation-00000{number}-{end}" for number in (1, 2) for end in ends]
    leftovers = [tmp_path / f"generation-000002-{end}" for end in ("extra.bin", "12-counts.npy")]
    for path in theirs + leftovers:
        path.write_text("text")
    (tmp_path / "generation-000001-plots").mkdir()
    for incremental in (True, False):
        saved.save(tmp_path, incremental=incremental)
        assert [path for path in theirs + leftovers if path.exists()] == theirs


@pytest.mark.parametrize("rival_ends", [True, False])
def test_a_writer_that_the_lock_lets_through_is_noticed(saved, contents, tmp_path, monkeypatch, rival_ends):
    """As from another machine, where locks hold only within one. The rival starts once a file is written."""
    rival, sync = restore(tmp_path), os.fsync

    def killed(descriptor):
        raise KeyboardInterrupt

    def start_rival(descriptor):
        monkeypatch.setattr(os, "fsync", sync if rival_ends else killed)
        with contextlib.suppress(KeyboardInterrupt):
            rival.save(tmp_path, extra={"cursor": np.arange(1)})
        monkeypatch.setattr(os, "fsync", sync)

    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(os, "fsync", start_rival)
    with pytest.raises(ValueError, match="has another writer"):
        saved.save(tmp_path)
    restored = restore(tmp_path)
    assert len(restored.extra["cursor"]) == (1 if rival_ends else 3)
    np.testing.assert_array_equal(contents(restored), contents(saved))


def test_a_later_format_asks_for_an_upgrade(saved, tmp_path):
    manifest = tmp_path / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"version": 2', '"version": 3'))
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        restore(tmp_path)
