"""The rates that bound the benchmarks: of the device's memory, its tensor cores and its link to the host."""

import jax
import jax.numpy as jnp
import numpy as np

from experiments.gpu_check import workloads
from experiments.gpu_check.jax_timing import time_call
from experiments.gpu_check.report import Report

# The commands' flags turn autotuning off, and an untuned product of XLA's own is no ceiling.
_CUBLAS = {"xla_gpu_enable_triton_gemm": False}


def main(report: Report) -> None:
    sizes = report.size(workloads.FULL, toy=workloads.TOY).ceilings
    words = jnp.arange(sizes.nbytes // 4, dtype=jnp.uint32)
    with report.check("a copy on the device"):
        time_call(report, sizes.copy, "JAX", jax.jit(jnp.invert), words)

    with report.check("a float16 matrix product"):
        matrix = workloads.normal(sizes.side, sizes.side).astype(np.float16)
        product = jax.jit(lambda a, b: a @ b.T, compiler_options=_CUBLAS)
        time_call(report, sizes.matrix, "JAX", product, matrix, matrix)

    with report.check("an upload from pinned memory"):
        on_device = words.sharding
        pinned = jax.device_put(words, on_device.with_memory_kind("pinned_host"))
        # Each is awaited, since uploads queued back to back would fill the device.
        time_call(report, sizes.upload, "JAX", lambda: jax.device_put(pinned, on_device).block_until_ready())
