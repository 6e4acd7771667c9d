"""The invariant ops reach the same arithmetic at any size when they are compiled for a GPU, too."""

import re

import jax.numpy as jnp
import pytest

from tests.determinism.invariant import cases


def arithmetic(program):
    """A call of cuBLAS, which returns its workspace too, counts as the product that it is."""
    return cases.arithmetic(
        re.sub(r"= \((\S+), s8\S+\) custom-call\((?=.*__cublas)", r"= \1 dot(", program.hlo)
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.slow
def test_the_compiled_arithmetic_is_the_same_at_any_size(compile_for, dtype):
    decode, prefill = (
        arithmetic(compile_for("h100", cases.invariant_block, *cases.block_shapes(dtype, *sizes)))
        for sizes in [(1, 1, 5), (7, 33, 300)]
    )
    assert {"dot", "reduce", "exponential", "divide"} <= {operation for _, operation, _ in decode}
    assert decode == prefill
