"""Numba kernels and the host index. Nothing here is public."""

__all__: list[str] = []
