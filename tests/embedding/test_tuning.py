"""Tuning changes no bit of a table, in programs that are compiled as a user's are."""

import jax
import pytest

from tests.embedding.optimizers import ADAM


@pytest.fixture
def compile_quickly():
    """Overrides the folder's, so that LLVM's optimiser vectorises and fuses the arithmetic."""
    assert not jax.config.values["jax_disable_most_optimizations"]


def test_no_size_or_policy_of_any_tier_changes_a_bit(make_table, train, contents, tmp_path):
    def result(**options):
        # A row of 19 values takes whole vectors and a remainder.
        table = train(make_table(dim=19, optimizer=ADAM, min_count=2, **options), range(12))
        return contents(table).tobytes(), table.stats

    names = ("cpu", "xla")
    expected, roomy = zip(*(result(cache_rows=8192, implementation=name) for name in names), strict=True)
    assert roomy[0].evictions == 0
    for options in [
        {"cache_rows": 1},
        {"cache_rows": 384, "policy": "lru"},
        {"cache_rows": 384, "policy": "lfu", "host_rows": 50, "disk": tmp_path},
    ]:
        found, stats = zip(*(result(implementation=name, **options) for name in names), strict=True)
        assert found == expected
        assert stats[0] == stats[1]
        assert stats[0].evictions > 0
