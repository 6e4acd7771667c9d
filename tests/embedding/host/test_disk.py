import errno
import os
import threading

import numpy as np
import pytest

from jaxfront import embedding
from tests.embedding.optimizers import SGD


def numbered(ids):
    return np.repeat(np.float32(ids)[:, None], 4, axis=1)


def test_memory_stays_bounded_while_writing_training_and_restoring(make_table, tmp_path):
    ids, tiers = np.arange(400_000), {"host_rows": 1000, "disk": tmp_path / "scratch"}
    table = make_table(dim=64, initializer=0, **tiers)
    table.write(ids, np.broadcast_to(np.float32(ids)[:, None], (len(ids), 64)))
    for start in range(0, 20_000, 2000):
        table.update(table.lookup(ids[start::200][:1024]), np.ones((1024, 64)))
    table.save(tmp_path / "checkpoint")
    restored = embedding.Table.restore(tmp_path / "checkpoint", cache_rows=128, optimizer=SGD, **tiers)
    expected = ids - np.bincount(
        np.concatenate([ids[s::200][:1024] for s in range(0, 20_000, 2000)]), None, len(ids)
    )
    for each in (table, restored):
        np.testing.assert_array_equal(each.read(ids[::25])[:, 0], expected[::25])
        assert each._store.shards[0].tiers.host._slots.extent < len(ids) / 10
        assert len(each) == len(ids)
    assert table.stats.bytes_to_disk > 398_000 * 256 > table.stats.bytes_from_disk > 0
    assert not list((tmp_path / "scratch").iterdir())


def test_the_cold_rows_are_the_ones_that_go_to_the_disk(make_table, tmp_path):
    table, warm = make_table(policy="lfu", host_rows=3000, disk=tmp_path), np.arange(1000)
    for step in range(1, 100):
        table.lookup(np.concatenate([warm, warm, 1000 * step + np.arange(200)]))
    assert table.stats.bytes_to_disk > 15_000 * 16
    assert table.stats.bytes_from_disk < table.stats.bytes_to_disk / 20


def test_prefetch_asks_for_a_later_batch_s_rows_and_still_serves_them_current(
    make_table, tmp_path, monkeypatch
):
    table, asked = make_table(host_rows=0, disk=tmp_path), threading.Event()
    table.write(np.arange(2000), numbered(np.arange(2000)))
    table.lookup([0])
    monkeypatch.setattr(
        table._store.shards[0].tiers.host.disk, "read_ahead", lambda slots: len(slots) == 7 and asked.set()
    )
    batches = table.prefetch([[0], np.arange(1000, 1007)])
    next(batches)
    assert asked.wait(60)
    table.write([1000], [[-1] * 4])
    batch = next(batches)
    assert batch.gather(batch.rows)[:2, 0].tolist() == [-1, 1001]


def test_a_full_disk_is_named_and_loses_nothing(make_table, contents, tmp_path, monkeypatch):
    table, ids = make_table(host_rows=10, disk=tmp_path), np.arange(1000)
    table.write(ids, numbered(ids))
    batch, _, before = table.lookup(ids[:512]), table.lookup(ids[500:]), contents(table)
    write, room = os.pwritev, [100]

    def filling(descriptor, buffers, offset):
        if not room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        written = write(descriptor, [buffers[0][: room[0]]], offset)
        room[0] -= written
        return written

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", filling)
        for call in (lambda: table.lookup([5000]), lambda: table.update(batch, batch.rows)):
            with pytest.raises(OSError, match=f"disk tier failed: No space.*{tmp_path}"):
                call()
        np.testing.assert_array_equal(contents(table), before)
    table.update(batch, batch.rows)
    np.testing.assert_array_equal(table.read(ids), numbered(ids * (ids >= 512)))


def test_a_disk_that_is_no_folder_is_refused(make_table, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"disk is .*file, which cannot be used"):
        make_table(host_rows=1, disk=tmp_path / "file")
