import pytest

from jaxfront._jobs.train._options import TrainOptions


@pytest.mark.parametrize(
    ("pairs", "steps"), [(512, 3000), (512_000, 12_000), (5_120_000, 30_000), (51_200_001, 100_001)]
)
def test_the_default_steps_see_every_pair(pairs, steps):
    assert TrainOptions().settled(users=10, items=10, train_pairs=pairs).steps == steps
