"""Flax's NNX reaches into JAX's private modules, so a new JAX can break its import until Flax follows."""

import flax
import jax
import pytest


def nnx_or_skip():
    try:
        from flax import nnx
    except ImportError as error:
        if not (error.name or "").startswith("jax._src"):
            raise
        reason = f"NNX of flax {flax.__version__} cannot be imported on jax {jax.__version__}"
        pytest.skip(reason, allow_module_level=True)
    return nnx
