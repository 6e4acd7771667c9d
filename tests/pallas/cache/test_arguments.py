"""What the cache's kernels do with arguments that no launch could serve."""

import functools

import jax
import numpy as np
import pytest

from jaxfront._core._errors import InputError
from jaxfront.embedding._cache.device._directory import pallas_lookup
from jaxfront.embedding._cache.policy._names import LFU
from jaxfront.pallas.cache._evict import evict
from jaxfront.pallas.cache._layout import PLANES, WAYS, Tick


@pytest.fixture(params=["lookup", "evict"])
def op(request):
    op = functools.partial(pallas_lookup, policy=LFU) if request.param == "lookup" else evict
    return functools.partial(op, tick=Tick(2**32 - 1, 2**31), interpret=True)


def words(*shape, dtype=np.uint32):
    return jax.ShapeDtypeStruct(shape, dtype)


def test_no_keys_change_nothing(op):
    directory = np.arange(PLANES * WAYS, dtype=np.uint32).reshape(PLANES, 1, WAYS)
    after, *outputs = jax.jit(op)(directory, np.zeros((0, 3), np.uint32), np.zeros(0, np.uint32))
    np.testing.assert_array_equal(after, directory)
    assert {len(output) for output in outputs} == {0}


def test_a_tick_may_be_python_integers_past_31_bits(op):
    assert jax.eval_shape(op, words(PLANES, 2, WAYS), words(7, 3), words(7))[1].shape == (7,)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ((words(PLANES, 2, WAYS), words(7, 3), words(6)), r"uint32\[7, 3\], uint32\[6\]"),
        ((words(PLANES, 2, WAYS), words(7, 2), words(7)), r"uint32\[7, 2\]"),
        ((words(PLANES, 2, 64), words(7, 3), words(7)), r"uint32\[5, 2, 64\]"),
        ((words(PLANES, 2, WAYS), words(7, 3), words(7, dtype=np.uint8)), r"uint8\[7\]"),
        ((words(PLANES, 0, WAYS), words(7, 3), words(7)), "buckets, not 0"),
        ((words(PLANES, 2**24 + 1, WAYS), words(7, 3), words(7)), "Slots are int32.*not 16,777,217"),
    ],
)
def test_arrays_that_would_be_overrun_are_refused(op, arrays, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(op, *arrays)
