"""No scatter of the libraries is expanded on a GPU. Each program has an array of over 2^32 elements."""

import functools
import mmap
import re
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfront import embedding, kmeans
from jaxfront._jobs.generate.model._config import decoder_config
from jaxfront._jobs.generate.model._layers import Layer, LayerCache, Places
from jaxfront._jobs.generate.model._ops import DefaultOps, InvariantOps
from jaxfront.embedding._batch import _gradients
from jaxfront.embedding._batch._bags import Bags
from jaxfront.embedding._cache.device import _directory, _records, _xla
from jaxfront.embedding._cache.policy._names import DECAY
from jaxfront.embedding._records._fields import Field
from jaxfront.pallas.cache._layout import KEY_WORDS, PLANES, WAYS, Tick
from tests.pallas import ptx_emulator
from tests.tiny_model import CONFIG


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


words, integers, floats = (functools.partial(array, dtype) for dtype in (np.uint32, np.int32, np.float32))

N = 4096
RECORDS, DIRECTORY = words(2**26, 128), words(PLANES, 2**24 - 1, WAYS)
SLOTS, KEYS, TICK = integers(N), words(N, KEY_WORDS), Tick(words(), words())
FIELDS = Field(0, 64, "float32"), Field(64, 64, "float32")

# Each takes over its first argument.
UPDATES = {
    "write misses": (
        lambda *given: _records.write_misses(*given),
        RECORDS,
        floats(8 * N, 64),
        SLOTS,
        SLOTS,
        words(N, 128),
    ),
    "write": (lambda *given: _records.write(*given, FIELDS), RECORDS, SLOTS, [floats(N, 64)] * 2),
    "patch": (lambda *given: _records.patch(*given, FIELDS[1:]), [floats(2**27, 64)], SLOTS, words(N, 128)),
    "add gradients": (lambda *given: _gradients._add(*given), floats(2**27, 64), SLOTS, floats(N, 64)),
    "lookup": (functools.partial(_xla.lookup, policy=DECAY), DIRECTORY, KEYS, words(N), TICK),
    "insert": (_xla.insert, DIRECTORY, SLOTS, KEYS, words(N), TICK),
    "erase": (lambda *given: _directory.erase(*given), DIRECTORY, SLOTS),
}


@pytest.mark.parametrize("name", UPDATES)
def test_the_table_is_updated_in_place(compile_for, name):
    function, *arguments = UPDATES[name]
    program = compile_for("h100", function, *arguments, donate_argnums=0)
    program.assert_no_expanded_scatters()
    program.assert_in_place(4 * jax.tree.leaves(arguments)[0].size)


def test_every_word_of_a_row_past_2_to_the_32_words_lands(compile_for):
    """The compiled scatter, emulated on 32 GiB that take up only the pages that are touched."""
    slots = np.array([2**26 - 1, -1, 2**25 + 3, 2**24, -1, 3, 2**25 - 1, -1], np.int32)
    rows, fields = np.arange(1, 1 + 8 * 128, dtype=np.uint32).reshape(8, 128), (Field(0, 128, "uint32"),)
    program = compile_for(
        "h100", lambda *given: _records.write(*given, fields), RECORDS, slots, [rows], donate_argnums=0
    )
    with tempfile.TemporaryFile() as file:
        file.truncate(4 * RECORDS.size)
        pages = mmap.mmap(file.fileno(), 4 * RECORDS.size)
    pages.madvise(mmap.MADV_RANDOM)
    records = np.ndarray(RECORDS.shape, np.uint32, pages)

    assert program.xla_ptx.count(".entry") == 1
    ptx = re.sub(r"griddepcontrol[^;]*;", "", program.xla_ptx)
    sectors = ptx_emulator.run(ptx, len(slots), [records, rows, slots, records])
    np.testing.assert_array_equal(records[slots[slots >= 0]], rows[slots >= 0])
    assert sectors[0] + sectors[3] == 5 * 16


def test_choosing_victims(compile_for):
    compile_for("h100", _xla.choose_victims, DIRECTORY, KEYS, TICK).assert_no_expanded_scatters()


def test_the_gradient_of_ragged_bags(compile_for):
    def gradient(rows, keys, positions, bags):
        batch = embedding.Batch(rows, positions, {"": bags}, keys, None, True)
        return jax.grad(lambda rows: (batch.pool(rows, "mean") ** 2).sum())(rows)

    bags = Bags(floats(16), integers(4), integers(16))
    program = compile_for("h100", gradient, floats(2**26, 96), words(2**26, KEY_WORDS), integers(16), bags)
    program.assert_no_expanded_scatters()
    program.assert_no_float_atomics()


def test_assign_and_its_gradient(compile_for):
    def gradient(x, centroids):
        return jax.grad(lambda c: kmeans.assign(x, c, implementation="xla")[1].sum())(centroids)

    program = compile_for("h100", gradient, floats(2**20 + 256, 4096), floats(32, 4096))
    program.assert_no_expanded_scatters()
    program.assert_no_float_atomics()


@pytest.mark.parametrize("ops", [DefaultOps(), InvariantOps()], ids=["default", "invariant"])
def test_a_decoder_s_layer(compile_for, ops):
    config, pieces, width = decoder_config(CONFIG), 2, 8
    layer = Layer(config, ops, None)
    shape = [2**33 // (4096 * config.kv_heads * config.head_dim), config.kv_heads, config.head_dim]
    shape.insert(ops.position_axis, 4096)
    stored = array(jnp.bfloat16, *shape)
    places = Places(
        integers(pieces, width), integers(pieces), floats(pieces * width, 2, config.head_dim // 2)
    )
    arguments = array(jnp.bfloat16, pieces * width, config.hidden_size), LayerCache(stored, stored), places
    variables = jax.eval_shape(layer.init, jax.random.key(0), *arguments)
    program = compile_for("h100", layer.apply, variables, *arguments, donate_argnums=2)
    program.assert_no_expanded_scatters()
    program.assert_in_place(2 * 2 * stored.size)
