"""Run by test_sharding.py in a process of its own, since a running JAX cannot add devices."""

import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxfront import determinism
from jaxfront.determinism import invariant
from tests import unoptimised
from tests.determinism.invariant.cases import normal, same_bits

# Sharding is the work of XLA's own passes, which this leaves on.
unoptimised.for_this_process()
AUTO, EXPLICIT = (
    jax.make_mesh((4,), ("d",), axis_types=(kind,)) for kind in (AxisType.Auto, AxisType.Explicit)
)
rng = np.random.default_rng(0)


def check_digests(folder):
    whole = normal(rng, (8, 12), np.float32)
    cases = [
        (normal(rng, (4, 4100), np.float32), P("d"), False),
        (whole.reshape(2, 4, 12), P(None, "d"), False),
        (whole[0], P("d"), False),
        (whole, P(None, "d"), True),
    ]
    both = jax.jit(lambda x: (determinism.digest(x), determinism.fingerprint(x)))
    with determinism.Recorder(folder / "whole") as expected, determinism.Recorder(folder / "split") as log:
        for mesh in AUTO, EXPLICIT:
            for x, spec, may_gather in cases:
                sharded = jax.device_put(x, NamedSharding(mesh, spec))
                program = both.lower(sharded).compile()
                digest, fingerprint = program(sharded)
                assert may_gather or "all-gather" not in program.as_text(), (mesh, spec)
                assert digest.tolist() == determinism.digest(x).tolist()
                assert fingerprint.argmax.tolist() == x.argmax(-1).tolist()
                expected.record(0, x)
                # Each record on the devices is a compilation, so only that of most axes is made there.
                log.record(0, fingerprint if x.ndim == 3 else jax.device_get(fingerprint))
                jax.eval_shape(determinism.summary, fingerprint)
            expected.record(0, whole)
            log.record(0, jax.jit(determinism.summary)(sharded))
    assert determinism.diff(folder / "whole", folder / "split").identical

    by_shard = jax.shard_map(determinism.fingerprint, mesh=AUTO, in_specs=P("d"), out_specs=P("d"))
    found = jax.jit(by_shard)(whole)
    assert found.shape == whole.shape
    assert found.digest.tolist() == determinism.fingerprint(whole).digest.tolist()


def check_invariant_ops():
    x, w = normal(rng, (8, 3, 64), np.float32), normal(rng, (64, 8), np.float32)

    @jax.jit
    def block(x, w):
        scale = w[0]
        y = invariant.rowwise(lambda y: y * scale, invariant.matmul(x, w))
        q = invariant.rms_norm(y, scale).reshape(*x.shape[:2], 2, 4)
        return invariant.attention(q, q, q, is_causal=True, key_value_seq_lengths=2)

    def loss(w, x):
        return invariant.matmul(x, w).sum()

    # XLA partitions this program. On explicit axes each device runs the whole of it, on its own rows.
    partitioned = block(jax.device_put(x, NamedSharding(AUTO, P("d"))), w)
    assert same_bits(partitioned, block(x, w))
    one_tile = x[:, 0]
    dealt = jax.device_put(one_tile, NamedSharding(AUTO, P("d")))
    assert same_bits(invariant.matmul(dealt, w), invariant.matmul(one_tile, w))
    rows, columns = NamedSharding(AUTO, P("d")), NamedSharding(AUTO, P(None, "d"))
    with jax.set_mesh(AUTO):
        split_sum = invariant.matmul(jax.device_put(one_tile, columns), jax.device_put(w, rows))
        assert same_bits(split_sum, invariant.matmul(one_tile, w))
    # No type shows this mesh.
    split_sum = jax.jit(invariant.matmul, in_shardings=(columns, rows), out_shardings=rows)(one_tile, w)
    assert same_bits(split_sum, invariant.matmul(one_tile, w))
    with jax.set_mesh(EXPLICIT):
        rows = jax.device_put(x, P("d"))
        program = block.lower(rows, w).compile()
        assert same_bits(program(rows, w), partitioned)
        assert "all-gather" not in program.as_text()
        gradient = np.asarray(jax.jit(jax.grad(loss))(w, rows))
        np.testing.assert_allclose(gradient.mean(1), x.sum((0, 1)), atol=1e-5)
        split_sum = invariant.matmul(jax.device_put(x, P(None, None, "d")), jax.device_put(w, P("d")))
    assert same_bits(split_sum, invariant.matmul(x, w))


check_digests(Path(sys.argv[1]))
check_invariant_ops()
