"""XLA compiles for each shape, so tests share them where they can: dim 4, and 128 or 384 cache rows."""

import copy
import functools

import jax
import numpy as np
import pytest

from jaxfront import embedding
from jaxfront.embedding._store import _options
from tests.embedding.optimizers import SGD


@pytest.fixture(autouse=True, scope="session")
def compile_each_optimizer_once():
    """All implementations share the programs that the probe compiles."""
    probed = functools.cache(functools.partial(_options.RowOptimizer, fuse=True))

    def row_optimizer(optimizer, dim, *, fuse):
        shared = copy.copy(probed(optimizer, dim))
        shared.fused = shared.fused if fuse else None
        return shared

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_options, "RowOptimizer", row_optimizer)
        yield


@pytest.fixture(autouse=True)
def compile_quickly(unoptimised):
    """A table's ops are on integers, and no tuning changes the shapes of its optimizer's arithmetic."""


@pytest.fixture(params=["cpu", "xla", *(["pallas"] if jax.default_backend() == "gpu" else [])])
def implementation(request):
    return request.param


@pytest.fixture
def make_table():
    def make(**options):
        return embedding.Table(**{"dim": 4, "cache_rows": 128, "optimizer": SGD, **options})

    return make


@pytest.fixture(scope="session")
def train():
    """Runs some steps of a fixed two-feature workload, with skewed ids and a loss that couples them."""

    @jax.jit
    def gradient(batch):
        def loss(rows):
            vectors = batch.gather(rows)
            return jax.nn.softplus((vectors["user"] * vectors["item"]).sum(1)).sum()

        return jax.grad(loss)(batch.rows)

    def run(table, steps):
        for step in steps:
            random = np.random.default_rng(step)
            batch = table.lookup(
                {"user": random.zipf(1.1, 250) % 900, "item": random.integers(-300, 300, 250)}
            )
            table.update(batch, gradient(batch))
        return table

    return run


@pytest.fixture
def contents():
    """Everything that a table holds for its keys, as one sorted structured array."""
    return lambda table: np.sort(np.concatenate(list(table.scan())), order=["feature", "id"])
