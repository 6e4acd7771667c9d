"""The sharded table. The checks that need several devices are in on_a_mesh.py."""

from pathlib import Path

import jax
import numpy as np
import pytest

from jaxfront._io.store._table_file import shard_of
from tests import launch

EVERYWHERE = [
    "the_step_moves_rows_by_all_to_all_alone",
    "a_batch_all_on_one_shard_drops_nothing",
    "bulk_calls_match_one_device",
    "a_checkpoint_restores_on_any_mesh",
    "a_full_disk_on_one_shard_loses_nothing",
]


def passes(folder, checks, **where):
    for output in launch.run(Path(__file__).with_name("on_a_mesh.py"), folder, *checks, **where):
        assert output.count("passed") == len(checks)


def test_on_simulated_devices(tmp_path):
    checks = ["training_matches_one_device_and_repeats 2 3 8", "bags_and_masks_match_one_device explicit"]
    checks.append("a_table_outlives_the_mesh_that_was_set_when_it_was_made")
    checks.append("a_released_checkpoint_restores_on_a_mesh")
    passes(tmp_path, checks + EVERYWHERE, devices=8)


@pytest.mark.slow
def test_with_the_caches_on_the_devices(tmp_path):
    checks = ["caches_on_the_devices_match_one_device", "bags_and_masks_match_one_device explicit 24 1"]
    passes(tmp_path, checks, devices=2)


@pytest.mark.slow
def test_on_two_processes(tmp_path):
    checks = [
        "training_matches_one_device_and_repeats",
        "the_same_gradients_give_the_same_bits",
        "bags_and_masks_match_one_device reversed",
        "bags_and_masks_match_one_device one_axis 23",
        "ids_of_any_shape_gather_their_rows",
        "a_checkpoint_counts_only_once_every_process_has_written",
        "bad_input_on_one_process_raises_on_all",
    ]
    passes(tmp_path, checks + EVERYWHERE, devices=2, processes=2)


def test_a_mesh_of_one_device_gives_the_bits_of_none(make_table, train, contents):
    table = train(make_table(mesh=jax.make_mesh((1,), ("data",))), range(3))
    np.testing.assert_array_equal(contents(table), contents(train(make_table(), range(3))))


def test_the_shard_of_a_key_is_the_documented_one():
    def documented(id_, tag, shards):
        word = (id_ + tag * 0x9E3779B97F4A7C15) % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        return ((word ^ word >> 31) >> 32) * shards >> 32

    keys = np.random.default_rng(0).integers(0, 2**32, (300, 3), np.uint32)
    for shards in (1, 3, 256, 1000):
        expected = [documented(high << 32 | low, tag, shards) for low, high, tag in keys.tolist()]
        assert shard_of(keys, shards).tolist() == expected


@pytest.mark.parametrize("stride", [1, 8, 2**32])
def test_regular_ids_are_spread_evenly(stride):
    keys = np.ones((80_000, 3), np.uint32)
    keys[:, :2] = (np.arange(len(keys)) * stride).view(np.uint32).reshape(-1, 2)
    np.testing.assert_allclose(np.bincount(shard_of(keys, 8)), 10_000, rtol=0.04)
