"""Compiles without LLVM's optimiser, in about half the time.

XLA's own passes, which fuse and partition, still run. So it suits a test of our logic, and not one of the
bits that real kernels give: vectorised sums, fused multiply-adds, NaNs that an instruction drops.
"""

import atexit
import contextlib
import gc

import jax
import pytest

# Part of the key of JAX's caches, so that no other test is handed one of these programs.
_UNOPTIMISED = jax.make_user_context(False)


@contextlib.contextmanager
def compiling_unoptimised():
    """For a fixture that outlasts one test."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    try:
        with _UNOPTIMISED(True):
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def unoptimised():
    with compiling_unoptimised():
        yield


def for_this_process():
    """For a short script, which need not collect garbage either."""
    jax.config.update("jax_disable_most_optimizations", True)
    gc.disable()
    atexit.register(gc.freeze)
