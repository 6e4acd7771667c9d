import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfront._core._scatter import set_distinct


def test_updates_in_range_land_and_padding_does_not():
    slots, positions = np.array([[2], [0], [2]]), np.array([[0, -1], [3, 4], [-1, 1]])
    values = np.arange(1, 1 + 3 * 2 * 2 * 2, dtype=np.int32).reshape(3, 2, 2, 2)
    expected = np.zeros((3, 2, 4, 5), np.int32)
    for piece, place in [(0, 0), (1, 0), (2, 1)]:
        expected[slots[piece, 0], :, positions[piece, place], 2:4] = values[piece, place]
    index = slots, slice(None), positions, slice(2, 4)
    found = jax.jit(lambda array: set_distinct(array, index, values))(np.zeros_like(expected))
    np.testing.assert_array_equal(found, expected)


def test_a_64_bit_index_does_not_wrap_into_range():
    with jax.enable_x64(True):
        write = jax.jit(lambda at: set_distinct(jnp.zeros(3), (at,), jnp.ones(3)))
        assert write(np.array([2**32 + 1, -(2**32), 2])).tolist() == [0, 0, 1]


def test_padding_of_the_largest_cache_is_distinct_and_past_its_end(monkeypatch):
    monkeypatch.setattr(jax.lax, "scatter", lambda array, indices, *_, **__: indices)
    records, padding = jax.ShapeDtypeStruct((2**31 - 128, 1), np.uint32), np.full(256, -1, np.int32)
    indices = jax.jit(lambda at: set_distinct(records, (at,), jnp.zeros((256, 1), np.uint32)))(padding)
    assert np.asarray(indices).ravel().tolist() == list(range(2**31 - 128, 2**31 + 128))
    with pytest.raises(OverflowError, match="32-bit indices"):
        set_distinct(jax.ShapeDtypeStruct((2**31,), np.uint32), (padding,), padding)
