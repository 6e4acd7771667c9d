"""A process of its own for each contender in a KMeans benchmark."""

import multiprocessing
import os
import pathlib
from concurrent import futures


def start_process(contender: str) -> futures.Executor:
    """A process each keeps thread pools apart, and lets each OpenBLAS pick its fastest kernels."""
    before = dict(os.environ)
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    cpu_info = pathlib.Path("/proc/cpuinfo")
    if contender == "faiss" and cpu_info.exists() and "avx512vl" in cpu_info.read_text().split():
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"  # Its OpenBLAS does not recognise recent CPUs.
    if contender == "portable":
        os.environ["NUMBA_CPU_FEATURES"] = "+avx,+fma,-avx2"
    pool = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    pool.submit(int).result()
    os.environ.clear()
    os.environ.update(before)
    return pool
