"""Compiles without LLVM's optimiser, in about half the time.

XLA's own passes, which fuse and partition, still run. So it suits a test of our logic, and not one of the
bits that real kernels give: vectorised sums, fused multiply-adds, NaNs that an instruction drops.
"""

import jax
import pytest

# Part of the key of JAX's caches, so that no other test is handed one of these programs.
_UNOPTIMISED = jax.make_user_context(False)


@pytest.fixture
def unoptimised():
    jax.config.update("jax_disable_most_optimizations", True)
    with _UNOPTIMISED(True):
        yield
    jax.config.update("jax_disable_most_optimizations", False)
