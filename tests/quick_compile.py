"""Skips LLVM's optimisation of XLA's programs on a CPU, which is a third of the time to compile them.

A float may then round differently, and JAX reuses a program whichever way it was compiled. So it suits tests
of logic and of moving data, and no test of what the compiler does to rounding.
"""

import jax
import pytest

_OPTION = "jax_disable_most_optimizations"


def for_this_process():
    jax.config.update(_OPTION, jax.default_backend() == "cpu")


@pytest.fixture
def quick_compile():
    before = jax.config.read(_OPTION)
    for_this_process()
    yield
    jax.config.update(_OPTION, before)
