import jax
import numpy as np
import pytest

from jaxfront import InputError
from jaxfront.determinism import invariant
from tests.determinism.hash.test_digest import absorb

pytestmark = pytest.mark.usefixtures("unoptimised")

SEEDS = np.array([[1, 2], [2**32 - 1, 0]], np.uint32)


def test_each_element_is_the_documented_hash_of_its_own_seed_and_counters():
    positions, candidates = np.int32([5, -1]), np.arange(3, dtype=np.uint32)
    bits = jax.jit(invariant.random_bits)(SEEDS[:, None], positions[:, None], candidates)
    assert bits.dtype == np.uint32
    assert bits.tolist() == [
        [sum(absorb(word, [position % 2**32, candidate]) for word in seed) % 2**32 for candidate in range(3)]
        for seed, position in zip(SEEDS.tolist(), positions.tolist(), strict=True)
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SEEDS.astype(np.int32), 0), "seeds is int32"),
        ((SEEDS[:, :1], 0), r"seeds is uint32\[2, 1\]"),
        ((SEEDS,), "at least one"),
        ((SEEDS, 0.5), "only integers"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        invariant.random_bits(*arguments)
