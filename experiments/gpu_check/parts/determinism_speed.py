"""Times the invariant ops and fingerprints, beside the plain ops."""

import functools

import jax
import jax.numpy as jnp

from experiments.gpu_check import workloads
from experiments.gpu_check.benchmarks import OURS
from experiments.gpu_check.jax_timing import time_call
from experiments.gpu_check.report import Report
from experiments.gpu_check.workloads import normal
from jaxfront import determinism
from jaxfront.determinism import invariant


def main(report: Report) -> None:
    sizes = report.size(workloads.FULL, toy=workloads.TOY).decoder
    with report.check("matmul"):
        x, w = (normal(rows, sizes.width).astype(jnp.bfloat16) for rows in (sizes.tokens, sizes.width))
        for contender, matmul in {
            OURS: invariant.matmul,
            "tile=128": functools.partial(invariant.matmul, tile=128),
            "plain XLA": jnp.matmul,
        }.items():
            time_call(report, sizes.matmul, contender, jax.jit(matmul), x, w)

    with report.check("attention"):
        shape = 1, sizes.tokens, sizes.heads, sizes.head
        operands = [normal(*shape, seed=seed).astype(jnp.bfloat16) for seed in range(3)]
        for contender, attention in {
            OURS: invariant.attention,
            "tile=(1, 128, 128)": functools.partial(invariant.attention, tile=(1, 128, 128)),
            "plain XLA": jax.nn.dot_product_attention,
        }.items():
            causal = jax.jit(functools.partial(attention, is_causal=True))
            time_call(report, sizes.attention, contender, causal, *operands)

    with report.check("fingerprint"):
        logits = normal(sizes.tokens, sizes.vocabulary)
        time_call(report, sizes.fingerprint, OURS, jax.jit(determinism.fingerprint), logits)
