import numpy as np
import pyarrow as pa
import pytest

from jaxfront._jobs.train.input._interactions import Interactions
from jaxfront._jobs.train.input._pairs import Pairs


@pytest.fixture(scope="module")
def interactions():
    random = np.random.default_rng(0)
    users, items = (
        np.unique(ids, return_inverse=True)[1].astype(np.int32)
        for ids in (random.zipf(1.2, 4000) % 300, random.zipf(1.2, 4000) % 250)
    )
    return Interactions(
        users, items, *(pa.array(map(str, range(ids.max() + 1))) for ids in (users, items)), ""
    )


@pytest.fixture(scope="module")
def pairs(interactions):
    return Pairs.split(interactions, most_held_out=1000, seed=0)


@pytest.fixture(scope="module")
def plain(interactions):
    """The split with nothing spared: every distinct pair, and the numbers of those to train on."""
    listed = np.array(sorted(set(zip(interactions.users, interactions.items, strict=True))))
    drawn = np.random.default_rng([0, 1, 0]).choice(len(listed), len(listed) // 10, replace=False)
    users, items = map(set, np.delete(listed, drawn, axis=0).T)
    held_out = sorted(n for n in drawn if listed[n, 0] in users and listed[n, 1] in items)
    assert 0 < len(held_out) < len(drawn)
    return listed, np.delete(np.arange(len(listed)), held_out), held_out
