from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from jaxfront import determinism, embedding
from jaxfront._jobs.train._options import TrainOptions
from jaxfront._jobs.train._step import Step
from jaxfront._jobs.train.input._pairs import Example
from tests import launch


def test_fingerprints_change_no_bit_of_a_step_and_are_those_of_its_logits():
    options, random = TrainOptions(), np.random.default_rng(0)
    users, items = random.integers(999, size=512), random.integers(999, size=512 + 256)
    example = Example(users, items, *(-random.random(n, np.float32) for n in (len(items), 256)))
    table = embedding.Table(options.dim, cache_rows=2048, optimizer=optax.adagrad(0.1))
    batch, step = table.lookup({"user": users, "item": items}), Step(options)
    # Initial weights of 0 and 1 would hide a change of rounding.
    dense = jax.tree.map(lambda x: x + random.random(x.shape, np.float32), jax.device_get(step.initial()))

    *recorded, prints = jax.jit(step)(dense, batch, example)
    plain = jax.jit(lambda *arguments: step.update(*arguments)[:2])(dense, batch, example)
    for a, b in zip(jax.tree.leaves(recorded), jax.tree.leaves(plain), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()
    *_, loss, logits = jax.device_get(jax.jit(step.update)(dense, batch, example))
    assert prints.words.tolist()[0][:2] == determinism.digest(logits).tolist()
    assert prints.sum("loss") == loss


@pytest.mark.slow
def test_two_processes_take_one_device_s_step_and_record_its_digests(tmp_path):
    launch.run(Path(__file__).with_name("step_on_two_processes.py"), tmp_path, devices=2, processes=2)
    comparison = determinism.diff(tmp_path / "whole", tmp_path / "sharded")
    assert (comparison.identical, comparison.records) == (True, 12)
