"""The check that the cache's kernels pass before a device may use them."""

import numpy as np
import pytest

from jaxfront.embedding._cache.device import _self_check
from jaxfront.embedding._cache.policy._names import DECAY, LRU
from jaxfront.pallas.cache import _layout as layout

pytestmark = pytest.mark.usefixtures("unoptimised")


@pytest.fixture
def plant(monkeypatch):
    """Replaces the kernels by the reference, with one bit wrong in one output."""

    def plant(op, output, under=None):
        def spoil(results, is_chosen):
            results = list(results)
            if is_chosen:
                last = (-1,) * results[output].ndim
                results[output] = results[output].at[last].set(results[output][last] ^ 1)
            return results

        monkeypatch.setattr(
            "jaxfront.embedding._cache.device._directory.pallas_lookup",
            lambda *args, interpret: spoil(_self_check._lookup(*args), op == "lookup" and args[4] == under),
        )
        monkeypatch.setattr(
            "jaxfront.pallas.cache._evict.evict",
            lambda *args, interpret: spoil(_self_check._evict(*args), op == "evict"),
        )

    return plant


def test_the_kernels_pass():
    _self_check.check_kernels(interpret=True)


def test_the_input_reaches_every_outcome():
    directory, keys, counts = _self_check._awkward_input()
    tick = layout.Tick(*np.array(_self_check._TICK, np.uint32))
    directory, found = _self_check._lookup(directory, keys, counts, tick, DECAY)
    absent = keys * (np.asarray(found) < 0)[:, None]
    _, slots, victims = map(np.asarray, _self_check._evict(directory, absent, counts, tick))
    outcomes = {
        "padding": keys[:, layout.FEATURE] == 0,
        "hit": np.asarray(found) >= 0,
        "evicted a row": victims[:, layout.FEATURE] != 0,
        "filled a hole": (slots >= 0) & (victims[:, layout.FEATURE] == 0),
        "found no room": (slots < 0) & (absent[:, layout.FEATURE] != 0),
        "shared a bucket": np.bincount(slots[slots >= 0] // layout.WAYS) > 1,
    }
    assert [name for name, happened in outcomes.items() if not happened.any()] == []


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (("lookup", 1, LRU), "lookup under lru differs .* in 1 of .* slots"),
        (("lookup", 0, DECAY), "lookup under decay differs .* in 1 of .* directory"),
        (("evict", 2), "evict differs .* in 1 of .* victims"),
    ],
)
def test_one_wrong_bit_fails(plant, fault, message):
    plant(*fault)
    with pytest.raises(RuntimeError, match=message):
        _self_check.check_kernels(interpret=True)


def test_a_fault_inside_a_kernel_fails(monkeypatch):
    monkeypatch.setattr(
        "jaxfront.embedding._cache.policy._jax_scores.scores_after", lambda policy, scores, uses, now: uses
    )
    with pytest.raises(RuntimeError, match="lookup under lru differs"):
        _self_check.check_kernels(interpret=True)
