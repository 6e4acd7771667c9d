import numpy as np
import pytest

from jaxfront._jobs.generate.model._ops import DefaultOps
from jaxfront._jobs.generate.model._sampling import Sampling, next_tokens

pytestmark = pytest.mark.usefixtures("unoptimised")

PROBABILITIES = np.array([0.05, 0.4, 0.1, 0.3, 0.15])
DRAWS = 20_000


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(temperature=2), PROBABILITIES**0.5),
        # Of the best four, the best three hold 0.895, and the best two 0.737.
        (Sampling(temperature=1, top_k=4, top_p=0.72), PROBABILITIES * [0, 1, 0, 1, 0]),
    ],
)
def test_draws_follow_the_distribution_over_seeds_and_over_positions(sampling, weights):
    logits = np.tile(np.log(PROBABILITIES, dtype=np.float32), (DRAWS, 1))
    seeds, positions = np.zeros((DRAWS, 2), np.uint32), np.arange(DRAWS, dtype=np.int32)
    random_seeds = np.random.default_rng(0).integers(2**32, size=seeds.shape, dtype=np.uint32)
    for arguments in (seeds, positions), (random_seeds, positions * 0):
        shares = np.bincount(next_tokens(sampling, DefaultOps(), logits, *arguments), minlength=5) / DRAWS
        np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.012)
        np.testing.assert_array_equal(shares > 0, weights > 0)


def test_greedy_takes_the_first_maximum_and_marks_broken_rows():
    logits = np.array([[0, 2, 2], [-np.inf, 0, 1], [0, np.nan, 1], [0, np.inf, 1]], np.float32)
    tokens = next_tokens(Sampling(), DefaultOps(), logits, np.zeros((4, 2), np.uint32), np.zeros(4, np.int32))
    assert tokens.tolist() == [1, 2, -1, -1]
