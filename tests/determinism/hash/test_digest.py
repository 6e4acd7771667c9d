"""Digests against the definition in docs/formats.md, written out here in Python integers."""

import hashlib
import json
import struct
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from jaxfront._core._errors import InputError
from jaxfront.determinism import digest, digest_rows, fingerprint, hex_digest
from jaxfront.determinism._hash import _mixing

WORD = 2**32
LANES = [(0x9E3779B1, 0x243F6A88), (0x85EBCA77, 0x13198A2E)]


def mix(x):
    x = (x ^ x >> 16) * 0x85EBCA6B % WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 % WORD
    return x ^ x >> 16


def absorb(state, words):
    return absorb(mix(state ^ words[0]), words[1:]) if len(words) else state


def tag(text):
    return struct.unpack(">II", hashlib.sha256(text.encode()).digest()[:8])


def fold(items, span=WORD):
    return [
        sum(
            absorb(mix((i % span * a + s) % WORD) ^ mix(i // span * a % WORD), w) for i, w in enumerate(items)
        )
        % WORD
        for a, s in LANES
    ]


def seal(sums, text):
    return [mix(total % WORD ^ word) for total, word in zip(sums, tag(text), strict=True)]


def words(element):
    data = np.asarray(element).tobytes()
    return [int.from_bytes(data[i : i + 4], "little") for i in range(0, len(data), 4)]


def defined(x):
    items = [defined(part) for part in x] if x.ndim > 1 else [words(element) for element in x.reshape(-1)]
    return seal(fold(items), f"{x.dtype}[{','.join(map(str, x.shape))}]")


def defined_tree(leaves):
    tags = [tag(json.dumps(path, separators=(",", ":"))) for path, _ in leaves]
    pairs = list(zip(tags, [defined(x) for _, x in leaves], strict=True))
    return seal([sum(absorb(t[lane], d) for t, d in pairs) for lane in (0, 1)], "tree")


def sample(dtype, shape=(3, 5)):
    dtype = jnp.dtype(dtype)
    data = np.random.default_rng(0).integers(0, 256, (*shape, dtype.itemsize), np.uint8)
    bits = 1 if dtype.kind == "b" else min(jax.dtypes.itemsize_bits(dtype), 8)
    return (data & np.uint8(2**bits - 1)).view(dtype).reshape(shape)


NARROW = "bool int4 int8 uint16 int32 float4_e2m1fn float8_e4m3fn float8_e5m2 bfloat16 float32 complex64"


@pytest.mark.parametrize("dtype", NARROW.split())
@pytest.mark.usefixtures("unoptimised")
def test_every_type_follows_the_definition_on_host_and_device(dtype):
    x = sample(dtype)
    assert digest(x).tolist() == jax.jit(digest)(x).tolist() == defined(x)
    assert fingerprint(x).digest.tolist() == [defined(row) for row in x]


@pytest.mark.parametrize("dtype", ["int64", "uint64", "float64", "complex128"])
@pytest.mark.usefixtures("unoptimised")
def test_wide_types_are_hashed_whole_with_and_without_x64(dtype):
    x = sample(dtype)
    with jax.enable_x64(False):
        assert digest(x).tolist() == jax.jit(lambda: digest(x))().tolist() == defined(x)
    with jax.enable_x64(True):
        assert digest(x).tolist() == jax.jit(digest)(x).tolist() == defined(x)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_device_keeps_every_bit_of_nans_and_subnormals(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype)).reshape(256, 256)
    assert jax.jit(fingerprint)(x).digest.tolist() == fingerprint(x).digest.tolist()


@given(hnp.arrays(hnp.floating_dtypes(endianness="="), hnp.array_shapes(min_dims=0, max_dims=4, min_side=0)))
def test_any_shape_layout_and_byte_order_follows_the_definition(x):
    swapped = x.byteswap().view(x.dtype.newbyteorder(">"))
    assert digest(x).tolist() == digest(x.copy("F")).tolist() == digest(swapped).tolist() == defined(x)


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0), (2, 3, 4)])
@pytest.mark.usefixtures("unoptimised")
def test_odd_shapes_follow_the_definition_under_jit(shape):
    x = sample("float32", shape)
    assert jax.jit(digest)(x).tolist() == defined(x)


@pytest.mark.parametrize("shape", [(70_001,), (700, 129)])
def test_arrays_of_several_host_tiles_agree_with_the_device(shape):
    x = sample("float32", shape)
    assert digest(x).tolist() == jax.jit(digest)(x).tolist()


@pytest.mark.usefixtures("unoptimised")
def test_positions_do_not_wrap_around_in_an_axis_longer_than_a_word(monkeypatch):
    monkeypatch.setattr(_mixing, "_SPAN", 8)
    monkeypatch.setattr(_mixing, "_HOST_TILE", 4)
    x = sample("uint32", (21,))
    expected = fold([[int(word)] for word in x], span=8)
    assert [int(lane) for lane in _mixing.fold([x])] == expected
    assert [int(lane) for lane in jax.jit(lambda x: _mixing.fold([x], may_be_sharded=False))(x)] == expected


@pytest.mark.usefixtures("unoptimised")
def test_keys_are_hashed_by_their_data_and_kind():
    keys = jax.random.split(jax.random.key(7, impl="threefry2x32"), 3)
    expected = seal(fold(jax.random.key_data(keys).tolist()), "key<fry>[3]")
    assert digest(keys).tolist() == jax.jit(fingerprint)(keys).digest.tolist() == expected


@pytest.mark.usefixtures("unoptimised")
def test_trees_follow_the_definition_wherever_their_leaves_are():
    class Layer(NamedTuple):
        bias: np.ndarray

    w, bias = sample("float32"), sample("int8", (4,))
    tree = {"w": jnp.asarray(w), "layers": [Layer(bias), None], "step": 2**40}
    leaves = [(["w"], w), (["layers", 0, "bias"], bias), (["step"], np.array(2**40))]
    assert digest(tree).tolist() == defined_tree(leaves)


def test_lookalikes_have_different_digests():
    x = np.arange(6, dtype=np.float32)
    arrays = [x, x[::-1], x.reshape(2, 3), x.reshape(3, 2), x.reshape(2, 3)[::-1], x[None], x.view(np.int32)]
    zeros = [np.zeros(0), np.zeros(1), np.zeros(2), -np.zeros(1), 0.0, 0, False, np.zeros((0, 1))]
    trees = [[x], {"0": x}, {"a": {"b": x}}, {"a/b": x}, [x, -x], [-x, x], [x, x], []]
    cases = arrays + zeros + trees
    assert len({hex_digest(digest(case)) for case in cases}) == len(cases)


def test_every_flipped_bit_and_every_swap_changes_the_digest():
    row = sample("uint32", (64,))
    flips = [row ^ (np.arange(64) == i) * np.uint32(1 << bit) for i in range(64) for bit in range(32)]
    swaps = [row[[{i: j, j: i}.get(k, k) for k in range(64)]] for i in range(64) for j in range(i)]
    digests = np.asarray(fingerprint(np.stack([row, *flips, *swaps])).digest)
    assert len(np.unique(digests[:, 0])) == len(np.unique(digests[:, 1])) == len(digests)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32(1), "c435e9d3c18fcf10"),
        (np.arange(6, dtype=np.float32).reshape(2, 3), "e5cbf1ba5140ce6e"),
        (np.array([-1, 2**40], np.int64), "982a3d4072a00700"),
        ({"w": [np.array([True, False])]}, "07ed1bf1442b41f6"),
    ],
)
def test_digests_never_change_between_releases(value, expected):
    assert hex_digest(digest(value)) == expected


@pytest.mark.parametrize("leaf", ["text", object(), 2**80, np.zeros(2, "m8[s]"), np.zeros(2, np.longdouble)])
def test_a_leaf_without_fixed_bits_is_refused_by_name(leaf):
    with pytest.raises(InputError, match="'config/name'"):
        digest({"config": {"name": leaf}})


IDS, ROWS = sample("int64", (12,)), sample("float32", (12, 3))


@given(st.permutations(range(12)), st.lists(st.integers(0, 12), max_size=4))
def test_a_table_digest_ignores_the_order_and_the_split_of_rows(order, cuts):
    rows = [defined_tree([([0], IDS[i, ...]), ([1], ROWS[i])]) for i in range(12)]
    expected = [sum(absorb(key, row) for row in rows) % WORD for key in tag("rows")]
    blocks = [(IDS[part], ROWS[part]) for part in np.split(np.array(order), sorted(cuts))]
    assert digest_rows(iter(blocks)).tolist() == expected
    assert (digest_rows(blocks[:1]) + digest_rows(blocks[1:])).tolist() == expected


def test_a_table_digest_ties_rows_to_their_ids():
    assert digest_rows([(IDS, ROWS)]).tolist() != digest_rows([(IDS, ROWS[::-1])]).tolist()


@pytest.mark.parametrize("block", [(IDS, ROWS[:5]), (np.int64(1),), ()])
def test_a_block_needs_one_leading_axis(block):
    with pytest.raises(InputError, match="leading axis"):
        digest_rows([block])
