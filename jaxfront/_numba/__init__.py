"""Numba plumbing: vector intrinsics, threads and the compile cache. The kernels live with their libraries."""

__all__: list[str] = []
