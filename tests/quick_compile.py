"""Skips LLVM's optimisation of XLA's programs on a CPU, which is a third of the time to compile them.

A float may then round differently, and JAX reuses a program whichever way it was compiled. So it suits tests
of logic and of moving data, and no test of what the compiler does to rounding.
"""

import atexit
import gc

import jax
import pytest

_OPTION = "jax_disable_most_optimizations"


def for_this_process():
    """For a short script, which need not collect garbage either."""
    jax.config.update(_OPTION, True)
    gc.disable()
    atexit.register(gc.freeze)


@pytest.fixture
def quick_compile():
    before = jax.config.read(_OPTION)
    jax.config.update(_OPTION, jax.default_backend() == "cpu")
    yield
    jax.config.update(_OPTION, before)
